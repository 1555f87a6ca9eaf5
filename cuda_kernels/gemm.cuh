// The tensor-core product behind conv2d, dense and batch_matmul: loaders, main loop and epilogue.
#pragma once

#include "launch.cuh"
#include "loaders.cuh"

// A block computes Rows x Columns, Depth at a time, from a ring of Stages. Each warp takes
// WarpRows x WarpColumns of it, and one of Slices shares of every stage's depth.
template <int Rows, int Columns, int Depth, int WarpRows, int WarpColumns, int Slices, int Stages>
struct Tile {
  static constexpr int ROWS = Rows, COLUMNS = Columns, DEPTH = Depth;
  static constexpr int SLICES = Slices, STAGES = Stages, STAGE_BYTES = (Rows + Columns) * Depth;
  static constexpr int WARPS_ACROSS = Columns / WarpColumns, WARPS_DOWN = Rows / WarpRows;
  static constexpr int SLICE_THREADS = WARPS_ACROSS * WARPS_DOWN * ptx::WARP_SIZE;
  static constexpr int THREADS = SLICE_THREADS * Slices, TURNS = Depth / Slices / MMA_DEPTH;
  static_assert(TURNS % 2 == 0 && Stages >= 2, "fragments and stages are double-buffered");
  using Sums = WarpSums<WarpRows, WarpColumns>;

  GQ_DEVICE static int warp() { return threadIdx.x % SLICE_THREADS / ptx::WARP_SIZE; }
  GQ_DEVICE static int top() { return warp() / WARPS_ACROSS * WarpRows; }
  GQ_DEVICE static int left() { return warp() % WARPS_ACROSS * WarpColumns; }
  GQ_DEVICE static int slice() { return Slices > 1 ? threadIdx.x / SLICE_THREADS : 0; }
  GQ_DEVICE static int byte(int turn) { return (slice() * TURNS + turn) * MMA_DEPTH; }
};

// Multiplies steps `first` to `end` of two sources. Call `preload`, `start` and `multiply` in turn.
template <class Tile, class A, class B, int Order>
struct MainLoop {
  static constexpr int DEPTH = Tile::DEPTH, STAGES = Tile::STAGES, LEFT_BYTES = Tile::ROWS * DEPTH;
  // Loads through registers are long; one copy of their code is enough.
  static constexpr int UNROLL = A::WIDTH >= 4 && B::WIDTH >= 4 ? STAGES : 1;
  using Sums = typename Tile::Sums;
  Loader<A, Tile::ROWS, DEPTH, Tile::THREADS, 2> left;
  Loader<B, Tile::COLUMNS, DEPTH, Tile::THREADS, Order> right;
  u8* ring;
  i32 first, end;

  // Starts on the weights, which need not wait for the previous launch.
  GQ_DEVICE void preload() const {
#pragma unroll UNROLL
    for (int i = 0; i < STAGES * B::CONSTANT; ++i) {
      if (first + i < end)
        right.load(ring + i * Tile::STAGE_BYTES + LEFT_BYTES, (first + i) * DEPTH);
    }
  }

  GQ_DEVICE void start() const {
#pragma unroll UNROLL
    for (int i = 0; i < STAGES; ++i) fill<!B::CONSTANT>(ring + i * Tile::STAGE_BYTES, first + i);
  }

  // Fragments are loaded one turn ahead, even across stages. So a stage is free as its last turn
  // begins, and one barrier both releases it and admits the next.
  GQ_DEVICE void multiply(Sums& sums) const {
    typename Sums::Left a[2];
    typename Sums::Right b[2];
    u32 offset = 0;
    const auto load_fragments = [&](int turn) {
      a[turn % 2].template load_left<DEPTH>(ring + offset, Tile::top(), Tile::byte(turn));
      b[turn % 2].template load_right<DEPTH>(ring + offset + LEFT_BYTES, Tile::left(),
                                             Tile::byte(turn));
    };
    const auto take_turn = [&](int turn) {
      sums.template multiply<typename A::Element, typename B::Element>(a[turn % 2], b[turn % 2]);
    };
    const auto all_but_last_turn = [&] {
#pragma unroll
      for (int turn = 0; turn < Tile::TURNS - 1; ++turn) {
        load_fragments(turn + 1);
        take_turn(turn);
      }
    };

    ptx::cp_async_wait<STAGES - 1>();
    ptx::sync_block();
    load_fragments(0);
#pragma unroll 1
    for (i32 step = first; step < end - 1; ++step) {
      all_but_last_turn();
      ptx::cp_async_wait<STAGES - 2>();
      ptx::sync_block();
      u8* released = ring + offset;
      offset = offset == (STAGES - 1) * Tile::STAGE_BYTES ? 0 : offset + Tile::STAGE_BYTES;
      load_fragments(0);
      take_turn(Tile::TURNS - 1);
      fill<true>(released, step + STAGES);
    }
    all_but_last_turn();
    take_turn(Tile::TURNS - 1);
  }

 private:
  template <bool WithRight>
  GQ_DEVICE void fill(u8* stage, i32 step) const {
    if (step < end) {
      left.load(stage, step * DEPTH);
      if (WithRight) right.load(stage + LEFT_BYTES, step * DEPTH);
    }
    ptx::cp_async_commit();
  }
};

// Adds the sums of every slice to those of the first.
template <class Tile>
GQ_DEVICE void join_slices(typename Tile::Sums& sums) {
  constexpr int THREADS = Tile::SLICE_THREADS, PIECES = Tile::Sums::QUADS * THREADS;
  int4* pieces = reinterpret_cast<int4*>(ptx::shared_memory()) + threadIdx.x % THREADS;
  ptx::sync_block();
  if (Tile::slice() > 0) sums.save(pieces + (Tile::slice() - 1) * PIECES, THREADS);
  ptx::sync_block();
  if (Tile::slice() > 0) return;
#pragma unroll
  for (int i = 0; i < Tile::SLICES - 1; ++i) sums.template add<false>(pieces + i * PIECES, THREADS);
}

// Split-K: the blocks along the grid's y share one tile, and the last to arrive finishes it.
struct Split {
  int4* partial;
  i32* arrivals;  // one for each tile, zero between launches

  // Returns whether this block now holds the whole sums.
  template <class Tile>
  GQ_DEVICE bool join(typename Tile::Sums& sums) const {
    constexpr int THREADS = Tile::SLICE_THREADS, PIECES = Tile::Sums::QUADS * THREADS;
    constexpr int AT_ONCE = Tile::Sums::QUADS <= 4 ? 4 : 1;
    int4* pieces = partial + blockIdx.x * gridDim.y * PIECES + threadIdx.x;
    i32* earlier = reinterpret_cast<i32*>(ptx::shared_memory());
    if (Tile::slice() == 0) sums.save(pieces + blockIdx.y * PIECES, THREADS);
    ptx::fence_device();
    ptx::sync_block();
    if (threadIdx.x == 0) {
      *earlier = ptx::atomic_add(arrivals + blockIdx.x, 1);
      ptx::fence_device();
    }
    ptx::sync_block();
    if (*earlier != gridDim.y - 1 || Tile::slice() > 0) return false;
    if (threadIdx.x == 0) ptx::atomic_add(arrivals + blockIdx.x, -i32(gridDim.y));
#pragma unroll AT_ONCE
    for (u32 i = 0; i < gridDim.y - 1; ++i) {
      sums.template add<true>(pieces + (i + (i >= blockIdx.y)) * PIECES, THREADS);
    }
    return true;
  }
};

// Neighbouring blocks share rows of A, so activations cross from DRAM once.
template <class Tile, class A, class B, class Epilogue, bool Splits>
struct Gemm {
  Upcoming upcoming;
  A a;
  B b;
  Epilogue epilogue;
  Divisor tiles_down, tiles_across;
  Split split;
  i32 steps;  // of each block

  GQ_DEVICE void run() const {
    i32 batch = upcoming.block();
    const i32 left = tiles_across.take(batch) * Tile::COLUMNS;
    const i32 top = tiles_down.take(batch) * Tile::ROWS;
    const i32 first = Splits ? blockIdx.y * steps : 0;
    const i32 end = min(first + steps, (a.length + Tile::DEPTH - 1) / Tile::DEPTH);
    const MainLoop<Tile, A, B, Epilogue::RUN> loop{
        {a, batch, top}, {b, batch, left}, ptx::shared_memory(), first, end};
    WarpEpilogue<typename Tile::Sums, Epilogue> finisher(epilogue, batch, top + Tile::top(),
                                                         left + Tile::left());
    loop.preload();
    if (Tile::slice() == 0) finisher.preload_columns();
    await_inputs(upcoming);
    loop.start();
    if (Tile::slice() == 0) finisher.preload_elements();

    typename Tile::Sums sums;
    loop.multiply(sums);
    if constexpr (Tile::SLICES > 1) join_slices<Tile>(sums);
    if (Splits ? split.join<Tile>(sums) : Tile::slice() == 0) finisher.finish(sums);
  }
};
