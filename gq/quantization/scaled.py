"""The two operators in which realization works, before it chooses their arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from gq.ir import Call, Constant, Expr, Kind, Op, TensorType, broadcast_shapes


@dataclass(frozen=True, eq=False)
class Term:
    """`values * scale`, of integers no larger in magnitude than `reach`, or of floats."""

    values: Expr
    scale: np.ndarray
    reach: int

    @property
    def is_narrow(self) -> bool:
        return self.values.type.itemsize <= 2

    @property
    def largest(self) -> float:
        return float(np.abs(self.scale).max()) * self.reach


@dataclass(frozen=True, eq=False)
class Scaled(Op):
    """The real value `clip(offset + sum of terms, low, high)`; its operands are their values."""

    scales: tuple[np.ndarray, ...]
    reaches: tuple[int, ...]
    offset: np.ndarray
    low: float
    high: float
    kind, foldable, label = Kind.ELEMENTWISE, False, "scaled"

    def infer(self, *values: TensorType) -> TensorType:
        shapes = [value.shape for value in values] + [scale.shape for scale in self.scales]
        return TensorType(broadcast_shapes(*shapes, self.offset.shape))


@dataclass(frozen=True, eq=False)
class Sum:
    """What a call of `Scaled` holds, in a form that is easy to take apart."""

    terms: Sequence[Term]
    offset: np.ndarray
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def of(cls, node: Expr) -> "Sum | None":
        if not isinstance(node, Call) or not isinstance(op := node.op, Scaled):
            return None
        return cls(list(map(Term, node.args, op.scales, op.reaches)), op.offset, op.low, op.high)

    @classmethod
    def single(cls, values: Expr, scale: ArrayLike, reach: int, offset: ArrayLike = 0) -> "Sum":
        return cls([Term(values, compact(scale), reach)], compact(offset))

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    def only_term(self) -> Term | None:
        """The term, if the value is just that plus the offset."""
        return self.terms[0] if len(self.terms) == 1 and not self.is_clipped else None

    @property
    def largest(self) -> float:
        """A bound on the magnitude before the clip."""
        return sum(term.largest for term in self.terms) + float(np.abs(self.offset).max())

    def times(self, factor: ArrayLike) -> "Sum":
        """The sum inside the clip, multiplied."""
        terms = [replace(term, scale=compact(term.scale * factor)) for term in self.terms]
        return replace(self, terms=terms, offset=compact(self.offset * factor))

    def plus(self, addend: ArrayLike) -> "Sum":
        return replace(self, offset=compact(self.offset + addend))

    def node(self) -> Expr:
        scales = tuple(term.scale for term in self.terms)
        reaches = tuple(term.reach for term in self.terms)
        op = Scaled(scales, reaches, self.offset, self.low, self.high)
        return op(*(term.values for term in self.terms))


@dataclass(frozen=True, eq=False)
class Encode(Op):
    """The integer `clip(round(x * factor + offset), low, high)`."""

    factor: np.ndarray
    offset: np.ndarray
    dtype: str
    low: int
    high: int
    moves: int = 0  # how many operators it has been moved ahead of
    kind, foldable, label = Kind.ELEMENTWISE, False, "encode"

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, self.dtype)

    def moved(self, factor: ArrayLike, offset: ArrayLike) -> "Encode":
        return replace(self, factor=compact(factor), offset=compact(offset), moves=self.moves + 1)


def compact(values: ArrayLike) -> np.ndarray:
    """`values` as float64, and as one number if they are all the same."""
    array = np.asarray(values, np.float64)
    return np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array


def constant(values: ArrayLike, dtype: str) -> Constant:
    return Constant(np.asarray(values).astype(dtype))
