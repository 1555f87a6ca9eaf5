"""One way to carry out some steps in one launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gq.backends.cuda.driver import Argument, Launch, Source
from gq.backends.cuda.memory import Memory
from gq.runtime.program import ConvStep, Step
from gq.runtime.views import Buffer, View

_CAPPED_ARCHITECTURES = (80, 90)


@dataclass(frozen=True, eq=False)
class Candidate:
    """`name` is also the kernel's, and `seconds` is the cost model's estimate until it is timed.

    `hidden` holds the buffers that pass between fused steps and never reach device memory.
    """

    name: str
    steps: tuple[Step, ...]
    seconds: float
    build: Callable[[Memory], Launch] = field(repr=False)
    hidden: frozenset[Buffer] = frozenset()

    @property
    def buffers(self) -> list[Buffer]:
        """All that it reads or writes in device memory."""
        views = (view for step in self.steps for view in step.reads + step.outputs)
        return [view.buffer for view in views if view.buffer not in self.hidden]

    @property
    def bytes_moved(self) -> int:
        return bytes_moved(self.steps, self.hidden)


def bytes_moved(steps: Sequence[Step], hidden: frozenset[Buffer] = frozenset()) -> int:
    """The size of what `steps` read from outside themselves, and of what they store."""
    written = {view.buffer for step in steps for view in step.outputs}
    touched: dict[View, int] = {}
    for step in steps:
        touched |= {v: _elements_read(step, v) for v in step.reads if v.buffer not in written}
        touched |= {v: v.distinct_size for v in step.outputs if v.buffer not in hidden}
    per_buffer: dict[Buffer, int] = {}
    for view, count in touched.items():
        per_buffer[view.buffer] = per_buffer.get(view.buffer, 0) + count
    tensors = sum(min(count, b.size) * b.itemsize for b, count in per_buffer.items())
    return tensors + sum(step.filters.nbytes for step in steps if isinstance(step, ConvStep))


def _elements_read(step: Step, view: View) -> int:
    if view in step.tables:
        return min(view.size, math.prod(step.shape))
    if isinstance(step, ConvStep) and view == step.image:
        taps = math.prod(step.shape[:2]) * math.prod(step.geometry.size)
        return min(view.size, taps * view.shape[-1])
    return view.distinct_size


@dataclass(frozen=True)
class Kernel:
    """An instance `type` of a template in `header`, whose `run()` is the whole kernel.

    `definitions` are the generated structs that it names. `resident` is how many of its blocks
    should fit on a multiprocessor, which caps its registers on the chips that it is sized for.
    """

    name: str
    header: str
    definitions: Sequence[str]
    type: str
    threads: int
    resident: int = 1

    def launch(
        self,
        memory: Memory,
        grid: tuple[int, ...],
        members: Sequence[Argument],
        shared_bytes: int = 0,
    ) -> Launch:
        """`members` are those of the struct after its first, the upcoming weights."""
        resident = self.resident if memory.device.arch in _CAPPED_ARCHITECTURES else 1
        entry = (
            f"using Kernel = {self.type};\n\n"
            f'extern "C" __global__ void __launch_bounds__({self.threads}, {resident})\n'
            f"    {self.name}(const __grid_constant__ Kernel kernel) {{\n  kernel.run();\n}}\n"
        )
        text = "\n\n".join([f'#include "{self.header}"', *self.definitions, entry])
        arguments = ((memory.upcoming, *members),)
        source = Source(text, self.name)
        return Launch(source, grid, (self.threads,), arguments, shared_bytes, overlaps=True)
