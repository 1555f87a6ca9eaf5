"""Pools. Every form expands to the 2-D, NCHW maximum or sum."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.ir import Expr, Kind, Op, Shape, TensorType, Var, dims, require
from gq.ops.base import Composite, evaluate_expansion
from gq.ops.convolution import layouts
from gq.ops.layout import relayout
from gq.ops.matrix import type_of
from gq.ops.movement import Arange, along_axis, reshape, size_value
from gq.ops.reduction import COMBINERS, identity
from gq.ops.scalar import Maximum, Minimum
from gq.ops.windows import Window


@dataclass(frozen=True)
class Pool(Op):
    """The "max" or "sum" of each window, combined in row-major order from the identity.

    Padding takes no part. Integers narrower than int32 sum in int32.
    """

    reducer: str
    window: Window
    layout: str = ""
    name, kind = "nn.pool", Kind.ANCHOR

    @property
    def label(self) -> str:
        return f"nn.{self.reducer}_pool{len(self.window.size)}d"

    def attributes(self, x: Expr) -> dict[str, Any]:
        return _attributes(self.window, self.layout)

    def infer(self, x: TensorType) -> TensorType:
        if self.layout:
            return self._in_channels_first(Var("operand", x)).type
        require(self.reducer in ("max", "sum") and x.dtype != "bool", "there is no such pool")
        require(len(self.window.size) <= 3, "it works on 1 to 3 spatial axes")
        widens = self.reducer == "sum" and x.is_integer and x.itemsize < 4
        shape = x.shape[:2] + self.window.output_shape(x.shape[2:])
        return TensorType(shape, "int32" if widens else x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        if self.layout or len(self.window.size) != 2:
            return evaluate_expansion(self, x)
        dtype = self.infer(type_of(x)).dtype
        working = "float32" if dtype == "float16" else dtype
        start = np.asarray(identity(self.reducer, working))
        taps = self.window.taps(x.astype(working, copy=False), start)
        return functools.reduce(COMBINERS[self.reducer].reference, taps, start).astype(dtype)

    def expand(self, x: Expr) -> Expr | None:
        if self.layout:
            return self._in_channels_first(x)
        if len(self.window.size) == 2:
            return None
        for axis in reversed(range(len(self.window.size))):
            x = self._along(x, axis)
        return x

    def _in_channels_first(self, x: Expr) -> Expr:
        names = layouts(self.layout, "NC", self.window.strides)
        return relayout(dataclasses.replace(self, layout="")(relayout(x, *names)), *names[::-1])

    def _along(self, x: Expr, axis: int) -> Expr:
        whole = self.window
        head, length, tail = x.shape[: axis + 2], x.shape[axis + 2], x.shape[axis + 3 :]
        padding = whole.before[axis], 0, whole.after[axis], 0
        column = Window(
            (whole.size[axis], 1), (whole.strides[axis], 1), padding, (whole.dilation[axis], 1)
        )
        flat = reshape(x, (head[0], dims.product(head[1:]), length, dims.product(tail)))
        pooled = Pool(self.reducer, column)(flat)
        return reshape(pooled, (*head, pooled.shape[2], *tail))


@dataclass(frozen=True)
class AvgPool(Composite):
    """Each window's sum over its count, which takes in `counted_padding`. Integers truncate."""

    window: Window
    counted_padding: Shape
    layout: str = ""
    name, kind = "nn.avg_pool", Kind.ANCHOR

    @property
    def label(self) -> str:
        return f"nn.avg_pool{len(self.window.size)}d"

    def attributes(self, x: Expr) -> dict[str, Any]:
        counted = {"count_include_pad": any(self.counted_padding)}
        return _attributes(self.window, self.layout) | counted

    def expand(self, x: Expr) -> Expr:
        names = layouts(self.layout, "NC", self.window.strides)
        x = relayout(x, *names)
        sums = Pool("sum", self.window)(x)
        mean = sums / self.counts(x.shape[2:]).astype(sums.dtype)
        return relayout(mean.astype(x.dtype), *names[::-1])

    def counts(self, spatial: Shape) -> Expr:
        """The int32 divisor of each window."""
        window, rank = self.window, len(spatial)
        if self.counted_padding == window.padding:
            return size_value(math.prod(window.size), "int32")
        total = size_value(1, "int32")
        for axis, length in enumerate(window.output_shape(spatial)):
            gap, low = window.dilation[axis], self.counted_padding[axis]
            counted = size_value(low + spatial[axis] + self.counted_padding[rank + axis], "int32")
            starts = Arange(length)() * window.strides[axis]
            starts = starts - size_value(window.before[axis] - low, "int32")
            first = (Maximum()(-starts, 0) + (gap - 1)) / gap
            end = Minimum()((counted - starts + (gap - 1)) / gap, window.size[axis])
            total = total * along_axis(Maximum()(end - first, 1), axis, rank)
        return total


def _attributes(window: Window, layout: str) -> dict[str, Any]:
    return {
        "pool_size": window.size,
        "strides": window.strides,
        "dilation": window.dilation,
        "padding": window.padding,
        "layout": layouts(layout, "NC", window.strides)[0],
    }


def with_ceil_mode(window: Window, spatial: Shape) -> Window:
    """`window`, padded so that a partial last position counts, unless it starts in the padding."""
    after = []
    axes = zip(spatial, window.before, window.after, window.reach, window.strides, strict=True)
    for size, low, high, reach, stride in axes:
        last = (size + low + high - reach + stride - 1) // stride
        last = dims.minimum(last, (size + low - 1) // stride)
        after.append(dims.maximum(last * stride + reach - size - low, 0))
    return dataclasses.replace(window, padding=(*window.before, *after))
