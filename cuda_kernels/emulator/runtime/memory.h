// Checks every access for bounds, alignment, races and reads of unwritten shared memory.
#pragma once

#include "ordering.h"
#include "traffic.h"

namespace emulator {

static Stamp shared_stamps[3][MAX_SHARED_BYTES];

// Who makes an access: `thread` must know the conflicting ones, and `stamp` is left behind.
struct Access {
  const Thread& thread;
  Stamp stamp;
  bool async_proxy = false;  // TMA and wgmma, which see ordinary writes only after a proxy fence
};

inline Access by(const Thread& thread) { return {thread, thread.stamp}; }

// Runs `check` on each stamp of a run of bytes, which most often all bear the same one.
template <class Check>
inline __attribute__((always_inline)) void for_stamps(const Stamp* stamps, u64 bytes, Check check) {
  Stamp differences = 0;
  for (u64 i = 0; i < bytes; ++i) differences |= stamps[i] ^ stamps[0];
  check(stamps[0]);
  if (!differences) return;
  for (u64 i = 1; i < bytes; ++i) {
    if (stamps[i] != stamps[i - 1]) check(stamps[i]);
  }
}

inline void require_aligned(const void* address, u64 alignment, const char* what) {
  if (reinterpret_cast<uintptr_t>(address) % alignment) {
    fail("misaligned %s: it needs a multiple of %llu bytes", what, alignment);
  }
}

[[noreturn]] inline void fail_race(const char* now, const char* space, i64 offset, Stamp earlier,
                                   const char* before) {
  if (earlier < ordering.block_start) {
    fail("race: %s of %s byte %lld after a %s by another block", now, space, offset, before);
  }
  if (const Thread* other = thread_of(earlier)) {
    fail("race: %s of %s byte %lld after a %s by thread %u, with no barrier between", now, space,
         offset, before, other->index);
  }
  fail("%s of %s byte %lld while an asynchronous %s is in flight: a wait is missing", now, space,
       offset, before);
}

// ---- Shared memory

inline bool near_shared(const void* address) {
  return Span{block.shared - SHARED_BASE, MAX_SHARED_BYTES + SHARED_BASE}.holds(address);
}

inline u32 shared_offset(const void* address, u64 bytes) {
  if (!near_shared(address)) fail("out of bounds: the address is not in shared memory");
  const i64 offset = static_cast<const u8*>(address) - block.shared;
  if (!Span{block.shared, block.request->shared_bytes}.holds(address, bytes)) {
    fail("out of bounds: %llu bytes at %lld in shared memory of %u", bytes, offset,
         block.request->shared_bytes);
  }
  return offset;
}

inline History shared_history(u32 offset) {
  return History{shared_stamps[0], shared_stamps[1], shared_stamps[2]} + offset;
}

inline void require_proxy_fence(Stamp write, const Thread& thread, u32 offset) {
  const Thread* writer = thread_of(write);
  if (!writer) return;
  const auto& fences = writer->proxy_fences;
  const auto fence = std::upper_bound(fences.begin(), fences.end(), write);
  if (fence == fences.end() || !precedes(*fence, thread)) {
    fail("thread %u wrote shared byte %u, and no proxy fence of its comes before this use",
         writer->index, offset);
  }
}

inline __attribute__((always_inline)) void read_shared(const void* address, u64 bytes,
                                                       Access access) {
  const u32 offset = shared_offset(address, bytes);
  const History history = shared_history(offset);
  for_stamps(history.write, bytes, [&](Stamp write) {
    if (write < ordering.block_start) fail("read of unwritten shared memory at byte %u", offset);
    if (!precedes(write, access.thread)) fail_race("read", "shared", offset, write, "write");
    if (access.async_proxy) require_proxy_fence(write, access.thread, offset);
  });
  // A writer must come after every reader. Two are remembered, of different warps if possible.
  const Stamp last = history.read[0];
  if (last >= ordering.block_start && !precedes(last, access.thread)) {
    const Thread* reader = thread_of(last);
    const bool other_warp = !reader || reader->warp != access.thread.warp;
    if (other_warp || history.other_read[0] < ordering.synced) {
      std::copy_n(history.read, bytes, history.other_read);
    }
  }
  std::fill_n(history.read, bytes, access.stamp);
}

inline __attribute__((always_inline)) void write_shared(const void* address, u64 bytes,
                                                        Access access) {
  const u32 offset = shared_offset(address, bytes);
  const History history = shared_history(offset);
  for_stamps(history.write, bytes, [&](Stamp write) {
    if (write < ordering.block_start || (write & access.stamp & ATOMIC)) return;
    if (!precedes(write, access.thread)) fail_race("write", "shared", offset, write, "write");
    if (access.async_proxy) require_proxy_fence(write, access.thread, offset);
  });
  const auto check_read = [&](Stamp read) {
    if (read >= ordering.block_start && !precedes(read, access.thread)) {
      fail_race("write", "shared", offset, read, "read");
    }
  };
  for_stamps(history.read, bytes, check_read);
  for_stamps(history.other_read, bytes, check_read);
  std::fill_n(history.write, bytes, access.stamp);
}

// ---- Global memory

[[noreturn]] inline void fail_outside_buffers(const void* address, u64 bytes) {
  const Request& request = *block.request;
  if (!request.region_count) fail("out of bounds: the launch has no buffers");
  const auto offset = [&](const Region& in) { return static_cast<const u8*>(address) - in.begin; };
  const auto distance = [&](const Region& in) {
    return std::max<i64>(-offset(in), offset(in) - i64(in.bytes));
  };
  const auto nearer = [&](const Region& a, const Region& b) { return distance(a) < distance(b); };
  const Region* nearest =
      std::min_element(request.regions, request.regions + request.region_count, nearer);
  fail("out of bounds: %llu bytes at %td in buffer %td of the arguments, which has %llu", bytes,
       offset(*nearest), nearest - request.regions, nearest->bytes);
}

inline const Region& region_of(const void* address, u64 bytes) {
  const Request& request = *block.request;
  for (const Region* at = request.regions; at < request.regions + request.region_count; ++at) {
    if (Span{at->begin, at->bytes}.holds(address, bytes)) return *at;
  }
  fail_outside_buffers(address, bytes);
}

inline void require_previous_launch(const Thread& thread) {
  if (block.request->overlaps && !knows(thread, PREVIOUS_LAUNCH)) {
    fail(
        "an overlapping launch uses memory that kernels write before waiting for the previous one");
  }
}

inline bool globally_ordered(Stamp earlier, const Access& access) {
  if (earlier < ordering.launch_start || (earlier & access.stamp & ATOMIC)) return true;
  return earlier < ordering.block_start ? handed_over(earlier, access.thread)
                                        : precedes(earlier, access.thread);
}

inline __attribute__((always_inline)) void read_global(const void* address, u64 bytes,
                                                       Access access) {
  const Region& region = region_of(address, bytes);
  if (!*region.written) return;
  require_previous_launch(access.thread);
  const u64 offset = static_cast<const u8*>(address) - region.begin;
  const History history = region.history + offset;
  for_stamps(history.write, bytes, [&](Stamp write) {
    if (!globally_ordered(write, access)) fail_race("read", "global", offset, write, "write");
  });
  std::fill_n(history.read, bytes, access.stamp);
}

inline __attribute__((always_inline)) void write_global(const void* address, u64 bytes,
                                                        Access access) {
  const Region& region = region_of(address, bytes);
  require_previous_launch(access.thread);
  *region.written = true;
  const u64 offset = static_cast<const u8*>(address) - region.begin;
  const History history = region.history + offset;
  for_stamps(history.write, bytes, [&](Stamp write) {
    if (!globally_ordered(write, access)) fail_race("write", "global", offset, write, "write");
  });
  for_stamps(history.read, bytes, [&](Stamp read) {
    if (!globally_ordered(read, access)) fail_race("write", "global", offset, read, "read");
  });
  std::fill_n(history.write, bytes, access.stamp);
}

// ---- Plain loads and stores

inline void touch_registers(Thread& thread, const void* address) {
  for (Operand& operand : thread.wgmma_operands) {
    if (!operand.registers.holds(address)) continue;
    if (operand.group >= thread.warp->wgmma_retired) {
      fail("use of registers while a wgmma on them is in flight: a wait is missing");
    }
    operand.touched = true;
  }
}

inline bool in_kernel_image(const void* address) {
  const Kernel& kernel = *block.request->kernel;
  return address >= kernel.image_begin && address < kernel.image_end;
}

template <bool Write, u64 Bytes>
__attribute__((noinline)) void access_memory(const void* address, const void* instruction) {
  Path path = Path::shared;
  if (near_shared(address)) {
    Write ? write_shared(address, Bytes, by(self())) : read_shared(address, Bytes, by(self()));
  } else if (!Write && in_kernel_image(address)) {
    return;
  } else {
    path = Write ? Path::global_write : Path::global_read;
    Write ? write_global(address, Bytes, by(self())) : read_global(address, Bytes, by(self()));
  }
  require_aligned(address, Bytes, Write ? "store" : "load");
  if (block.request->count_traffic) note_access(instruction, path, address, Bytes);
}

template <bool Write, u64 Bytes>
inline __attribute__((always_inline)) void access(const void* address, const void* instruction) {
  Thread& thread = self();
  if (!thread.stack.holds(address)) return access_memory<Write, Bytes>(address, instruction);
  if (!thread.wgmma_operands.empty()) touch_registers(thread, address);
}

// The copy of a struct of another size, in the widest pieces that its address allows.
template <bool Write>
inline void access_range(const void* address, u64 bytes, const void* instruction) {
  if (self().stack.holds(address)) return access<Write, 1>(address, instruction);
  const u8* begin = static_cast<const u8*>(address);
  const u64 misalignment = reinterpret_cast<uintptr_t>(address) | bytes;
  if (misalignment % 16 == 0) {
    for (u64 i = 0; i < bytes; i += 16) access_memory<Write, 16>(begin + i, instruction);
  } else if (misalignment % 4 == 0) {
    for (u64 i = 0; i < bytes; i += 4) access_memory<Write, 4>(begin + i, instruction);
  } else {
    for (u64 i = 0; i < bytes; ++i) access_memory<Write, 1>(begin + i, instruction);
  }
}

}  // namespace emulator
