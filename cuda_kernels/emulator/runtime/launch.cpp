// The emulator's runtime: runs a launch, block by block.

#include <sys/mman.h>

#include <mutex>

#include "async_copy.h"
#include "barriers.h"
#include "hooks.h"
#include "tma.h"
#include "warp.h"
#include "wgmma.h"

namespace emulator {

uint3 thread_index() {
  const uint3 shape = block.request->block;
  const u32 index = self().index;
  if (index < shape.x) return {index, 0, 0};
  return {index % shape.x, index / shape.x % shape.y, index / shape.x / shape.y};
}

uint3 block_index() { return block.index; }

uint3 block_shape() { return block.request->block; }

uint3 grid_shape() { return block.request->grid; }

u8* shared_memory() { return block.shared; }

u32 shared_address(const void* shared) { return SHARED_BASE + shared_offset(shared, 1); }

namespace {

[[noreturn]] void run_thread() {
  block.request->kernel->call(block.request->arguments);
  require_wgmma_finished();
  if (block.live_threads == 1) require_loads_awaited();
  self().waits_for = nullptr;
  --block.live_threads;
  open_block_barrier();
  suspend(nullptr);
  __builtin_unreachable();
}

void start_thread(u32 index, char* stacks) {
  // Stacks of equal alignment would all compete for the same cache sets.
  const u32 bytes = STACK_BYTES - index % 64 * 320;
  char* stack = stacks + size_t(index) * STACK_BYTES;
  Thread& thread = block.threads[index];
  thread.fiber.prepare(stack, bytes, run_thread);
  thread.stack = {reinterpret_cast<u8*>(stack), bytes};
  thread.index = index;
  thread.warp = &block.warps[index / LANES];
  thread.waits_for = "its start";
  thread.learned = false;
  thread.device_fence = thread.synced_at_device_fence = 0;
  thread.proxy_fences.clear();
  thread.wgmma_operands.clear();
  advance(thread);
  wake(thread);
}

void run_block(char* stacks) {
  start_ordering();
  reset_barriers();
  reset_copies();
  reset_mbarriers();
  reset_wgmma();
  std::fill_n(block.warps, block.warp_count, Warp{});
  for (u32 i = 0; i < block.thread_count; ++i) start_thread(i, stacks);
  block.live_threads = block.thread_count;
  block.current = &block.threads[block.descending ? (block.warp_count - 1) * LANES : 0];
  block.host.switch_to(self().fiber);
  if (block.request->count_traffic) count_noted_accesses();
}

void start_launch(Request& request) {
  block.request = &request;
  block.thread_count = request.block.x * request.block.y * request.block.z;
  block.warp_count = (block.thread_count + LANES - 1) / LANES;
  ordering.launch_start = request.next_stamp;
  ordering.published.clear();
  for (u32 i = 0; i < block.thread_count; ++i) block.threads[i].known = empty_clock();
  for (auto& stamps : shared_stamps) std::fill_n(stamps, request.shared_bytes, 0);
}

void run_launch(Request& request, char* stacks) {
  start_launch(request);
  const uint3 grid = request.grid;
  const u64 blocks = u64(grid.x) * grid.y * grid.z;
  for (u64 i = 0; i < blocks && !request.fault[0]; ++i) {
    block.index = {u32(i % grid.x), u32(i / grid.x % grid.y), u32(i / grid.x / grid.y)};
    block.descending = i % 2;
    run_block(stacks);
  }
}

}  // namespace
}  // namespace emulator

// Returns when the launch has ended, with `fault` empty if all went well.
extern "C" void gq_emulator_launch(emulator::Request* request) {
  using namespace emulator;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  static void* const stacks =
      mmap(nullptr, size_t(MAX_THREADS) * STACK_BYTES, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) {
    snprintf(request->fault, sizeof request->fault, "no memory for the threads' stacks");
  } else {
    run_launch(*request, static_cast<char*>(stacks));
  }
}
