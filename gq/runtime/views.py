"""Buffers, and strided views of them. Layout is only strides: a graph stays NCHW throughout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gq.ir import Constant


@dataclass(frozen=True, eq=False)
class Buffer:
    """Flat storage. A buffer with `data` is constant.

    `source` is the graph node that it came from, which a large constant keeps from plan to plan.
    """

    dtype: str
    size: int
    data: np.ndarray | None = None
    source: Constant | None = None

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


@dataclass(frozen=True)
class View:
    """Offset and strides count elements. The stride of an axis of size 1 is always 0."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if 1 in self.shape:
            pairs = zip(self.shape, self.strides, strict=True)
            object.__setattr__(self, "strides", tuple(step * (n != 1) for n, step in pairs))

    @classmethod
    def allocate(cls, dtype: str, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """A view of a new buffer, whose axes are stored in `order`, slowest first."""
        return cls(Buffer(dtype, math.prod(shape)), 0, tuple(shape), dense_strides(shape, order))

    @classmethod
    def of_constant(cls, node: Constant) -> View:
        """Axes along which the array is only a broadcast take no storage."""
        compact = node.data[(..., *(slice(None if step else 1) for step in node.data.strides))]
        buffer = Buffer(node.dtype, compact.size, compact.ravel(), node)
        return cls(buffer, 0, compact.shape, dense_strides(compact.shape)).broadcast(
            node.data.shape
        )

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct_size(self) -> int:
        """How many elements it touches."""
        return math.prod(n for n, step in zip(self.shape, self.strides, strict=True) if step)

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)

    def is_contiguous(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def transpose(self, axes: Sequence[int]) -> View:
        shape, strides = (tuple(v[axis] for axis in axes) for v in (self.shape, self.strides))
        return View(self.buffer, self.offset, shape, strides)

    def broadcast(self, shape: Sequence[int]) -> View:
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return View(self.buffer, self.offset, tuple(shape), strides)

    def slice(self, begin: Sequence[int], size: Sequence[int], step: Sequence[int]) -> View:
        offset = self.offset + sum(a * b for a, b in zip(begin, self.strides, strict=True))
        strides = tuple(a * b for a, b in zip(step, self.strides, strict=True))
        return View(self.buffer, offset, tuple(size), strides)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """The same elements in row-major order, or None if strides cannot express that."""
        if self.size == 0:
            return View(self.buffer, self.offset, tuple(shape), dense_strides(shape))
        axes = [(n, step) for n, step in zip(self.shape, self.strides, strict=True) if n != 1]
        strides: list[int] = []
        left, stride = 1, 0  # what remains of a run of evenly spaced elements
        for size in reversed(shape):
            while left % size:
                length, step = axes.pop()
                if left > 1 and step != stride * left:
                    return None
                left, stride = left * length, step if left == 1 else stride
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(self.buffer, self.offset, tuple(shape), tuple(reversed(strides)))

    def over(self, storage: np.ndarray) -> np.ndarray:
        """This view as a NumPy array, given its buffer's flat contents."""
        strides = [step * storage.itemsize for step in self.strides]
        return np.lib.stride_tricks.as_strided(storage[self.offset :], self.shape, strides)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step * (shape[axis] != 1)
        step *= shape[axis]
    return tuple(strides)


def merged_shape(views: Sequence[View], axes: range) -> list[int]:
    """The sizes of `axes` once neighbours that every view spaces evenly are merged."""
    sizes: list[int] = []
    previous = -1
    for axis in axes:
        size = views[0].shape[axis]
        if size == 1:
            continue
        if sizes and all(view.strides[previous] == view.strides[axis] * size for view in views):
            sizes[-1] *= size
        else:
            sizes.append(size)
        previous = axis
    return sizes or [1]
