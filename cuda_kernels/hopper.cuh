// The product on Hopper: wgmma fed by TMA, in blocks that stay and work through many tiles.
//
// One thread fills a ring of stages. Teams of warpgroups take tiles in turn, so that one team
// multiplies while the others run their epilogues.
#pragma once

#include "hopper_sources.cuh"
#include "launch.cuh"
#include "tile.cuh"

// A warpgroup has Slabs x 64 rows by Width columns, and a team is Down x Across warpgroups.
template <int Slabs, int Width, int Down, int Across, int Teams, int Registers>
struct HopperTile {
  static constexpr int SLABS = Slabs, WIDTH = Width, ROWS = 64 * Slabs * Down,
                       COLUMNS = Width * Across;
  static constexpr int TEAMS = Teams, GROUPS = Down * Across, TEAM_WARPS = 4 * GROUPS;
  static constexpr int REGISTERS = Registers, PRODUCER_REGISTERS = GROUPS * Teams == 2 ? 40 : 32;

  // Where a warpgroup's part of the tile starts.
  struct Part {
    int row, column;
  };

  GQ_DEVICE static Part part(int group) {
    return {group / Across % Down * Slabs * 64, group % Across * Width};
  }

  // A warp has 16 rows of each slab.
  struct Sums : WarpSums<16 * Slabs, Width> {
    GQ_DEVICE static int row(int i) { return i / 2 * 64 + i % 2 * 8 + lane_index() / 4; }
    GQ_DEVICE i32* slab(int i) { return this->quads[i * Width / 8]; }
    GQ_DEVICE void pin() { ptx::pin_registers<Slabs * Width / 2>(slab(0)); }
  };
};

// The shared memory of a block: barriers, then any weights that stay, then the stages.
struct Ring {
  static constexpr int MOST_STAGES = 32, BARRIER_BYTES = 1024;
  Divisor stages;
  i32 weight_bytes, stage_bytes, left_bytes, loaded_bytes;

  // A stage, and the parity of the number of times that it was used before.
  struct Slot {
    i32 stage, lap;
  };

  GQ_DEVICE Slot slot(i32 step) const {
    const i32 stage = stages.take(step);
    return {stage, step % 2};
  }

  GQ_DEVICE void advance(Slot& slot) const {
    if (++slot.stage == stages.value) slot = {0, slot.lap ^ 1};
  }

  GQ_DEVICE static u64* filled(i32 stage) {
    return reinterpret_cast<u64*>(ptx::shared_memory()) + stage;
  }
  GQ_DEVICE static u64* emptied(i32 stage) { return filled(MOST_STAGES + stage); }
  GQ_DEVICE static u64* weights_loaded() { return filled(2 * MOST_STAGES); }
  GQ_DEVICE static u64* turn(int team) { return weights_loaded() + 1 + team; }
  GQ_DEVICE static u8* weights() { return ptx::shared_memory() + BARRIER_BYTES; }
  GQ_DEVICE u8* stage(i32 index) const { return weights() + weight_bytes + index * stage_bytes; }
};

// Tiles go down a band of rows, then across, so that tiles in progress share operands in L2.
struct TileOrder {
  i32 count;
  Divisor band, across, bands;

  struct Place {
    i32 batch, top, left;
  };

  template <class Tile>
  GQ_DEVICE Place place(i32 index) const {
    const i32 within = band.take(index), column = across.take(index);
    const i32 row = bands.take(index) * band.value + within;
    return {index, row * Tile::ROWS, column * Tile::COLUMNS};
  }
};

// Gives each lane 8 adjacent columns in every 32, where B's rows could not be packed in that order.
template <class Sums>
GQ_DEVICE void exchange_columns(Sums& sums) {
#pragma unroll
  for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = lane_index() & bit;
#pragma unroll
    for (int i = 0; i < 4 * Sums::QUADS; ++i) {
      if (i / 4 & bit) continue;
      i32 &low = sums.quads[i / 4][i % 4], &high = sums.quads[i / 4 + bit][i % 4];
      const i32 received = ptx::shuffle_xor(upper ? low : high, bit);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
}

enum class Right {
  resident,  // packed weights. A block keeps to one tile of columns, and loads them once.
  packed,    // packed weights, loaded with each stage
  plain,     // rows in their own order
};

template <class Tile, int Depth, class A, class B, class Epilogue, Right Mode>
struct HopperGemm {
  Upcoming upcoming;
  A a;
  B b;
  Epilogue epilogue;
  TileOrder tiles;
  Ring ring;
  i32 steps;  // stages in a tile

  GQ_DEVICE void run() const {
    if (threadIdx.x == 0) prepare();
    ptx::sync_block();
    // The shuffle shows the compiler that a warp takes one branch as a whole.
    const int group = ptx::shuffle(int(threadIdx.x / ptx::WARPGROUP_SIZE), 0);
    if (group == 0) {
      ptx::release_registers<Tile::PRODUCER_REGISTERS>();
      await_inputs(upcoming);
      if (threadIdx.x == 0) produce();
    } else {
      ptx::claim_registers<Tile::REGISTERS>();
      consume((group - 1) / Tile::GROUPS, Tile::part(group - 1));
    }
  }

 private:
  static constexpr bool RESIDENT = Mode == Right::resident;
  static constexpr int RIGHT_BYTES = Tile::COLUMNS * Depth;
  static_assert(RESIDENT || A::TAPS == 1, "a stage holds the weights of one tap only");
  using Sums = typename Tile::Sums;
  using Part = typename Tile::Part;

  // What the sums and the operands loaded ahead may take. Unless the constants of all columns fit,
  // those of one run need room beside them.
  static constexpr u32 ROOM = 4 * (Tile::REGISTERS - 44);
  static constexpr u32 ONE_RUN = sizeof(typename Epilogue::Columns);
  static constexpr bool ALL_FITS = WarpEpilogue<Sums, Epilogue, ROOM>::EARLY_COLUMNS;
  using Finisher = WarpEpilogue<Sums, Epilogue, ALL_FITS ? ROOM : ROOM - ONE_RUN>;

  GQ_DEVICE TileOrder::Place locate(i32 tile) const {
    return tiles.place<Tile>(upcoming.ordered(tile, tiles.count));
  }

  GQ_DEVICE void prepare() const {
    ptx::prefetch_tensor_map(a.map);
    ptx::prefetch_tensor_map(b.map);
#pragma unroll 1
    for (i32 stage = 0; stage < ring.stages.value; ++stage) {
      ptx::mbarrier_init(Ring::filled(stage), 1);
      ptx::mbarrier_init(Ring::emptied(stage), Tile::TEAM_WARPS);
    }
    for (int team = 0; team < Tile::TEAMS; ++team)
      ptx::mbarrier_init(Ring::turn(team), Tile::TEAM_WARPS);
    ptx::mbarrier_init(Ring::weights_loaded(), 1);
    ptx::fence_mbarrier_init();
    ptx::fence_proxy_async();
    if constexpr (RESIDENT) load_weights();
  }

  GQ_DEVICE void load_weights() const {
    auto reader = b.start(0, locate(blockIdx.x).left);
    ptx::mbarrier_arrive_expecting(Ring::weights_loaded(), ring.weight_bytes);
#pragma unroll 1
    for (i32 offset = 0; offset < ring.weight_bytes; offset += RIGHT_BYTES) {
      reader.load(Ring::weights() + offset, Ring::weights_loaded());
    }
  }

  GQ_DEVICE void produce() const {
    Ring::Slot slot{0, 0};
#pragma unroll 1
    for (i32 tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
      const auto place = locate(tile);
      auto left = a.start(place.batch, place.top);
      auto right = b.start(place.batch, place.left);
#pragma unroll 1
      for (i32 step = 0; step < steps; ++step, ring.advance(slot)) {
        u64* filled = Ring::filled(slot.stage);
        ptx::mbarrier_wait(Ring::emptied(slot.stage), slot.lap ^ 1);
        ptx::mbarrier_arrive_expecting(filled, ring.loaded_bytes);
        left.load(ring.stage(slot.stage), filled);
        if (!RESIDENT) right.load(ring.stage(slot.stage) + ring.left_bytes, filled);
      }
    }
  }

  GQ_DEVICE void consume(int team, Part part) const {
    const int warp_row = part.row + threadIdx.x / ptx::WARP_SIZE % 4 * 16;
    Finisher finisher(epilogue, 0, 0, locate(blockIdx.x).left + part.column);
    if (RESIDENT) finisher.preload_columns();
    await_inputs(upcoming);
    if (RESIDENT) ptx::mbarrier_wait(Ring::weights_loaded(), 0);

    Sums sums;
    u32 parity = team == 0;
#pragma unroll 1
    for (i32 turn = team; blockIdx.x + turn * gridDim.x < tiles.count; turn += Tile::TEAMS) {
      const auto place = locate(blockIdx.x + turn * gridDim.x);
      finisher.batch = place.batch;
      finisher.top = place.top + warp_row;
      if (!RESIDENT) finisher.left = place.left + part.column;
      if (!RESIDENT) finisher.preload_columns();
      finisher.preload_elements();
      // The product ignores the old sums, but only this tells the compiler that they are dead.
      if (!ALL_FITS) sums = {};
      // A parity tells only one lap from the next, so no team may look at the ring out of turn.
      if (Tile::TEAMS > 1) ptx::mbarrier_wait(Ring::turn(team), parity);
      parity ^= 1;
      multiply(sums, ring.slot(turn * steps), part, Ring::turn((team + 1) % Tile::TEAMS));
      if constexpr (Mode == Right::plain && Epilogue::RUN == 8) exchange_columns(sums);
      finisher.finish(sums);
    }
  }

  // One stage's products stay in flight while those of the next are issued.
  GQ_DEVICE void multiply(Sums& sums, Ring::Slot slot, Part part, u64* next_turn) const {
    const bool signals = lane_index() == 0;
    i32 previous = 0;
    sums.pin();
#pragma unroll 1
    for (i32 step = 0; step < steps; ++step, ring.advance(slot)) {
      ptx::mbarrier_wait(Ring::filled(slot.stage), slot.lap);
      ptx::wgmma_fence();
      multiply_stage(sums, ring.stage(slot.stage), part, step);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (signals && step > 0) ptx::mbarrier_arrive(Ring::emptied(previous));
      previous = slot.stage;
    }
    if (signals && Tile::TEAMS > 1) ptx::mbarrier_arrive(next_turn);
    ptx::wgmma_wait<0>();
    sums.pin();
    if (signals) ptx::mbarrier_arrive(Ring::emptied(previous));
  }

  GQ_DEVICE void multiply_stage(Sums& sums, const u8* stage, Part part, i32 step) const {
#pragma unroll
    for (int tap = 0; tap < A::TAPS; ++tap) {
      const u8* columns =
          RESIDENT ? Ring::weights() + (tap * steps + step) * RIGHT_BYTES : stage + ring.left_bytes;
      const u64 left = ptx::tile_descriptor<Depth>(stage + (part.row + a.tap_row(tap)) * Depth);
      const u64 right = ptx::tile_descriptor<Depth>(columns + part.column * Depth);
#pragma unroll
      for (int i = 0; i < Depth / MMA_DEPTH * Tile::SLABS; ++i) {
        const int slab = i % Tile::SLABS, byte = i / Tile::SLABS * MMA_DEPTH;
        ptx::wgmma<Tile::WIDTH, typename A::Element, typename B::Element>(
            sums.slab(slab), left + (slab * 64 * Depth + byte) / 16, right + byte / 16,
            step > 0 || tap > 0 || byte > 0);
      }
    }
  }
};
