// A formula over every element.
#pragma once

#include "launch.cuh"
#include "operands.cuh"

// A thread takes Items runs, and loads them all before it stores any. Neighbouring threads cover
// a patch of PatchRows rows by PatchRuns runs: one by one along a row, or, to transpose, a patch so
// tall that operands which are contiguous down the rows also use whole sectors.
template <class Formula, int Threads, int Items, int PatchRows, int PatchRuns>
struct Map {
  Upcoming upcoming;
  Formula formula;
  Divisor patches_across;

  GQ_DEVICE void run() const {
    await_inputs(upcoming);
    typename Formula::Cursor at[Items];
    typename Formula::Columns columns[Items];
    typename Formula::Elements elements[Items];
#pragma unroll
    for (int i = 0; i < Items; ++i) {
      at[i] = locate((upcoming.block() * Items + i) * Threads + threadIdx.x);
      columns[i] = formula.load_columns(at[i]);
      elements[i] = formula.load_elements(at[i]);
    }
#pragma unroll
    for (int i = 0; i < Items; ++i) {
      formula.store(at[i], formula.compute(columns[i], elements[i], nullptr));
    }
  }

  GQ_DEVICE typename Formula::Cursor locate(u32 item) const {
    i32 patch = item / (PatchRows * PatchRuns);
    const i32 run = patches_across.take(patch) * PatchRuns + item % PatchRuns;
    return formula.cursor(0, patch * PatchRows + item / PatchRuns % PatchRows, run * Formula::RUN);
  }
};
