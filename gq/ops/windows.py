"""The geometry that convolutions and pools share."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gq.ir import Dim, Expr, Shape, dims, require
from gq.ops.movement import window


@dataclass(frozen=True)
class Window:
    """A sliding window. `padding` lists every axis's leading width, then every trailing one."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Shape
    dilation: tuple[int, ...]

    def __post_init__(self) -> None:
        rank = len(self.size)
        lengths = len(self.strides), len(self.dilation), len(self.padding)
        require(
            lengths == (rank, rank, 2 * rank), f"its attributes are not for {rank} spatial axes"
        )
        positive = min(self.size + self.strides + self.dilation, default=0) > 0
        require(positive, "window sizes, strides and dilation must be positive")
        require(all(n >= 0 for n in self.padding if isinstance(n, int)), "padding is negative")

    @property
    def before(self) -> Shape:
        return self.padding[: len(self.size)]

    @property
    def after(self) -> Shape:
        return self.padding[len(self.size) :]

    @property
    def reach(self) -> tuple[int, ...]:
        """The window's extent, gaps included."""
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.size, self.dilation, strict=True))

    def output_shape(self, spatial: Sequence[Dim]) -> Shape:
        require(len(spatial) == len(self.size), f"it needs {len(self.size)} spatial axes")
        axes = zip(spatial, self.before, self.after, self.reach, self.strides, strict=True)
        shape = tuple((n + low + high - reach) // step + 1 for n, low, high, reach, step in axes)
        fits = all(size > 0 for size in shape if isinstance(size, int))
        require(fits, f"a window of {self.reach} does not fit in {tuple(spatial)}")
        return shape

    def taps(self, x: np.ndarray, fill: np.ndarray | float) -> Iterator[np.ndarray]:
        """What each position of the window sees of channels-first `x`, in row-major order."""
        shape = self.output_shape(x.shape[2:])
        if any(self.padding):
            widths = list(zip(self.before, x.shape[2:], self.after, strict=True))
            padded = np.empty(x.shape[:2] + tuple(map(sum, widths)), x.dtype)
            padded[...] = np.reshape(fill, (-1,) + (1,) * len(widths))
            padded[_spatial(slice(low, low + n) for low, n, _ in widths)] = x
            x = padded
        for starts in self._starts():
            onward = x[_spatial(map(slice, starts, [None] * len(shape), self.strides))]
            yield onward[_spatial(map(slice, shape))]

    def tap_nodes(self, padded: Expr, shape: Shape) -> Iterator[Expr]:
        """`taps`, as views of a node that is already padded."""
        for starts in self._starts():
            tap = padded
            for axis, (start, n, step) in enumerate(zip(starts, shape, self.strides, strict=True)):
                tap = window(tap, axis + 2, start, n, step)
            yield tap

    def _starts(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, [0] * len(self.size), self.reach, self.dilation))


def _spatial(slices: Iterable[slice]) -> tuple[slice, ...]:
    return (slice(None), slice(None), *slices)


def same_padding(spatial: Shape, reach: Sequence[int], strides: Sequence[int]) -> Shape:
    """Padding for an output of `ceil(size / stride)`; the odd element goes last."""
    totals = [
        dims.maximum(((size + stride - 1) // stride - 1) * stride + extent - size, 0)
        for size, extent, stride in zip(spatial, reach, strides, strict=True)
    ]
    return (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
