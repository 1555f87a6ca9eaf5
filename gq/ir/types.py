"""The types of values in a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from gq.errors import GraphError
from gq.ir import dims
from gq.ir.dims import Dim, Shape

INTEGER_DTYPES = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOAT_DTYPES = frozenset({"float16", "float32", "float64"})
BYTE_DTYPES = frozenset({"int8", "uint8"})
DTYPES = INTEGER_DTYPES | FLOAT_DTYPES | {"bool"}
_NAMES = {np.dtype(name): name for name in DTYPES}


def require(condition: object, message: str) -> None:
    """Refuse an ill-typed graph. The caller of a type rule adds the operator and its operands."""
    if not condition:
        raise GraphError(message)


def dtype_name(dtype: DTypeLike) -> str:
    """The name by which graphs know `dtype`."""
    try:
        return _NAMES[np.dtype(dtype).newbyteorder("=")]
    except (KeyError, TypeError):
        raise GraphError(f"dtype {dtype} is not one of {', '.join(sorted(DTYPES))}") from None


@dataclass(frozen=True, init=False, repr=False, slots=True)
class TensorType:
    """A shape, whose sizes are integers or names, and the name of a NumPy dtype."""

    shape: Shape
    dtype: str

    def __init__(self, shape: Iterable[Dim | str], dtype: DTypeLike = "float32") -> None:
        sizes = tuple(size if type(size) is int else dims.as_dim(size) for size in shape)
        if any(isinstance(size, int) and size < 0 for size in sizes):
            raise GraphError(f"shape {sizes} has a negative size")
        known = isinstance(dtype, str) and dtype in DTYPES
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", dtype if known else dtype_name(dtype))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_DTYPES

    @property
    def is_integer(self) -> bool:
        return self.dtype in INTEGER_DTYPES

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def concrete_shape(self) -> tuple[int, ...]:
        if not self.is_static:
            raise GraphError(f"{self} must have a fixed shape here")
        return cast(tuple[int, ...], self.shape)

    def resolve(self, sizes: Mapping[str, int]) -> TensorType:
        """This type with each named dimension at its size."""
        return TensorType((dims.resolve(size, sizes) for size in self.shape), self.dtype)

    def __repr__(self) -> str:
        return f"Tensor[({', '.join(map(str, self.shape))}), {self.dtype}]"


@dataclass(frozen=True, repr=False, slots=True)
class TupleType:
    fields: tuple[Type, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(self.fields))

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.fields))})"


type Type = TensorType | TupleType


@dataclass(frozen=True)
class FuncType:
    arg_types: Sequence[Type]
    ret_type: Type

    def __post_init__(self) -> None:
        object.__setattr__(self, "arg_types", tuple(self.arg_types))


def compatible(a: Type, b: Type) -> bool:
    """True unless the two types surely differ."""
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        return (
            a.dtype == b.dtype and a.rank == b.rank and all(map(dims.may_equal, a.shape, b.shape))
        )
    if isinstance(a, TupleType) and isinstance(b, TupleType):
        return len(a.fields) == len(b.fields) and all(map(compatible, a.fields, b.fields))
    return False


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting rule, with named dimensions."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = _broadcast(result[axis], size)
    return tuple(result)


def _broadcast(a: Dim, b: Dim) -> Dim:
    if b in (a, 1):
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise GraphError(f"sizes {a} and {b} do not broadcast")
    return a if isinstance(a, int) else b if isinstance(b, int) else dims.maximum(a, b)
