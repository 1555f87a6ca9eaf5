// A small pipelined int8 GEMM with faults that tests switch on. C = A x B^T, K a multiple of 64.
#include "ptx.cuh"

enum Fault {
  NONE,
  NO_BARRIER,
  NO_WAIT,
  SHALLOW_WAIT,
  WAIT_AFTER_BARRIER,
  EARLY_REFILL,
  UNGUARDED_ROWS,
  NO_SWIZZLE,
};

constexpr int TILE = 128, DEPTH = 64, STAGES = 3, STAGE_BYTES = 2 * TILE * DEPTH;

GQ_DEVICE int chunk_offset(Fault fault, int row, int chunk) {
  return row * DEPTH + 16 * (fault == NO_SWIZZLE ? chunk : chunk ^ (row / 2 % 4));
}

GQ_DEVICE void load_tile(Fault fault, u8* tile, const u8* rows, int count, int k, int step) {
  for (int i = threadIdx.x; i < TILE * 4; i += 128) {
    const int row = i / 4, chunk = i % 4;
    ptx::cp_async<16>(tile + chunk_offset(fault, row, chunk),
                      rows + row * k + step * DEPTH + chunk * 16,
                      row < count || fault == UNGUARDED_ROWS);
  }
}

GQ_DEVICE void multiply_stage(Fault fault, const u8* stage, i32 (&sums)[4][8][4]) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 a[4][4], b[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = warp / 2 * 64 + i * 16 + lane % 16;
      const int column = warp % 2 * 64 + i * 16 + lane / 16 * 8 + lane % 8;
      ptx::ldmatrix<4>(a[i], stage + chunk_offset(fault, row, 2 * half + lane / 16));
      ptx::ldmatrix<4>(b[i], stage + chunk_offset(fault, TILE + column, 2 * half + lane / 8 % 2));
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      ptx::mma_m16n8k32<u8, i8>(sums[i / 8][i % 8], a[i / 8], b[i % 8 / 2] + i % 2 * 2);
    }
  }
}

extern "C" __global__ void __launch_bounds__(128)
    gemm(const u8* a, const u8* b, i32* c, int m, int n, int k, Fault fault) {
  const int top = blockIdx.x * TILE, left = blockIdx.y * TILE, steps = k / DEPTH;
  const auto stage = [](int step) { return ptx::shared_memory() + step % STAGES * STAGE_BYTES; };
  const auto load = [&](int step) {
    if (step < steps) {
      load_tile(fault, stage(step), a + top * k, m - top, k, step);
      load_tile(fault, stage(step) + TILE * DEPTH, b + left * k, n - left, k, step);
    }
    ptx::cp_async_commit();
  };

  i32 sums[4][8][4] = {};
  load(0);
  load(1);
  for (int step = 0; step < steps; ++step) {
    if (fault == WAIT_AFTER_BARRIER) ptx::sync_block();
    if (fault == SHALLOW_WAIT) {
      ptx::cp_async_wait<2>();
    } else if (fault != NO_WAIT) {
      ptx::cp_async_wait<1>();
    }
    if (fault == EARLY_REFILL) load(step + 2);
    if (fault != NO_BARRIER && fault != WAIT_AFTER_BARRIER) ptx::sync_block();
    if (fault != EARLY_REFILL) load(step + 2);
    multiply_stage(fault, stage(step), sums);
  }

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int i = 0; i < 128; ++i) {
    const int row = top + warp / 2 * 64 + i / 32 * 16 + i / 2 % 2 * 8 + lane / 4;
    const int column = left + warp % 2 * 64 + i / 4 % 8 * 8 + lane % 4 * 2 + i % 2;
    if (row < m && column < n) c[row * n + column] = sums[i / 32][i / 4 % 8][i % 4];
  }
}
