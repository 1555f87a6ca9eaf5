// The tensor memory accelerator. Bytes move at once, but bear a stamp that must be waited for.
#pragma once

#include "mbarrier.h"

namespace emulator {

// gq/backends/cuda/driver/host_abi.py writes this.
struct TensorMap {
  u8* base;
  u64 strides[5];
  u32 shape[5];
  i32 lower[2], upper[2], steps[2];
  u16 box[5];  // for im2col: channels and pixels
  u8 rank, swizzle, im2col;
};

// A row of a transfer: the position of its first byte in the tensor.
using Position = i64[4];

template <class Visit>
inline void for_box_rows(const TensorMap& map, Coordinates at, Visit visit) {
  for (int w = 0; w < (map.rank > 3 ? map.box[3] : 1); ++w) {
    for (int z = 0; z < map.box[2]; ++z) {
      for (int y = 0; y < map.box[1]; ++y) {
        visit({at.start[0], i64(at.start[1]) + y, i64(at.start[2]) + z, i64(at.start[3]) + w});
      }
    }
  }
}

// Windows go along W, then H, then on to the next image.
template <class Visit>
inline void for_window_rows(const TensorMap& map, Coordinates at, Visit visit) {
  i64 corner[3] = {at.start[1], at.start[2], at.start[3]};
  const auto past_end = [&](int axis) { return corner[axis] >= i64(map.shape[axis + 1]) + map.upper[axis]; };
  for (int axis = 0; axis < 2; ++axis) {
    const i64 travelled = corner[axis] - map.lower[axis];
    if (travelled < 0 || travelled % map.steps[axis] || past_end(axis)) {
      fail("an im2col load starts at %lld, which is no window's corner", corner[axis]);
    }
  }
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    visit({at.start[0], corner[0] + at.tap[0], corner[1] + at.tap[1], corner[2]});
    int axis = 0;
    for (; axis < 2; ++axis) {
      corner[axis] += map.steps[axis];
      if (!past_end(axis)) break;
      corner[axis] = map.lower[axis];
    }
    if (axis == 2) ++corner[2];
  }
}

// Calls `move(shared, global, bytes)` for each 16-byte chunk, of which `bytes` are in the tensor.
template <class Move>
inline u32 for_chunks(const void* shared, const TensorMap& map, Coordinates at, Move move) {
  require_aligned(shared, std::max(128, 8 * map.swizzle), "TMA tile");
  if (at.start[0] % 16) fail("a TMA transfer starts at byte %d of a row", at.start[0]);
  const u32 first = shared_address(shared);
  u32 address = first;
  const auto visit = [&](const Position& position) {
    bool inside = true;
    u8* row = map.base;
    for (int axis = 1; axis < map.rank; ++axis) {
      inside &= position[axis] >= 0 && position[axis] < map.shape[axis];
      row += position[axis] * map.strides[axis];
    }
    for (i64 x = position[0]; x < position[0] + map.box[0]; x += 16, address += 16) {
      const u64 bytes = inside && x >= 0 ? std::clamp<i64>(map.shape[0] - x, 0, 16) : 0;
      move(swizzled_chunk(address, map.swizzle), row + x, bytes);
    }
  };
  map.im2col ? for_window_rows(map, at, visit) : for_box_rows(map, at, visit);
  return address - first;
}

inline const TensorMap& tensor_map(const void* opaque, int rank, bool im2col) {
  const TensorMap& map = *static_cast<const TensorMap*>(opaque);
  if (map.rank != rank || map.im2col != im2col) fail("the tensor map is of another rank or mode");
  return map;
}

void tma_load(void* shared, const void* opaque, u64* address, Coordinates at, int rank, bool im2col) {
  Mbarrier& barrier = find_mbarrier(address, {self(), self().stamp, true});
  const Access access{self(), new_stamp(barrier.transfers), true};
  u64 read = 0;
  const auto move = [&](u8* chunk, const u8* global, u64 bytes) {
    write_shared(chunk, 16, access);
    memset(chunk, 0, 16);
    if (!bytes) return;
    bytes == 16 ? read_global(global, 16, access) : read_global(global, bytes, access);
    memcpy(chunk, global, bytes);
    read += bytes;
  };
  const u32 moved = for_chunks(shared, tensor_map(opaque, rank, im2col), at, move);
  block.request->counters.bytes_read += read;
  block.request->counters.sectors_read += (read + 31) / 32;
  complete_transfer(barrier, access.stamp, moved);
}

struct StoreQueue {
  Agent agent;
  Stamp last;
  std::vector<Stamp> groups;  // the last stamp of each
};

static StoreQueue store_queues[MAX_THREADS];

inline void reset_stores() {
  for (u32 i = 0; i < block.thread_count; ++i) {
    store_queues[i].agent = store_queues[i].last = 0;
    store_queues[i].groups.clear();
  }
}

void tma_store(const void* shared, const void* opaque, Coordinates at, int rank) {
  StoreQueue& queue = store_queues[self().index];
  if (!queue.agent) queue.agent = new_engine();
  queue.last = new_stamp(queue.agent);
  if (*std::min_element(at.start, at.start + rank) < 0) fail("a TMA store at a negative coordinate");
  u64 written = 0;
  const auto move = [&](const u8* chunk, u8* global, u64 bytes) {
    if (!bytes) return;
    if (bytes < 16) fail("a TMA store into rows that are not multiples of 16 bytes");
    read_shared(chunk, 16, {self(), queue.last, true});
    // The kernel can wait for the reading only, so it must leave what is written alone.
    write_global(global, 16, {self(), ordering.in_flight});
    memcpy(global, chunk, 16);
    written += 16;
  };
  for_chunks(shared, tensor_map(opaque, rank, false), at, move);
  block.request->counters.bytes_written += written;
  block.request->counters.sectors_written += (written + 31) / 32;
}

void tma_store_commit() {
  StoreQueue& queue = store_queues[self().index];
  queue.groups.push_back(queue.last);
}

void tma_store_wait(int pending) {
  const StoreQueue& queue = store_queues[self().index];
  const int finished = int(queue.groups.size()) - pending;
  if (queue.agent && finished > 0) learn(self(), queue.agent, queue.groups[finished - 1]);
}

inline void require_stores_finished() {
  const StoreQueue& queue = store_queues[self().index];
  if (queue.last && !precedes(queue.last, self())) fail("a thread ends with a TMA store in flight");
}

}  // namespace emulator
