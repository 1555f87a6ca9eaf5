// One probe for each PTX wrapper and builtin. A block of 128 threads reads random words and writes
// what the instruction gave; a GPU and the emulator must write the same.
#if __CUDA_ARCH__ == 900
#include "ptx_hopper.cuh"
#endif
#include "operands.cuh"

constexpr int THREADS = 128, WORDS = 128;  // of input and of output, for each thread

struct Probe {
  const u32* input;
  u32* output;

  GQ_DEVICE const u32* in() const { return input + threadIdx.x * WORDS; }
  GQ_DEVICE u32* out() const { return output + threadIdx.x * WORDS; }
  GQ_DEVICE static u32* shared() { return reinterpret_cast<u32*>(ptx::shared_memory()); }

  GQ_DEVICE void fill_shared(int words) const {
    for (int i = threadIdx.x; i < words; i += THREADS) shared()[i] = input[i];
  }

  GQ_DEVICE void dump_shared(int words) const {
    for (int i = threadIdx.x; i < words; i += THREADS) output[i] = shared()[i];
  }

  // The payload of a NaN is not defined.
  GQ_DEVICE static u32 bits(float x) { return x != x ? 0x7FFFFFFF : __float_as_uint(x); }

  template <class A, class B>
  GQ_DEVICE void products() const {
    i32 sums[6];
    for (int i = 0; i < 6; ++i) sums[i] = i32(in()[6 + i]) >> 8;
    const u32 a[4] = {in()[0], in()[1], in()[2], in()[3]}, b[2] = {in()[4], in()[5]};
    ptx::mma_m16n8k32<A, B>(sums, a, b);
    ptx::mma_m8n8k16<A, B>(sums + 4, a[0], b[0]);
    for (int i = 0; i < 6; ++i) out()[i] = sums[i];
    out()[6] = ptx::dp4a<A, B>(a[0], b[0], sums[0]);
  }

  GQ_DEVICE void ldmatrix() const {
    fill_shared(4 * THREADS);
    ptx::sync_block();
    u32 fragments[11];
    const u32* row = shared() + 4 * threadIdx.x;
    ptx::ldmatrix<4>(fragments, row);
    ptx::ldmatrix<2>(fragments + 4, row);
    ptx::ldmatrix<1>(fragments + 6, row);
    ptx::ldmatrix_transposed(fragments + 7, row);
    for (int i = 0; i < 11; ++i) out()[i] = fragments[i];
  }

  template <int Bytes, bool Cached = false>
  GQ_DEVICE void cp_async() const {
    fill_shared(THREADS * Bytes / 4);
    ptx::sync_block();
    ptx::cp_async<Bytes, Cached>(shared() + threadIdx.x * Bytes / 4, in() + 4, threadIdx.x % 3);
    ptx::cp_async_commit();
    ptx::cp_async_commit();
    ptx::cp_async_wait<1>();
    ptx::sync_block();
    dump_shared(THREADS * Bytes / 4);
  }

  GQ_DEVICE void integers() const {
    const u32 a = in()[0], b = in()[1], c = in()[2];
    const i32 small[4] = {i32(a) >> 22, i32(b) >> 22, i32(c) >> 23, i32(in()[3])};
    const i64 wide = ptx::mul_wide(a, b);
    const u32 results[] = {ptx::pack_saturate<i8>(small[0], small[1], small[2], small[3]),
                           ptx::pack_saturate<u8>(small[0], small[1], small[2], small[3]),
                           u32(wide),
                           u32(wide >> 32),
                           __umulhi(a, b),
                           __byte_perm(a, b, c & 0x7777),
                           __funnelshift_r(a, b, c),
                           __vmaxs4(a, b),
                           __vmaxu4(a, b),
                           __vmaxs2(a, b),
                           __vmaxu2(a, b)};
    for (int i = 0; i < 11; ++i) out()[i] = results[i];
  }

  // Random bits cover subnormals, infinities and NaN; the first threads try zeros of both signs.
  GQ_DEVICE void floats() const {
    for (int i = 0; i < 10; ++i) {
      const u32 mask = threadIdx.x < 8 ? 0x80000000 : 0xFFFFFFFF;
      const float a = __uint_as_float(in()[3 * i] & mask),
                  b = __uint_as_float(in()[3 * i + 1] & mask);
      const float modest = (i32(in()[3 * i + 2]) >> 12) * 0.25f;
      const u16 half = ptx::float_to_half(i % 2 ? a : modest);
      const float results[] = {a * b,
                               a / b,
                               sqrtf(a),
                               modest * 1.1f + 0.3f,
                               fmaxf(a, b),
                               fminf(a, b),
                               fmaf(a, b, modest),
                               rintf(modest),
                               ptx::half_to_float(in()[i]),
                               ptx::half_to_float(half)};
      for (int j = 0; j < 10; ++j) out()[12 * i + j] = bits(results[j]);
      out()[12 * i + 10] = __float2int_rn(a);
      out()[12 * i + 11] = __float2int_rn(modest);
    }
  }

  GQ_DEVICE void shuffles() const {
    out()[0] = ptx::shuffle(in()[0], in()[1] % 32);
    out()[1] = ptx::shuffle_xor(in()[0], 5);
    out()[2] = ptx::shuffle_xor(u64(in()[0]) << 32, 16) >> 32;
    out()[3] = ptx::ballot(in()[0] & 1);
  }

  GQ_DEVICE void barriers() const {
    fill_shared(THREADS);
    ptx::sync_warp();
    out()[0] = shared()[threadIdx.x ^ 1];
    if (threadIdx.x < 64) return ptx::barrier_arrive(1, THREADS);
    ptx::barrier_sync(1, THREADS);
    out()[1] = shared()[threadIdx.x - 64];
  }

  GQ_DEVICE void global_memory() const {
    ptx::prefetch_l2(in());
    ptx::wait_for_previous_launch();
    ptx::allow_next_launch();
    i32* totals = reinterpret_cast<i32*>(output);
    ptx::atomic_add(totals, ptx::load_constant(in()) >> 8);
    ptx::atomic_max(totals + 1, in()[1]);
    ptx::fence_device();
    ptx::sync_block();
    out()[2] = ptx::load_coherent(totals);
    const u32 words[] = {in()[3], in()[4], in()[5], in()[6]};
    ptx::store_if<1>(words[0] & 1, out() + 3, words);
    ptx::store_if<2>(words[1] & 1, out() + 4, words);
    ptx::store_if<4>(words[2] & 1, out() + 8, words);
    const float scaled[] = {i16(words[0]) / 128.f, i8(words[1]) / 2.f, from_bits<float>(words[2]),
                            from_bits<float>(words[3] | 0x7F000000)};
    out()[13] = Run<u8, 4>::rounded(scaled).words[0];
    out()[12] = __funnelshift_lc(0, words[0], words[3] % 40);
  }

#if __CUDA_ARCH__ == 900
  // A starts `Shift` rows into its swizzle pattern. Rows lie as in the input, so appear swizzled.
  template <int Columns, int RowBytes, int Shift, class A, class B>
  GQ_DEVICE void wgmma() const {
    fill_shared((128 + Columns) * RowBytes / 4);
    ptx::fence_proxy_async();
    ptx::sync_block();
    const u64 a = ptx::tile_descriptor<RowBytes>(ptx::shared_memory() + Shift * RowBytes);
    const u64 b = ptx::tile_descriptor<RowBytes>(ptx::shared_memory() + 128 * RowBytes);
    i32 sums[Columns / 2] = {1};
    ptx::pin_registers<Columns / 2>(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < RowBytes / 32; ++k) {
      ptx::wgmma<Columns, A, B>(sums, a + 2 * k, b + 2 * k, k > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin_registers<Columns / 2>(sums);
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) out()[i] = sums[i];
  }

  // Loads 96 rows, and writes shared memory out as it lies.
  template <int RowBytes, bool Im2col>
  GQ_DEVICE void tma(const ptx::TensorMap& map) const {
    constexpr int BYTES = 96 * RowBytes;
    u64* barrier = reinterpret_cast<u64*>(ptx::shared_memory() + BYTES);
    if (threadIdx.x == 0) {
      ptx::prefetch_tensor_map(map);
      ptx::mbarrier_init(barrier, 2);
      ptx::fence_mbarrier_init();
      ptx::fence_proxy_async();
      ptx::mbarrier_arrive_expecting(barrier, BYTES);
      if (Im2col) ptx::tma_load_windows(shared(), map, barrier, 16, 0, 1, 1, 2, 1);
      if (!Im2col) ptx::tma_load(shared(), map, barrier, 16, 3, 1, 1);
    }
    ptx::sync_block();
    if (threadIdx.x == THREADS - 1) ptx::mbarrier_arrive(barrier);
    ptx::mbarrier_wait(barrier, 0);
    dump_shared(BYTES / 4);
  }
#endif
};
