// Formulas that fold rows, in the order of `fold_rows`: element i joins lane i % 32, and the lanes
// then combine by halves.
//
// A generated formula makes its passes through a walker, which knows what this thread owns:
//   each(visit)     calls visit(slot, cursor) for each of its runs
//   counts(at, e)   whether element e of that run exists
//   fold(lanes)     combines the lanes of all threads, and leaves the result in every one
//   home            a cursor for operands that have one value a row; `leads` says who stores those
#pragma once

#include "launch.cuh"
#include "operands.cuh"
#include "reducers.cuh"

constexpr int FOLD_LANES = 32;

// The lanes of one fold that a thread owns.
template <class Reducer, class T, int N>
struct Lanes {
  T totals[N];

  GQ_DEVICE explicit Lanes(T identity) {
#pragma unroll
    for (int e = 0; e < N; ++e) totals[e] = identity;
  }

  GQ_DEVICE void take(int e, T value, bool counts = true) {
    totals[e] = counts ? Reducer::combine(totals[e], value) : totals[e];
  }

  GQ_DEVICE T by_halves() {
#pragma unroll
    for (int half = N / 2; half > 0; half /= 2) {
#pragma unroll
      for (int e = 0; e < N / 2; ++e) {
        if (e < half) take(e, totals[e + half]);
      }
    }
    return totals[0];
  }

  // The whole fold, where 32 / N neighbouring threads hold the 32 lanes.
  GQ_DEVICE T across_threads() {
    constexpr int THREADS = FOLD_LANES / N;
#pragma unroll
    for (int half = THREADS / 2; half > 0; half /= 2) {
#pragma unroll
      for (int e = 0; e < N; ++e) take(e, from_bits<T>(ptx::shuffle_xor(to_bits(totals[e]), half)));
    }
    // Only the first thread had its operands in order, which decides between 0 and -0.
    const int first = threadIdx.x % ptx::WARP_SIZE / THREADS * THREADS;
    return from_bits<T>(ptx::shuffle(to_bits(by_halves()), first));
  }
};

// 32 / RUN neighbouring threads share a row. With Slots > 0 the row has at most that many groups
// of 32 elements, and stays in registers. The first Whole groups are full, and so need no guards.
template <class Formula, int Slots, int Whole>
struct AlongRow {
  static constexpr int RUN = Formula::RUN, THREADS = FOLD_LANES / RUN, SLOTS = Slots;
  typename Formula::Cursor home;
  bool leads;

  GQ_DEVICE AlongRow(const Formula& formula, i32 row)
      : home(formula.cursor(0, row, threadIdx.x % THREADS * RUN)),
        leads(threadIdx.x % THREADS == 0) {}

  // A row's first cursor, moved on to one of its slots.
  template <class Cursor>
  GQ_DEVICE static Cursor at_slot(Cursor at, int slot) {
    at.ahead = slot * FOLD_LANES;
    if (slot < Whole) at.columns = Whole * FOLD_LANES;
    return at;
  }

  template <class Visit>
  GQ_DEVICE void each(Visit visit) const {
    if constexpr (Slots > 0) {
#pragma unroll
      for (int slot = 0; slot < Slots; ++slot) visit(slot, at_slot(home, slot));
    } else {
#pragma unroll 4
      for (auto at = home; at.column < at.columns; at.column += FOLD_LANES) visit(0, at);
    }
  }

  GQ_DEVICE bool counts(const typename Formula::Cursor& at, int e) const { return at.has(e); }

  template <class Reducer, class T>
  GQ_DEVICE void fold(Lanes<Reducer, T, RUN>& lanes) const {
    lanes = Lanes<Reducer, T, RUN>(lanes.across_threads());
  }
};

template <class Formula, int Threads, int Slots, int Whole>
struct Rows {
  Upcoming upcoming;
  Formula formula;

  GQ_DEVICE void run() const {
    using Walker = AlongRow<Formula, Slots, Whole>;
    const i32 row = upcoming.block() * (Threads / Walker::THREADS) + threadIdx.x / Walker::THREADS;
    await_inputs(upcoming);
    // A whole warp may leave, which spares the others a test at every store.
    if (Walker::THREADS == ptx::WARP_SIZE && row >= formula.rows) return;
    const Walker walker(formula, row);
    formula.run(walker);
  }
};

// A whole block shares a long row, as Segments stretches of Slots groups. Every fold but a float
// sum or product may be bracketed freely, so each lane's stretches can be joined afterwards.
template <class Formula, int Slots, int Segments>
struct InSegments : AlongRow<Formula, Slots, 0> {
  using Stretch = AlongRow<Formula, Slots, 0>;
  static constexpr int RUN = Formula::RUN;

  GQ_DEVICE InSegments(const Formula& formula, i32 row) : Stretch(formula, row) {
    this->home.column += threadIdx.x / Stretch::THREADS * Slots * FOLD_LANES;
    this->leads = threadIdx.x == 0;
  }

  template <class Reducer, class T>
  GQ_DEVICE void fold(Lanes<Reducer, T, RUN>& lanes) const {
    T* partial = reinterpret_cast<T*>(ptx::shared_memory());
#pragma unroll
    for (int e = 0; e < RUN; ++e) partial[threadIdx.x * RUN + e] = lanes.totals[e];
    ptx::sync_block();
    const T* own = partial + threadIdx.x % ptx::WARP_SIZE;
    Lanes<Reducer, T, 1> lane(own[0]);
#pragma unroll 8
    for (int segment = 1; segment < Segments; ++segment) lane.take(0, own[segment * FOLD_LANES]);
    ptx::sync_block();
    lanes = Lanes<Reducer, T, RUN>(lane.across_threads());
  }
};

template <class Formula, int Slots, int Segments>
struct LongRows {
  Upcoming upcoming;
  Formula formula;

  GQ_DEVICE void run() const {
    const InSegments<Formula, Slots, Segments> walker(formula, upcoming.block());
    await_inputs(upcoming);
    formula.run(walker);
  }
};

// The formula's space is transposed: it folds down the rows, and a run spans RUN separate folds.
// A block is Across runs wide and Slices rows tall. Floats need Slices to be the 32 lanes.
template <class Formula, int Across, int Slices>
struct DownColumns {
  static constexpr int RUN = Formula::RUN, SLOTS = 0, WIDTH = Across * RUN;
  typename Formula::Cursor home;
  i32 length;
  bool leads;

  template <class Visit>
  GQ_DEVICE void each(Visit visit) const {
    auto at = home;
#pragma unroll 8
    for (i32 row = threadIdx.x / Across; row < length; row += Slices) {
      at.at[Formula::RANK - 1] = row;
      visit(0, at);
    }
  }

  GQ_DEVICE bool counts(const typename Formula::Cursor&, int) const { return true; }

  template <class Reducer, class T>
  GQ_DEVICE void fold(Lanes<Reducer, T, RUN>& lanes) const {
    constexpr int COUNT = Slices < FOLD_LANES ? Slices : FOLD_LANES;
    T* partial = reinterpret_cast<T*>(ptx::shared_memory());
#pragma unroll
    for (int e = 0; e < RUN; ++e) partial[threadIdx.x * RUN + e] = lanes.totals[e];
    ptx::sync_block();
    if (threadIdx.x < WIDTH) {
      Lanes<Reducer, T, COUNT> column{T()};
#pragma unroll
      for (int slice = 0; slice < Slices; ++slice) {
        const T value = partial[slice * WIDTH + threadIdx.x];
        if (slice < COUNT) {
          column.totals[slice] = value;
        } else {
          column.take(slice % COUNT, value);
        }
      }
      partial[threadIdx.x] = column.by_halves();
    }
    ptx::sync_block();
#pragma unroll
    for (int e = 0; e < RUN; ++e) lanes.totals[e] = partial[threadIdx.x % Across * RUN + e];
    ptx::sync_block();
  }
};

template <class Formula, int Across, int Slices>
struct AcrossRows {
  Upcoming upcoming;
  Formula formula;
  Divisor blocks_across;

  GQ_DEVICE void run() const {
    i32 batch = upcoming.block();
    const i32 run = blocks_across.take(batch) * Across + threadIdx.x % Across;
    const DownColumns<Formula, Across, Slices> walker{formula.cursor(batch, 0, run * Formula::RUN),
                                                      formula.rows, threadIdx.x < Across};
    await_inputs(upcoming);
    formula.run(walker);
  }
};
