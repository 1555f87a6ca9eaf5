// The product that takes any shape, with no tensor cores and no shared memory.
#pragma once

#include "launch.cuh"
#include "sources.cuh"

// Sharers neighbouring threads (1 or a warp) compute one output, by dp4a or by float32 FMA.
template <class A, class B, class Epilogue, int Threads, int Sharers>
struct PlainProduct {
  static constexpr bool FLOAT = is_float<typename A::Element>;
  using Total = Either<FLOAT, float, i32>;
  Upcoming upcoming;
  A a;
  B b;
  Epilogue epilogue;
  Divisor rows, columns;
  i32 outputs;

  GQ_DEVICE void run() const {
    const u32 output = blockIdx.x * (Threads / Sharers) + threadIdx.x / Sharers;
    i32 batch = min(output, u32(outputs - 1));
    const i32 column = columns.take(batch), row = rows.take(batch);
    await_inputs(upcoming);
    Total total = dot(a.row(batch, row), b.row(batch, column));
#pragma unroll
    for (int half = Sharers / 2; half > 0; half /= 2) {
      total = scalar::add(total, ptx::shuffle_xor(total, half));
    }
    if (output < outputs && threadIdx.x % Sharers == 0) {
      finish_run(epilogue, epilogue.cursor(batch, row, column), &total);
    }
  }

  GQ_DEVICE Total dot(const typename A::Row& left, const typename B::Row& right) const {
    constexpr int STEP = FLOAT ? 1 : 4;
    Total total = 0;
#pragma unroll 4
    for (i32 k = threadIdx.x % Sharers * STEP; k < a.length; k += Sharers * STEP) {
      if constexpr (FLOAT) {
        total = fmaf(a.locate(left, a.depth(k)).template read<1>()[0],
                     b.locate(right, b.depth(k)).template read<1>()[0], total);
      } else {
        total = ptx::dp4a<typename A::Element, typename B::Element>(read_word(a, left, k),
                                                                    read_word(b, right, k), total);
      }
    }
    return total;
  }
};
