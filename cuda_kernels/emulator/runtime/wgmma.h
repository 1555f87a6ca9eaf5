// wgmma. Each warp computes its 16 rows at once, but the operands stay busy until it has waited.
#pragma once

#include "mbarrier.h"
#include "warp.h"

namespace emulator {

constexpr u32 WARPS_IN_GROUP = 4;

struct ProductQueue {
  Agent agent;
  bool fenced;
  Stamp last;
  std::vector<Stamp> groups;  // the last stamp of each
};

struct Warpgroup {
  u32 arrived;
  const char* instruction;
};

static ProductQueue product_queues[MAX_THREADS / LANES];
static Warpgroup warpgroups[MAX_THREADS / LANES / WARPS_IN_GROUP];

inline ProductQueue& product_queue() { return product_queues[self().index / LANES]; }

inline void reset_wgmma() {
  std::fill_n(product_queues, block.warp_count, ProductQueue{});
  std::fill(std::begin(warpgroups), std::end(warpgroups), Warpgroup{});
}

// The four warps must all come, though their meeting orders no memory.
void warpgroup_meet(const char* instruction) {
  constexpr u32 THREADS = WARPS_IN_GROUP * LANES;
  const u32 index = self().index / THREADS;
  Warpgroup& group = warpgroups[index];
  if (group.arrived && strcmp(group.instruction, instruction)) {
    fail("divergent warpgroup: %s meets %s", instruction, group.instruction);
  }
  group.instruction = instruction;
  if (++group.arrived < THREADS) return suspend(instruction);
  group.arrived = 0;
  for (u32 i = 0; i < WARPS_IN_GROUP; ++i)
    block.warps[index * WARPS_IN_GROUP + i].runnable = ALL_LANES;
}

void wgmma_fence() {
  warpgroup_meet("wgmma.fence");
  product_queue().fenced = true;
  for (Operand& operand : self().wgmma_operands) operand.touched = false;
}

// Only swizzled rows are modelled, for which the leading byte offset is unused.
struct Descriptor {
  u32 start, stride_bytes, width;

  explicit Descriptor(u64 bits)
      : start((bits & 0x3FFF) * 16),
        stride_bytes((bits >> 32 & 0x3FFF) * 16),
        width(256 >> (bits >> 62)) {
    if (bits & 0x3FFFC000C000C000) fail("a wgmma descriptor has reserved or base-offset bits set");
    // It may start in any row: the swizzle is a function of the address, as in CuTe's layouts.
    if (width > 128 || start % 32 || stride_bytes % (8 * width)) {
      fail("a wgmma operand does not keep to a swizzle pattern");
    }
  }

  const u8* chunk(u32 row, u32 half) const {
    return swizzled_chunk(start + row / 8 * stride_bytes + row % 8 * width + half * 16, width);
  }
};

template <int Rows>
inline void read_rows(i16 (*rows)[32], Descriptor from, u32 first, bool is_signed, Access access) {
  u8 bytes[Rows][2][16];
  for (u32 i = 0; i < 2 * Rows; ++i) {
    const u8* chunk = from.chunk(first + i / 2, i % 2);
    read_shared(chunk, 16, access);
    memcpy(bytes[i / 2][i % 2], chunk, 16);
  }
  widen<Rows * 32>(rows[0], bytes, is_signed);
}

inline void hold_registers(i32* sums, int columns) {
  Thread& thread = self();
  const Span registers{reinterpret_cast<u8*>(sums), u64(columns) * 2};
  if (!thread.stack.holds(sums, registers.bytes)) fail("wgmma's sums are not in registers");
  auto& operands = thread.wgmma_operands;
  const auto same = [&](const Operand& other) { return other.registers.begin == registers.begin; };
  auto operand = std::find_if(operands.begin(), operands.end(), same);
  if (operand == operands.end()) operand = operands.insert(operand, Operand{});
  if (operand->touched || !product_queue().fenced) fail("a wgmma fence is missing");
  *operand = {registers, thread.warp->wgmma_committed, false};
}

void wgmma(i32* sums, int columns, u64 a, u64 b, bool accumulate, Signs signs) {
  hold_registers(sums, columns);
  if (!accumulate) std::fill_n(sums, columns / 2, 0);
  struct {
    i32* sums;
    u64 a, b;
  } operands{sums, a, b};
  collective("wgmma", operands, [&](auto of) {
    for (u32 lane = 0; lane < LANES; ++lane) {
      if (of(lane).a != a || of(lane).b != b) fail("the lanes of a wgmma differ in descriptors");
    }
    ProductQueue& queue = product_queue();
    if (!queue.agent) queue.agent = new_engine();
    const Access access{self(), queue.last = new_stamp(queue.agent), true};
    alignas(64) i16 left[16][32], right[8][32];
    read_rows<16>(left, Descriptor(a), self().index / LANES % WARPS_IN_GROUP * 16, signs.a, access);
    for (int column = 0; column < columns; column += 8) {
      read_rows<8>(right, Descriptor(b), column, signs.b, access);
      multiply<16, 32>(left, right, [&](u32 lane) { return of(lane).sums + column / 2; });
    }
  });
}

void wgmma_commit() {
  ProductQueue& queue = product_queue();
  collective("wgmma.commit_group", queue, [&](auto) {
    queue.groups.push_back(queue.last);
    ++self().warp->wgmma_committed;
  });
}

void wgmma_wait(int pending) {
  ProductQueue& queue = product_queue();
  Warp& warp = *self().warp;
  collective("wgmma.wait_group", queue, [&](auto) {
    const int finished = int(queue.groups.size()) - pending;
    if (finished <= int(warp.wgmma_retired)) return;
    warp.wgmma_retired = finished;
    for (u32 lane = 0; queue.agent && lane < LANES; ++lane) {
      learn(lanes_of(warp)[lane], queue.agent, queue.groups[finished - 1]);
    }
  });
}

inline void require_wgmma_finished() {
  const Stamp last = product_queue().last;
  if (last && !precedes(last, self())) fail("a thread ends with a wgmma in flight");
}

}  // namespace emulator
