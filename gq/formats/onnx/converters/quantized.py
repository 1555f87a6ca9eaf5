"""Quantized operators. Most become float arithmetic between `Dequantize` and `Quantize`."""

import dataclasses

import numpy as np

from gq import ops
from gq.formats.onnx.converters import layers
from gq.formats.onnx.converters.normalization import softmax
from gq.formats.onnx.node import MICROSOFT, Node, converts, padded, scalar, supported
from gq.formats.onnx.reading import type_name, working_dtype
from gq.ir import Constant, Expr
from gq.ops.base import limits
from gq.ops.zero_points import centred_product

_NARROW_RANGES = {"INT4": (-8, 7), "UINT4": (0, 15), "INT2": (-2, 1), "UINT2": (0, 3)}
_INTEGERS_ONLY = "integer types only"


@converts("QuantizeLinear", note=_INTEGERS_ONLY)
@converts("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(node: Node, x: Expr, scale: Expr, zero_point: Expr | None = None) -> Expr:
    stated = node.get("output_dtype", 0) or (node.declared_types[2] if zero_point else 0)
    dtype = zero_point.dtype if zero_point else working_dtype(stated) if stated else "uint8"
    supported(np.dtype(dtype).kind in "iu", "rounding to floats")
    low, high = _NARROW_RANGES.get(type_name(stated)) or limits(dtype)
    return ops.Quantize(dtype, low, high)(x.astype("float32"), *_placed(node, x, scale, zero_point))


@converts("DequantizeLinear", note=_INTEGERS_ONLY)
@converts("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(node: Node, q: Expr, scale: Expr, zero_point: Expr | None = None) -> Expr:
    return ops.Dequantize()(q, *_placed(node, q, scale, zero_point))


def _placed(node: Node, x: Expr, scale: Expr, zero_point: Expr | None) -> tuple[Expr, Expr]:
    """A float32 scale and an int32 zero point that broadcast against `x`."""
    scale, zero_point = scale.astype("float32"), _int32(node, zero_point)
    if block := node.get("block_size", 0):
        axis = node.axis(x, 1)
        scale, zero_point = (
            ops.window(ops.repeat_along(v, axis, block), axis, 0, x.shape[axis]) if v.shape else v
            for v in (scale, zero_point)
        )
        return scale, zero_point
    axis = node.get("axis", 1)
    return _along(scale, axis, x), _along(zero_point, axis, x)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Expr) -> list[Expr]:
    low = ops.Minimum()(ops.reduce("min", x, None), 0)
    span = ops.Maximum()(ops.reduce("max", x, None), 0) - low
    scale = ops.Where()(span > 0, span / 255, 1)
    quantize = ops.Quantize("uint8", 0, 255)
    zero_point = quantize(-low, scale, np.int32(0))
    return [quantize(x, scale, zero_point.astype("int32")), scale, zero_point]


@converts("ConvInteger")
def integer_convolution(
    node: Node, x: Expr, w: Expr, x_zero: Expr | None = None, w_zero: Expr | None = None
) -> Expr:
    zeros = _along(_int32(node, x_zero), 1, x), _along(_int32(node, w_zero), 0, w)
    return centred_product(layers.convolution_op(node, x, w), x, w, *zeros)


@converts("MatMulInteger")
def integer_matmul(
    node: Node, a: Expr, b: Expr, a_zero: Expr | None = None, b_zero: Expr | None = None
) -> Expr:
    supported(a.type.rank > 1 and b.type.rank > 1, "integer products of vectors")
    op = ops.Dense() if isinstance(b, Constant) and b.type.rank == 2 else ops.BatchMatmul()
    by_row, by_column = _along(_int32(node, a_zero), -2, a), _along(_int32(node, b_zero), -2, b)
    by_column = ops.swap_last_axes(by_column) if b_zero and b_zero.type.rank > 1 else by_column
    return centred_product(op, a, node.folder.fold(ops.swap_last_axes(b)), by_row, by_column)


@converts("QLinearConv")
def quantized_convolution(node: Node, *operands: Expr) -> Expr:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = padded(operands, 9)
    data, weights = _real(node, x, x_scale, x_zero), _real(node, w, w_scale, w_zero, 0)
    shift = bias and _real(node, bias, x_scale * w_scale, None, 0)
    return _rounded(node, layers.convolution(node, data, weights, shift), y_scale, y_zero, x)


@converts("QLinearMatMul")
def quantized_matmul(node: Node, *operands: Expr) -> Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    left, right = _real(node, a, a_scale, a_zero, -2), _real(node, b, b_scale, b_zero, -1)
    return _rounded(node, layers.matrix_product(left, right), y_scale, y_zero, a)


@converts("QGemm", domain=MICROSOFT)
def quantized_gemm(node: Node, *operands: Expr) -> Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = padded(operands, 9)
    weights = _real(node, b, b_scale, b_zero, 0 if node.get("transB", 0) else 1)
    shift = bias and _real(node, bias, a_scale * b_scale * node.get("alpha", 1.0), None, -1)
    result = layers.gemm(node, _real(node, a, a_scale, a_zero), weights, shift)
    return _rounded(node, result, y_scale, y_zero, a) if y_scale else result


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def integer_matmul_to_float(node: Node, *operands: Expr) -> Expr:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = padded(operands, 7)
    result = integer_matmul(node, a, b, a_zero, b_zero).astype("float32") * (a_scale * b_scale)
    return result + bias if bias else result


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(node: Node, a: Expr, b: Expr, b_scale: Expr, *rest: Expr) -> Expr:
    q, a_scale, a_zero = dynamic_quantize(node, a)
    return integer_matmul_to_float(node, q, b, a_scale, b_scale, a_zero, *rest)


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def quantized_arithmetic(node: Node, *operands: Expr) -> Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = padded(operands, 8)
    op = ops.Add() if node.op_type == "QLinearAdd" else ops.Multiply()
    result = op(_real(node, a, a_scale, a_zero), _real(node, b, b_scale, b_zero))
    return _rounded(node, result, y_scale, y_zero, a)


@converts("QLinearConcat", domain=MICROSOFT)
def quantized_concat(node: Node, y_scale: Expr, y_zero: Expr, *triples: Expr) -> Expr:
    sources = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    joined = ops.concatenate([_real(node, *source) for source in sources], node.get("axis"))
    return _rounded(node, joined, y_scale, y_zero, triples[0])


_OF_ONE_OPERAND = {
    "QLinearSigmoid": lambda node, x: ops.Sigmoid()(x),
    "QLinearLeakyRelu": lambda node, x: ops.PRelu()(x, scalar(node.get("alpha", 0.01), x)),
    "QLinearSoftmax": lambda node, x: softmax(
        dataclasses.replace(node, opset=node.get("opset")), x
    ),
    "QLinearAveragePool": layers.average_pool,
    "QLinearGlobalAveragePool": layers.global_pool,
}


@converts(*_OF_ONE_OPERAND, domain=MICROSOFT)
def quantized_function(node: Node, *operands: Expr) -> Expr:
    supported(not node.get("channels_last", 0), "channels-last pools")
    x, x_scale, x_zero, y_scale, y_zero = padded(operands, 5)
    result = _OF_ONE_OPERAND[node.op_type](node, _real(node, x, x_scale, x_zero))
    return _rounded(node, result, y_scale, y_zero, x)


def _real(node: Node, q: Expr, scale: Expr, zero_point: Expr | None, axis: int = 1) -> Expr:
    scale = node.folder.fold(scale.astype("float32"))
    return ops.Dequantize()(q, _along(scale, axis, q), _along(_int32(node, zero_point), axis, q))


def _rounded(node: Node, x: Expr, scale: Expr, zero_point: Expr | None, like: Expr) -> Expr:
    dtype = (zero_point or like).dtype
    placed = _along(scale, -2, x), _along(_int32(node, zero_point), -2, x)
    return ops.Quantize(dtype, *limits(dtype))(x, *placed)


def _int32(node: Node, zero_point: Expr | None) -> Expr:
    return node.folder.fold(zero_point.astype("int32")) if zero_point else Constant(np.int32(0))


def _along(values: Expr, axis: int, x: Expr) -> Expr:
    """One number if `values` are all the same; a vector is laid along `axis` of `x`."""
    if isinstance(values, Constant) and len(np.unique(values.data)) == 1:
        return Constant(values.data.flat[0])
    if values.type.size == 1:
        return ops.reshape(values, ())
    return ops.along_axis(values, axis, x.type.rank) if values.type.rank == 1 else values
