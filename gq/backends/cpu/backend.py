"""Programs as schedules of native tasks."""

import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from gq.backends.cpu import isa as instruction_sets
from gq.backends.cpu import native
from gq.backends.cpu.arguments import Arguments
from gq.backends.cpu.heap import Heap, address_of, pages, round_up
from gq.backends.cpu.instance import Instance
from gq.backends.cpu.jobs import Parts, Schedule, Task
from gq.backends.cpu.site import Planned, Site, Weights
from gq.backends.cpu.splitting import split
from gq.backends.cpu.threads import Pool, usable_cores
from gq.errors import InputError
from gq.runtime.backend import Launch
from gq.runtime.program import ConvStep, Program, Step


class CpuBackend:
    """`threads` defaults to the cores at hand, and `isa` to the fastest instruction set."""

    name = "cpu"

    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        self.threads = threads or usable_cores()
        self.isa = instruction_sets.choose(isa)
        self._weights = Weights()

    @functools.cached_property
    def pool(self) -> Pool:
        return Pool(self.threads)

    def adopt(self, array: Any) -> np.ndarray:
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError, TypeError) as error:
            raise InputError(
                f"the CPU cannot read this {type(array).__name__} ({error}): pass a NumPy array"
            ) from error

    def plan(self, program: Program) -> "CpuPlan":
        with native.LOCK:
            return CpuPlan(self, program)

    def site(self, threads: int) -> Site:
        return Site(self.isa, threads, self._weights, Heap(1 << 18), {})


class CpuPlan:
    """Either the threads share each step of one instance, or each has its own, for whole parts."""

    def __init__(self, backend: CpuBackend, program: Program) -> None:
        self._program, self._pool = program, backend.pool
        self._site = site = backend.site(backend.threads)
        self._parts, part = split(program, site.threads)
        self._arguments = Arguments(program, site.heap)
        threads = [site.threads] if self._parts == 1 else [1] * min(site.threads, self._parts)
        arguments = self._arguments.address
        self._instances = [Instance(part, backend.site(n), arguments) for n in threads]
        pitch = self._instances[0].scratch_bytes
        self._scratch = pages(site.threads * pitch).reshape(site.threads, pitch)
        self._tasks = [planned.task for planned in self._instances[0].planned]
        # The last row counts finished items, and its last entry the parts that are taken.
        shape = site.threads + 1, round_up(len(self._tasks) + 2, 8)
        self._counters = site.heap.zeros(shape, np.int64)
        # A single part with no tasks only points the first instance at the arrays.
        self._binding = self._in_parts(self._instances[:1], 1, runs=False)
        if self._parts == 1:
            tasks = [self._binding, *self._tasks]
        else:
            tasks = [self._in_parts(self._instances, self._parts, runs=True)]
        self._is_parallel = site.threads > 1 and any(task.items > 1 for task in tasks)
        self._whole = self._schedule(tasks)

    @property
    def launches(self) -> list[Launch]:
        return [
            Launch(planned.kernel, (step,), self._describe(planned, step), _bytes_moved(step))
            for planned, step in zip(self._instances[0].planned, self._program.steps, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        instances = sum(instance.nbytes for instance in self._instances)
        return self._site.heap.nbytes + self._scratch.nbytes + instances

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = self._arguments.bind(inputs)
        self._execute(self._whole, self._is_parallel)
        return self._arguments.results(arrays)

    def time(self, inputs: Sequence[np.ndarray], repeats: int) -> list[float]:
        passes = self._time([self._whole], self._is_parallel, inputs, repeats)
        return [seconds for (seconds,) in passes]

    def profile(self, inputs: Sequence[np.ndarray], repeats: int) -> list[float]:
        """Of a batch in parts, the first is timed, and counts for all that one thread takes."""
        is_parallel = self._is_parallel and self._parts == 1
        _, *steps = zip(*self._time(self._singles, is_parallel, inputs, repeats), strict=True)
        return [statistics.median(times) * self._parts / len(self._instances) for times in steps]

    @functools.cached_property
    def _singles(self) -> list[int]:
        return [self._schedule([task]) for task in (self._binding, *self._tasks)]

    def _time(
        self,
        schedules: Sequence[int],
        is_parallel: bool,
        inputs: Sequence[np.ndarray],
        repeats: int,
    ) -> list[list[float]]:
        arrays, passes = self._arguments.bind(inputs), []
        for _ in range(repeats):
            moments = [time.perf_counter()]
            for schedule in schedules:
                self._execute(schedule, is_parallel)
                moments.append(time.perf_counter())
            passes.append(np.diff(moments).tolist())
        del arrays  # only now may they be freed
        return passes

    def _in_parts(self, instances: Sequence[Instance], count: int, runs: bool) -> Task:
        heap, taken = self._site.heap, address_of(self._counters[-1, -1:])
        jobs = [
            Parts(
                parts=count,
                taken=taken,
                bindings=heap.records(*instance.bindings),
                binding_count=len(instance.bindings),
                tasks=heap.records(*(planned.task for planned in instance.planned)),
                task_count=len(instance.planned) if runs else 0,
            )
            for instance in instances
        ]
        return self._site.task("scheduler.parts", len(jobs), *jobs)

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
                scratch_pitch=self._scratch.strides[0],
            )
        )

    def _execute(self, schedule: int, is_parallel: bool) -> None:
        self._counters.fill(0)
        self._pool.run(schedule, is_parallel)

    def _describe(self, planned: Planned, step: Step) -> str:
        lines = [f"# {planned.kernel} for {self._site.isa.name}, in {planned.task.items} items"]
        lines += [f"%{n} = {line}" for n, line in enumerate(step.formula.instructions)]
        return "\n".join(lines)


def _bytes_moved(step: Step) -> int:
    views = step.reads + step.outputs
    weights = step.weights.data.nbytes if isinstance(step, ConvStep) else 0
    return weights + sum(view.distinct_size * view.buffer.itemsize for view in views)
