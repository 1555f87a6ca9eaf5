// The header through which kernels reach Hopper's own instructions (sm_90a).
#pragma once

#include "ptx.cuh"

static_assert(__CUDA_ARCH__ == 900, "wgmma exists on sm_90a only");

namespace ptx {

constexpr int WARPGROUP_SIZE = 128;

// Pass one to a kernel as `const __grid_constant__`, and never copy it.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

}  // namespace ptx

#ifdef GQ_EMULATOR
#include "emulator/ptx_hopper.h"
#else
#include "ptx_tma.cuh"
#include "ptx_wgmma.cuh"
#endif

namespace ptx {

// Where byte `offset` of a tile lies, under the swizzle of rows of 32, 64 or 128 bytes.
template <int RowBytes>
GQ_DEVICE u32 swizzled(u32 offset) {
  return offset ^ (offset >> 3 & (RowBytes - 16));
}

// Describes swizzled rows of 32, 64 or 128 bytes to wgmma. Adding n moves it on by 16n bytes.
template <int RowBytes>
GQ_DEVICE u64 tile_descriptor(const void* tile) {
  static_assert(RowBytes == 32 || RowBytes == 64 || RowBytes == 128);
  constexpr u64 MODE = RowBytes == 128 ? 1 : RowBytes == 64 ? 2 : 3;
  constexpr u64 EIGHT_ROWS = 8 * RowBytes / 16;
  return MODE << 62 | EIGHT_ROWS << 32 | 1 << 16 | (shared_address(tile) & 0x3FFFF) / 16;
}

// Describes unswizzled rows, kept as planes of 16 bytes a row. It may start at any row.
GQ_DEVICE u64 planar_descriptor(const void* first_row, u32 plane_bytes) {
  constexpr u64 EIGHT_ROWS = 8;
  return EIGHT_ROWS << 32 | plane_bytes / 16 << 16 | (shared_address(first_row) & 0x3FFFF) / 16;
}

}  // namespace ptx
