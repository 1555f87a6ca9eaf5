"""Pools and depthwise convolutions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gq.backends.cuda import cost
from gq.backends.cuda.candidate import Candidate, Kernel, bytes_moved
from gq.backends.cuda.codegen.epilogue import define_epilogue
from gq.backends.cuda.codegen.printer import c_type
from gq.backends.cuda.codegen.space import Space, vector_width
from gq.backends.cuda.codegen.text import ceil_div, divisor, ints, round_up, template
from gq.backends.cuda.driver import Argument, Device, Launch
from gq.backends.cuda.kernels.product import geometry_argument
from gq.backends.cuda.memory import Memory
from gq.ops.reduction import identity
from gq.runtime.program import ConvStep, Pair, PoolStep, Step

_THREADS = 128
_MOST_UNROLLED_TAPS = 25
_PATCHES = ((4, 4), (2, 4), (2, 2), (1, 2))
_MOST_PATCH_REGISTERS = 110  # for pixels and filters


def candidates(step: Step, device: Device) -> Iterator[Candidate]:
    if isinstance(step, PoolStep):
        yield _channel_windows(step, device)
    elif isinstance(step, ConvStep) and is_depthwise(step):
        yield _channel_windows(step, device)
        yield from (_depthwise(patch, device) for patch in Patch.all_for(step))


def is_depthwise(step: ConvStep) -> bool:
    return step.groups == step.image.shape[-1] == step.shape[-1]


def pooling(step: PoolStep) -> tuple[str, Argument]:
    """The `Pooling` of window.cuh, and its value."""
    narrow = step.image.dtype[0] != "f" and step.image.buffer.itemsize < 4
    total = "int32" if step.reducer == "sum" and narrow else step.image.dtype
    kind = template("Pooling", step.reducer.title(), c_type(total))
    return kind, (identity(step.reducer, total),)


@dataclass(frozen=True)
class Patch:
    """The `DepthwisePatch` of depthwise.cuh: `size` output pixels of four channels."""

    step: ConvStep
    size: Pair

    @classmethod
    def all_for(cls, step: ConvStep) -> list[Patch]:
        if step.image.dtype == "float32" or step.geometry.dilation != (1, 1):
            return []
        patches = [cls(step, size) for size in _PATCHES if vector_width(step.image) >= 4]
        return [patch for patch in patches if patch.registers <= _MOST_PATCH_REGISTERS]

    @property
    def type(self) -> str:
        g, pixel = self.step.geometry, c_type(self.step.image.dtype)
        return template("DepthwisePatch", pixel, *g.size, *g.strides, *self.size)

    @property
    def reach(self) -> Pair:
        """The input pixels that it reads, down and across."""
        g = self.step.geometry
        tall, wide = ((n - 1) * s + k for n, s, k in zip(self.size, g.strides, g.size, strict=True))
        return tall, wide

    @property
    def registers(self) -> int:
        windows = self.reach, self.step.geometry.size
        return sum(tall * round_up(wide, 4) for tall, wide in windows)

    @property
    def instructions(self) -> int:
        height, width = self.step.geometry.size
        each = height * ceil_div(width, 4) + cost.instruction_count(self.step.formula) + 2
        return 7 * math.prod(self.reach) + 4 * math.prod(self.size) * each

    def packed(self, memory: Memory) -> Argument:
        fill = _fill(self.step)
        key = ("depthwise", fill.tobytes())
        return memory.packed(self.step.weights, key, lambda: _quads(self.step.filters, fill))


def _fill(step: ConvStep) -> np.ndarray:
    return np.zeros(step.shape[-1], step.image.dtype) if step.fill is None else step.fill


def _quads(filters: np.ndarray, fill: np.ndarray) -> np.ndarray:
    channels, _, height, width = filters.shape
    padded = np.pad(filters[:, 0], ((0, 0), (0, 0), (0, -width % 4)))
    quads = padded.reshape(channels, height, -1, 4).transpose(1, 2, 0, 3)
    return np.concatenate([quads.ravel(), fill.view(np.int8)])


def _depthwise(patch: Patch, device: Device) -> Candidate:
    step, name = patch.step, "depthwise_{}x{}".format(*patch.size)
    down, across = map(ceil_div, step.geometry.output, patch.size)
    images, words = step.shape[0], step.shape[-1] // 4
    work = cost.Work(
        blocks=ceil_div(images * down * across * words, _THREADS),
        threads=_THREADS,
        registers=patch.registers + 50,
        instructions=_THREADS * (patch.instructions + 100),
        global_traffic=_THREADS * 4 * (math.prod(patch.reach) / 2 + math.prod(patch.size)),
    )

    def build(memory: Memory) -> Launch:
        space = Space.of(step).with_run(4)
        kind = template("Depthwise", patch.type, "Epilogue")
        kernel = Kernel(name, "depthwise.cuh", [define_epilogue("Epilogue", space)], kind, _THREADS)
        members = (
            *(memory.start(step.image), patch.packed(memory), space.argument(memory)),
            geometry_argument(step.image, step.geometry),
            *map(divisor, (words, across, down)),
            *ints(images),
        )
        return kernel.launch(memory, (work.blocks,), members)

    return Candidate(name, (step,), cost.estimate(device, work, bytes_moved([step])), build)


def _channel_windows(step: PoolStep | ConvStep, device: Device) -> Candidate:
    name = "pool" if isinstance(step, PoolStep) else "channel_filter"
    taps = math.prod(step.geometry.size)

    def build(memory: Memory) -> Launch:
        kind, operation = pooling(step) if isinstance(step, PoolStep) else _filtering(step, memory)
        run = vector_width(step.image, most=16 if isinstance(step, PoolStep) else 4)
        space = Space.of(step).with_run(run)
        size = step.geometry.size if taps <= _MOST_UNROLLED_TAPS else (0, 0)
        kind = template("ChannelWindows", c_type(step.image.dtype), kind, "Epilogue", *size)
        kernel = Kernel(name, "window.cuh", [define_epilogue("Epilogue", space)], kind, _THREADS)
        members = (
            *(memory.start(step.image), operation, space.argument(memory)),
            geometry_argument(step.image, step.geometry),
            divisor(space.columns // run),
        )
        return kernel.launch(memory, (ceil_div(math.prod(step.shape) // run, _THREADS),), members)

    each = taps * (3 if isinstance(step, PoolStep) else 8) + cost.instruction_count(step.formula)
    seconds = cost.streaming(device, math.prod(step.shape) * each, bytes_moved([step]))
    return Candidate(name, (step,), seconds, build)


def _filtering(step: ConvStep, memory: Memory) -> tuple[str, Argument]:
    total = "float32" if step.image.dtype == "float32" else "int32"
    fill, channels = _fill(step), step.shape[-1]

    def pack() -> np.ndarray:
        return np.vstack([step.filters.reshape(channels, -1).T, fill]).astype(total)

    filters = memory.packed(step.weights, ("taps", fill.tobytes()), pack)
    sizes = ints(channels, math.prod(step.geometry.size))
    return template("Filtering", c_type(total)), (filters, *sizes)
