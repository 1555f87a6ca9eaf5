// A convolution and the pointwise ones that follow it, as one kernel.
//
// A block owns some pixels and computes all their channels, layer by layer. Each layer leaves its
// results in shared memory as the next one's left operand, so nothing is computed twice.
#pragma once

#include "gemm.cuh"

// A layer's results: panels of Tile::ROWS x Tile::DEPTH, one for each step of the next layer.
template <class Tile>
GQ_DEVICE u8* panel_at(u8* panels, u32 step) {
  return panels + step * Tile::ROWS * Tile::DEPTH;
}

struct ChainEnd {
  static constexpr bool EXISTS = false;
};

template <class Tile, class Input, class Epilogue, class Next>
struct Link {
  static constexpr bool EXISTS = true;
  static constexpr int DEPTH = Tile::DEPTH, SLOT_BYTES = Tile::COLUMNS * DEPTH;
  using Sums = typename Tile::Sums;
  using Finisher = WarpEpilogue<Sums, Epilogue>;
  Weights weights;
  Epilogue epilogue;
  Divisor steps;
  i32 width;   // the columns to compute: whole tiles, which cover whole steps of the next layer
  i32 output;  // where its results start in shared memory
  Next next;

  GQ_DEVICE static u8* slot(u32 item) {
    return ptx::shared_memory() + item % Tile::STAGES * SLOT_BYTES;
  }

  // Weights stream through a ring, with no pause between tiles of columns. An item is one step of
  // one tile.
  GQ_DEVICE void feed(i32 item) const {
    i32 tile = item;
    const i32 step = steps.take(tile), left = tile * Tile::COLUMNS;
    if (left < width) {
      Loader<Weights, Tile::COLUMNS, DEPTH, Tile::THREADS, Epilogue::RUN>(weights, 0, left)
          .load(slot(item), step * DEPTH);
    }
    ptx::cp_async_commit();
  }

  // Called once the ring is free, before the previous layer's last epilogue.
  GQ_DEVICE void start() const {
#pragma unroll 1
    for (int item = 0; item < Tile::STAGES - 1; ++item) feed(item);
  }

  GQ_DEVICE Finisher finisher(i32 top, i32 left) const {
    return {epilogue, 0, top + Tile::top(), left + Tile::left()};
  }

  // Runs this layer and the later ones on `input`.
  GQ_DEVICE void run(i32 top, u8* input) const {
    i32 item = 0;
    each_tile(top, [&](i32 left, Sums& sums) {
      Finisher current = finisher(top, left);
      current.preload_elements();
      current.preload_columns();
#pragma unroll 1
      for (i32 step = 0; step < max(steps.value, 1); ++step, ++item) {
        ptx::cp_async_wait<Tile::STAGES - 2>();
        ptx::sync_block();
        feed(item + Tile::STAGES - 1);
        multiply(panel_at<Tile>(input, step), slot(item), sums);
      }
      return current;
    });
  }

  // compute(left, sums) makes one tile of columns and returns its finisher.
  template <class Compute>
  GQ_DEVICE void each_tile(i32 top, Compute compute) const {
    if constexpr (Next::EXISTS) {
#pragma unroll 1
      for (i32 left = 0; left < width; left += Tile::COLUMNS) {
        Sums sums;
        Finisher current = compute(left, sums);
        if (left + Tile::COLUMNS >= width) {
          ptx::sync_block();
          next.start();
        }
        pass_on(current, sums, top);
      }
      next.run(top, ptx::shared_memory() + output);
    } else {
#pragma unroll 1
      for (i32 left = 0; left < width; left += Tile::COLUMNS) {
        Sums sums;
        compute(left, sums).finish(sums);
      }
    }
  }

  GQ_DEVICE static void multiply(const u8* left, const u8* right, Sums& sums) {
#pragma unroll
    for (int turn = 0; turn < Tile::TURNS; ++turn) {
      typename Sums::Left a;
      typename Sums::Right b;
      a.template load_left<DEPTH>(left, Tile::top(), Tile::byte(turn));
      b.template load_right<DEPTH>(right, Tile::left(), Tile::byte(turn));
      sums.template multiply<Input, i8>(a, b);
    }
  }

  GQ_DEVICE void pass_on(Finisher& finisher, const Sums& sums, i32 top) const {
    finisher.finish(sums, [&](int row, u32 column, const typename Epilogue::Cursor& at,
                              const typename Epilogue::Results& results) {
      u8* panel = panel_at<Tile>(ptx::shared_memory() + output, column / DEPTH);
      results.passed().template write<Epilogue::RUN>(
          0, panel + swizzled<DEPTH>(row - top, column % DEPTH));
      epilogue.store(at, results);
    });
  }
};

// The first layer reads device memory, through the main loop of the lone product.
template <class Tile, class A, class First>
struct Chain {
  Upcoming upcoming;
  A a;
  First first;

  GQ_DEVICE void run() const {
    using Loop = MainLoop<Tile, A, Weights, First::Finisher::RUN>;
    const i32 top = upcoming.block() * Tile::ROWS, steps = first.steps.value;
    first.each_tile(top, [&](i32 left, typename Tile::Sums& sums) {
      const Loop loop{{a, 0, top}, {first.weights, 0, left}, ptx::shared_memory(), 0, steps};
      auto finisher = first.finisher(top, left);
      if (left > 0) ptx::sync_block();
      loop.preload();
      finisher.preload_columns();
      if (left == 0) await_inputs(upcoming);
      loop.start();
      finisher.preload_elements();
      loop.multiply(sums);
      return finisher;
    });
  }
};
