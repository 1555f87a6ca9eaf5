"""Dense layers, matrix products and biases. Without `out_dtype`, integers sum in int32."""

from numpy.typing import DTypeLike

from gq import ops
from gq.frontend.building import builder, deduce, is_undeclared
from gq.ir import Expr, require
from gq.ir.types import dtype_name
from gq.ops.base import normal_axis


@builder
def dense(data: Expr, weight: Expr, units: int | None = None, out_dtype: DTypeLike = "") -> Expr:
    """`data @ weight.T`, for weights of shape `[units, inputs]`."""
    require(data.type.rank > 0, "the data needs an axis")
    if units is None:
        require(not is_undeclared(weight), "give the weight a shape, or the layer `units`")
    else:
        deduce(weight, (units, data.shape[-1]), data.dtype)
        require(weight.shape[:1] == (units,), f"the weight does not have {units} units")
    return ops.Dense(out_dtype=optional_dtype(out_dtype))(data, weight)


@builder
def matmul(
    tensor_a: Expr,
    tensor_b: Expr,
    units: int | None = None,
    out_dtype: DTypeLike = "",
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Expr:
    """`tensor_a @ tensor_b`, where the second is a matrix."""
    rows = ops.swap_last_axes(tensor_a) if transpose_a else tensor_a
    if transpose_b:
        return dense(rows, tensor_b, units, out_dtype)
    if units is not None:
        deduce(tensor_b, (*rows.shape[-1:], units), rows.dtype)
    return dense(rows, ops.swap_last_axes(tensor_b), units, out_dtype)


@builder
def batch_matmul(
    tensor_a: Expr,
    tensor_b: Expr,
    out_dtype: DTypeLike = "",
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Expr:
    """`tensor_a[i] @ tensor_b[i].T` by default. A batch of 1 broadcasts."""
    rows = ops.swap_last_axes(tensor_a) if transpose_a else tensor_a
    columns = tensor_b if transpose_b else ops.swap_last_axes(tensor_b)
    return ops.BatchMatmul(out_dtype=optional_dtype(out_dtype))(rows, columns)


@builder
def bias_add(data: Expr, bias: Expr, axis: int = 1) -> Expr:
    """`data` plus a vector along `axis`."""
    axis = normal_axis(axis, data.type.rank)
    return ops.BiasAdd(axis)(data, deduce(bias, [data.shape[axis]], data.dtype))


def optional_dtype(dtype: DTypeLike) -> str:
    return "" if dtype is None or (isinstance(dtype, str) and not dtype) else dtype_name(dtype)
