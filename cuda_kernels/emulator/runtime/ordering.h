// The happens-before relation, by vector clocks with short cuts for block and warp barriers.
//
// An agent is a thread, or something that works beside the threads, such as the copies that
// complete on one mbarrier. An access bears its agent's stamp, and a thread takes a new stamp
// whenever it lets others learn of its past.
#pragma once

#include "block.h"

namespace emulator {

using Agent = u16;

// Agents that are not threads come first.
enum : Agent {
  COPY_IN_FLIGHT,   // never known to anyone
  PREVIOUS_LAUNCH,  // known after griddepcontrol.wait
  GLOBAL_ATOMIC,    // known after an atomic on global memory
  OTHER_BLOCKS,     // known after that and a fence
  FIRST_ENGINE,     // the loads of each mbarrier, and the wgmma of each warp
  FIRST_THREAD = 128,
};

// Stamps are even. The odd twin of one marks an atomic access.
constexpr Stamp ATOMIC = 1;

// How far an access is visible to the later blocks of its launch.
enum class Published : u8 { no, as_data, as_flag };

struct Ordering {
  Stamp launch_start, block_start;
  Stamp synced;  // earlier stamps of threads are known to the whole block
  Stamp in_flight;
  Agent next_engine;
  std::vector<Agent> agents;         // of this block's stamps
  std::vector<Published> published;  // of this launch's stamps
  bool fenced_since_publishing;
};

static Ordering ordering;

inline Agent agent_of(const Thread& thread) { return FIRST_THREAD + thread.index; }

inline Agent agent_of(Stamp stamp) { return ordering.agents[(stamp - ordering.block_start) / 2]; }

inline Thread* thread_of(Stamp stamp) {
  const Agent agent = agent_of(stamp);
  return agent >= FIRST_THREAD ? &block.threads[agent - FIRST_THREAD] : nullptr;
}

inline Stamp new_stamp(Agent agent) {
  if (block.request->next_stamp > 0xFFFF0000) fail("the launch is too long for the emulator");
  ordering.agents.push_back(agent);
  const Stamp stamp = block.request->next_stamp;
  block.request->next_stamp += 2;
  return stamp;
}

inline Agent new_engine() {
  if (ordering.next_engine == FIRST_THREAD) fail("too many mbarriers for the emulator");
  return ordering.next_engine++;
}

inline void advance(Thread& thread) { thread.stamp = new_stamp(agent_of(thread)); }

inline bool knows(const Thread& thread, Agent agent) {
  return thread.known[agent] >= ordering.block_start;
}

inline void learn(Thread& thread, Agent agent, Stamp stamp) {
  thread.known[agent] = std::max(thread.known[agent], stamp);
  thread.learned = true;
}

// Whether an access by this block happened before what `thread` does now.
inline bool precedes(Stamp stamp, const Thread& thread) {
  const Agent agent = agent_of(stamp);
  if (agent >= FIRST_THREAD) {
    if (stamp < ordering.synced || agent == agent_of(thread)) return true;
    const bool same_warp = (agent - FIRST_THREAD) / LANES == thread.index / LANES;
    if (same_warp && stamp < thread.warp->synced) return true;
  }
  return (stamp & ~ATOMIC) <= thread.known[agent];
}

// The same for an access by an earlier block of this launch.
inline bool handed_over(Stamp stamp, const Thread& thread) {
  const u32 index = (stamp - ordering.launch_start) / 2;
  if (index >= ordering.published.size()) return false;
  const Published state = ordering.published[index];
  if (state == Published::as_flag && (stamp & ATOMIC)) return knows(thread, GLOBAL_ATOMIC);
  return state != Published::no && knows(thread, OTHER_BLOCKS);
}

inline Clock empty_clock() { return Clock(FIRST_THREAD + block.warp_count * LANES); }

inline void join(Clock& into, const Clock& other) {
  Stamp* __restrict target = into.data();
  const Stamp* __restrict source = other.data();
  for (size_t i = 0, count = into.size(); i < count; ++i)
    target[i] = std::max(target[i], source[i]);
}

// Adds the thread's past to a barrier's clock.
inline void release(Thread& thread, Clock& clock) {
  if (thread.learned) join(clock, thread.known);
  if (thread.warp->synced) {
    Stamp* warp = &clock[agent_of(thread) - thread.lane()];
    for (u32 lane = 0; lane < LANES; ++lane) {
      warp[lane] = std::max(warp[lane], thread.warp->synced - 2);
    }
  }
  clock[agent_of(thread)] = thread.stamp;
  advance(thread);
}

inline void acquire(Thread& thread, const Clock& clock) {
  join(thread.known, clock);
  thread.learned = true;
}

// Makes each of the threads know the past of all. Returns the first stamp after that past.
inline Stamp merge(Thread* threads, u32 count) {
  const auto has_learned = [](const Thread& thread) { return thread.learned; };
  if (std::any_of(threads, threads + count, has_learned)) {
    for (u32 i = 1; i < count; ++i) {
      if (threads[i].learned) join(threads[0].known, threads[i].known);
    }
    for (u32 i = 1; i < count; ++i) threads[i].known = threads[0].known;
    for (u32 i = 0; i < count; ++i) threads[i].learned = count < block.thread_count;
  }
  const Stamp first = block.request->next_stamp;
  for (u32 i = 0; i < count; ++i) advance(threads[i]);
  return first;
}

// A global atomic hands over the writes that a fence has put before it.
inline void publish(Thread& thread) {
  const Stamp end = block.request->next_stamp;
  const auto state = [](Stamp stamp) -> Published& {
    return ordering.published[(stamp - ordering.launch_start) / 2];
  };
  ordering.published.resize((end - ordering.launch_start) / 2);
  for (Stamp stamp = ordering.block_start; stamp < end; stamp += 2) {
    const Thread* writer = thread_of(stamp);
    if (!writer || state(stamp) != Published::no) continue;
    const bool own_fence = stamp < writer->device_fence && precedes(writer->device_fence, thread);
    if (own_fence || stamp < thread.synced_at_device_fence) state(stamp) = Published::as_data;
  }
  state(thread.stamp) = Published::as_flag;
  ordering.fenced_since_publishing = false;
}

inline void start_ordering() {
  ordering.block_start = ordering.synced = block.request->next_stamp;
  ordering.agents.clear();
  ordering.next_engine = FIRST_ENGINE;
  ordering.fenced_since_publishing = false;
  ordering.in_flight = new_stamp(COPY_IN_FLIGHT);
}

}  // namespace emulator
