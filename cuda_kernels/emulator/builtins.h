// The part of CUDA C++ that gq's kernels use, for g++. It precedes every kernel built for the host.
#pragma once

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))

#include "interface.h"

#define threadIdx (emulator::thread_index())
#define blockIdx (emulator::block_index())
#define blockDim (emulator::block_shape())
#define gridDim (emulator::grid_shape())

#define GQ_VECTORS(NAME, T)                                     \
  struct alignas(2 * sizeof(T)) NAME##2 { T x, y; };            \
  struct alignas(4 * sizeof(T)) NAME##4 { T x, y, z, w; };      \
  GQ_DEVICE NAME##2 make_##NAME##2(T x, T y) { return {x, y}; } \
  GQ_DEVICE NAME##4 make_##NAME##4(T x, T y, T z, T w) { return {x, y, z, w}; }
GQ_VECTORS(int, i32)
GQ_VECTORS(uint, u32)
GQ_VECTORS(float, float)
#undef GQ_VECTORS

struct alignas(16) longlong2 {
  i64 x, y;
};

// ---- Integers

#define GQ_MIN_MAX(T)                                 \
  GQ_DEVICE T min(T a, T b) { return a < b ? a : b; } \
  GQ_DEVICE T max(T a, T b) { return a > b ? a : b; }
GQ_MIN_MAX(i32)
GQ_MIN_MAX(u32)
GQ_MIN_MAX(i64)
GQ_MIN_MAX(u64)
#undef GQ_MIN_MAX

GQ_DEVICE i32 abs(i32 x) { return x < 0 ? -x : x; }
GQ_DEVICE i64 abs(i64 x) { return x < 0 ? -x : x; }
GQ_DEVICE u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
GQ_DEVICE i32 __mulhi(i32 a, i32 b) { return i64(a) * b >> 32; }
GQ_DEVICE u64 __umul64hi(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }
GQ_DEVICE i32 __popc(u32 x) { return __builtin_popcount(x); }
GQ_DEVICE i32 __clz(i32 x) { return x ? __builtin_clz(x) : 32; }
GQ_DEVICE i32 __ffs(i32 x) { return __builtin_ffs(x); }

GQ_DEVICE u32 __funnelshift_lc(u32 low, u32 high, u32 shift) {
  return (u64(high) << 32 | low) << (shift < 32 ? shift : 32) >> 32;
}

GQ_DEVICE u32 __funnelshift_r(u32 low, u32 high, u32 shift) {
  return (u64(high) << 32 | low) >> (shift & 31);
}

GQ_DEVICE u32 __byte_perm(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32(u8(bytes >> 8 * (selector >> 4 * i & 7))) << 8 * i;
  return result;
}

template <class T>
GQ_DEVICE u32 bytewise_max(u32 a, u32 b) {
  u32 result = 0;
  for (int bit = 0; bit < 32; bit += 8) result |= u32(u8(max(T(a >> bit), T(b >> bit)))) << bit;
  return result;
}

template <class T>
GQ_DEVICE u32 halfwise_max(u32 a, u32 b) {
  return u32(u16(max(T(a >> 16), T(b >> 16)))) << 16 | u16(max(T(a), T(b)));
}

GQ_DEVICE u32 __vmaxs2(u32 a, u32 b) { return halfwise_max<i16>(a, b); }
GQ_DEVICE u32 __vmaxu2(u32 a, u32 b) { return halfwise_max<u16>(a, b); }
GQ_DEVICE u32 __vmaxs4(u32 a, u32 b) { return bytewise_max<i8>(a, b); }
GQ_DEVICE u32 __vmaxu4(u32 a, u32 b) { return bytewise_max<u8>(a, b); }

// ---- Floats

GQ_DEVICE i32 __float_as_int(float x) { return __builtin_bit_cast(i32, x); }
GQ_DEVICE u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
GQ_DEVICE float __int_as_float(i32 x) { return __builtin_bit_cast(float, x); }
GQ_DEVICE float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }

GQ_DEVICE bool isnan(float x) { return x != x; }
GQ_DEVICE bool isinf(float x) { return __builtin_isinf(x); }
GQ_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
GQ_DEVICE float sqrtf(float x) { return __builtin_sqrtf(x); }
GQ_DEVICE float rintf(float x) { return __builtin_rintf(x); }
GQ_DEVICE float floorf(float x) { return __builtin_floorf(x); }
GQ_DEVICE float ceilf(float x) { return __builtin_ceilf(x); }
GQ_DEVICE float truncf(float x) { return __builtin_truncf(x); }
GQ_DEVICE float copysignf(float x, float sign) { return __builtin_copysignf(x, sign); }
GQ_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
GQ_DEVICE float __fadd_rn(float a, float b) { return a + b; }
GQ_DEVICE float __fsub_rn(float a, float b) { return a - b; }
GQ_DEVICE float __fmul_rn(float a, float b) { return a * b; }
GQ_DEVICE float __fdiv_rn(float a, float b) { return a / b; }
GQ_DEVICE float __fsqrt_rn(float x) { return sqrtf(x); }
GQ_DEVICE float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
GQ_DEVICE float __int2float_rn(i32 x) { return x; }

GQ_DEVICE i64 __double_as_longlong(double x) { return __builtin_bit_cast(i64, x); }
GQ_DEVICE double __longlong_as_double(i64 x) { return __builtin_bit_cast(double, x); }
GQ_DEVICE double fabs(double x) { return __builtin_fabs(x); }
GQ_DEVICE double sqrt(double x) { return __builtin_sqrt(x); }
GQ_DEVICE double rint(double x) { return __builtin_rint(x); }
GQ_DEVICE double floor(double x) { return __builtin_floor(x); }
GQ_DEVICE double ceil(double x) { return __builtin_ceil(x); }

// On the GPU a NaN loses to a number, and -0 is less than +0.
GQ_DEVICE float fmaxf(float a, float b) {
  if (a == b) return __int_as_float(__float_as_int(a) & __float_as_int(b));
  return a > b || isnan(b) ? a : b;
}

GQ_DEVICE float fminf(float a, float b) {
  if (a == b) return __int_as_float(__float_as_int(a) | __float_as_int(b));
  return a < b || isnan(b) ? a : b;
}

// The GPU's conversions saturate, and turn NaN into 0.
GQ_DEVICE i32 __float2int_rz(float x) {
  if (x >= 0x1p31f) return 0x7FFFFFFF;
  if (x <= -0x1p31f) return -0x7FFFFFFF - 1;
  return isnan(x) ? 0 : i32(x);
}

GQ_DEVICE i32 __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
GQ_DEVICE i32 __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
