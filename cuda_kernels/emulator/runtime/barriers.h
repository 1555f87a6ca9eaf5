// Barriers, atomics and fences.
#pragma once

#include "memory.h"

namespace emulator {

struct NamedBarrier {
  u32 expected, arrived;
  Clock clock;
  std::vector<Thread*> waiting;
};

struct Barriers {
  u32 arrived_at_block;
  NamedBarrier named[16];
};

static Barriers barriers;

// Threads that have ended count as arrived.
inline bool open_block_barrier() {
  if (!barriers.arrived_at_block || barriers.arrived_at_block < block.live_threads) return false;
  barriers.arrived_at_block = 0;
  ordering.synced = merge(block.threads, block.thread_count);
  if (block.request->count_traffic) count_noted_accesses();
  for (u32 i = 0; i < block.thread_count; ++i) {
    if (block.threads[i].waits_for) wake(block.threads[i]);
  }
  return true;
}

void sync_block() {
  static constexpr char REASON[] = "the block's barrier";
  ++barriers.arrived_at_block;
  self().waits_for = REASON;
  if (!open_block_barrier()) suspend(REASON);
}

void sync_warp() {
  Warp& warp = *self().warp;
  collective("the warp's barrier", warp, [&](auto) { warp.synced = merge(lanes_of(warp), LANES); });
}

void named_barrier(int id, int threads, bool wait) {
  if (id < 1 || id > 15 || threads <= 0 || threads % LANES) {
    fail("barrier %d among %d threads: ids run from 1 to 15, and counts are whole warps", id,
         threads);
  }
  // The hardware counts warps, so their lanes must come together.
  collective("a named barrier", id, [](auto) {});
  NamedBarrier& barrier = barriers.named[id];
  if (!barrier.arrived) {
    barrier.expected = threads;
    barrier.clock = empty_clock();
  }
  if (barrier.expected != u32(threads)) fail("threads disagree on the count of barrier %d", id);
  release(self(), barrier.clock);
  if (wait) barrier.waiting.push_back(&self());
  if (++barrier.arrived < barrier.expected) {
    if (wait) suspend("a named barrier");
    return;
  }
  for (Thread* thread : barrier.waiting) {
    acquire(*thread, barrier.clock);
    wake(*thread);
  }
  barrier.waiting.clear();
  barrier.arrived = 0;
}

inline void reset_barriers() {
  barriers.arrived_at_block = 0;
  for (NamedBarrier& barrier : barriers.named) {
    barrier.arrived = 0;
    barrier.waiting.clear();
  }
}

i32 atomic(Atomic operation, i32* target, i32 value) {
  Thread& thread = self();
  const Access access{thread, thread.stamp | ATOMIC};
  require_aligned(target, 4, "atomic");
  if (near_shared(target)) {
    if (shared_history(shared_offset(target, 4)).write[0] < ordering.block_start) {
      fail("atomic on unwritten shared memory");
    }
    write_shared(target, 4, access);
  } else {
    write_global(target, 4, access);
    learn(thread, GLOBAL_ATOMIC, thread.stamp);
    if (block.request->count_traffic) {
      note_access(__builtin_return_address(0), Path::global_write, target, 4);
    }
    if (ordering.fenced_since_publishing) {
      publish(thread);
      advance(thread);
    }
  }
  const i32 old = *target;
  *target = operation == Atomic::add ? i32(u32(old) + u32(value)) : std::max(old, value);
  return old;
}

void fence_device() {
  Thread& thread = self();
  advance(thread);
  thread.device_fence = thread.stamp;
  thread.synced_at_device_fence = ordering.synced;
  ordering.fenced_since_publishing = true;
  if (knows(thread, GLOBAL_ATOMIC)) learn(thread, OTHER_BLOCKS, thread.stamp);
}

void wait_for_previous_launch() {
  if (block.request->overlaps) learn(self(), PREVIOUS_LAUNCH, self().stamp);
}

void require_global(const void* global) { region_of(global, 1); }

void require_constant(const void* global, int bytes) {
  if (in_kernel_image(global)) return;
  if (*region_of(global, bytes).written) fail("load_constant of memory that kernels write");
}

}  // namespace emulator
