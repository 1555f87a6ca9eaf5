// Inline PTX for sm_75 and later. Include ptx.cuh rather than this file.
//
// Warp-wide wrappers (shuffles, votes, ldmatrix, mma) need all 32 lanes at the same call.
#pragma once

#include "types.cuh"

// Expands INSTRUCTION with the PTX names of the 8-bit types A and B.
#define GQ_FOR_SIGNS(A, B, INSTRUCTION)         \
  if constexpr (is_signed<A> && is_signed<B>) { \
    INSTRUCTION("s", "s");                      \
  } else if constexpr (is_signed<A>) {          \
    INSTRUCTION("s", "u");                      \
  } else if constexpr (is_signed<B>) {          \
    INSTRUCTION("u", "s");                      \
  } else {                                      \
    INSTRUCTION("u", "u");                      \
  }

extern __shared__ __align__(1024) u8 gq_dynamic_shared[];

namespace ptx {

// ---- Shared memory and barriers

// The block's dynamic shared memory, aligned to 1,024 bytes. Kernels declare no static one.
GQ_DEVICE u8* shared_memory() { return gq_dynamic_shared; }

GQ_DEVICE u32 shared_address(const void* shared) {
  return static_cast<u32>(__cvta_generic_to_shared(shared));
}

GQ_DEVICE void sync_block() { __syncthreads(); }

GQ_DEVICE void sync_warp() { __syncwarp(); }

// Barrier `id` (1 to 15) among `threads` threads, which are whole warps.
GQ_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards barrier `id` without waiting for it.
GQ_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// ---- Asynchronous copies

#if __CUDA_ARCH__ >= 800
// Starts a copy of 4, 8 or 16 aligned bytes. Unless `valid`, it writes zeros and reads nothing.
// A 16-byte copy passes L1 by, unless the block will read the same bytes again.
template <int Bytes, bool ReadAgain = false>
GQ_DEVICE void cp_async(void* shared, const void* global, bool valid = true) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  const u32 target = shared_address(shared);
  const u32 read = valid ? Bytes : 0;
  if constexpr (Bytes == 16 && !ReadAgain) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global),
                 "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(global),
                 "n"(Bytes), "r"(read)
                 : "memory");
  }
}

// Closes this thread's current group of copies.
GQ_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `Pending` groups. Other threads also need a barrier.
template <int Pending>
GQ_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
#endif

// ---- Tensor cores

// Loads 1, 2 or 4 matrices of 8 rows of 16 bytes. Lane 8j+g names row g of matrix j, and lane
// 4g+q receives bytes 4q to 4q+3 of that row in fragment[j].
template <int Matrices>
GQ_DEVICE void ldmatrix(u32* fragment, const void* row) {
  static_assert(Matrices == 1 || Matrices == 2 || Matrices == 4);
  const u32 address = shared_address(row);
  if constexpr (Matrices == 1) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
                 : "=r"(fragment[0])
                 : "r"(address)
                 : "memory");
  } else if constexpr (Matrices == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(fragment[0]), "=r"(fragment[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(address)
                 : "memory");
  }
}

// As ldmatrix<4>, but lane 4g+q receives 16-bit element g of rows 2q (low half) and 2q+1.
GQ_DEVICE void ldmatrix_transposed(u32* fragment, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

// c[2] += a x b. Lane 4g+q holds k = 4q..4q+3 of row g of A and of column g of B, and columns
// 2q and 2q+1 of row g of C.
template <class A, class B>
GQ_DEVICE void mma_m8n8k16(i32* c, u32 a, u32 b) {
#define GQ_MMA(SIGN_A, SIGN_B)                                                    \
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." SIGN_A "8." SIGN_B "8.s32" \
               " {%0, %1}, {%2}, {%3}, {%0, %1};"                                 \
               : "+r"(c[0]), "+r"(c[1])                                           \
               : "r"(a), "r"(b))
  GQ_FOR_SIGNS(A, B, GQ_MMA)
#undef GQ_MMA
}

#if __CUDA_ARCH__ >= 800
// c[4] += a[4] x b[2]. As above, with rows g+8 in a[1], a[3], c[2] and c[3], and k+16 in a[2],
// a[3] and b[1].
template <class A, class B>
GQ_DEVICE void mma_m16n8k32(i32* c, const u32* a, const u32* b) {
#define GQ_MMA(SIGN_A, SIGN_B)                                                     \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." SIGN_A "8." SIGN_B "8.s32" \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"  \
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  GQ_FOR_SIGNS(A, B, GQ_MMA)
#undef GQ_MMA
}
#endif

// ---- Arithmetic

// `sum` plus the dot product of the four bytes of a and of b.
template <class A, class B>
GQ_DEVICE i32 dp4a(u32 a, u32 b, i32 sum) {
#define GQ_DP4A(SIGN_A, SIGN_B) \
  asm("dp4a." SIGN_A "32." SIGN_B "32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b))
  GQ_FOR_SIGNS(A, B, GQ_DP4A)
#undef GQ_DP4A
  return sum;
}

// In plain C, a factor that is used twice gets widened first, which triples the instructions.
GQ_DEVICE i64 mul_wide(i32 a, i32 b) {
  i64 product;
  asm("mul.wide.s32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

// Saturates `low` into byte 0 and `high` into byte 1, under the low half of `upper`.
template <class T>
GQ_DEVICE u32 cvt_pack_sat(i32 high, i32 low, u32 upper) {
  u32 packed;
  if constexpr (is_signed<T>) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(packed) : "r"(high), "r"(low), "r"(upper));
  } else {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(packed) : "r"(high), "r"(low), "r"(upper));
  }
  return packed;
}

GQ_DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to nearest, ties to even.
GQ_DEVICE u16 float_to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// ---- Exchange within a warp, of 32-bit or 64-bit values

template <class T>
GQ_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(0xFFFFFFFFu, value, lane);
}

template <class T>
GQ_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xFFFFFFFFu, value, mask);
}

// Bit i is lane i's `vote`.
GQ_DEVICE u32 ballot(bool vote) { return __ballot_sync(0xFFFFFFFFu, vote); }

// ---- Between blocks
//
// To hand data over: write it, fence_device(), sync_block(), then one thread's atomic_add.
// To take it: atomic_add, fence_device(), sync_block(), then read. No block waits for another.

// Returns the old value. Works on global and on shared memory.
GQ_DEVICE i32 atomic_add(i32* target, i32 value) { return atomicAdd(target, value); }

GQ_DEVICE i32 atomic_max(i32* target, i32 value) { return atomicMax(target, value); }

GQ_DEVICE void fence_device() { __threadfence(); }

// Reads from L2, where the writes of other blocks are.
template <class T>
GQ_DEVICE T load_coherent(const T* global) {
  return __ldcg(global);
}

// Reads memory that no kernel ever writes, such as weights, through the read-only cache.
template <class T>
GQ_DEVICE T load_constant(const T* global) {
  return __ldg(global);
}

// Stores 1, 2 or 4 words. Under an `if`, the compiler would branch, and work out the address anew.
template <int Words>
GQ_DEVICE void store_if(bool wanted, void* global, const u32* words) {
  if constexpr (Words == 4) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2,%3,%4,%5};}"
                 :
                 : "r"(int(wanted)), "l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                   "r"(words[3])
                 : "memory");
  } else if constexpr (Words == 2) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2,%3};}"
                 :
                 : "r"(int(wanted)), "l"(global), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}"
                 :
                 : "r"(int(wanted)), "l"(global), "r"(words[0])
                 : "memory");
  }
}

GQ_DEVICE void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// ---- Between launches (programmatic dependent launch; nothing before sm_90)

// An overlapping launch may only read constants until this returns. Pointers to anything else
// must not be __restrict__, or the compiler may move their loads above the wait.
GQ_DEVICE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next launch start its prologue once every block has called this or ended.
GQ_DEVICE void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace ptx
