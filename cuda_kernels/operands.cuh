// How generated formulas reach memory: strided operands, read and written a run at a time.
#pragma once

#include "scalar.cuh"

// Division of 0 <= n < 2^31 by a run-time constant, as a multiply and a shift.
struct Divisor {
  i32 value;
  u32 multiplier, shift;

  GQ_DEVICE i32 quotient(i32 n) const { return (__umulhi(n, multiplier) + n) >> shift; }

  // Returns the remainder and leaves the quotient in `n`.
  GQ_DEVICE i32 take(i32& n) const {
    const i32 whole = n;
    n = quotient(n);
    return whole - n * value;
  }
};

// N adjacent values, packed as in memory so that bytes stay four to a register.
template <class T, int N>
struct Run {
  static constexpr int SIZE = sizeof(T), WORDS = (N * SIZE + 3) / 4;
  u32 words[WORDS];

  GQ_DEVICE T operator[](int i) const {
    if constexpr (SIZE == 8) {
      return from_bits<T>(u64(words[2 * i + 1]) << 32 | words[2 * i]);
    } else if constexpr (SIZE == 1) {
      return from_bits<T>(__byte_perm(words[i / 4], 0, 0x4440 + i % 4));
    } else {
      return from_bits<T>(words[i * SIZE / 4] >> i * SIZE % 4 * 8);
    }
  }

  // Values narrower than a word must be set in order.
  GQ_DEVICE void set(int i, T value) {
    const Bits<T> bits = to_bits(value);
    const int word = i * SIZE / 4, byte = i * SIZE % 4;
    if constexpr (SIZE == 8) words[word + 1] = bits >> 32;
    const u32 selector = SIZE == 2 ? 0x5410 : byte == 1 ? 0x3240 : byte == 2 ? 0x3410 : 0x4210;
    words[word] = byte ? __byte_perm(words[word], bits, selector) : u32(bits);
  }

  GQ_DEVICE static Run of(const T (&values)[N]) {
    Run run;
#pragma unroll
    for (int i = 0; i < N; ++i) run.set(i, values[i]);
    return run;
  }

  // Clips to the range of the 8-bit T, at half an instruction a value.
  GQ_DEVICE static Run saturated(const i32 (&values)[N]) {
    Run run;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      run.words[i / 4] = ptx::pack_saturate<T>(values[i], values[(i + 1) % N], values[(i + 2) % N],
                                               values[(i + 3) % N]);
    }
    return run;
  }

  // Rounds to even and clips to the 8-bit T. Only an unsigned one may be given NaN, which becomes 0.
  GQ_DEVICE static Run rounded(const float (&values)[N]) {
    constexpr float LOWEST = is_signed<T> ? -128 : 0, ROUNDER = 0x1.8p23f;
    i32 whole[N];
    T bytes[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      whole[i] = __float2int_rn(values[i]);
      bytes[i] = T(to_bits(fminf(fmaxf(LOWEST, values[i]), LOWEST + 255) + ROUNDER));
    }
    // From sm_89 on, one instruction converts and packs two values. Before, converting is slow.
    return __CUDA_ARCH__ >= 890 ? saturated(whole) : of(bytes);
  }

  // Reads values `first` to `first + Width` in one access. Constant memory is never written.
  template <int Width, bool Constant = false>
  GQ_DEVICE void read(int first, const void* from) {
    u32* to = words + first * SIZE / 4;
    if constexpr (Width * SIZE == 16) {
      const uint4 piece = access<uint4, Constant>(from);
      to[0] = piece.x, to[1] = piece.y, to[2] = piece.z, to[3] = piece.w;
    } else if constexpr (Width * SIZE == 8) {
      const uint2 piece = access<uint2, Constant>(from);
      to[0] = piece.x, to[1] = piece.y;
    } else if constexpr (Width * SIZE == 4) {
      to[0] = access<u32, Constant>(from);
    } else {
      const u32 piece = access<Either<Width * SIZE == 2, u16, u8>, Constant>(from);
      const int byte = first * SIZE % 4;
      to[0] = byte ? to[0] | piece << 8 * byte : piece;
    }
  }

  template <int Width>
  GQ_DEVICE void write(int first, void* to) const {
    const u32* from = words + first * SIZE / 4;
    if constexpr (Width * SIZE == 16) {
      *static_cast<uint4*>(to) = make_uint4(from[0], from[1], from[2], from[3]);
    } else if constexpr (Width * SIZE == 8) {
      *static_cast<uint2*>(to) = make_uint2(from[0], from[1]);
    } else {
      using Piece = Either<Width * SIZE == 4, u32, Either<Width * SIZE == 2, u16, u8>>;
      *static_cast<Piece*>(to) = Piece(from[0] >> first * SIZE % 4 * 8);
    }
  }

 private:
  template <class Piece, bool Constant>
  GQ_DEVICE static Piece access(const void* from) {
    const Piece* piece = static_cast<const Piece*>(from);
    if constexpr (Constant) return ptx::load_constant(piece);
    return *piece;
  }
};

// A Grain for kernels whose tiles never reach past the last column. The runs of a row then share
// one address, and need no guards.
constexpr int WHOLE_TILES = 1 << 30;

// A run of N columns in one row. Columns exist, or do not, in whole groups of Grain.
template <int Rank, int N, int Grain>
struct RunCursor {
  i32 at[Rank];  // always a real row
  i32 column, columns;
  bool inside;    // whether it is the row that was asked for
  i32 ahead = 0;  // is added to the column; unrolled loops make it an instruction's own offset
  // Loads of constants stay where they are written. The compiler would hoist them until it spills.
  bool in_order = false;

  GQ_DEVICE bool has(int i) const {
    return Grain == WHOLE_TILES || column < columns - (ahead + i / Grain * Grain);
  }
};

// An operand's Width is the number of values in one access, or one of these.
constexpr int BROADCAST = 0, STRIDED = -1;

// An array that varies along the first Rank axes of a cursor, and along its columns.
template <class T, int Rank, int Width, bool Constant>
struct Operand {
  static constexpr int PIECE = Width > 0 ? Width : 1;
  T* data;
  i32 origin, strides[Rank + 1];

  // Columns past the end repeat the last ones, so no load needs a branch or a predicate.
  template <int Axes, int N, int Grain>
  GQ_DEVICE auto load(const RunCursor<Axes, N, Grain>& cursor) const {
    constexpr int COUNT = Width == BROADCAST ? 1 : N;
    Run<T, COUNT> run;
    const i32 row = offset(cursor.at);
#pragma unroll
    for (int i = 0; i < COUNT; i += PIECE) {
      const i32 last = cursor.columns - Grain - (cursor.ahead + i / Grain * Grain);
      const i32 column = Grain == WHOLE_TILES ? cursor.column : min(cursor.column, last);
      const T* first = data + (row + column * step());
      const T* piece = first + (cursor.ahead + i) * step();
      if (cursor.in_order) {
        run.template read<PIECE>(i, piece);
      } else {
        run.template read<PIECE, Constant>(i, piece);
      }
    }
    return run;
  }

  template <int Axes, int N, int Grain>
  GQ_DEVICE void store(const RunCursor<Axes, N, Grain>& cursor, const Run<T, N>& run) const {
    T* first = data + (offset(cursor.at) + cursor.column * step());
#pragma unroll
    for (int i = 0; i < (Width == BROADCAST ? 1 : N); i += PIECE) {
      const bool wanted = cursor.inside && cursor.has(i);
      T* piece = first + (cursor.ahead + i) * step();
      if constexpr (PIECE * sizeof(T) >= 4) {
        ptx::store_if<PIECE * sizeof(T) / 4>(wanted, piece, run.words + i * sizeof(T) / 4);
      } else if (wanted) {
        run.template write<PIECE>(i, piece);
      }
    }
  }

 private:
  GQ_DEVICE i32 step() const { return Width == STRIDED ? strides[Rank] : Width != BROADCAST; }

  GQ_DEVICE i32 offset(const i32* at) const {
    i32 sum = origin;
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) sum += at[axis] * strides[axis];
    return sum;
  }
};

template <class T, bool Constant>
struct Table {
  const T* data;
  i32 last;

  GQ_DEVICE T operator[](i32 position) const {
    Run<T, 1> entry;
    entry.template read<1, Constant>(0, data + u32(min(max(position, 0), last)));
    return entry[0];
  }
};

// The iteration space (batch, row, column) of a formula. Batch and row each flatten some axes.
template <int BatchRank, int RowRank, int N, int Grain>
struct Space {
  static constexpr int RUN = N, GRAIN = Grain, RANK = BatchRank + RowRank;
  using Cursor = RunCursor<RANK, N, Grain>;
  i32 rows, columns;
  Divisor sizes[RANK];

  GQ_DEVICE Cursor cursor(i32 batch, i32 row, i32 column) const {
    Cursor cursor;
    unflatten<0, BatchRank>(batch, cursor.at);
    unflatten<BatchRank, RANK>(min(row, rows - 1), cursor.at);
    cursor.column = column, cursor.columns = columns, cursor.inside = row < rows;
    return cursor;
  }

 private:
  template <int First, int End>
  GQ_DEVICE void unflatten(i32 index, i32* at) const {
#pragma unroll
    for (int axis = End - 1; axis > First; --axis) at[axis] = sizes[axis].take(index);
    if (End > First) at[First] = index;
  }
};

// A whole epilogue for one run, where nothing is gained by loading ahead.
template <class Epilogue, class Sum>
GQ_DEVICE void finish_run(const Epilogue& epilogue, const typename Epilogue::Cursor& at,
                          const Sum* sums) {
  epilogue.store(at, epilogue.compute(epilogue.load_columns(at), epilogue.load_elements(at), sums));
}
