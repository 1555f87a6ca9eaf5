"""Kernels that fold rows: softmax, layer norm, per-row scales and global pools."""

import functools
import math
from collections.abc import Iterator

from gq.backends.cuda import cost
from gq.backends.cuda.candidate import Candidate, Kernel, bytes_moved
from gq.backends.cuda.codegen.folds import define_folds
from gq.backends.cuda.codegen.space import Space, is_constant, reshaped, vector_width
from gq.backends.cuda.codegen.text import ceil_div, divisor, power_of_two_from, round_up, template
from gq.backends.cuda.driver import Device, Launch
from gq.backends.cuda.memory import Memory
from gq.ops.reduction import LANES
from gq.runtime.formula import Fold
from gq.runtime.program import RowStep, Step
from gq.runtime.views import View

_THREADS = 128
# Rows of run-time length share kernels by these capacities, in groups of 32 elements.
_SLOT_COUNTS = (4, 8, 16, 32)
_MOST_KEPT = 48  # values a thread, of each kind
_LONG_ROWS = range(257, 8193)  # a block shares each, if its folds allow
_SEGMENT_SLOTS = 8


def candidates(step: Step, device: Device) -> Iterator[Candidate]:
    if not isinstance(step, RowStep):
        return
    instructions = math.prod(step.shape) * (cost.instruction_count(step.formula) + 4)
    seconds = cost.streaming(device, instructions, bytes_moved([step]))
    if _is_contiguous_across(step):
        yield Candidate("rows_across", (step,), seconds, functools.partial(_across, step))
    elif step.shape[-1] in _LONG_ROWS and all(map(_is_associative, _folds(step))):
        yield Candidate("rows_long", (step,), seconds, functools.partial(_in_segments, step))
    else:
        space = Space.of(step)
        kept = _capacity(space)[0]
        runs = [n for n in (4, 2) if n <= _widest_run(space) and n * kept <= _MOST_KEPT]
        yield from (_along(step, space.with_run(run), device) for run in (*runs[:1], 1))


def _folds(step: RowStep) -> list[Fold]:
    return [fold for fold in step.formula.instructions if isinstance(fold, Fold)]


def _is_associative(fold: Fold) -> bool:
    return fold.dtype[0] != "f" or fold.reducer in ("max", "min")


def _widest_run(space: Space) -> int:
    moving = (view for view in space.inputs + space.outputs if view.strides[-1])
    return min((vector_width(view, most=4) for view in moving), default=1)


def _is_contiguous_across(step: RowStep) -> bool:
    if len(step.shape) < 2 or not step.inputs:
        return False
    largest = max(step.inputs, key=lambda view: view.distinct_size)
    return largest.strides[-2] == 1 and abs(largest.strides[-1]) > 1


def _along(step: RowStep, space: Space, device: Device) -> Candidate:
    """Longer runs take fewer loads and shuffles; shorter ones spread a row over more threads."""
    slots, whole = _capacity(space)
    name, rows = f"rows_{LANES // space.run}_threads", _THREADS * space.run // LANES
    each = cost.instruction_count(step.formula) / 2 + len(step.reads + step.outputs) / space.run
    moved, blocks = bytes_moved([step]), ceil_div(space.rows, rows)
    work = cost.Work(
        blocks=blocks,
        threads=_THREADS,
        registers=min(64 + 3 * slots * space.run, 168),
        instructions=rows * space.columns * each + 60 * len(_folds(step)) * _THREADS,
        global_traffic=moved / blocks,
    )

    def build(memory: Memory) -> Launch:
        definition = define_folds("Formula", space, -1, in_registers=slots > 0)
        kind = template("Rows", "Formula", _THREADS, slots, whole)
        kernel = Kernel(name, "rows.cuh", [definition], kind, _THREADS, resident=3)
        return kernel.launch(memory, (blocks,), (space.argument(memory),))

    return Candidate(name, (step,), cost.estimate(device, work, moved), build)


def _capacity(space: Space) -> tuple[int, int]:
    """How many groups of 32 elements stay in registers (or 0), and how many are surely full.

    A row with weights along it has a length that is the model's own, so that may be compiled in.
    """
    slots = ceil_div(space.columns, LANES)
    fixed = any(is_constant(view) and view.strides[-1] for view in space.inputs)
    if fixed and slots <= _MOST_KEPT:
        return slots, space.columns // LANES
    return next((count for count in _SLOT_COUNTS if count >= slots), 0), 0


def _in_segments(step: RowStep, memory: Memory) -> Launch:
    space = Space.of(step)
    space = space.with_run(_widest_run(space))
    groups = ceil_div(space.columns, LANES)
    segments = max(power_of_two_from(ceil_div(groups, _SEGMENT_SLOTS)), space.run)
    kind = template("LongRows", "Formula", round_up(ceil_div(groups, segments), 2), segments)
    definition = define_folds("Formula", space, -1, in_registers=True)
    kernel = Kernel("rows_long", "rows.cuh", [definition], kind, segments * LANES // space.run)
    return kernel.launch(memory, (space.rows,), (space.argument(memory),), segments * LANES * 8)


def _across(step: RowStep, memory: Memory) -> Launch:
    batch_rank = max(len(step.shape) - 2, 1)

    def arrange(view: View) -> View:
        view = reshaped(view, (1, *view.shape)) if len(view.shape) == 2 else view
        return view.transpose((*range(batch_rank), batch_rank + 1, batch_rank))

    space = Space.of(step, batch_rank, arrange)
    space = space.with_run(math.gcd(4, space.columns))
    across, slices = _block_shape(space.rows, any(fold.dtype[0] == "f" for fold in _folds(step)))
    blocks = ceil_div(space.columns, across * space.run)
    definition = define_folds("Formula", space, -2, in_registers=False)
    kind = template("AcrossRows", "Formula", across, slices)
    kernel = Kernel("rows_across", "rows.cuh", [definition], kind, across * slices)
    members = (space.argument(memory), divisor(blocks))
    return kernel.launch(memory, (space.batches * blocks,), members, kernel.threads * space.run * 8)


def _block_shape(length: int, ordered: bool) -> tuple[int, int]:
    """Threads across and down. Integers fold in any order, so their slices can suit the length."""
    if ordered or 256 <= length < 2048:
        return 8, LANES
    return (32, 8) if length < 256 else (8, 128)
