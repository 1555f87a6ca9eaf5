// A producer and a warpgroup that share one stage for three steps, with faults to switch on.
#include "ptx_hopper.cuh"

enum Case {
  NONE,
  UNFENCED_BARRIERS,
  NO_LOAD_WAIT,
  STALE_PARITY,
  TOO_MANY_BYTES,
  EARLY_RELEASE,
  UNFENCED_STORE,
  NO_WGMMA_FENCE,
  SUMS_IN_FLIGHT,
  MISALIGNED_TILE,
};

extern "C" __global__ void kernel(i32* out, Case fault,
                                  const __grid_constant__ ptx::TensorMap map) {
  u8* stage = ptx::shared_memory();
  u8* weights = stage + 4096;
  u64 *filled = reinterpret_cast<u64*>(stage + 6144), *emptied = filled + 1;
  reinterpret_cast<u32*>(weights)[threadIdx.x] = 0x7F7F7F7F;
  if (fault != UNFENCED_STORE) ptx::fence_proxy_async();
  if (threadIdx.x == 128) {
    ptx::mbarrier_init(filled, 1);
    ptx::mbarrier_init(emptied, 4);
    if (fault != UNFENCED_BARRIERS) ptx::fence_proxy_async();
  }
  ptx::sync_block();

  for (int step = 0; step < 3 && threadIdx.x == 128; ++step) {
    ptx::mbarrier_wait(emptied, step % 2 ^ 1);
    ptx::mbarrier_arrive_expecting(filled, 2048 + 16 * (fault == TOO_MANY_BYTES));
    ptx::tma_load(stage + 128 * (fault == MISALIGNED_TILE), map, filled, 0, 0, 0, 0);
  }
  if (threadIdx.x >= 128) return;

  i32 sums[16];
  const bool signals = threadIdx.x % 32 == 0;
  for (int step = 0; step < 3; ++step) {
    if (fault != NO_LOAD_WAIT) ptx::mbarrier_wait(filled, fault == STALE_PARITY ? 0 : step % 2);
    if (fault != NO_WGMMA_FENCE) ptx::wgmma_fence();
    ptx::wgmma<32, u8, i8>(sums, ptx::tile_descriptor<32>(stage), ptx::tile_descriptor<32>(weights),
                           step > 0);
    ptx::wgmma_commit();
    if (fault == SUMS_IN_FLIGHT) out[threadIdx.x] = sums[0];
    if (signals && fault == EARLY_RELEASE) ptx::mbarrier_arrive(emptied);
    ptx::wgmma_wait<0>();
    if (signals && fault != EARLY_RELEASE) ptx::mbarrier_arrive(emptied);
  }
  out[threadIdx.x] = sums[15];
}
