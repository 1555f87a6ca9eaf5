// The tensor memory accelerator. Bytes move at once, but bear a stamp that must be waited for.
#pragma once

#include "mbarrier.h"

namespace emulator {

// gq/backends/cuda/driver/host_abi.py writes this.
struct TensorMap {
  u8* base;
  u64 strides[4];
  u32 shape[4];
  i32 lower[2], upper[2], steps[2];
  u16 box[4];  // for im2col: channels and pixels
  u8 swizzle, im2col;
};

// A row of a transfer: the position of its first byte in the tensor.
using Position = i64[4];

template <class Visit>
inline void for_box_rows(const TensorMap& map, Coordinates at, Visit visit) {
  for (int w = 0; w < map.box[3]; ++w) {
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
  const auto past_end = [&](int axis) {
    return corner[axis] >= i64(map.shape[axis + 1]) + map.upper[axis];
  };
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

// Fills `row`, a shared address, from `position` on, and returns how many bytes it has read.
inline u64 load_row(const TensorMap& map, const Position& position, u32 row, Access access) {
  bool inside = true;
  const u8* source = map.base;
  for (int axis = 1; axis < 4; ++axis) {
    inside &= position[axis] >= 0 && position[axis] < map.shape[axis];
    source += position[axis] * map.strides[axis];
  }
  u64 read = 0;
  for (u32 offset = 0; offset < map.swizzle; offset += 16) {
    const i64 x = position[0] + offset;
    u8* chunk = swizzled_chunk(row + offset, map.swizzle);
    write_shared(chunk, 16, access);
    memset(chunk, 0, 16);
    if (!inside || x < 0 || x >= map.shape[0]) continue;
    const u64 bytes = std::min<i64>(map.shape[0] - x, 16);
    bytes == 16 ? read_global(source + x, 16, access) : read_global(source + x, bytes, access);
    memcpy(chunk, source + x, bytes);
    read += bytes;
  }
  return read;
}

void tma_load(void* shared, const void* opaque, u64* address, Coordinates at, bool im2col) {
  const TensorMap& map = *static_cast<const TensorMap*>(opaque);
  if (map.im2col != im2col) fail("the tensor map is of the other mode");
  if (at.start[0] % 16) fail("a TMA load starts at byte %d of a row", at.start[0]);
  if ((at.tap[0] | at.tap[1]) > 255) fail("an im2col offset does not fit 8 bits");
  require_aligned(shared, 8 * map.swizzle, "TMA tile");
  Mbarrier& barrier = find_mbarrier(address, {self(), self().stamp, true});
  const Access access{self(), new_stamp(barrier.transfers), true};
  u32 moved = 0;
  const auto visit = [&](const Position& position) {
    const u64 read = load_row(map, position, shared_address(shared) + moved, access);
    block.request->counters.bytes_read += read;
    block.request->counters.sectors_read += (read + 31) / 32;
    moved += map.swizzle;
  };
  im2col ? for_window_rows(map, at, visit) : for_box_rows(map, at, visit);
  complete_transfer(barrier, access.stamp, moved);
}

}  // namespace emulator
