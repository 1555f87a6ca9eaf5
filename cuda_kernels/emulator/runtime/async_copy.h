// cp.async. The bytes move at once, but nothing may touch them until their thread has waited.
#pragma once

#include "memory.h"

namespace emulator {

struct CopyQueue {
  struct Copy {
    u32 offset, bytes, group;
  };
  std::vector<Copy> copies;
  u32 committed;
};

static CopyQueue copy_queues[MAX_THREADS];

template <u64 Bytes>
inline void start_copy(void* shared, const void* global, bool valid) {
  require_aligned(shared, Bytes, "cp.async target");
  write_shared(shared, Bytes, {self(), ordering.in_flight});
  if (valid) {
    require_aligned(global, Bytes, "cp.async source");
    read_global(global, Bytes, by(self()));
    memcpy(shared, global, Bytes);
  } else {
    memset(shared, 0, Bytes);
  }
}

void cp_async(void* shared, const void* global, int bytes, bool valid) {
  if (bytes == 16) start_copy<16>(shared, global, valid);
  if (bytes == 8) start_copy<8>(shared, global, valid);
  if (bytes == 4) start_copy<4>(shared, global, valid);
  CopyQueue& queue = copy_queues[self().index];
  queue.copies.push_back({shared_offset(shared, bytes), u32(bytes), queue.committed});
  if (block.request->count_traffic) {
    const void* instruction = __builtin_return_address(0);
    note_access(instruction, Path::copy, shared, bytes);
    note_access(instruction, Path::global_read, valid ? global : nullptr, bytes);
  }
}

void cp_async_commit() { ++copy_queues[self().index].committed; }

void cp_async_wait(int pending) {
  CopyQueue& queue = copy_queues[self().index];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group + pending < queue.committed; ++copy) {
    std::fill_n(shared_history(copy->offset).write, copy->bytes, self().stamp);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

inline void reset_copies() {
  for (u32 i = 0; i < block.thread_count; ++i) {
    copy_queues[i].copies.clear();
    copy_queues[i].committed = 0;
  }
}

}  // namespace emulator
