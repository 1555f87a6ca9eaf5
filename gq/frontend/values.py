"""Variables, constants, and tensors filled with one value."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gq import ops
from gq.frontend.building import ShapelessVar, builder
from gq.ir import Constant, Dim, Expr, Operand, TensorType, TupleType, Type, Var, dims, require

_ANY = "?"
_NARROWED = {"float64": "float32", "int64": "int32"}


def Any() -> str:
    """A size that is known at run time only. `var` names it after the variable and the axis."""
    return _ANY


def var(
    name_hint: str,
    type_annotation: Type | str | Sequence[Dim | str] | None = None,
    shape: Sequence[Dim | str] | None = None,
    dtype: DTypeLike | None = None,
) -> Var:
    """An input, float32 by default. A string in `shape` names a size that varies between runs.

    Without a shape, it takes that which the first layer to read it as a weight calls for.
    """
    require(type_annotation is None or shape is None, "give a type or a shape, not both")
    if isinstance(type_annotation, TupleType):
        return Var(name_hint, type_annotation)
    if isinstance(type_annotation, TensorType):
        shape, dtype = type_annotation.shape, type_annotation.dtype
    elif isinstance(type_annotation, str):
        shape, dtype = (), type_annotation
    elif type_annotation is not None:
        shape = type_annotation
    if shape is None:
        return Var(name_hint) if dtype is None else ShapelessVar(name_hint, dtype)
    sizes = (
        f"{name_hint}_{axis}" if dims.name_of(size) == _ANY else size
        for axis, size in enumerate(TensorType(shape).shape)
    )
    return Var(name_hint, TensorType(sizes, dtype or "float32"))


def const(value: ArrayLike, dtype: DTypeLike | None = None) -> Constant:
    """A constant that holds a copy of `value`. Without `dtype`, 64 bits are narrowed to 32."""
    require(not isinstance(value, Expr), "const takes a number or an array, not an expression")
    array = np.asarray(value)
    result = array.astype(dtype or _NARROWED.get(array.dtype.name, array.dtype))
    wraps = array.dtype.kind in "iu" and result.dtype.kind in "iu" and (result != array).any()
    require(not wraps, f"a constant does not fit in {result.dtype}; name a wider dtype")
    return Constant(result)


def scalar_type(dtype: DTypeLike) -> TensorType:
    return TensorType((), dtype)


@builder
def full(fill_value: Operand, shape: Sequence[Dim] = (), dtype: str = "") -> Expr:
    """`shape` copies of a scalar."""
    value = fill_value if isinstance(fill_value, Expr) else const(fill_value, dtype or None)
    require(value.type.rank == 0, "the fill value must be a scalar")
    return ops.broadcast_to(value.astype(dtype or value.dtype), TensorType(shape).shape)


def full_like(data: Expr, fill_value: Operand) -> Expr:
    return full(fill_value, data.shape, data.dtype)


def zeros(shape: Sequence[Dim], dtype: str) -> Expr:
    return full(0, shape, dtype)


def ones(shape: Sequence[Dim], dtype: str) -> Expr:
    return full(1, shape, dtype)


def zeros_like(data: Expr) -> Expr:
    return full_like(data, 0)


def ones_like(data: Expr) -> Expr:
    return full_like(data, 1)


@builder
def arange(
    start: Operand, stop: Operand | None = None, step: Operand | None = None, dtype: str = "float32"
) -> Expr:
    """`np.arange`, of numbers or constants."""
    given = [bound.data if isinstance(bound, Constant) else bound for bound in (start, stop, step)]
    require(not any(isinstance(bound, Expr) for bound in given), "its bounds must be constant")
    first, last, stride = (np.asarray(bound).item() for bound in given)
    return Constant(np.arange(first, last, stride).astype(dtype))


def shape_of(data: Expr, dtype: str = "int32") -> Expr:
    return ops.Sizes(data.shape, dtype)()
