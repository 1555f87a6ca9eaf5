"""Operators whose results depend on the order of elements: scans, rankings and scatters."""

from dataclasses import dataclass

import numpy as np

from gq.errors import InputError
from gq.ir import Dim, Expr, Kind, Op, TensorType, TupleType, dims, require
from gq.ops.base import evaluate_expansion
from gq.ops.movement import pad, window
from gq.ops.reduction import COMBINERS, identity

_SCATTER_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Scan(Op):
    """The running "sum" or "prod" along `axis`, by doubling the reach of each element in turn."""

    reducer: str
    axis: int
    exclusive: bool = False
    name, kind = "scan", Kind.REDUCTION

    @property
    def label(self) -> str:
        return f"cum{self.reducer}"

    def infer(self, x: TensorType) -> TensorType:
        require(self.reducer in ("sum", "prod") and 0 <= self.axis < x.rank, "no such scan")
        require(x.dtype != "bool", "it takes numbers")
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return evaluate_expansion(self, x)

    def expand(self, x: Expr) -> Expr | None:
        length = x.shape[self.axis]
        if not isinstance(length, int):
            return None  # until a plan gives it a size
        x = self._delayed(x, 1) if self.exclusive and length else x
        for bit in range(max(length - 1, 0).bit_length()):
            x = COMBINERS[self.reducer](self._delayed(x, 1 << bit), x)
        return x

    def _delayed(self, x: Expr, steps: int) -> Expr:
        before = [steps * (axis == self.axis) for axis in range(x.type.rank)]
        early = window(x, self.axis, 0, x.shape[self.axis] - steps)
        return pad(early, before, [0] * len(before), identity(self.reducer, x.dtype))


@dataclass(frozen=True)
class TopK(Op):
    """The `k` largest or smallest along `axis` in order, and their positions; ties keep theirs."""

    axis: int
    k: Dim
    largest: bool = True
    name = "topk"

    def infer(self, x: TensorType) -> TupleType:
        require(0 <= self.axis < x.rank, f"there is no axis {self.axis}")
        spare = x.shape[self.axis] - self.k
        require(not isinstance(spare, int) or spare >= 0, f"it has fewer than {self.k} elements")
        shape = (*x.shape[: self.axis], self.k, *x.shape[self.axis + 1 :])
        return TupleType((TensorType(shape, x.dtype), TensorType(shape, "int64")))

    def reference(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys = (-x if x.dtype.kind == "f" else ~x) if self.largest else x
        order = np.argsort(keys, self.axis, stable=True).astype(np.int64)
        positions = order.take(np.arange(dims.resolve(self.k, {})), self.axis)
        return np.take_along_axis(x, positions, self.axis), positions


@dataclass(frozen=True)
class Scatter(Op):
    """`x` after `x[positions] = updates`, or after combining them by a reducer, in order."""

    reducer: str = "none"
    name = "scatter"

    def infer(self, x: TensorType, positions: TensorType, updates: TensorType) -> TensorType:
        require(self.reducer in ("none", *_SCATTER_UFUNCS), "there is no such reduction")
        require(positions.is_integer and positions.rank == 1, "positions are a vector of integers")
        wanted = positions.shape + x.shape[1:]
        fits = updates.rank == x.rank and all(map(dims.may_equal, updates.shape, wanted))
        require(fits and updates.dtype == x.dtype, f"the updates must be {wanted} of {x.dtype}")
        return x

    def reference(self, x: np.ndarray, positions: np.ndarray, updates: np.ndarray) -> np.ndarray:
        result = x.copy()
        try:
            if self.reducer == "none":
                result[positions] = updates
            else:
                _SCATTER_UFUNCS[self.reducer].at(result, positions, updates)
        except IndexError as error:
            raise InputError(str(error)) from None
        return result
