"""A model at fixed sizes, as the list of steps that a backend turns into kernels.

Each step runs a formula over an iteration space, and all its inputs and outputs are views of that
shape; a stride of 0 broadcasts. No step is empty, and none writes a buffer that it reads.
Every buffer has fewer than 2^31 elements, though it may have more bytes than that.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from gq.ir import Constant
from gq.runtime.formula import Formula
from gq.runtime.views import Buffer, View

type Pair = tuple[int, int]


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    name: str  # the user's name for the layer: for reports, never for generated source
    formula: Formula
    inputs: tuple[View, ...]
    tables: tuple[View, ...]  # one axis, stride 1
    outputs: tuple[View, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs[0].shape

    @property
    def reads(self) -> tuple[View, ...]:
        return self.inputs + self.tables

    @property
    def macs(self) -> int:
        return 0

    @property
    def signature(self) -> Hashable:
        """Equal for steps that differ only in their data, and so are tuned as one."""
        views = tuple((view.dtype, view.shape, view.strides) for view in self.reads + self.outputs)
        settings = (getattr(self, name, None) for name in ("geometry", "groups", "reducer"))
        return (type(self).__name__, self.formula, views, *settings)


class MapStep(Step):
    """The formula alone. Axes are merged where they can be, and ordered as `outputs[0]` is stored.

    Any operand may have any strides, negative ones included, so this also copies and transposes.
    """


class RowStep(Step):
    """A formula with folds over the last axis.

    An output whose last stride is 0 takes one value a row. When the large operands are contiguous
    along the axis before the last, as in a global pool, it pays to vectorise across rows.
    """


@dataclass(frozen=True)
class Geometry:
    """A window over an image, each pair as (height, width)."""

    size: Pair
    strides: Pair
    before: Pair  # padding; the trailing padding follows from `output`
    dilation: Pair
    output: Pair


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowStep(Step):
    """A step over (batch, output pixel, output channel), from a dense NHWC `image`.

    Outputs are dense. Each input's channel stride is 0 or 1.
    """

    image: View
    geometry: Geometry

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.image, *super().reads)


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvStep(WindowStep):
    """A convolution or, as a 1x1 one over a single row of pixels, a dense layer.

    Either uint8 or int8 times int8 into int32, or all float32. Padding holds `fill`, one value for
    each input channel, or else zero. `weights` is the same node in every plan of an engine, so
    packed forms can be cached by it.
    """

    weights: Constant
    groups: int
    fill: np.ndarray | None

    @property
    def filters(self) -> np.ndarray:
        """The weights as OIHW."""
        data = self.weights.data
        return data if data.ndim == 4 else data[:, :, None, None]

    @property
    def macs(self) -> int:
        return math.prod(self.shape) * math.prod(self.filters.shape[1:])


@dataclass(frozen=True, eq=False, kw_only=True)
class PoolStep(WindowStep):
    """`gq.ops.Pool`, on any dtype but bool and float16."""

    reducer: str


@dataclass(frozen=True, eq=False, kw_only=True)
class MatmulStep(Step):
    """`a[i, j, m, k] @ b[i, j, n, k].T` over (i, j, m, n), with dtypes as in `ConvStep`.

    `a` has stride 1 along k, and `b` along k or n. Along n, outputs have stride 1 and inputs
    0 or 1. All other strides are free, which is how attention heads are split and merged.
    """

    a: View
    b: View

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.a, self.b, *super().reads)

    @property
    def macs(self) -> int:
        return math.prod(self.shape) * self.a.shape[-1]


@dataclass(frozen=True, eq=False)
class Program:
    """Inputs and outputs are whole, distinct, row-major buffers, and may be empty."""

    inputs: tuple[View, ...]
    steps: tuple[Step, ...]
    outputs: tuple[View, ...]

    def readers(self) -> dict[Buffer, list[Step]]:
        """The steps that read each buffer, for a backend that fuses across steps."""
        found: dict[Buffer, list[Step]] = {}
        for step in self.steps:
            for buffer in dict.fromkeys(view.buffer for view in step.reads):
                found.setdefault(buffer, []).append(step)
        return found
