// Host twins of the wrappers in ../ptx_tma.cuh and ../ptx_wgmma.cuh, where each is described.
#pragma once

#include "builtins.h"

namespace ptx {

using emulator::fence_proxy_async;
using emulator::mbarrier_init;
using emulator::mbarrier_wait;
using emulator::wgmma_commit;
using emulator::wgmma_fence;

GQ_DEVICE void mbarrier_arrive(u64* barrier) { emulator::mbarrier_arrive(barrier, 0); }

GQ_DEVICE void mbarrier_arrive_expecting(u64* barrier, u32 bytes) {
  emulator::mbarrier_arrive(barrier, bytes);
}

GQ_DEVICE void fence_mbarrier_init() {}

GQ_DEVICE void prefetch_tensor_map(const TensorMap&) {}

GQ_DEVICE void tma_load(void* shared, const TensorMap& map, u64* barrier, i32 x, i32 y, i32 z,
                        i32 w) {
  emulator::tma_load(shared, &map, barrier, {{x, y, z, w}}, false);
}

GQ_DEVICE void tma_load_windows(void* shared, const TensorMap& map, u64* barrier, i32 channel,
                                i32 x, i32 y, i32 image, u16 tap_x, u16 tap_y) {
  emulator::tma_load(shared, &map, barrier, {{channel, x, y, image}, {tap_x, tap_y}}, true);
}

template <int Columns, class A, class B>
GQ_DEVICE void wgmma(i32* sums, u64 a, u64 b, bool accumulate) {
  static_assert(Columns % 32 == 0 && Columns > 0 && Columns <= 256);
  emulator::wgmma(sums, Columns, a, b, accumulate, {is_signed<A>, is_signed<B>});
}

template <int Pending>
GQ_DEVICE void wgmma_wait() {
  emulator::wgmma_wait(Pending);
}

template <int Count>
GQ_DEVICE void pin_registers(i32*) {}

template <int Count>
GQ_DEVICE void release_registers() {
  emulator::warpgroup_meet("setmaxnreg");
}

template <int Count>
GQ_DEVICE void claim_registers() {
  emulator::warpgroup_meet("setmaxnreg");
}

}  // namespace ptx
