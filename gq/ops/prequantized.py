"""The `qnn` operators, on integers that stand for `scale * (q - zero_point)`.

Scales and zero points are scalars, or vectors along `axis`.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.errors import GraphError
from gq.ir import Constant, Expr, Kind, Op, TensorType, Var, broadcast_shapes, require
from gq.ops.base import Composite, limits
from gq.ops.convolution import Conv, layouts
from gq.ops.fixed_point import ROUNDINGS, rescale
from gq.ops.functions import Clip
from gq.ops.layout import relayout
from gq.ops.matrix import Dense, MatrixOp
from gq.ops.movement import along_axis, reshape
from gq.ops.quantized import Dequantize, Quantize
from gq.ops.zero_points import centred_product

_ZERO = Constant(np.int32(0))


class QnnOp(Composite):
    """Left whole by constant folding, so that an outside backend can still recognise it."""

    foldable = False


@dataclass(frozen=True)
class QnnQuantize(QnnOp):
    """Halves go away from zero."""

    axis: int
    out_dtype: str
    name = "qnn.quantize"

    def expand(self, x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        op = Quantize(self.out_dtype, *limits(self.out_dtype), ties_away=True)
        return op(x, _spread(scale, x, self.axis), _spread(zero_point, x, self.axis))


@dataclass(frozen=True)
class QnnDequantize(QnnOp):
    axis: int
    name = "qnn.dequantize"

    def expand(self, q: Expr, scale: Expr, zero_point: Expr) -> Expr:
        return Dequantize()(q, _spread(scale, q, self.axis), _spread(zero_point, q, self.axis))


@dataclass(frozen=True)
class QnnRequantize(QnnOp):
    """Of `q`, its scale and zero point, and those of the result."""

    axis: int
    rounding: str
    out_dtype: str
    name = "qnn.requantize"

    def infer(self, q: TensorType, *parameters: TensorType) -> TensorType:
        result = TensorType(q.shape, self.out_dtype)
        require(q.is_integer and q.itemsize <= 4 and result.is_integer, "it works on integers")
        require(self.rounding in ROUNDINGS, f"rounding is one of {ROUNDINGS}")
        for parameter in parameters:
            _spread(Var("", parameter), Var("", q), self.axis)
        return result

    def expand(self, q: Expr, *parameters: Expr) -> Expr:
        scale, zero, new_scale, new_zero = (_spread(p, q, self.axis) for p in parameters)
        ratio = _values(scale) / _values(new_scale, is_divisor=True)
        return rescale(q, ratio, zero, new_zero, self.out_dtype, self.rounding)


@dataclass(frozen=True)
class QnnLayer(QnnOp):
    """`layer` on centred operands. It takes `x, w`, their zero points, and their unused scales."""

    layer: Op
    name, kind = "qnn.layer", Kind.ANCHOR

    @property
    def label(self) -> str:
        return f"q{self.layer.label}"

    def attributes(self, x: Expr, w: Expr, *_: Expr) -> dict[str, Any]:
        return self.layer.attributes(x, w)

    def expand(self, x: Expr, w: Expr, x_zero: Expr, w_zero: Expr, *_: Expr) -> Expr:
        layer = self.layer
        require(isinstance(layer, MatrixOp), "it wraps a convolution or a matrix product")
        assert isinstance(layer, MatrixOp)
        if isinstance(layer, Conv):
            sums = _convolve(layer, x, w, x_zero, w_zero)
        else:
            w_axis = 0 if isinstance(layer, Dense) else -2
            sums = centred_product(layer, x, w, _spread(x_zero, x, -1), _spread(w_zero, w, w_axis))
        return sums.astype(layer.out_dtype or "int32")


@dataclass(frozen=True)
class QnnArithmetic(QnnOp):
    """An "add", "subtract" or "mul" of `a, b`, and the scale and zero point of a, b and result."""

    function: str
    lhs_axis: int = -1
    rhs_axis: int = -1
    name = "qnn.arithmetic"

    @property
    def label(self) -> str:
        return f"qnn.{self.function}"

    def infer(self, a: TensorType, b: TensorType, *parameters: TensorType) -> TensorType:
        require(self.function in ("add", "subtract", "mul"), "there is no such function")
        require(a.is_integer and a.dtype == b.dtype, "operands must be integers of one type")
        require(len(parameters) == 6, "it takes three scales and three zero points")
        return TensorType(broadcast_shapes(a.shape, b.shape), a.dtype)

    def expand(self, a: Expr, b: Expr, *parameters: Expr) -> Expr:
        a_scale, a_zero = (_spread(p, a, self.lhs_axis) for p in parameters[:2])
        b_scale, b_zero = (_spread(p, b, self.rhs_axis) for p in parameters[2:4])
        scale, zero = _values(parameters[4], is_divisor=True), parameters[5]
        if self.function == "mul":
            product = (a.astype("int32") - a_zero) * (b.astype("int32") - b_zero)
            ratio = _values(a_scale) * _values(b_scale) / scale
            return rescale(product, ratio, _ZERO, zero, a.dtype, "UPWARD")
        left = rescale(a, _values(a_scale) / scale, a_zero, zero, "int32", "UPWARD")
        right = rescale(b, _values(b_scale) / scale, b_zero, _ZERO, "int32", "UPWARD")
        total = left + right if self.function == "add" else left - right
        return Clip(*limits(a.dtype))(total).astype(a.dtype)


def _convolve(conv: Conv, x: Expr, w: Expr, x_zero: Expr, w_zero: Expr) -> Expr:
    data = layouts(conv.data_layout, "NC", conv.strides)
    x, w = relayout(x, *data), relayout(w, *layouts(conv.kernel_layout, "OI", conv.strides))
    plain = dataclasses.replace(conv, data_layout="", kernel_layout="")
    sums = centred_product(plain, x, w, _spread(x_zero, x, 1), _spread(w_zero, w, 0))
    return relayout(sums, *data[::-1])


def _spread(parameter: Expr, x: Expr, axis: int) -> Expr:
    """A scale or zero point, shaped to broadcast against `x`."""
    require(parameter.type.rank <= 1, "scales and zero points are scalars or vectors")
    if parameter.type.size == 1:
        spread = reshape(parameter, ())
    else:
        spread = along_axis(parameter, axis, x.type.rank)
        fits = parameter.shape[0] == x.shape[axis]
        require(fits, f"{parameter.shape[0]} scales or zero points do not fit axis {axis}")
    if isinstance(parameter, Constant):
        return Constant(parameter.data.reshape(spread.type.concrete_shape))
    return spread


def _values(scale: Expr, is_divisor: bool = False) -> np.ndarray:
    if not isinstance(scale, Constant):
        raise GraphError("qnn scales must be constants; bind them with `params`")
    values = scale.data.astype(np.float64)
    require(np.isfinite(values).all(), "a qnn scale is not finite")
    require(not is_divisor or values.all(), "a qnn output scale is zero")
    return values
