// Inline PTX for mbarriers and TMA (sm_90). Include ptx_hopper.cuh rather than this file.
//
// One thread starts a transfer. Coordinates go innermost first, and shared addresses are aligned
// to 128 bytes, or to the eight rows of a swizzle pattern.
#pragma once

#include "ptx_core.cuh"

namespace ptx {

// A phase of the barrier ends after `arrivals` arrivals and all the bytes that they announced.
GQ_DEVICE void mbarrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

GQ_DEVICE void mbarrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Arrives, and announces transfers of `bytes` in all, whether in bounds or not.
GQ_DEVICE void mbarrier_arrive_expecting(u64* barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Waits until the current phase's parity differs from `parity`; a new barrier's is 0.
GQ_DEVICE void mbarrier_wait(u64* barrier, u32 parity) {
  asm volatile(
      "{\n.reg .pred done;\nAGAIN:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN;\n}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// Lets TMA and wgmma see this thread's writes to shared memory, mbarrier_init among them.
GQ_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

GQ_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

GQ_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads the box at (x, y, z, w) of a tensor of rank 4.
GQ_DEVICE void tma_load(void* shared, const TensorMap& map, u64* barrier, i32 x, i32 y, i32 z,
                        i32 w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// Loads the pixel at (tap_x, tap_y) of successive windows, the first with its corner at (x, y).
GQ_DEVICE void tma_load_windows(void* shared, const TensorMap& map, u64* barrier, i32 channel,
                                i32 x, i32 y, i32 image, u16 tap_x, u16 tap_y) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(shared_address(shared)),
      "l"(&map), "r"(shared_address(barrier)), "r"(channel), "r"(x), "r"(y), "r"(image),
      "h"(tap_x), "h"(tap_y)
      : "memory");
}

}  // namespace ptx
