// Swizzled panels of 8-bit rows in shared memory, and a warp's tensor-core product of two of them.
#pragma once

#include "operands.cuh"

constexpr int MMA_DEPTH = 32;

GQ_DEVICE int lane_index() { return threadIdx.x % ptx::WARP_SIZE; }

// The place of a byte in a panel whose rows are Pitch bytes: 32, 64 or a multiple of 128.
// The same 16 bytes of any 8 adjacent rows fall in different banks.
template <int Pitch>
GQ_DEVICE u32 swizzled(u32 row, u32 byte) {
  constexpr u32 ROWS_A_LINE = Pitch < 128 ? 128 / Pitch : 1;
  return row * Pitch + (byte ^ row % 8 / ROWS_A_LINE * 16);
}

// The output column that row `n` of the right-hand panel holds. The tensor core gives a thread two
// adjacent columns in every eight; this order turns those into a run of N, with no shuffle.
template <int N>
GQ_DEVICE u32 column_of(u32 n) {
  return n / (4 * N) * (4 * N) + n % 8 / 2 * N + n % (4 * N) / 8 * 2 + n % 2;
}

// The inverse of `column_of`.
template <int N>
GQ_DEVICE u32 panel_row_of(u32 column) {
  return column / (4 * N) * (4 * N) + column % N / 2 * 8 + column % (4 * N) / N * 2 + column % 2;
}

// Count x 16 rows of a panel at one step of depth, as the tensor core takes them.
template <int Count>
struct Fragments {
  u32 words[Count][4];

  template <int Pitch>
  GQ_DEVICE void load_left(const u8* panel, int first_row, int byte) {
    load<Pitch>(panel, first_row + lane_index() % 16, byte + lane_index() / 16 * 16);
  }

  template <int Pitch>
  GQ_DEVICE void load_right(const u8* panel, int first_row, int byte) {
    const int lane = lane_index();
    load<Pitch>(panel, first_row + lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16);
  }

  template <int Pitch>
  GQ_DEVICE void load(const u8* panel, int row, int byte) {
    const u8* first = panel + swizzled<Pitch>(row, byte);
#pragma unroll
    for (int i = 0; i < Count; ++i) ptx::ldmatrix<4>(words[i], first + i * 16 * Pitch);
  }
};

// A warp's Rows x Columns sums. A thread has every eighth row, and runs of columns in each.
template <int Rows, int Columns>
struct WarpSums {
  static constexpr int ROWS = Rows, COLUMNS = Columns, OWN_ROWS = Rows / 8;
  static constexpr int QUADS = Rows * Columns / 128;
  using Left = Fragments<Rows / 16>;
  using Right = Fragments<Columns / 16>;
  i32 quads[QUADS][4] = {};

  template <class A, class B>
  GQ_DEVICE void multiply(const Left& left, const Right& right) {
#pragma unroll
    for (int index = 0; index < QUADS; ++index) {
      const int i = index / (Columns / 8), j = index % (Columns / 8);
      ptx::mma_m16n8k32<A, B>(quads[index], left.words[i], right.words[j / 2] + j % 2 * 2);
    }
  }

  GQ_DEVICE static int row(int i) { return i * 8 + lane_index() / 4; }

  template <int N>
  GQ_DEVICE static int column(int run) {
    return (run * 4 + lane_index() % 4) * N;
  }

  // The sums at row(i) from column<N>(run) on.
  template <int N>
  GQ_DEVICE void gather(int i, int run, i32 (&sums)[N]) const {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      sums[e] = quads[i / 2 * (Columns / 8) + (run * N + e) / 2][i % 2 * 2 + e % 2];
    }
  }

  // Partial sums travel as 16-byte pieces, `stride` pieces apart.
  GQ_DEVICE void save(int4* pieces, int stride) const {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      pieces[i * stride] = make_int4(quads[i][0], quads[i][1], quads[i][2], quads[i][3]);
    }
  }

  template <bool FromOtherBlock>
  GQ_DEVICE void add(const int4* pieces, int stride) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      const int4 piece =
          FromOtherBlock ? ptx::load_coherent(pieces + i * stride) : pieces[i * stride];
      quads[i][0] += piece.x, quads[i][1] += piece.y, quads[i][2] += piece.z,
          quads[i][3] += piece.w;
    }
  }
};

// Kernels that work on patches of an image number a tile's rows in their own way. They give a
// `Place`, which turns such a number into a row of the tensor, or into NOWHERE.
constexpr i32 NOWHERE = 0x7FFFFFFF;

struct SamePlace {
  GQ_DEVICE i32 operator()(i32 row) const { return row; }
};

// The bytes of registers that a thread's sums and an epilogue's early loads may take together.
constexpr u32 USUAL_BUDGET = 400;

// Runs an epilogue over a warp's sums. Its operands can be loaded ahead, where registers allow,
// so that they arrive while the product is computed.
template <class Sums, class Epilogue, u32 Budget = USUAL_BUDGET, class Place = SamePlace>
struct WarpEpilogue {
  static constexpr int RUN = Epilogue::RUN, RUNS = Sums::COLUMNS / (4 * RUN);
  using Cursor = typename Epilogue::Cursor;
  using Results = typename Epilogue::Results;
  const Epilogue* epilogue;
  i32 batch, top, left;
  Place place;
  typename Epilogue::Columns columns[RUNS];
  typename Epilogue::Elements elements[RUNS][Sums::OWN_ROWS];

  static constexpr u32 HELD = sizeof(Sums) + sizeof(elements);
  static constexpr bool EARLY_ELEMENTS = HELD <= Budget;
  static constexpr bool EARLY_COLUMNS =
      Epilogue::COLUMNS_ARE_CONSTANT && HELD + sizeof(columns) <= Budget;

  GQ_DEVICE WarpEpilogue(const Epilogue& epilogue, i32 batch, i32 top, i32 left, Place place = {})
      : epilogue(&epilogue), batch(batch), top(top), left(left), place(place) {}

  // May be called before the previous launch has ended.
  GQ_DEVICE void preload_columns() {
#pragma unroll
    for (int run = 0; run < RUNS * EARLY_COLUMNS; ++run) load_columns(run);
  }

  GQ_DEVICE void preload_elements() {
#pragma unroll
    for (int run = 0; run < RUNS * EARLY_ELEMENTS; ++run) load_elements(run);
    load_late(0, loaded(0));
  }

  // Calls take(row, column, cursor, results), with the row as it is before `place`.
  template <class Take>
  GQ_DEVICE void finish(const Sums& sums, Take take) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      load_late(loaded(run), loaded(run + 1));
#pragma unroll
      for (int i = 0; i < Sums::OWN_ROWS; ++i) {
        i32 values[RUN];
        sums.gather(i, run, values);
        take(top + Sums::row(i), left + Sums::template column<RUN>(run), cursor(i, run),
             epilogue->compute(columns[run], elements[run][i], values));
      }
    }
  }

  GQ_DEVICE void finish(const Sums& sums) {
    finish(sums, [&](int, int, const Cursor& at, const Results& results) {
      epilogue->store(at, results);
    });
  }

 private:
  // How many runs have had their late operands loaded once `begun` have begun. No load moves past
  // a store by itself, so the registers of finished runs are given to later loads here.
  GQ_DEVICE static constexpr int loaded(int begun) {
    constexpr int ELEMENTS = sizeof(elements) / RUNS, COLUMNS = sizeof(columns) / RUNS;
    constexpr int KEPT = sizeof(Sums) / RUNS + ELEMENTS * EARLY_ELEMENTS;
    constexpr int LATE = COLUMNS + ELEMENTS * !EARLY_ELEMENTS;
    const int finished = begun > 0 ? begun - 1 : 0;
    const int ahead = (int(Budget) - (RUNS - finished) * KEPT) / LATE;
    const int wanted = finished + (EARLY_ELEMENTS && ahead > 2 ? 2 : ahead);
    return wanted > RUNS ? RUNS : wanted < begun ? begun : wanted;
  }

  GQ_DEVICE void load_late(int first, int end) {
#pragma unroll
    for (int run = 0; run < RUNS * !EARLY_COLUMNS; ++run) {
      if (run < first || run >= end) continue;
      load_columns(run);
      if (!EARLY_ELEMENTS) load_elements(run);
    }
  }

  GQ_DEVICE Cursor cursor(int i, int run) const {
    Cursor at =
        epilogue->cursor(batch, place(top + Sums::row(i)), left + Sums::template column<RUN>(0));
    at.ahead = run * 4 * RUN;
    at.in_order = !EARLY_COLUMNS;
    return at;
  }

  GQ_DEVICE void load_columns(int run) { columns[run] = epilogue->load_columns(cursor(0, run)); }

  GQ_DEVICE void load_elements(int run) {
#pragma unroll
    for (int i = 0; i < Sums::OWN_ROWS; ++i)
      elements[run][i] = epilogue->load_elements(cursor(i, run));
  }
};

template <class Sums, class Epilogue, class Place>
using PlacedEpilogue = WarpEpilogue<Sums, Epilogue, USUAL_BUDGET, Place>;
