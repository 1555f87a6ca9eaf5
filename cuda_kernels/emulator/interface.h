// The calls that a kernel built for the host makes into the emulator's runtime.
#pragma once

#include "../types.cuh"

struct uint3 {
  u32 x, y, z;
};

namespace emulator {

// The signedness of a product's operands.
struct Signs {
  bool a, b;
};

// What a kernel's library tells the runtime about itself.
struct Kernel {
  void (*call)(void* const* arguments);
  const char* image_begin;
  const char* image_end;
  u32 parameter_count;
  const u32* parameter_sizes;
};

// `const` holds because each simulated thread has a stack of its own.
__attribute__((const)) uint3 thread_index();
__attribute__((const)) uint3 block_index();
__attribute__((const)) uint3 block_shape();
__attribute__((const)) uint3 grid_shape();
__attribute__((const)) u8* shared_memory();
u32 shared_address(const void* shared);

void sync_block();
void sync_warp();
void named_barrier(int id, int threads, bool wait);

void cp_async(void* shared, const void* global, int bytes, bool valid);
void cp_async_commit();
void cp_async_wait(int pending);

void ldmatrix(u32* fragment, const void* row, int matrices, bool transposed);
void mma_m8n8k16(i32* c, u32 a, u32 b, Signs signs);
void mma_m16n8k32(i32* c, const u32* a, const u32* b, Signs signs);
u64 shuffle(u64 value, int lane);
u32 ballot(bool vote);

enum class Atomic { add, max };
i32 atomic(Atomic operation, i32* target, i32 value);
void fence_device();
void require_constant(const void* global, int bytes);
void require_global(const void* global);
void wait_for_previous_launch();

void mbarrier_init(u64* barrier, int arrivals);
void mbarrier_arrive(u64* barrier, u32 expected_bytes);
void mbarrier_wait(u64* barrier, u32 parity);
void fence_proxy_async();

struct Coordinates {
  i32 start[4];
  u16 tap[2];
};
void tma_load(void* shared, const void* map, u64* barrier, Coordinates at, bool im2col);

void warpgroup_meet(const char* instruction);
void wgmma_fence();
void wgmma(i32* sums, int columns, u64 a, u64 b, bool accumulate, Signs signs);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
