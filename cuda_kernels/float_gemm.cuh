// A tiled float32 product, for the layers that stay in float.
#pragma once

#include "launch.cuh"
#include "sources.cuh"

constexpr int FLOAT_THREADS = 256, FLOAT_DEPTH = 16;

// Carries Rows x FLOAT_DEPTH values of a source through registers into shared memory, where they
// lie depth-major so that a thread reads four rows at once.
template <class Source, int Rows>
struct FloatPanel {
  static constexpr int PITCH = Rows + 4, FLOATS = FLOAT_DEPTH * PITCH, PASSES = Rows / 64;
  typename Source::Row rows[PASSES];
  float held[PASSES][4];

  GQ_DEVICE FloatPanel(const Source& source, i32 batch, i32 first) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) rows[pass] = source.row(batch, first + row(pass));
  }

  GQ_DEVICE static int row(int pass) { return pass * 64 + threadIdx.x / 4; }

  GQ_DEVICE void fetch(const Source& source, i32 k) {
#pragma unroll
    for (int i = 0; i < 4; i += Source::WIDTH) {
      const auto depth = source.depth(k + threadIdx.x % 4 * 4 + i);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const auto values = source.locate(rows[pass], depth).template read<Source::WIDTH>();
#pragma unroll
        for (int e = 0; e < Source::WIDTH; ++e) held[pass][i + e] = values[e];
      }
    }
  }

  // The depth is stored in an order that spreads these writes over the banks.
  GQ_DEVICE void deposit(float* panel) const {
#pragma unroll
    for (int i = 0; i < PASSES * 4; ++i) {
      const int level = threadIdx.x % 4 * 2 + i % 2 + i % 4 / 2 * 8;
      panel[level * PITCH + row(i / 4)] = held[i / 4][i % 4];
    }
  }

  // Four adjacent rows in each group of 64.
  GQ_DEVICE static Run<float, 4 * PASSES> read(const float* panel, int level, int first) {
    Run<float, 4 * PASSES> values;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      values.template read<4>(4 * pass, panel + level * PITCH + pass * 64 + first);
    }
    return values;
  }
};

template <class A, class B, class Epilogue, int Rows, int Columns>
struct FloatGemm {
  using Left = FloatPanel<A, Rows>;
  using Right = FloatPanel<B, Columns>;
  static constexpr int TALL = Rows / 16, WIDE = Columns / 16;
  Upcoming upcoming;
  A a;
  B b;
  Epilogue epilogue;
  Divisor tiles_down, tiles_across;

  GQ_DEVICE void run() const {
    i32 batch = upcoming.block();
    const i32 left = tiles_across.take(batch) * Columns, top = tiles_down.take(batch) * Rows;
    const int y = threadIdx.x / 16 * 4, x = threadIdx.x % 16 * 4;
    Left from_a(a, batch, top);
    Right from_b(b, batch, left);
    await_inputs(upcoming);

    float sums[TALL][WIDE] = {};
    from_a.fetch(a, 0);
    from_b.fetch(b, 0);
    for (i32 k = 0; k < a.length; k += FLOAT_DEPTH) {
      float* stage = reinterpret_cast<float*>(ptx::shared_memory()) +
                     k / FLOAT_DEPTH % 2 * (Left::FLOATS + Right::FLOATS);
      from_a.deposit(stage);
      from_b.deposit(stage + Left::FLOATS);
      ptx::sync_block();
      from_a.fetch(a, k + FLOAT_DEPTH);
      from_b.fetch(b, k + FLOAT_DEPTH);
      multiply(stage, y, x, sums);
    }

#pragma unroll
    for (int i = 0; i < TALL; ++i) {
#pragma unroll
      for (int j = 0; j < WIDE; j += 4) {
        const i32 row = top + i / 4 * 64 + y + i % 4;
        finish_run(epilogue, epilogue.cursor(batch, row, left + j * 16 + x), sums[i] + j);
      }
    }
  }

  GQ_DEVICE static void multiply(const float* stage, int y, int x, float (&sums)[TALL][WIDE]) {
#pragma unroll
    for (int level = 0; level < FLOAT_DEPTH; ++level) {
      const auto down = Left::read(stage, level, y);
      const auto across = Right::read(stage + Left::FLOATS, level, x);
#pragma unroll
      for (int i = 0; i < TALL; ++i) {
#pragma unroll
        for (int j = 0; j < WIDE; ++j) sums[i][j] = fmaf(down[i], across[j], sums[i][j]);
      }
    }
  }
};
