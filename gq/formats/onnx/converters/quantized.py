"""Quantized operators. Each becomes float arithmetic between `Dequantize` and `Quantize`."""

import numpy as np

from gq import ops
from gq.formats.onnx.node import Node, converts
from gq.formats.onnx.reading import type_name, working_dtype
from gq.ir import Constant, Expr
from gq.ops.base import limits

_NARROW_RANGES = {"INT4": (-8, 7), "UINT4": (0, 15), "INT2": (-2, 1), "UINT2": (0, 3)}
_INTEGERS_ONLY = "integer types only"


@converts("QuantizeLinear", note=_INTEGERS_ONLY)
def quantize_linear(node: Node, x: Expr, scale: Expr, zero_point: Expr | None = None) -> Expr:
    stated = node.get("output_dtype", 0) or (node.declared_types[2] if zero_point else 0)
    dtype = zero_point.dtype if zero_point else working_dtype(stated) if stated else "uint8"
    low, high = _NARROW_RANGES.get(type_name(stated)) or limits(dtype)
    return ops.Quantize(dtype, low, high)(x.astype("float32"), *_placed(node, x, scale, zero_point))


@converts("DequantizeLinear", note=_INTEGERS_ONLY)
def dequantize_linear(node: Node, q: Expr, scale: Expr, zero_point: Expr | None = None) -> Expr:
    return ops.Dequantize()(q, *_placed(node, q, scale, zero_point))


def _placed(node: Node, x: Expr, scale: Expr, zero_point: Expr | None) -> tuple[Expr, Expr]:
    """A scale and an int32 zero point that broadcast against `x`."""
    block = node.get("block_size", 0)

    def place(values: Expr) -> Expr:
        if values.type.size == 1:
            return ops.reshape(values, ())
        axis = node.axis(x, 1)
        if block:
            return ops.window(ops.repeat_along(values, axis, block), axis, 0, x.shape[axis])
        return ops.along_axis(values, axis, x.type.rank)

    return place(scale), place(origin(zero_point))


def origin(zero_point: Expr | None) -> Expr:
    """A zero point as int32, and as one number if it is the same throughout."""
    if zero_point is None:
        return Constant(np.int32(0))
    if isinstance(zero_point, Constant) and len(values := np.unique(zero_point.data)) == 1:
        return Constant(np.int32(values[0]))
    return zero_point.astype("int32")
