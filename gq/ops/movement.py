"""Operators that move elements without computing: views, joins and gathers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.errors import InputError
from gq.ir import Constant, Dim, Expr, Kind, Literal, Op, Shape, TensorType, dims, require
from gq.ir.types import broadcast_shapes
from gq.ops.base import Composite, limits, normal_axis
from gq.ops.scalar import Take, Where


@dataclass(frozen=True)
class Reshape(Op):
    newshape: Shape
    name, kind = "reshape", Kind.VIEW

    def infer(self, x: TensorType) -> TensorType:
        result = TensorType(self.newshape, x.dtype)
        require(dims.may_equal(result.size, x.size), f"{self.newshape} has another size")
        return result

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(TensorType(self.newshape).concrete_shape)


@dataclass(frozen=True)
class Transpose(Op):
    axes: tuple[int, ...]
    name, kind = "transpose", Kind.VIEW

    def infer(self, x: TensorType) -> TensorType:
        require(
            sorted(self.axes) == list(range(x.rank)), f"{self.axes} is not an order of its axes"
        )
        return TensorType((x.shape[axis] for axis in self.axes), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.axes)


@dataclass(frozen=True)
class Slice(Op):
    """Along each axis, `size` elements that lie `step` apart, from `begin`."""

    begin: Shape
    size: Shape
    step: tuple[int, ...]
    name, kind = "strided_slice", Kind.VIEW

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.begin) == len(self.size) == len(self.step) == x.rank, "ranks differ")
        for begin, size, step, whole in zip(self.begin, self.size, self.step, x.shape, strict=True):
            last = begin + (size - 1) * step
            if isinstance(begin, int) and isinstance(last, int) and isinstance(whole, int) and size:
                inside = step and 0 <= begin < whole and 0 <= last < whole
                require(inside, f"elements {begin} to {last} leave an axis of size {whole}")
        return TensorType(self.size, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        onward = x[tuple(map(slice, self.begin, [None] * x.ndim, self.step))]
        return onward[tuple(map(slice, self.size))]


@dataclass(frozen=True)
class BroadcastTo(Op):
    shape: Shape
    name, kind = "broadcast_to", Kind.VIEW

    def infer(self, x: TensorType) -> TensorType:
        joint = broadcast_shapes(x.shape, self.shape)
        fits = len(joint) == len(self.shape) and all(map(dims.may_equal, joint, self.shape))
        require(fits, f"it does not broadcast to {self.shape}")
        return TensorType(self.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, TensorType(self.shape).concrete_shape)


class StopFusion(Op):
    """Its operand, which must be stored: no kernel spans it."""

    name, kind = "annotation.stop_fusion", Kind.BARRIER

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int
    name, kind = "concatenate", Kind.JOIN

    def infer(self, first: TensorType, *rest: TensorType) -> TensorType:
        require(0 <= self.axis < first.rank, f"there is no axis {self.axis}")
        shape = list(first.shape)
        for part in rest:
            require(part.dtype == first.dtype and part.rank == first.rank, "dtypes or ranks differ")
            others = (axis for axis in range(first.rank) if axis != self.axis)
            alike = all(dims.may_equal(shape[axis], part.shape[axis]) for axis in others)
            require(alike, f"shapes may differ on axis {self.axis} only")
            shape[self.axis] += part.shape[self.axis]
        return TensorType(shape, first.dtype)

    def reference(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Composite):
    """`x` inside a border of `fill`, which broadcasts along every padded axis."""

    before: Shape
    after: Shape
    name, kind = "nn.pad", Kind.JOIN

    def attributes(self, x: Expr, fill: Expr) -> dict[str, Any]:
        return {"pad_width": tuple(zip(self.before, self.after, strict=True))}

    def expand(self, x: Expr, fill: Expr) -> Expr:
        require(len(self.before) == len(self.after) == x.type.rank, "it needs widths for each axis")
        for axis, widths in enumerate(zip(self.before, self.after, strict=True)):
            low, high = (
                [broadcast_to(fill, (*x.shape[:axis], width, *x.shape[axis + 1 :]))]
                if width
                else []
                for width in widths
            )
            x = concatenate([*low, x, *high], axis)
        return x


@dataclass(frozen=True)
class Arange(Op):
    """0, 1, ... `size - 1`. It becomes a constant when a plan is made."""

    size: Dim
    dtype: str = "int32"
    name = "arange"

    def infer(self) -> TensorType:
        return TensorType((self.size,), self.dtype)

    def reference(self) -> np.ndarray:
        return np.arange(self.infer().concrete_shape[0]).astype(self.dtype)


@dataclass(frozen=True)
class Sizes(Op):
    """Sizes as a vector. It becomes a constant when a plan is made."""

    values: Shape
    dtype: str = "int64"
    name = "sizes"

    def infer(self) -> TensorType:
        return TensorType((len(self.values),), self.dtype)

    def reference(self) -> np.ndarray:
        return np.array(self.values, np.int64).astype(self.dtype)


@dataclass(frozen=True)
class Gather(Composite):
    """`np.take(x, indices, axis)`. The engine refuses an index out of range."""

    axis: int
    name = "take"

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank and indices.is_integer, "it needs an axis and integers")
        return TensorType(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :], x.dtype)

    def reference(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        try:
            return np.take(x, indices.astype(np.int64), self.axis)
        except IndexError as error:
            raise InputError(str(error)) from None

    def expand(self, x: Expr, indices: Expr) -> Expr:
        outer, length = dims.product(x.shape[: self.axis]), x.shape[self.axis]
        inner_shape = x.shape[self.axis + 1 :]
        inner = dims.product(inner_shape)
        rows = reshape(indices, indices.shape + (1,) * len(inner_shape)).astype("int32")
        rows = Where()(rows < 0, rows + size_value(length, "int32"), rows)
        starts = reshape(Arange(outer)(), x.shape[: self.axis] + (1,) * rows.type.rank)
        columns = reshape(Arange(inner)(), inner_shape)
        first_row = starts * size_value(length * inner, "int32")
        return Take()(x, rows * size_value(inner, "int32") + columns + first_row)


def size_value(size: Dim, dtype: str) -> Expr:
    """A size as a scalar operand. It is no literal, so one kernel serves every size."""
    if isinstance(size, int):
        return Constant(np.array(size, dtype))
    return reshape(Sizes((size,), dtype)(), ())


def reshape(x: Expr, shape: Sequence[Dim]) -> Expr:
    """`x` in `shape`, of which one size may be -1."""
    if -1 in shape:
        rest = dims.product(size for size in shape if size != -1)
        shape = [(x.type.size // rest if rest else 0) if size == -1 else size for size in shape]
    resolved = tuple(map(dims.as_dim, shape))
    return x if resolved == x.shape else Reshape(resolved)(x)


def transpose(x: Expr, axes: Sequence[int]) -> Expr:
    order = tuple(normal_axis(int(axis), x.type.rank) for axis in axes)
    return x if order == tuple(range(x.type.rank)) else Transpose(order)(x)


def swap_last_axes(x: Expr) -> Expr:
    return transpose(x, [*range(x.type.rank - 2), -1, -2])


def broadcast_to(x: Expr, shape: Sequence[Dim]) -> Expr:
    return x if tuple(shape) == x.shape else BroadcastTo(tuple(map(dims.as_dim, shape)))(x)


def concatenate(parts: Sequence[Expr], axis: int) -> Expr:
    require(parts, "there is nothing to concatenate")
    axis = normal_axis(axis, parts[0].type.rank)
    return parts[0] if len(parts) == 1 else Concatenate(axis)(*parts)


def along_axis(vector: Expr, axis: int, rank: int) -> Expr:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank`."""
    return reshape(vector, (vector.type.size,) + (1,) * (rank - 1 - normal_axis(axis, rank)))


def window(x: Expr, axis: int, begin: Dim, size: Dim, step: int = 1) -> Expr:
    """`size` elements along one axis, which must all exist."""
    rank = x.type.rank
    axis = normal_axis(axis, rank)
    if (begin, size, step) == (0, x.shape[axis], 1):
        return x

    def placed(value: Any, others: Sequence[Any]) -> tuple[Any, ...]:
        return (*others[:axis], value, *others[axis + 1 :])

    return Slice(placed(begin, [0] * rank), placed(size, x.shape), placed(step, [1] * rank))(x)


def slice_axis(x: Expr, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Expr:
    """`x[start:stop:step]` along one axis, with Python's clamping and negative indices."""
    require(step != 0, "a slice cannot have step 0")
    length = x.shape[normal_axis(axis, x.type.rank)]
    low, high = (0, length) if step > 0 else (-1, length - 1)
    lowest, highest = limits("int32")

    def clamp(index: Dim | None, default: Dim) -> Dim:
        if index is None:
            return default
        if isinstance(index, int) and not lowest + 1 < index < highest:  # "to the end"
            return low if index < 0 else high
        if index != 0 and dims.never_negative(-index):
            return dims.maximum(index + length, low)
        return dims.minimum(index, high)

    begin = clamp(start, low if step > 0 else high)
    span = (clamp(stop, high if step > 0 else low) - begin) * (1 if step > 0 else -1)
    return window(x, axis, begin, dims.maximum((span + abs(step) - 1) // abs(step), 0), step)


def pad(x: Expr, before: Sequence[Dim], after: Sequence[Dim], fill: Expr | float = 0) -> Expr:
    if not any((*before, *after)):
        return x
    border = fill if isinstance(fill, Expr) else Literal(np.array(fill, x.dtype))
    return Pad(tuple(before), tuple(after))(x, border)
