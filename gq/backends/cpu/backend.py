"""Programs as schedules of native tasks over one arena."""

import functools
import statistics
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from gq.backends.cpu import isa as instruction_sets
from gq.backends.cpu.elementwise import plan_map, plan_rows
from gq.backends.cpu.gemm import plan_conv, plan_matmul
from gq.backends.cpu.heap import LINE, Heap, address_of, pages, round_up
from gq.backends.cpu.jobs import SLACK, Schedule, Task
from gq.backends.cpu.site import Planned, Site, Weights
from gq.backends.cpu.threads import Pool, usable_cores
from gq.backends.cpu.windows import is_depthwise, plan_depthwise, plan_pool
from gq.backends.cpu.winograd import plan_winograd, suits_winograd
from gq.errors import InputError
from gq.runtime.backend import Launch
from gq.runtime.memory import plan_arena
from gq.runtime.program import ConvStep, MapStep, MatmulStep, PoolStep, Program, RowStep, Step
from gq.runtime.views import View


class CpuBackend:
    """`threads` defaults to the cores at hand, and `isa` to the fastest instruction set."""

    name = "cpu"

    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        self.threads = threads or usable_cores()
        self.isa = instruction_sets.choose(isa)
        self._weights = Weights()
        self._planning = threading.Lock()

    @functools.cached_property
    def _pool(self) -> Pool:
        return Pool(self.isa, self.threads)

    def adopt(self, array: Any) -> np.ndarray:
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError, TypeError) as error:
            raise InputError(
                f"the CPU cannot read this {type(array).__name__} ({error}): pass a NumPy array"
            ) from error

    def plan(self, program: Program) -> "CpuPlan":
        with self._planning:
            site = Site(self.isa, self.threads, self._weights, Heap(1 << 18), {})
            return CpuPlan(program, site, self._pool)


def _plan_step(site: Site, step: Step) -> Planned:
    match step:
        case ConvStep() if is_depthwise(step):
            return plan_depthwise(site, step)
        case ConvStep() if suits_winograd(site, step):
            return plan_winograd(site, step)
        case ConvStep():
            return plan_conv(site, step)
        case MatmulStep():
            return plan_matmul(site, step)
        case PoolStep():
            return plan_pool(site, step)
        case RowStep():
            return plan_rows(site, step)
    assert isinstance(step, MapStep)
    return plan_map(site, step)


class CpuPlan:
    """Inputs are copied into the arena, where kernels may read whole vectors past their end."""

    def __init__(self, program: Program, site: Site, pool: Pool) -> None:
        self._program, self._site, self._pool = program, site, pool
        uses = [program.inputs, *(step.reads + step.outputs for step in program.steps)]
        uses.append(program.outputs)
        self._offsets, size = plan_arena([[v.buffer for v in views] for views in uses], (), LINE)
        self._arena = pages(size)
        start = address_of(self._arena)
        site.places.update((buffer, start + offset) for buffer, offset in self._offsets.items())
        self._inputs = [self._array(view) for view in program.inputs]
        self._outputs = [self._array(view) for view in program.outputs]
        self._planned = [_plan_step(site, step) for step in program.steps]
        largest = max((planned.scratch_bytes for planned in self._planned), default=0)
        self._scratch_pitch = round_up(largest + SLACK, 4096)
        self._scratch = pages(site.threads * self._scratch_pitch)
        tasks = [planned.task for planned in self._planned]
        self._counters = site.heap.zeros((site.threads + 1, round_up(len(tasks), 8)), np.int64)
        self._board = site.heap.records((0, 0))
        self._is_parallel = site.threads > 1 and any(task.items > 1 for task in tasks)
        self._whole = self._schedule(tasks)

    @property
    def launches(self) -> list[Launch]:
        return [
            Launch(planned.kernel, (step,), self._describe(planned, step), _bytes_moved(step))
            for planned, step in zip(self._planned, self._program.steps, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        return self._arena.nbytes + self._scratch.nbytes + self._site.heap.nbytes

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self._load(inputs)
        self._execute(self._whole)
        return [output.copy() for output in self._outputs]

    def time(self, inputs: Sequence[np.ndarray], repeats: int) -> list[float]:
        return [seconds for (seconds,) in self._time([self._whole], inputs, repeats)]

    def profile(self, inputs: Sequence[np.ndarray], repeats: int) -> list[float]:
        passes = self._time(self._singles, inputs, repeats)
        return [statistics.median(seconds) for seconds in zip(*passes, strict=True)]

    @functools.cached_property
    def _singles(self) -> list[int]:
        return [self._schedule([planned.task]) for planned in self._planned]

    def _time(
        self, schedules: Sequence[int], inputs: Sequence[np.ndarray], repeats: int
    ) -> list[list[float]]:
        passes = []
        for _ in range(repeats):
            self._load(inputs)
            moments = [time.perf_counter()]
            for schedule in schedules:
                self._execute(schedule)
                moments.append(time.perf_counter())
            passes.append(np.diff(moments).tolist())
        return passes

    def _array(self, view: View) -> np.ndarray:
        if view.buffer.data is not None:
            return view.buffer.data.reshape(view.shape)
        start = self._offsets[view.buffer]
        return self._arena[start : start + view.buffer.nbytes].view(view.dtype).reshape(view.shape)

    def _schedule(self, tasks: Sequence[Task]) -> int:
        heap = self._site.heap
        return heap.records(
            Schedule(
                tasks=heap.records(*tasks),
                task_count=len(tasks),
                threads=self._site.threads,
                counters=address_of(self._counters),
                counter_pitch=self._counters.strides[0],
                scratch=address_of(self._scratch),
                scratch_pitch=self._scratch_pitch,
            )
        )

    def _load(self, inputs: Sequence[np.ndarray]) -> None:
        for place, array in zip(self._inputs, inputs, strict=True):
            place[...] = array

    def _execute(self, schedule: int) -> None:
        self._counters.fill(0)
        self._pool.run(schedule, self._board, self._is_parallel)

    def _describe(self, planned: Planned, step: Step) -> str:
        lines = [f"# {planned.kernel} for {self._site.isa.name}, in {planned.task.items} items"]
        lines += [f"%{n} = {line}" for n, line in enumerate(step.formula.instructions)]
        return "\n".join(lines)


def _bytes_moved(step: Step) -> int:
    views = step.reads + step.outputs
    weights = step.weights.data.nbytes if isinstance(step, ConvStep) else 0
    return weights + sum(view.distinct_size * view.buffer.itemsize for view in views)
