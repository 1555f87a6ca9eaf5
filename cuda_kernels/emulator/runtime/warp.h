// Warp-wide instructions: ldmatrix, mma, shuffles and votes. None of them orders memory.
#pragma once

#include "memory.h"

namespace emulator {

// Widens bytes, so that one product serves every pairing of signs.
template <int Count>
inline void widen(i16* target, const void* source, bool is_signed) {
  const u8* bytes = static_cast<const u8*>(source);
  const i16 offset = is_signed ? 128 : 0;
  for (int i = 0; i < Count; ++i) target[i] = i16(bytes[i] ^ offset) - offset;
}

template <int K>
inline u32 dot(const i16* a, const i16* b) {
  i32 sum = 0;
  for (int k = 0; k < K; ++k) sum += a[k] * b[k];
  return sum;
}

// Adds a x b to the accumulators: lane 4g+q holds columns 2q and 2q+1 of rows g, g+8, ...
template <int Rows, int K, class Accumulators>
inline void multiply(const i16 (*a)[K], const i16 (*b)[K], Accumulators accumulators_of) {
  for (u32 lane = 0; lane < LANES; ++lane) {
    u32* c = reinterpret_cast<u32*>(accumulators_of(lane));
    for (int i = 0; i < Rows / 4; ++i)
      c[i] += dot<K>(a[lane / 4 + i / 2 * 8], b[lane % 4 * 2 + i % 2]);
  }
  block.request->counters.multiply_adds += Rows * 8 * K;
}

// Rebuilds a Rows x K operand. Register r of lane 4g+q holds bytes 4q to 4q+3 of row g of its
// rth 8x16 matrix; those go down first, then along.
template <int Rows, int K, class Fragments>
inline void gather(i16 (*matrix)[K], bool is_signed, Fragments fragment_of) {
  constexpr int DOWN = Rows / 8;
  u32 words[Rows][K / 4];
  for (u32 lane = 0; lane < LANES; ++lane) {
    const u32* fragment = fragment_of(lane);
    for (int r = 0; r < DOWN * K / 16; ++r) {
      words[lane / 4 + r % DOWN * 8][lane % 4 + r / DOWN * 4] = fragment[r];
    }
  }
  widen<Rows * K>(matrix[0], words, is_signed);
}

struct Fragments {
  i32* c;
  const u32* a;
  const u32* b;
};

template <int Rows, int K>
inline void mma(const char* name, Fragments fragments, Signs signs) {
  collective(name, fragments, [&](auto of) {
    alignas(64) i16 a[Rows][K], b[8][K];
    gather<Rows, K>(a, signs.a, [&](u32 lane) { return of(lane).a; });
    gather<8, K>(b, signs.b, [&](u32 lane) { return of(lane).b; });
    multiply<Rows, K>(a, b, [&](u32 lane) { return of(lane).c; });
  });
}

void mma_m8n8k16(i32* c, u32 a, u32 b, Signs signs) {
  mma<8, 16>("mma.m8n8k16", {c, &a, &b}, signs);
}

void mma_m16n8k32(i32* c, const u32* a, const u32* b, Signs signs) {
  mma<16, 32>("mma.m16n8k32", {c, a, b}, signs);
}

void ldmatrix(u32* fragment, const void* row, int matrices, bool transposed) {
  struct {
    u32* fragment;
    const void* row;
  } operands{fragment, row};
  if (int(self().lane()) < 8 * matrices) {
    require_aligned(row, 16, "ldmatrix row");
    read_shared(row, 16, by(self()));
  } else {
    shared_offset(row, 16);  // sm_75 wants a valid address of every lane
  }
  collective("ldmatrix", operands, [&](auto of) {
    WarpRequest request{{}, 16};
    for (int j = 0; j < matrices; ++j) {
      u16 matrix[8][8];
      for (int g = 0; g < 8; ++g) {
        memcpy(matrix[g], of(8 * j + g).row, 16);
        request.addresses[8 * j + g] = reinterpret_cast<uintptr_t>(of(8 * j + g).row);
      }
      for (int g = 0; transposed && g < 8; ++g) {
        for (int h = 0; h < g; ++h) std::swap(matrix[g][h], matrix[h][g]);
      }
      for (u32 lane = 0; lane < LANES; ++lane) {
        memcpy(of(lane).fragment + j, &matrix[lane / 4][lane % 4 * 2], 4);
      }
    }
    if (block.request->count_traffic) count(request, Path::ldmatrix);
  });
}

u64 shuffle(u64 value, int lane) {
  struct {
    u64 value;
    u32 source;
    u64 result;
  } operands{value, u32(lane) % LANES, 0};
  collective("a shuffle", operands, [](auto of) {
    for (u32 i = 0; i < LANES; ++i) of(i).result = of(of(i).source).value;
  });
  return operands.result;
}

u32 ballot(bool vote) {
  u32 votes = vote;
  collective("a vote", votes, [](auto of) {
    u32 all = 0;
    for (u32 i = 0; i < LANES; ++i) all |= of(i) << i;
    for (u32 i = 0; i < LANES; ++i) of(i) = all;
  });
  return votes;
}

}  // namespace emulator
