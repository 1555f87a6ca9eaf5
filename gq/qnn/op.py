"""The qnn builders. Scales and zero points are expressions or numbers: scalars, or vectors."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gq import nn, ops
from gq.frontend.building import Sizes, builder, named
from gq.frontend.values import const
from gq.ir import Call, Constant, Expr, require
from gq.ir.types import dtype_name

Parameter = Expr | ArrayLike


@builder
def quantize(
    data: Expr,
    output_scale: Parameter,
    output_zero_point: Parameter,
    axis: int = -1,
    out_dtype: DTypeLike = "int8",
) -> Expr:
    """`round(data / scale) + zero_point`, halves away from zero, clipped to `out_dtype`."""
    op = ops.QnnQuantize(axis, dtype_name(out_dtype))
    return op(data, _scale(output_scale, is_divisor=True), _zero(output_zero_point))


@builder
def dequantize(
    data: Expr,
    input_scale: Parameter,
    input_zero_point: Parameter,
    axis: int = -1,
    out_dtype: DTypeLike = "float32",
) -> Expr:
    """`(data - zero_point) * scale`."""
    result = ops.QnnDequantize(axis)(data, _scale(input_scale), _zero(input_zero_point))
    return result.astype(out_dtype)


@builder
def requantize(
    data: Expr,
    input_scale: Parameter,
    input_zero_point: Parameter,
    output_scale: Parameter,
    output_zero_point: Parameter,
    axis: int = -1,
    rounding: str = "UPWARD",
    compute_dtype: str = "int64",
    out_dtype: DTypeLike = "int8",
) -> Expr:
    """`data` at another scale and zero point, clipped to `out_dtype`.

    Ties go up, or with `rounding="TONEAREST"` away from zero.
    """
    require(compute_dtype in ("int64", "None"), "it computes in int64 on every device")
    op = ops.QnnRequantize(
        axis, "UPWARD" if rounding == "None" else rounding, dtype_name(out_dtype)
    )
    before = _scale(input_scale), _zero(input_zero_point)
    return op(data, *before, _scale(output_scale, is_divisor=True), _zero(output_zero_point))


@builder
def conv2d(
    data: Expr,
    kernel: Expr,
    input_zero_point: Parameter,
    kernel_zero_point: Parameter,
    input_scale: Parameter,
    kernel_scale: Parameter,
    kernel_size: Sizes | None = None,
    channels: int | None = None,
    strides: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_layout: str = "",
    out_dtype: DTypeLike = "int32",
) -> Expr:
    """The sum of `(data - input_zero_point) * (kernel - kernel_zero_point)`; padding adds nothing.

    The result's scale is the product of the two scales.
    """
    geometry = strides, padding, dilation, groups, channels, kernel_size
    layer = nn.conv2d(data, kernel, *geometry, data_layout, kernel_layout, out_dtype=out_dtype)
    result = _centred(layer, input_zero_point, kernel_zero_point, input_scale, kernel_scale)
    return ops.relayout(result, data_layout, out_layout or data_layout)


@builder
def dense(
    data: Expr,
    weight: Expr,
    input_zero_point: Parameter,
    kernel_zero_point: Parameter,
    input_scale: Parameter,
    kernel_scale: Parameter,
    units: int | None = None,
    out_dtype: DTypeLike = "int32",
) -> Expr:
    """`(data - input_zero_point) @ (weight - kernel_zero_point).T`."""
    layer = nn.dense(data, weight, units, out_dtype)
    return _centred(layer, input_zero_point, kernel_zero_point, input_scale, kernel_scale)


@builder
def batch_matmul(
    x: Expr,
    y: Expr,
    x_zero_point: Parameter,
    y_zero_point: Parameter,
    x_scale: Parameter,
    y_scale: Parameter,
    out_dtype: DTypeLike = "int32",
) -> Expr:
    """`(x[i] - x_zero_point) @ (y[i] - y_zero_point).T`."""
    return _centred(nn.batch_matmul(x, y, out_dtype), x_zero_point, y_zero_point, x_scale, y_scale)


@builder
def concatenate(
    data: Iterable[Expr],
    input_scales: Iterable[Parameter],
    input_zero_points: Iterable[Parameter],
    output_scale: Parameter,
    output_zero_point: Parameter,
    axis: int,
) -> Expr:
    """The tensors, each requantized to the output's scale and zero point, joined along `axis`."""
    parts, scales, zeros = list(data), list(input_scales), list(input_zero_points)
    require(len(parts) == len(scales) == len(zeros), "each tensor needs a scale and a zero point")
    alike = [
        requantize(part, scale, zero, output_scale, output_zero_point, out_dtype=part.dtype)
        for part, scale, zero in zip(parts, scales, zeros, strict=True)
    ]
    return ops.concatenate(alike, axis)


def _arithmetic(name: str, doc: str) -> Callable[..., Expr]:
    def apply(
        lhs: Expr,
        rhs: Expr,
        lhs_scale: Parameter,
        lhs_zero_point: Parameter,
        rhs_scale: Parameter,
        rhs_zero_point: Parameter,
        output_scale: Parameter,
        output_zero_point: Parameter,
        lhs_axis: int = -1,
        rhs_axis: int = -1,
    ) -> Expr:
        left = _scale(lhs_scale), _zero(lhs_zero_point)
        right = _scale(rhs_scale), _zero(rhs_zero_point)
        output = _scale(output_scale, is_divisor=True), _zero(output_zero_point)
        return ops.QnnArithmetic(name, lhs_axis, rhs_axis)(lhs, rhs, *left, *right, *output)

    return named(name, doc, apply)


add = _arithmetic("add", "The sum of the operands, each first rounded to the output's scale.")
subtract = _arithmetic("subtract", "The difference, each operand first rounded as in `add`.")
mul = _arithmetic("mul", "The product, rounded to the output's scale.")


def _centred(
    layer: Expr, x_zero: Parameter, w_zero: Parameter, x_scale: Parameter, w_scale: Parameter
) -> Expr:
    assert isinstance(layer, Call)
    parameters = _zero(x_zero), _zero(w_zero), _scale(x_scale), _scale(w_scale)
    return ops.QnnLayer(layer.op)(*layer.args, *parameters)


def _scale(value: Parameter, is_divisor: bool = False) -> Expr:
    scale = value if isinstance(value, Expr) else const(value, "float32")
    require(scale.dtype == "float32", f"a scale must be float32, not {scale.dtype}")
    if is_divisor and isinstance(scale, Constant):
        require(np.all(scale.data), "the output scale is zero")
    return scale


def _zero(value: Parameter) -> Expr:
    zero_point = value if isinstance(value, Expr) else const(value)
    require(zero_point.type.is_integer, f"a zero point must be an integer, not {zero_point.dtype}")
    if isinstance(zero_point, Constant):
        return const(zero_point.data, "int32")
    return zero_point.astype("int32")
