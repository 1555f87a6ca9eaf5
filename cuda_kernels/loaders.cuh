// Loaders copy Rows x Depth bytes of a source into a swizzled panel, with all Threads of a block.
// Rows are put in the order of `column_of<Order>`, which for an Order of 2 is their own.
#pragma once

#include "sources.cuh"
#include "tile.cuh"

// A thread keeps to one place along the depth, so that it decodes one tap a step. Sources with
// aligned pieces of four bytes or more are copied asynchronously, and others through registers.
template <class Source, int Rows, int Depth, int Threads, int Order>
struct Loader {
  static constexpr int PIECE = Source::WIDTH < 4 ? 4 : Source::WIDTH;
  // The block covers SPAN bytes of DOWN rows at once. DOWN must be a multiple of the swizzle's 8.
  static constexpr bool ONE_SPAN =
      Depth <= 8 * PIECE || (Rows <= 32 && Threads / 8 * PIECE % Depth == 0);
  static constexpr int SPAN = ONE_SPAN ? Depth : 8 * PIECE, ACROSS = SPAN / PIECE;
  static constexpr int DOWN = Threads / ACROSS, PASSES = (Rows + DOWN - 1) / DOWN;
  static constexpr int SPANS_AT_ONCE = Source::WIDTH >= 4 ? Depth / SPAN : 1;
  const Source& source;
  typename Source::Row rows[PASSES];

  GQ_DEVICE Loader(const Source& source, i32 batch, i32 first) : source(source) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      rows[pass] = source.row(batch, first + column_of<Order>(row(pass)));
    }
  }

  GQ_DEVICE static u32 row(int pass) { return threadIdx.x / ACROSS + pass * DOWN; }

  GQ_DEVICE void load(u8* panel, i32 k) const {
#pragma unroll SPANS_AT_ONCE
    for (int start = 0; start < Depth; start += SPAN) {
      const u32 byte = start + threadIdx.x % ACROSS * PIECE;
      const auto depth = source.depth(k + byte);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (Rows % DOWN != 0 && row(pass) >= Rows) continue;
        u8* target = panel + swizzled<Depth>(row(0), byte) + pass * DOWN * Depth;
        if constexpr (Source::WIDTH >= 4) {
          const auto [address, valid] = source.locate(rows[pass], depth);
          ptx::cp_async<PIECE, Source::OVERLAPS>(target, address, valid);
        } else {
          *reinterpret_cast<u32*>(target) = read_word(source, rows[pass], k + byte);
        }
      }
    }
  }
};

// A left operand that is never stored: a formula computes it on its way into shared memory.
// Past its ends it repeats its last values, which meet zero weights or reach no output.
template <class T, class Formula>
struct Computed {
  using Element = T;
  static constexpr int WIDTH = 1;
  Formula formula;
  i32 length;
};

template <class T, class Formula, int Rows, int Depth, int Threads>
struct Loader<Computed<T, Formula>, Rows, Depth, Threads, 2> {
  static constexpr int RUN = Formula::RUN, ACROSS = Depth / RUN, DOWN = Threads / ACROSS;
  static constexpr int PASSES = Rows / DOWN;
  static_assert(Threads % ACROSS == 0 && Rows % DOWN == 0);
  const Formula& formula;
  i32 first;

  GQ_DEVICE Loader(const Computed<T, Formula>& source, i32, i32 first)
      : formula(source.formula), first(first) {}

  GQ_DEVICE void load(u8* panel, i32 k) const {
    const u32 row = threadIdx.x / ACROSS, byte = threadIdx.x % ACROSS * RUN;
    const auto columns = formula.load_columns(formula.cursor(0, first, k + byte));
    typename Formula::Elements elements[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      elements[pass] =
          formula.load_elements(formula.cursor(0, first + row + pass * DOWN, k + byte));
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const auto run = formula.compute(columns, elements[pass], nullptr).passed();
      run.template write<RUN>(0, panel + swizzled<Depth>(row + pass * DOWN, byte));
    }
  }
};

// A matrix whose rows, rather than its depth, are adjacent: in aligned groups of Adjacent >= 4.
// If Dealt, each 32 of depth come in the order that suits a left operand whose threads hold runs of
// eight, where the tensor core expects two runs of four.
template <class T, int Adjacent, bool Dealt>
struct TransposedMatrix : Matrix<T, 1, false> {
  GQ_DEVICE i32 depth(u32 k) const {
    return Dealt ? k / 32 * 32 + k % 16 / 4 * 8 + k % 32 / 16 * 4 : k;
  }
};

// A thread transposes a strip of Adjacent rows by four of depth, and a warp lies along the depth.
template <class T, int Adjacent, bool Dealt, int Rows, int Depth, int Threads, int Order>
struct Loader<TransposedMatrix<T, Adjacent, Dealt>, Rows, Depth, Threads, Order> {
  using Source = TransposedMatrix<T, Adjacent, Dealt>;
  static constexpr int WORDS = Depth / 4, STRIPS = Rows / Adjacent * WORDS;
  const Source& source;
  i32 batch, first;

  GQ_DEVICE Loader(const Source& source, i32 batch, i32 first)
      : source(source), batch(batch), first(first) {}

  GQ_DEVICE void load(u8* panel, i32 k) const {
#pragma unroll 2
    for (u32 strip = threadIdx.x; strip < STRIPS; strip += Threads) {
      const u32 top = strip / WORDS * Adjacent, byte = strip % WORDS * 4;
      const auto row = source.row(batch, first + top);
      Run<T, Adjacent> lines[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        lines[i] = source.locate(row, source.depth(k + byte) + i).template read<Adjacent>();
      }
      // Where a warp spans two strips, they take odd and even rows in turn, for the banks' sake.
      const u32 flip = WORDS < ptx::WARP_SIZE ? strip / WORDS % 2 : 0;
#pragma unroll
      for (int quad = 0; quad < Adjacent / 4; ++quad) {
        u32 words[] = {lines[0].words[quad], lines[1].words[quad], lines[2].words[quad],
                       lines[3].words[quad]};
        transpose_bytes(words);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 place = swizzled<Depth>(panel_row_of<Order>(top + 4 * quad + (i ^ flip)), byte);
          *reinterpret_cast<u32*>(panel + place) = flip ? words[i ^ 1] : words[i];
        }
      }
    }
  }
};

// A `Place`: the pixels of a tile, Wide to a row, whose top left is at `corner` of one image.
template <int Tall, int Wide>
struct ImageTile {
  Extent corner, size;
  i32 first_pixel;  // of the image

  GQ_DEVICE i32 operator()(u32 index) const {
    const i32 y = corner.y + index / Wide, x = corner.x + index % Wide;
    const bool inside = index < Tall * Wide && u32(y) < size.y && u32(x) < size.x;
    return inside ? first_pixel + y * size.x + x : NOWHERE;
  }
};
