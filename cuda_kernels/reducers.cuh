// The ways to combine values. The running total is always the left operand.
#pragma once

#include "scalar.cuh"

#define GQ_REDUCER(NAME, FUNCTION)             \
  struct NAME {                                \
    template <class T>                         \
    GQ_DEVICE static T combine(T total, T x) { \
      return FUNCTION(total, x);               \
    }                                          \
  };
GQ_REDUCER(Sum, scalar::add)
GQ_REDUCER(Prod, scalar::multiply)
GQ_REDUCER(Max, scalar::maximum)
GQ_REDUCER(Min, scalar::minimum)
GQ_REDUCER(MaxOfMagnitudes, fmaxf)  // one instruction, and the same as Max when no value is -0
#undef GQ_REDUCER
