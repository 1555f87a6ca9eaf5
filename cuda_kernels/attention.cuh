// Attention as one kernel: queries times keys, a formula that folds each row, then times values.
//
// A block holds one head's keys and values, and a warp takes eight queries at a time. Four threads
// share a query, each with eight adjacent scores in every 32. Those are the fold's own lanes, so
// scores stay in registers from the first product to the second, and the bits are the usual ones.
#pragma once

#include "loaders.cuh"
#include "rows.cuh"

// A walker whose first input and main output are registers.
template <class Formula, int Slots, class Score, class Weight>
struct ScoreRow : AlongRow<Formula, Slots, Slots - 1> {
  using AlongRow<Formula, Slots, Slots - 1>::AlongRow;
  Run<Score, 8> scores[Slots];
  Run<Weight, 8> weights[Slots];
};

// A head has Steps x 32 channels of keys at most, and Width of values. There are Slots x 32 keys,
// the last 32 perhaps not all. The pitches are those of the two panels.
template <class Queries, class Keys, class Values, class Scoring, class Formula, class Row,
          class Epilogue, int Threads, int Steps, int KeyPitch, int Width, int ValuePitch>
struct Attention {
  static constexpr int SLOTS = Row::SLOTS, KEYS = SLOTS * FOLD_LANES;
  // Half of a tensor-core tile is left empty, which halves the scores that a thread must hold.
  using Scores = WarpSums<16, FOLD_LANES>;
  using Context = WarpSums<16, Width>;
  using Query = Run<u32, 2 * Steps>;
  Upcoming upcoming;
  Queries queries;
  Keys keys;
  Values values;
  Scoring scoring;
  Formula formula;
  Epilogue epilogue;
  Divisor blocks_a_head;
  i32 share;  // the queries of one block

  GQ_DEVICE void run() const {
    u8* key_panel = ptx::shared_memory();
    u8* value_panel = key_panel + KEYS * KeyPitch;
    i32 head = upcoming.block();
    const i32 first = blocks_a_head.take(head) * share, end = min(first + share, queries.rows);
    await_inputs(upcoming);
    Loader<Keys, KEYS, KeyPitch, Threads, 8>(keys, head, 0).load(key_panel, 0);
    ptx::cp_async_commit();
    i32 top = first + threadIdx.x / 32 * 8;
    Query query = load_query(head, top);
    Loader<Values, Width, ValuePitch, Threads, Epilogue::RUN>(values, head, 0).load(value_panel, 0);
    ptx::cp_async_wait<0>();
    ptx::sync_block();

#pragma unroll 1
    for (; top < end; top += Threads / 4) {
      const i32 index = top + Scores::row(0);
      Row row(formula, index < queries.rows ? head * queries.rows + index : NOWHERE);
      score(row, query, key_panel, scoring.cursor(head, index, Scores::template column<8>(0)));
      formula.run(row);
      query = load_query(head, top + Threads / 4);
      ptx::sync_warp();  // the last epilogue may read a scale that the formula has just stored
      attend(row, value_panel, head, index);
    }
  }

  GQ_DEVICE Query load_query(i32 head, i32 top) const {
    const auto row = queries.row(head, top + Scores::row(0));
    Query query;
#pragma unroll
    for (int i = 0; i < 2 * Steps; ++i) {
      query.words[i] = read_word(queries, row, i * 16 + lane_index() % 4 * 4);
    }
    return query;
  }

  GQ_DEVICE void score(Row& row, const Query& query, const u8* panel,
                       const typename Scoring::Cursor& start) const {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      Scores sums;
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        typename Scores::Right right;
        right.template load_right<KeyPitch>(panel + slot * FOLD_LANES * KeyPitch, 0,
                                            step * MMA_DEPTH);
        sums.template multiply<typename Queries::Element, typename Keys::Element>(
            {query.words[2 * step], 0, query.words[2 * step + 1], 0}, right);
      }
      i32 run[8];
      sums.gather(0, 0, run);
      const auto at = Row::at_slot(start, slot);
      row.scores[slot] =
          scoring.compute(scoring.load_columns(at), scoring.load_elements(at), run).passed();
    }
  }

  // The weights past the last key are junk, but the values that they meet are zero.
  GQ_DEVICE void attend(const Row& row, const u8* panel, i32 head, i32 index) const {
    constexpr int RUN = Epilogue::RUN;
    Context sums;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      typename Context::Right right;
      right.template load_right<ValuePitch>(panel, 0, slot * MMA_DEPTH);
      const auto& weights = row.weights[slot];
      sums.template multiply<decltype(weights[0]), typename Values::Element>(
          {weights.words[0], 0, weights.words[1], 0}, right);
    }
#pragma unroll
    for (int run = 0; run < Width / (4 * RUN); ++run) {
      i32 totals[RUN];
      sums.gather(0, run, totals);
      finish_run(epilogue, epilogue.cursor(head, index, Context::template column<RUN>(run)),
                 totals);
    }
  }
};
