// What Python hands to the runtime for a launch. gq/backends/cuda/driver/host_abi.py mirrors it.
#pragma once

#include "../interface.h"

namespace emulator {

// Names a stretch of one agent's execution between two synchronisations. Later ones are larger.
using Stamp = u32;

// The accesses remembered for a run of bytes, one entry a byte.
struct History {
  Stamp* write;
  Stamp* read;
  Stamp* other_read;  // an earlier reader, kept for shared memory only

  History operator+(u64 offset) const {
    return {write + offset, read + offset, other_read ? other_read + offset : nullptr};
  }
};

// A buffer among the launch's arguments.
struct Region {
  const u8* begin;
  u64 bytes;
  History history;
  u32* written;  // whether any kernel has written to its allocation
};

struct Counters {
  u64 multiply_adds;
  u64 ldmatrix_wavefronts, ldmatrix_conflicts;
  u64 copy_wavefronts, copy_conflicts;
  u64 shared_wavefronts, shared_conflicts;
  u64 bytes_read, sectors_read;
  u64 bytes_written, sectors_written;
};

struct Request {
  const Kernel* kernel;
  void* const* arguments;
  const Region* regions;
  u32 region_count;
  uint3 grid, block;
  u32 shared_bytes;
  u32 overlaps;
  u32 count_traffic;
  Stamp next_stamp;  // carried from launch to launch, as the regions' histories are

  Counters counters;
  char fault[512];
  u64 frames[8];  // where it happened: offsets into the kernel's library, innermost first
};

}  // namespace emulator
