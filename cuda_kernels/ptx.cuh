// The one header through which kernels reach the hardware.
//
// Inline PTX lives in ptx_*.cuh, one instruction to a wrapper, and emulator/ has a host twin of
// each. What is composed from those wrappers is here, so that both builds share it.
#pragma once

#include "types.cuh"

#ifdef GQ_EMULATOR
#include "emulator/ptx_core.h"
#else
#include "ptx_core.cuh"
#endif

namespace ptx {

constexpr int WARP_SIZE = 32;

#if __CUDA_ARCH__ < 800
// Turing has neither cp.async nor the 16x8x32 product; these forms keep their contracts.

template <int Bytes, bool ReadAgain = false>
GQ_DEVICE void cp_async(void* shared, const void* global, bool valid = true) {
  struct alignas(Bytes) Chunk {
    u32 words[Bytes / 4];
  };
  Chunk chunk = {};
  if (valid) chunk = *static_cast<const Chunk*>(global);
  *static_cast<Chunk*>(shared) = chunk;
}

GQ_DEVICE void cp_async_commit() {}

template <int Pending>
GQ_DEVICE void cp_async_wait() {}

template <class A, class B>
GQ_DEVICE void mma_m16n8k32(i32* c, const u32* a, const u32* b) {
  mma_m8n8k16<A, B>(c, a[0], b[0]);
  mma_m8n8k16<A, B>(c + 2, a[1], b[0]);
  mma_m8n8k16<A, B>(c, a[2], b[1]);
  mma_m8n8k16<A, B>(c + 2, a[3], b[1]);
}
#endif

// Four values saturated to T (i8 or u8) and packed, the first in the lowest byte.
template <class T>
GQ_DEVICE u32 pack_saturate(i32 first, i32 second, i32 third, i32 fourth) {
  return cvt_pack_sat<T>(second, first, cvt_pack_sat<T>(fourth, third, 0));
}

}  // namespace ptx
