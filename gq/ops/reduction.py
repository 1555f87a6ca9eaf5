"""Reductions, in one fixed order so that float sums have the same bits everywhere."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.ir import Expr, Kind, Op, TensorType, dims, require
from gq.ops.base import Composite, limits, normal_axis
from gq.ops.movement import Arange, along_axis, reshape, size_value
from gq.ops.scalar import Add, Equal, Maximum, Minimum, Multiply, Primitive, Where

LANES = 32
COMBINERS: dict[str, Primitive] = {
    "sum": Add(),
    "prod": Multiply(),
    "max": Maximum(),
    "min": Minimum(),
}


def identity(reducer: str, dtype: str) -> Any:
    """The value from which a reduction starts."""
    lowest, highest = limits(dtype)
    return np.dtype(dtype).type({"sum": 0, "prod": 1, "max": lowest, "min": highest}[reducer])


def fold_rows(reducer: str, rows: np.ndarray) -> np.ndarray:
    """Reduce the last axis to size 1, in the order that every backend follows.

    32 lanes start at the identity, and element `i` is combined into lane `i % 32` in turn.
    Then lane `j` takes in lane `j + 16`, then `j + 8`, and so on. The lane is the left operand.
    """
    combine = COMBINERS[reducer].reference
    lanes = np.full((*rows.shape[:-1], LANES), identity(reducer, rows.dtype.name))
    for start in range(0, rows.shape[-1], LANES):
        chunk = rows[..., start : start + LANES]
        lanes[..., : chunk.shape[-1]] = combine(lanes[..., : chunk.shape[-1]], chunk)
    while lanes.shape[-1] > 1:
        lanes = combine(*np.split(lanes, 2, axis=-1))
    return lanes


@dataclass(frozen=True)
class Reduce(Op):
    """`fold_rows` over `axes`, taken in row-major order. They stay, with size 1."""

    reducer: str
    axes: tuple[int, ...]
    name, kind = "reduce", Kind.REDUCTION

    @property
    def label(self) -> str:
        return self.reducer

    def attributes(self, x: Expr) -> dict[str, Any]:
        return {"axis": self.axes, "keepdims": True}

    def infer(self, x: TensorType) -> TensorType:
        require(self.reducer in COMBINERS, "there is no such reduction")
        ascending = list(self.axes) == [axis for axis in range(x.rank) if axis in self.axes]
        require(ascending, f"{self.axes} are not ascending axes of the operand")
        COMBINERS[self.reducer].infer(x, x)
        return TensorType((1 if i in self.axes else n for i, n in enumerate(x.shape)), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        shape = self.infer(TensorType(x.shape, x.dtype)).concrete_shape
        rows = np.moveaxis(x, self.axes, range(-len(self.axes), 0))
        rows = rows.reshape(math.prod(shape), math.prod(x.shape[axis] for axis in self.axes))
        rows = rows.astype(np.float32) if x.dtype == np.float16 else rows
        return fold_rows(self.reducer, rows).reshape(shape).astype(x.dtype, copy=False)


@dataclass(frozen=True)
class Mean(Composite):
    """The sum over `axes`, which stay with size 1, divided by the count."""

    axes: tuple[int, ...]
    name, kind = "mean", Kind.REDUCTION

    def attributes(self, x: Expr) -> dict[str, Any]:
        return {"axis": self.axes, "keepdims": True}

    def expand(self, x: Expr) -> Expr:
        narrow = {"float16": "float32", "int8": "int32", "uint8": "int32", "int16": "int32"}
        total = Reduce("sum", self.axes)(x.astype(narrow.get(x.dtype, x.dtype)))
        count = dims.product(x.shape[axis] for axis in self.axes)
        return (total / size_value(count, total.dtype)).astype(x.dtype)


@dataclass(frozen=True)
class ArgReduce(Composite):
    """The int32 position of the first (or last) "max" or "min" along `axis`, which stays."""

    reducer: str
    axis: int
    last: bool = False
    name, kind = "arg_reduce", Kind.REDUCTION

    @property
    def label(self) -> str:
        return f"arg{self.reducer}"

    def expand(self, x: Expr) -> Expr:
        length = x.shape[self.axis]
        is_best = Equal()(x, Reduce(self.reducer, (self.axis,))(x))
        positions = along_axis(Arange(length)(), self.axis, x.type.rank)
        otherwise = size_value(0 if self.last else length - 1, "int32")
        choose = Reduce("max" if self.last else "min", (self.axis,))
        return choose(Where()(is_best, positions, otherwise))


def reduce(reducer: str, x: Expr, axes: Sequence[int] | None, keepdims: bool = False) -> Expr:
    """The "sum", "prod", "max", "min" or "mean" over `axes`; None means all of them."""
    rank = x.type.rank
    chosen = range(rank) if axes is None else {normal_axis(int(axis), rank) for axis in axes}
    if not chosen:
        return x
    ordered = tuple(sorted(chosen))
    kept = (Mean(ordered) if reducer == "mean" else Reduce(reducer, ordered))(x)
    return (
        kept if keepdims else reshape(kept, [n for i, n in enumerate(x.shape) if i not in chosen])
    )
