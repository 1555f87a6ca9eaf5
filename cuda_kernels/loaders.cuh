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
  static constexpr int SPAN = Depth < 8 * PIECE ? Depth : 8 * PIECE, ACROSS = SPAN / PIECE;
  static constexpr int DOWN = Threads / ACROSS, PASSES = (Rows + DOWN - 1) / DOWN;
  // Short panels are split along the depth too, to keep every thread at work.
  static constexpr int LAYERS = DOWN > Rows && Depth >= DOWN / Rows * SPAN ? DOWN / Rows : 1;
  const Source& source;
  typename Source::Row rows[PASSES];

  GQ_DEVICE Loader(const Source& source, i32 batch, i32 first) : source(source) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      rows[pass] = source.row(batch, first + column_of<Order>(row(pass)));
    }
  }

  GQ_DEVICE static u32 row(int pass) {
    return LAYERS > 1 ? threadIdx.x / ACROSS % Rows : threadIdx.x / ACROSS + pass * DOWN;
  }

  GQ_DEVICE void load(u8* panel, i32 k) const {
    const u32 layer = LAYERS > 1 ? threadIdx.x / ACROSS / Rows : 0;
#pragma unroll
    for (int start = 0; start < Depth; start += SPAN * LAYERS) {
      const u32 byte = start + layer * SPAN + threadIdx.x % ACROSS * PIECE;
      const auto depth = source.depth(k + byte);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (Rows % DOWN != 0 && row(pass) >= Rows) continue;
        u8* target = panel + swizzled<Depth>(row(0), byte) + pass * DOWN * Depth;
        if constexpr (Source::WIDTH >= 4) {
          const auto [address, valid] = source.locate(rows[pass], depth);
          ptx::cp_async<PIECE>(target, address, valid);
        } else {
          *reinterpret_cast<u32*>(target) = read_word(source, rows[pass], k + byte);
        }
      }
    }
  }
};

// A matrix whose rows, rather than its depth, are adjacent in aligned groups of four.
template <class T>
struct TransposedMatrix : Matrix<T, 1, false> {};

// Moves 4x4 blocks of bytes. A warp covers 16 rows by 32 of depth.
template <class T, int Rows, int Depth, int Threads, int Order>
struct Loader<TransposedMatrix<T>, Rows, Depth, Threads, Order> {
  static constexpr int BLOCKS = Rows * Depth / 16, PASSES = (BLOCKS + Threads - 1) / Threads;
  const TransposedMatrix<T>& source;
  i32 batch, first;

  GQ_DEVICE Loader(const TransposedMatrix<T>& source, i32 batch, i32 first)
      : source(source), batch(batch), first(first) {}

  GQ_DEVICE static u32 row(u32 block) { return (block / 32 % (Rows / 16) * 4 + block % 4) * 4; }

  GQ_DEVICE static u32 byte(u32 block) { return (block / 32 / (Rows / 16) * 8 + block / 4 % 8) * 4; }

  GQ_DEVICE void load(u8* panel, i32 k) const {
    u32 words[PASSES][4];
#pragma unroll
    for (int i = 0; i < 4 * PASSES; ++i) {
      const u32 block = i / 4 * Threads + threadIdx.x;
      const auto place = source.locate(source.row(batch, first + row(block)), k + byte(block) + i % 4);
      words[i / 4][i % 4] = place.template read<4>().words[0];
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const u32 block = pass * Threads + threadIdx.x;
      if (BLOCKS % Threads != 0 && block >= BLOCKS) continue;
      transpose_bytes(words[pass]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 place = swizzled<Depth>(panel_row_of<Order>(row(block) + i), byte(block));
        *reinterpret_cast<u32*>(panel + place) = words[pass][i];
      }
    }
  }
};
