// Counts shared-memory wavefronts and global sectors, as the source asks for them.
//
// Lanes run apart, so a warp's request is put together from the nth visit of each lane to one
// instruction. The GPU's compiler may merge neighbouring accesses that are counted apart here.
#pragma once

#include <map>

#include "block.h"

namespace emulator {

enum class Path { ldmatrix, copy, shared, global_read, global_write };

struct WarpRequest {
  uintptr_t addresses[LANES];  // 0 for a lane that takes no part
  u32 bytes;
};

struct Site {
  u32 visits[LANES];
  std::vector<WarpRequest> requests;
};

static std::map<std::pair<const void*, Path>, Site> sites[MAX_THREADS / LANES];

inline u32 count_distinct(uintptr_t* values, u32 count) {
  std::sort(values, values + count);
  return std::unique(values, values + count) - values;
}

// One wavefront serves one word from each of the 32 banks.
inline u32 wavefronts(const uintptr_t* addresses, u32 lanes, u32 bytes) {
  uintptr_t words[LANES];
  u32 count = 0;
  for (u32 lane = 0; lane < lanes; ++lane) {
    for (u32 offset = 0; addresses[lane] && offset < bytes; offset += 4) {
      words[count++] = (addresses[lane] + offset) / 4;
    }
  }
  count = count_distinct(words, count);
  u32 per_bank[32] = {};
  for (u32 i = 0; i < count; ++i) ++per_bank[words[i] % 32];
  return *std::max_element(per_bank, per_bank + 32);
}

inline void count_shared(const WarpRequest& request, u64& total, u64& conflicts) {
  const u32 lanes_per_phase = std::min(LANES, 128 / request.bytes);
  for (u32 first = 0; first < LANES; first += lanes_per_phase) {
    const u32 needed = wavefronts(request.addresses + first, lanes_per_phase, request.bytes);
    total += needed;
    conflicts += needed ? needed - 1 : 0;
  }
}

inline void count_global(const WarpRequest& request, u64& bytes, u64& sectors) {
  uintptr_t touched[LANES];
  u32 count = 0;
  for (const uintptr_t address : request.addresses) {
    if (address) touched[count++] = address;
  }
  count = count_distinct(touched, count);
  bytes += count * request.bytes;
  for (u32 i = 0; i < count; ++i) touched[i] /= 32;
  sectors += count_distinct(touched, count);
}

inline void count(const WarpRequest& request, Path path) {
  Counters& counters = block.request->counters;
  switch (path) {
    case Path::ldmatrix:
      return count_shared(request, counters.ldmatrix_wavefronts, counters.ldmatrix_conflicts);
    case Path::copy:
      return count_shared(request, counters.copy_wavefronts, counters.copy_conflicts);
    case Path::shared:
      return count_shared(request, counters.shared_wavefronts, counters.shared_conflicts);
    case Path::global_read:
      return count_global(request, counters.bytes_read, counters.sectors_read);
    case Path::global_write:
      return count_global(request, counters.bytes_written, counters.sectors_written);
  }
}

// A null `address` stands for a lane that is predicated off.
inline void note_access(const void* instruction, Path path, const void* address, u32 bytes) {
  Site& site = sites[self().index / LANES][{instruction, path}];
  const u32 visit = site.visits[self().lane()]++;
  if (visit == site.requests.size()) site.requests.push_back({{}, bytes});
  site.requests[visit].addresses[self().lane()] = reinterpret_cast<uintptr_t>(address);
}

// Called where all of a block's lanes are level again.
inline void count_noted_accesses() {
  for (u32 warp = 0; warp < block.warp_count; ++warp) {
    for (const auto& [key, site] : sites[warp]) {
      for (const WarpRequest& request : site.requests) count(request, key.second);
    }
    sites[warp].clear();
  }
}

}  // namespace emulator
