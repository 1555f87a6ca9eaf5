// What every kernel does to overlap with its neighbours in a plan.
#pragma once

#include "ptx.cuh"

// A launch's place in its plan: the weights of the next one, and which way it walks its tensors.
struct Upcoming {
  static constexpr u32 LINE_BYTES = 128, MOST_LINES_A_THREAD = 8;
  const u8* data;
  u32 lines, backwards;

  // Launches walk in turn forwards and backwards, so that each starts on what the one before wrote
  // last. That part of a large tensor is still in L2.
  GQ_DEVICE u32 ordered(u32 index, u32 count) const {
    return backwards ? count - 1 - index : index;
  }

  GQ_DEVICE u32 block() const { return ordered(blockIdx.x, gridDim.x); }

  GQ_DEVICE void prefetch() const {
    if (blockIdx.y | blockIdx.z) return;
    const u32 threads = gridDim.x * blockDim.x;
    u32 line = blockIdx.x * blockDim.x + threadIdx.x;
#pragma unroll 1
    for (u32 turn = 0; turn < MOST_LINES_A_THREAD && line < lines; ++turn, line += threads) {
      ptx::prefetch_l2(data + line * LINE_BYTES);
    }
  }
};

// Ends a kernel's prologue, before which it may read only constants and write only shared memory.
// The next launch is let in after the wait, so that just one at a time holds on to resources.
GQ_DEVICE void await_inputs(const Upcoming& upcoming) {
  upcoming.prefetch();
  ptx::wait_for_previous_launch();
  ptx::allow_next_launch();
}
