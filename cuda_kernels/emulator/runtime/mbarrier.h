// mbarriers, with their phases and byte counts, and the proxy fence.
#pragma once

#include <map>

#include "memory.h"

namespace emulator {

struct Mbarrier {
  i32 arrivals, pending;
  i64 pending_bytes;
  u32 phase;
  Agent transfers;      // the agent of the loads that complete here
  Stamp last_transfer;  // 0 once someone has waited for it
  Clock gathered, completed;
  std::vector<Thread*> waiting;
};

static std::map<const u64*, Mbarrier> mbarriers;

inline void reset_mbarriers() { mbarriers.clear(); }

inline Mbarrier& find_mbarrier(const u64* address, Access access) {
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end()) fail("use of an mbarrier that was not initialised");
  read_shared(address, 8, access);
  return found->second;
}

inline void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.pending || barrier.pending_bytes) return;
  ++barrier.phase;
  barrier.pending = barrier.arrivals;
  barrier.completed = barrier.gathered;
  for (Thread* thread : barrier.waiting) wake(*thread);
  barrier.waiting.clear();
}

inline void complete_transfer(Mbarrier& barrier, Stamp stamp, u32 bytes) {
  barrier.gathered[barrier.transfers] = barrier.last_transfer = stamp;
  barrier.pending_bytes -= bytes;
  end_phase_if_complete(barrier);
}

void mbarrier_init(u64* address, int arrivals) {
  require_aligned(address, 8, "mbarrier");
  if (arrivals < 1 || arrivals >= 1 << 20) fail("an mbarrier of %d arrivals", arrivals);
  write_shared(address, 8, by(self()));
  mbarriers[address] = {arrivals,      arrivals,      0, 0, new_engine(), 0,
                        empty_clock(), empty_clock(), {}};
}

void mbarrier_arrive(u64* address, u32 expected_bytes) {
  Mbarrier& barrier = find_mbarrier(address, by(self()));
  if (!barrier.pending) fail("more arrivals than the mbarrier's phase expects");
  release(self(), barrier.gathered);
  barrier.pending_bytes += expected_bytes;
  --barrier.pending;
  end_phase_if_complete(barrier);
}

void mbarrier_wait(u64* address, u32 parity) {
  Mbarrier& barrier = find_mbarrier(address, by(self()));
  if (parity > 1) fail("a parity of %u", parity);
  while (barrier.phase % 2 == parity) {
    barrier.waiting.push_back(&self());
    suspend("a phase of an mbarrier");
  }
  acquire(self(), barrier.completed);
  if (barrier.last_transfer <= barrier.completed[barrier.transfers]) barrier.last_transfer = 0;
}

inline void require_loads_awaited() {
  for (const auto& [address, barrier] : mbarriers) {
    if (barrier.last_transfer) fail("the block ends while a TMA load is in flight");
  }
}

void fence_proxy_async() {
  advance(self());
  self().proxy_fences.push_back(self().stamp);
}

// Under a swizzle, bits 7 and up of a shared address choose the 16-byte chunk within its row.
inline u8* swizzled_chunk(u32 address, u32 width) {
  address ^= address >> 3 & (width - 16);
  return block.shared + i64(address) - SHARED_BASE;
}

}  // namespace emulator
