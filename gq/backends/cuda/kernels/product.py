"""Convolutions, dense layers and matrix products, all as a batch of `a @ b.T`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeGuard

import numpy as np

from gq.backends.cuda.candidate import bytes_moved
from gq.backends.cuda.codegen.printer import c_type
from gq.backends.cuda.codegen.space import VECTOR_BYTES, Space, is_constant, reshaped, vector_width
from gq.backends.cuda.codegen.text import divisor, ints, round_up, template
from gq.backends.cuda.cost import instruction_count
from gq.backends.cuda.driver import Argument
from gq.backends.cuda.memory import Memory
from gq.ir.types import BYTE_DTYPES
from gq.runtime.program import ConvStep, Geometry, MapStep, MatmulStep, Step
from gq.runtime.views import Buffer, View

# Narrower groups are merged, with zeros between them, until they fill a tensor-core tile.
_NARROWEST_GROUP = 32


@dataclass(frozen=True)
class Source:
    """An operand as a struct of sources.cuh.

    `width` is the bytes in each of its copies; under 4, they pass through registers.
    """

    type: str
    width: int
    argument: Callable[[Memory], Argument]
    formula: Space | None = None  # what computes it, as the struct "Producer", if it is not stored

    @property
    def instructions(self) -> float:
        """Roughly what it takes to bring one byte into shared memory."""
        return instruction_count(self.formula.formula) if self.formula else 6 / self.width


@dataclass(frozen=True)
class Product:
    """`space.batches` products of `space.rows` x `depth` by `space.columns` x `depth`."""

    step: ConvStep | MatmulStep
    a: Source
    b: Source
    depth: int
    space: Space
    producer: MapStep | None = None  # the step that `a.formula` stands for

    @classmethod
    def of(cls, step: Step) -> Product | None:
        if isinstance(step, MatmulStep):
            return cls(step, matrix(step.a), matrix(step.b), step.a.shape[-1], Space.of(step, 2))
        return _convolution(step) if isinstance(step, ConvStep) else None

    @property
    def is_float(self) -> bool:
        return self.step.reads[0].dtype == "float32"

    @property
    def steps(self) -> tuple[Step, ...]:
        return (self.producer, self.step) if self.producer else (self.step,)

    @property
    def hidden(self) -> frozenset[Buffer]:
        return frozenset([self.producer.outputs[0].buffer] if self.producer else [])

    @cached_property
    def bytes_moved(self) -> int:
        return bytes_moved(self.steps, self.hidden)

    @property
    def widest_run(self) -> int:
        """The run that makes one 16-byte store of the widest output, or two if that is 8 bytes."""
        return max(VECTOR_BYTES // max(view.buffer.itemsize for view in self.step.outputs), 4)

    def tiled_space(self, run: int, tile_columns: int) -> Space:
        """Only a layer's own channel count is compiled in; a matrix's may change with the input."""
        whole = isinstance(self.step, ConvStep) and self.space.columns % tile_columns == 0
        return replace(self.space, run=run, whole=whole)

    def members(self, memory: Memory, run: int) -> tuple[Argument, ...]:
        """The two sources and the epilogue, with which every product kernel starts."""
        epilogue = self.space.with_run(run).argument(memory)
        return self.a.argument(memory), self.b.argument(memory), epilogue


def matrix(view: View) -> Source:
    """A view of (outer batch, inner batch, row, depth)."""
    width = vector_width(view)
    kind = template("Matrix", c_type(view.dtype), width, is_constant(view))
    outer, inner, row, depth = view.strides
    sizes = ints(view.offset, *view.shape[2:], row, depth, outer, inner)
    return Source(
        kind,
        width * view.buffer.itemsize,
        lambda memory: (memory.buffer(view.buffer), *sizes, divisor(view.shape[1])),
    )


def transposed_matrix(view: View, dealt: bool = False) -> Source:
    """`matrix` for one that is stored depth-major, whose loads cost what narrow ones do."""
    kind = template("TransposedMatrix", c_type(view.dtype), vector_width(view, axis=-2), dealt)
    return Source(kind, 2, matrix(view).argument)


def geometry_argument(image: View, geometry: Geometry) -> Argument:
    """The `Geometry` of sources.cuh."""
    pairs = (*image.shape[1:3], *geometry.size, *geometry.strides, *geometry.before)
    return *ints(*pairs, *geometry.dilation), *map(divisor, geometry.output)


def is_ungrouped(step: Step | None) -> TypeGuard[ConvStep]:
    """Whether it is an 8-bit convolution in which every output channel sees every input one."""
    return isinstance(step, ConvStep) and step.groups == 1 and step.image.dtype in BYTE_DTYPES


def is_pointwise(step: ConvStep) -> bool:
    """Whether each output pixel is made from just the input pixel in its place."""
    geometry = step.geometry
    same = geometry.output == step.image.shape[1:3] and geometry.before == (0, 0)
    return same and geometry.size == geometry.strides == (1, 1)


def packed_rows(step: ConvStep, groups: int) -> np.ndarray:
    """A row for each output channel, in the order (y, x, channel), padded to 16 bytes."""
    filters = step.filters.transpose(0, 2, 3, 1)
    outputs, height, width, channels = filters.shape
    merged = step.groups // groups
    if merged > 1:
        spread = np.zeros((outputs, height, width, merged, channels), filters.dtype)
        every = np.arange(outputs)
        spread[every, :, :, every // (outputs // step.groups) % merged] = filters
        filters = spread
    depth = filters[0].size
    rows = np.zeros((outputs, round_up(depth, VECTOR_BYTES // filters.itemsize)), filters.dtype)
    rows[:, :depth] = filters.reshape(outputs, depth)
    return rows


def _convolution(step: ConvStep) -> Product:
    groups = _merged_groups(step)
    batch, pixels, outputs = step.shape
    channels = step.image.shape[-1] // groups
    depth = math.prod(step.geometry.size) * channels
    if is_pointwise(step):
        rows = reshaped(step.image, (1, batch * pixels, groups, channels))
        a = matrix(rows.transpose((0, 2, 1, 3)))
    else:
        a = _windows(step, groups)

    def by_group(view: View) -> View:
        return reshaped(view, (batch, pixels, groups, outputs // groups)).transpose((2, 0, 1, 3))

    space = Space.of(step) if groups == 1 else Space.of(step, 1, by_group)
    return Product(step, a, _weights(step, groups, depth), depth, space)


def _merged_groups(step: ConvStep) -> int:
    groups = step.groups
    while step.image.dtype != "float32" and groups % 2 == 0:
        if max(step.image.shape[-1], step.shape[-1]) // groups >= _NARROWEST_GROUP:
            break
        groups //= 2
    return groups


def weights_argument(packed: Argument, rows: int, pitch: int, groups: int = 1) -> Argument:
    """A `Matrix` of `rows` packed rows for each group."""
    return packed, *ints(0, rows, pitch, pitch, 1, 0, rows * pitch), divisor(groups)


def panel_pitch(depth: int) -> int:
    """The shortest row of a swizzled panel that holds `depth` bytes."""
    return next((pitch for pitch in (32, 64) if depth <= pitch), round_up(depth, 128))


def _weights(step: ConvStep, groups: int, depth: int) -> Source:
    width = VECTOR_BYTES // step.filters.itemsize

    def argument(memory: Memory) -> Argument:
        rows = memory.packed(step.weights, ("rows", step.groups), lambda: packed_rows(step, groups))
        return weights_argument(rows, step.shape[-1] // groups, round_up(depth, width), groups)

    kind = template("Matrix", c_type(step.weights.dtype), width, True)
    return Source(kind, VECTOR_BYTES, argument)


def _windows(step: ConvStep, groups: int) -> Source:
    image, geometry, fill = _widened(step)
    channels = image.shape[-1] // groups
    width = math.gcd(vector_width(image), channels)
    rows, depth = math.prod(step.shape[:2]), math.prod(geometry.size) * channels

    def argument(memory: Memory) -> Argument:
        return (
            memory.buffer(image.buffer),
            None if fill is None else memory.small(fill),
            *ints(image.offset, rows, depth, image.shape[-1]),
            divisor(channels),
            divisor(geometry.size[1]),
            geometry_argument(image, geometry),
        )

    kind = template("Windows", c_type(image.dtype), width, fill is not None)
    return Source(kind, width * image.buffer.itemsize, argument)


def _widened(step: ConvStep) -> tuple[View, Geometry, np.ndarray | None]:
    """The same windows with neighbouring pixels joined, which lets patches load as vectors."""
    image, g = step.image, step.geometry
    batch, height, width, channels = image.shape
    joined = math.gcd(width, g.size[1], g.strides[1], g.before[1])
    if joined == 1 or step.groups > 1 or g.dilation[1] > 1:
        return image, g, step.fill
    size, strides, before = ((y, x // joined) for y, x in (g.size, g.strides, g.before))
    return (
        reshaped(image, (batch, height, width // joined, channels * joined)),
        replace(g, size=size, strides=strides, before=before),
        None if step.fill is None else np.tile(step.fill, joined),
    )
