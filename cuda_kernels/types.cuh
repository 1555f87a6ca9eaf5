// Fixed-width integers. NVRTC has no system headers, so no kernel includes any.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

template <class T>
constexpr bool is_signed = T(-1) < T(0);

#define GQ_DEVICE __device__ __forceinline__
