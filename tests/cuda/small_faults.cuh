// Small kernels for 64 threads, most of them wrong.
#include "ptx_hopper.cuh"

enum Case {
  READ_BEFORE_BUFFER,
  READ_PAST_SHARED,
  ARRAY_OVERRUN,
  MISALIGNED_VECTOR,
  SAME_BYTE,
  OWN_BYTES,
  SHUFFLE_AS_BARRIER,
  EARLY_READER_FORGOTTEN,
  DIVERGENT_WARP,
  LANES_MISSING,
  BLOCKS_COLLIDE,
  HANDOVER,
  HANDOVER_UNFENCED,
  HANDOVER_UNACQUIRED,
  WAITS_FOR_PREVIOUS,
  WIDE_SHIFT,
  ZERO_DIVISOR,
  WRITTEN_CONSTANT,
};

GQ_DEVICE void hand_over(i32* data, i32* shared, Case which) {
  if (threadIdx.x == 63) data[8 + blockIdx.x] = blockIdx.x + 1;
  if (which != HANDOVER_UNFENCED) ptx::fence_device();
  ptx::sync_block();
  if (threadIdx.x == 0) *shared = ptx::atomic_add(data, 1);
  if (threadIdx.x == 0 && which != HANDOVER_UNACQUIRED) ptx::fence_device();
  ptx::sync_block();
  if (*shared != gridDim.x - 1 || threadIdx.x != 40) return;
  for (u32 i = 0; i < gridDim.x; ++i) data[1] += ptx::load_coherent(data + 8 + i);
}

extern "C" __global__ void kernel(i32* data, Case which, const __grid_constant__ ptx::TensorMap) {
  const i32 me = threadIdx.x;
  u8* bytes = ptx::shared_memory();
  i32* shared = reinterpret_cast<i32*>(bytes);
  const i32 table[4] = {me, 1, 2, 3};
  switch (which) {
    case READ_BEFORE_BUFFER: data[me] = data[-1]; break;
    case READ_PAST_SHARED: data[me] = shared[2048]; break;
    case ARRAY_OVERRUN: data[me] = table[me]; break;
    case MISALIGNED_VECTOR:
      *reinterpret_cast<int4*>(shared) = *reinterpret_cast<int4*>(data + 1);
      break;
    case SAME_BYTE: bytes[me / 2] = me; break;
    case OWN_BYTES:
      bytes[me] = me;
      ptx::sync_warp();
      if (me == 9) data[0] = shared[0];
      break;
    case SHUFFLE_AS_BARRIER:
      shared[me] = me;
      data[me] = shared[ptx::shuffle_xor(me, 1)];
      break;
    case EARLY_READER_FORGOTTEN:
      if (me == 0) shared[0] = 1;
      ptx::sync_block();
      data[me] = shared[0];
      ptx::sync_warp();
      if (me == 0) shared[0] = 2;
      break;
    case DIVERGENT_WARP: data[me] = me % 2 ? ptx::shuffle(me, 0) : ptx::ballot(true); break;
    case LANES_MISSING: data[me] = me < 16 ? ptx::shuffle(me, 0) : 0; break;
    case BLOCKS_COLLIDE: data[me] = 1; break;
    case WAITS_FOR_PREVIOUS:
      if (me == 0) ptx::wait_for_previous_launch();
      ptx::sync_block();
      data[me] = 1;
      break;
    case WIDE_SHIFT: data[me] = 1u << me; break;
    case ZERO_DIVISOR: data[me] = 7 / me; break;
    case WRITTEN_CONSTANT: data[me] = ptx::load_constant(data + me) + 1; break;
    default: hand_over(data, shared, which);
  }
}
