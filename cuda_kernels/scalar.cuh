// The scalar primitives whose definition differs from the C++ operator's.
#pragma once

#include "ptx.cuh"

template <bool Condition, class IfTrue, class IfFalse>
struct Choice {
  using Type = IfTrue;
};

template <class IfTrue, class IfFalse>
struct Choice<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};

template <bool Condition, class IfTrue, class IfFalse>
using Either = typename Choice<Condition, IfTrue, IfFalse>::Type;

template <class T>
constexpr bool is_float = T(0.5) == 0.5;

// The unsigned type in which arithmetic on T wraps, and which holds its bits.
template <class T>
using Bits = Either<sizeof(T) == 8, u64, u32>;

template <class T>
GQ_DEVICE Bits<T> to_bits(T value) {
  if constexpr (!is_float<T>) {
    return Bits<T>(value);
  } else if constexpr (sizeof(T) == 4) {
    return __float_as_uint(value);
  } else {
    return __double_as_longlong(value);
  }
}

template <class T>
GQ_DEVICE T from_bits(Bits<T> bits) {
  if constexpr (!is_float<T>) {
    return sizeof(T) == 1 ? T(u8(bits)) : T(bits);
  } else if constexpr (sizeof(T) == 4) {
    return __uint_as_float(bits);
  } else {
    return __longlong_as_double(bits);
  }
}

namespace scalar {

template <class T>
using Wrapping = Either<is_float<T>, T, Bits<T>>;

template <class T>
GQ_DEVICE T add(T a, T b) {
  return T(Wrapping<T>(a) + Wrapping<T>(b));
}

template <class T>
GQ_DEVICE T subtract(T a, T b) {
  return T(Wrapping<T>(a) - Wrapping<T>(b));
}

template <class T>
GQ_DEVICE T multiply(T a, T b) {
  return T(Wrapping<T>(a) * Wrapping<T>(b));
}

template <class T>
GQ_DEVICE T negative(T a) {
  return T(-Wrapping<T>(a));
}

template <class T>
GQ_DEVICE T divide(T a, T b) {
  if constexpr (!is_float<T>) {
    if (b == 0) return 0;
    if (is_signed<T> && b == T(-1)) return negative(a);
  }
  return a / b;
}

template <class T>
GQ_DEVICE T maximum(T a, T b) {
  return a < b ? b : a;
}

template <class T>
GQ_DEVICE T minimum(T a, T b) {
  return b < a ? b : a;
}

template <class T>
GQ_DEVICE T magnitude(T a) {
  return is_signed<T> ? maximum(a, negative(a)) : a;
}

template <class T>
GQ_DEVICE T left_shift(T a, T count) {
  if constexpr (sizeof(T) == 4) return __funnelshift_lc(0, a, count);  // it clamps by itself
  return Bits<T>(count) < 8 * sizeof(T) ? T(Bits<T>(a) << count) : T(0);
}

template <class T>
GQ_DEVICE T right_shift(T a, T count) {
  constexpr Bits<T> LAST = 8 * sizeof(T) - 1;
  if constexpr (is_signed<T>) {
    return a >> minimum(Bits<T>(count), LAST);
  } else {
    return count <= LAST ? T(a >> count) : T(0);
  }
}

// Float to integer: truncates and saturates, and NaN becomes 0.
template <class T, class Float>
GQ_DEVICE T truncate(Float x) {
  constexpr T HIGHEST = T(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
  constexpr T LOWEST = T(~HIGHEST);
  if constexpr (sizeof(Float) == 4 && HIGHEST <= 0x7FFFFFFF) {
    return T(maximum<i32>(minimum<i32>(__float2int_rz(x), HIGHEST), LOWEST));
  } else {
    return x != x ? T(0) : x >= Float(HIGHEST) ? HIGHEST : x <= Float(LOWEST) ? LOWEST : T(x);
  }
}

GQ_DEVICE i64 mul_add(i64 sum, i32 x, i32 multiplier) {
  return add(sum, ptx::mul_wide(x, multiplier));
}

}  // namespace scalar
