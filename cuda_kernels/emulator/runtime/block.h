// The state of the block being run, and the scheduler of its threads.
//
// Blocks run one after another. Within a block, a warp runs until it can go no further before
// another starts, which gives the worst skew between warps.
#pragma once

#include <unwind.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

#include "fiber.h"
#include "request.h"

namespace emulator {

constexpr u32 LANES = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr u32 MAX_THREADS = 1024;
constexpr u32 MAX_SHARED_BYTES = 256 << 10;
constexpr u32 STACK_BYTES = 128 << 10;
// From sm_80 on the system keeps the first kilobyte of a block's shared memory.
constexpr u32 SHARED_BASE = 1024;

// For each agent, its latest stamp known to lie in the past.
using Clock = std::vector<Stamp>;

struct Span {
  const u8* begin;
  u64 bytes;

  bool holds(const void* address, u64 size = 1) const {
    const u64 offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin);
    return offset < bytes && size <= bytes - offset;
  }
};

// Registers that wgmma uses.
struct Operand {
  Span registers;
  u32 group;     // the last commit group that used them
  bool touched;  // by an ordinary instruction, since the last wgmma fence
};

struct Warp;

struct Thread {
  Fiber fiber;
  Span stack;
  u32 index;
  Warp* warp;
  const char* waits_for;

  Stamp stamp;
  Clock known;
  bool learned;  // `known` has changed since the last block-wide barrier
  Stamp device_fence, synced_at_device_fence;
  std::vector<Stamp> proxy_fences;
  std::vector<Operand> wgmma_operands;

  u32 lane() const { return index % LANES; }
};

struct Warp {
  u32 runnable;
  Stamp synced;  // its threads' earlier stamps are known to all of them
  u32 arrived;
  const char* instruction;
  void* operands[LANES];
  u32 wgmma_committed, wgmma_retired;
};

struct Block {
  Request* request;
  uint3 index;
  u32 thread_count, warp_count, live_threads;
  bool descending;  // the order in which warps take turns
  Thread* current;
  Fiber host;
  Warp warps[MAX_THREADS / LANES];
  Thread threads[MAX_THREADS];
  alignas(1024) u8 shared[MAX_SHARED_BYTES];
};

// Instrumented loads and stores carry no context, so there is one block, behind a lock.
static Block block;

inline Thread& self() { return *block.current; }

inline _Unwind_Reason_Code record_frame(_Unwind_Context* context, void* counter) {
  Request& request = *block.request;
  u32& count = *static_cast<u32*>(counter);
  const char* call = reinterpret_cast<const char*>(_Unwind_GetIP(context) - 1);
  if (call >= request.kernel->image_begin && call < request.kernel->image_end) {
    request.frames[count++] = call - request.kernel->image_begin;
  }
  return count < std::size(request.frames) ? _URC_NO_REASON : _URC_END_OF_STACK;
}

// Ends the launch with a message.
[[noreturn]] __attribute__((cold, format(printf, 1, 2))) inline void fail(const char* format, ...) {
  char* message = block.request->fault;
  constexpr int CAPACITY = sizeof block.request->fault;
  const int used = snprintf(message, CAPACITY, "block (%u, %u, %u), thread %u: ", block.index.x,
                            block.index.y, block.index.z, self().index);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, CAPACITY - used, format, values);
  va_end(values);
  u32 count = 0;
  _Unwind_Backtrace(record_frame, &count);
  self().fiber.switch_to(block.host);
  __builtin_unreachable();
}

inline Thread* lanes_of(const Warp& warp) { return block.threads + (&warp - block.warps) * LANES; }

inline void wake(Thread& thread) { thread.warp->runnable |= 1u << thread.lane(); }

inline Thread* next_runnable() {
  u32 index = self().index / LANES;
  for (u32 tried = 0; tried < block.warp_count; ++tried) {
    const u32 runnable = block.warps[index].runnable;
    if (runnable) return &block.threads[index * LANES + __builtin_ctz(runnable)];
    index = (index + (block.descending ? block.warp_count - 1 : 1)) % block.warp_count;
  }
  return nullptr;
}

[[noreturn]] inline void fail_deadlock() {
  const auto waiting = [](const Thread& thread) { return thread.waits_for != nullptr; };
  const Thread* first = std::find_if(block.threads, block.threads + block.thread_count, waiting);
  fail("deadlock: thread %u waits for %s, and none of the %u live threads can go on", first->index,
       first->waits_for, block.live_threads);
}

// Suspends the current thread until another wakes it. A null `reason` ends the thread.
inline void suspend(const char* reason) {
  Thread& thread = self();
  thread.waits_for = reason;
  thread.warp->runnable &= ~(1u << thread.lane());
  if (Thread* next = next_runnable()) {
    block.current = next;
    thread.fiber.switch_to(next->fiber);
  } else if (block.live_threads) {
    fail_deadlock();
  } else {
    thread.fiber.switch_to(block.host);
  }
}

// A warp-wide instruction: the last lane to arrive runs `execute` on the operands of all.
template <class Operands, class Execute>
inline void collective(const char* instruction, Operands& operands, Execute execute) {
  Warp& warp = *self().warp;
  if (warp.arrived && warp.instruction != instruction) {
    fail("divergent warp: %s meets %s", instruction, warp.instruction);
  }
  warp.instruction = instruction;
  warp.operands[self().lane()] = &operands;
  if (++warp.arrived < LANES) return suspend(instruction);
  warp.arrived = 0;
  warp.runnable = ALL_LANES;
  execute([&warp](u32 lane) -> Operands& { return *static_cast<Operands*>(warp.operands[lane]); });
}

}  // namespace emulator
