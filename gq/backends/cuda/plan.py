"""A program on a device: one arena, and one CUDA graph that is replayed for each run."""

import statistics
from collections.abc import Sequence
from typing import Any

from gq.backends.cuda import driver
from gq.backends.cuda.candidate import Candidate
from gq.backends.cuda.driver.gpu import GpuDriver
from gq.backends.cuda.memory import Constants, Memory
from gq.backends.cuda.transfer import Transfers
from gq.runtime.backend import Launch
from gq.runtime.memory import plan_arena
from gq.runtime.program import Program

_LAUNCHES_A_REPLAY = 10


class CudaPlan:
    """Runs the `chosen` candidates, which between them carry out `program`, in order."""

    def __init__(
        self,
        constants: Constants,
        program: Program,
        chosen: Sequence[Candidate],
        transfers: Transfers | None = None,
    ) -> None:
        self._driver = constants.driver
        self._transfers = transfers or Transfers(self._driver)
        tensors, arena_bytes = place_tensors(self._driver, program, chosen)
        self._inputs = [tensors[view.buffer] for view in program.inputs]
        self._outputs = [(tensors[view.buffer], view) for view in program.outputs]
        self._memory = Memory(constants, tensors)
        self._kernels = build_launches(self._memory, chosen)
        self._graph = self._driver.record(self._kernels)
        self.nbytes = arena_bytes + self._memory.scratch_bytes
        self.launches = [
            Launch(option.name, option.steps, kernel.source.text, option.bytes_moved)
            for option, kernel in zip(chosen, self._kernels, strict=True)
        ]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        pairs = list(zip(self._inputs, inputs, strict=True))
        return self._transfers.run(self._graph, pairs, self._outputs)

    def time(self, inputs: Sequence[Any], repeats: int) -> list[float]:
        self._upload(inputs)
        return self._driver.time(self._graph, repeats)

    def profile(self, inputs: Sequence[Any], repeats: int) -> list[float]:
        """Each launch is timed in a run of its own kind, lest the start of a graph be counted."""
        self._upload(inputs)
        count = _LAUNCHES_A_REPLAY if isinstance(self._driver, GpuDriver) else 1
        graphs = (self._driver.record([kernel] * count) for kernel in self._kernels)
        return [statistics.median(self._driver.time(graph, repeats)) / count for graph in graphs]

    def _upload(self, inputs: Sequence[Any]) -> None:
        self._transfers.send(list(zip(self._inputs, inputs, strict=True)))


def place_tensors(
    device: driver.Driver, program: Program, chosen: Sequence[Candidate]
) -> tuple[dict[Any, driver.Buffer], int]:
    """Each tensor's place in a new arena, and its size. Inputs survive, for a repeated run."""
    inputs = [view.buffer for view in program.inputs]
    outputs = [view.buffer for view in program.outputs]
    offsets, nbytes = plan_arena([inputs, *(option.buffers for option in chosen), inputs + outputs])
    arena = device.allocate(nbytes)
    return {buffer: arena.view(at, buffer.nbytes) for buffer, at in offsets.items()}, nbytes


def build_launches(memory: Memory, chosen: Sequence[Candidate]) -> list[driver.Launch]:
    launches = []
    for option in reversed(chosen):
        launches.append(option.build(memory))
        memory.end_launch()
    return launches[::-1]
