// Host twins of the wrappers in ../ptx_core.cuh, where each is described.
#pragma once

#include "builtins.h"

namespace ptx {

using emulator::ballot;
using emulator::fence_device;
using emulator::shared_address;
using emulator::shared_memory;
using emulator::sync_block;
using emulator::sync_warp;

GQ_DEVICE void barrier_sync(int id, int threads) { emulator::named_barrier(id, threads, true); }

GQ_DEVICE void barrier_arrive(int id, int threads) { emulator::named_barrier(id, threads, false); }

#if __CUDA_ARCH__ >= 800
template <int Bytes, bool ReadAgain = false>
GQ_DEVICE void cp_async(void* shared, const void* global, bool valid = true) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  emulator::cp_async(shared, global, Bytes, valid);
}

using emulator::cp_async_commit;

template <int Pending>
GQ_DEVICE void cp_async_wait() {
  emulator::cp_async_wait(Pending);
}

template <class A, class B>
GQ_DEVICE void mma_m16n8k32(i32* c, const u32* a, const u32* b) {
  emulator::mma_m16n8k32(c, a, b, {is_signed<A>, is_signed<B>});
}
#endif

template <int Matrices>
GQ_DEVICE void ldmatrix(u32* fragment, const void* row) {
  static_assert(Matrices == 1 || Matrices == 2 || Matrices == 4);
  emulator::ldmatrix(fragment, row, Matrices, false);
}

GQ_DEVICE void ldmatrix_transposed(u32* fragment, const void* row) {
  emulator::ldmatrix(fragment, row, 4, true);
}

template <class A, class B>
GQ_DEVICE void mma_m8n8k16(i32* c, u32 a, u32 b) {
  emulator::mma_m8n8k16(c, a, b, {is_signed<A>, is_signed<B>});
}

template <class A, class B>
GQ_DEVICE i32 dp4a(u32 a, u32 b, i32 sum) {
  return sum + A(a) * B(b) + A(a >> 8) * B(b >> 8) + A(a >> 16) * B(b >> 16) +
         A(a >> 24) * B(b >> 24);
}

GQ_DEVICE i64 mul_wide(i32 a, i32 b) { return i64(a) * b; }

template <class T>
GQ_DEVICE u32 cvt_pack_sat(i32 high, i32 low, u32 upper) {
  constexpr i32 LEAST = is_signed<T> ? -128 : 0;
  constexpr i32 MOST = LEAST + 255;
  return upper << 16 | u8(min(max(high, LEAST), MOST)) << 8 | u8(min(max(low, LEAST), MOST));
}

GQ_DEVICE float half_to_float(u16 bits) {
  const u32 sign = u32(bits & 0x8000) << 16;
  const u32 magnitude = u32(bits & 0x7FFF) << 13;
  if ((bits & 0x7C00) == 0x7C00) return __uint_as_float(sign | 0x7F800000 | magnitude);
  return __uint_as_float(sign | magnitude) * 0x1p112f;
}

GQ_DEVICE u16 float_to_half(float value) {
  if (isnan(value)) return 0x7FFF;
  const u32 sign = __float_as_uint(value) >> 16 & 0x8000;
  const float magnitude = fabsf(value);
  if (magnitude >= 65520.0f) return sign | 0x7C00;
  if (magnitude < 0x1p-14f) return sign | u32(rintf(magnitude * 0x1p24f));
  const u32 bits = __float_as_uint(magnitude) - (112u << 23);
  return sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
}

template <class T>
GQ_DEVICE T shuffle(T value, int lane) {
  if constexpr (sizeof(T) == 4) {
    return __builtin_bit_cast(T, u32(emulator::shuffle(__builtin_bit_cast(u32, value), lane)));
  } else {
    return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(u64, value), lane));
  }
}

template <class T>
GQ_DEVICE T shuffle_xor(T value, int mask) {
  return shuffle(value,
                 (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) ^ mask);
}

GQ_DEVICE i32 atomic_add(i32* target, i32 value) {
  return emulator::atomic(emulator::Atomic::add, target, value);
}

GQ_DEVICE i32 atomic_max(i32* target, i32 value) {
  return emulator::atomic(emulator::Atomic::max, target, value);
}

template <class T>
GQ_DEVICE T load_coherent(const T* global) {
  emulator::require_global(global);
  return *global;
}

template <class T>
GQ_DEVICE T load_constant(const T* global) {
  emulator::require_constant(global, sizeof(T));
  return *global;
}

template <int Words>
GQ_DEVICE void store_if(bool wanted, void* global, const u32* words) {
  if (!wanted) return;
  if constexpr (Words == 4) {
    *static_cast<uint4*>(global) = make_uint4(words[0], words[1], words[2], words[3]);
  } else if constexpr (Words == 2) {
    *static_cast<uint2*>(global) = make_uint2(words[0], words[1]);
  } else {
    *static_cast<u32*>(global) = words[0];
  }
}

GQ_DEVICE void prefetch_l2(const void* global) { emulator::require_global(global); }

using emulator::wait_for_previous_launch;

GQ_DEVICE void allow_next_launch() {}

}  // namespace ptx
