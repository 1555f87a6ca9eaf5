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

// Describes swizzled rows of 32, 64 or 128 bytes to wgmma. Adding n moves it on by 16n bytes.
template <int RowBytes>
GQ_DEVICE u64 tile_descriptor(const void* tile) {
  static_assert(RowBytes == 32 || RowBytes == 64 || RowBytes == 128);
  constexpr u64 MODE = RowBytes == 128 ? 1 : RowBytes == 64 ? 2 : 3;
  constexpr u64 EIGHT_ROWS = 8 * RowBytes / 16;
  return MODE << 62 | EIGHT_ROWS << 32 | 1 << 16 | (shared_address(tile) & 0x3FFFF) / 16;
}

}  // namespace ptx
