// Inline PTX for wgmma (sm_90a). Include ptx_hopper.cuh rather than this file.
//
// All 128 threads of a warpgroup make each call together. The order is: wgmma_fence, products,
// wgmma_commit, wgmma_wait, and only then any other use of the sums or of the operands' memory.
#pragma once

#include "ptx_core.cuh"

// The instruction names every register, so its text and operands grow by 32 columns at a time.
#define GQ_NAMES_32 "%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18"
#define GQ_NAMES_64 GQ_NAMES_32 ",%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34"
#define GQ_NAMES_96 GQ_NAMES_64 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
#define GQ_NAMES_128 GQ_NAMES_96 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define GQ_NAMES_160 GQ_NAMES_128 ",%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82"
#define GQ_NAMES_192 GQ_NAMES_160 ",%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define GQ_NAMES_224 GQ_NAMES_192 \
  ",%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114"
#define GQ_NAMES_256 GQ_NAMES_224 \
  ",%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130"

#define GQ_FOUR(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define GQ_SIXTEEN(i) GQ_FOUR(i), GQ_FOUR(i + 4), GQ_FOUR(i + 8), GQ_FOUR(i + 12)
#define GQ_SUMS_32 GQ_SIXTEEN(0)
#define GQ_SUMS_64 GQ_SUMS_32, GQ_SIXTEEN(16)
#define GQ_SUMS_96 GQ_SUMS_64, GQ_SIXTEEN(32)
#define GQ_SUMS_128 GQ_SUMS_96, GQ_SIXTEEN(48)
#define GQ_SUMS_160 GQ_SUMS_128, GQ_SIXTEEN(64)
#define GQ_SUMS_192 GQ_SUMS_160, GQ_SIXTEEN(80)
#define GQ_SUMS_224 GQ_SUMS_192, GQ_SIXTEEN(96)
#define GQ_SUMS_256 GQ_SUMS_224, GQ_SIXTEEN(112)

// The descriptors are listed as outputs only so that their numbers do not depend on N.
#define GQ_WGMMA_IF(N, SIGN_A, SIGN_B)                                                        \
  if constexpr (Columns == N) {                                                               \
    asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, %2, 0;\n"                            \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.s32." SIGN_A "8." SIGN_B "8 {"   \
                 GQ_NAMES_##N "}, %0, %1, keep;\n}"                                           \
                 : "+l"(a), "+l"(b), "+r"(keep), GQ_SUMS_##N);                                \
  }

#define GQ_WGMMA(SIGN_A, SIGN_B)   \
  GQ_WGMMA_IF(32, SIGN_A, SIGN_B) \
  GQ_WGMMA_IF(64, SIGN_A, SIGN_B) \
  GQ_WGMMA_IF(96, SIGN_A, SIGN_B) \
  GQ_WGMMA_IF(128, SIGN_A, SIGN_B) \
  GQ_WGMMA_IF(160, SIGN_A, SIGN_B) \
  GQ_WGMMA_IF(192, SIGN_A, SIGN_B) \
  GQ_WGMMA_IF(224, SIGN_A, SIGN_B) \
  GQ_WGMMA_IF(256, SIGN_A, SIGN_B)

namespace ptx {

GQ_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Starts sums[Columns / 2] (+)= A x B^T, for 64 x 32 and Columns x 32 bytes in shared memory.
// Thread 32w+4g+q holds, in sums[4j] to sums[4j+3], columns 8j+2q and 8j+2q+1 of row 16w+g and
// then of row 16w+g+8.
template <int Columns, class A, class B>
GQ_DEVICE void wgmma(i32* sums, u64 a, u64 b, bool accumulate) {
  static_assert(Columns % 32 == 0 && Columns > 0 && Columns <= 256);
  i32 keep = accumulate;
  GQ_FOR_SIGNS(A, B, GQ_WGMMA)
}

GQ_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest `Pending` groups.
template <int Pending>
GQ_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of the sums across a wgmma fence or wait beside this call.
template <int Count>
GQ_DEVICE void pin_registers(i32* sums) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

// A warpgroup gives registers back to its block, down to `Count` a thread.
template <int Count>
GQ_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

// A warpgroup waits until it can have `Count` registers a thread.
template <int Count>
GQ_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace ptx
