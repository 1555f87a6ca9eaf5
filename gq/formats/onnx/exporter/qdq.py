"""Integer arithmetic, restated as the float layers between roundings that ONNX tools expect.

A quantized model has folded its activation scales away, so every 8-bit tensor gets scale 1 and the
weights carry each layer's whole ratio of scales.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from gq import ops
from gq.formats.onnx.integer_layers import compact
from gq.ir import Call, Constant, Expr, rewrite

# Sums that lie on a coarser grid than this, in steps of the result, often land on a tie.
_COARSE_GRID = 2.0**-18
# An int32 bias may miss the true one by this many steps of the result.
_MEAN_BIAS_ERROR, _LARGEST_BIAS_ERROR = 2.0**-8, 2.0**-3
_ONE = np.ones(())


def as_float_layers(root: Expr) -> Expr:
    """`root` without integer matrix layers."""
    return rewrite(rewrite(rewrite(root, _unfused), _requantize, _dequantize), _integer_layer)


def _unfused(node: Call) -> Expr | None:
    match node:
        case Call(ops.MulAdd(), (Call(ops.Cast(), (q,)), Constant() as scale, addend)):
            return ops.Dequantize()(q, scale, np.int32(0)) + addend if q.type.is_integer else None
    return None


def _requantize(node: Call) -> Expr | None:
    if not isinstance(op := node.op, ops.Requantize):
        return None
    integers, numbers = node.args[2::2], (*node.args[:2], *node.args[3::2])
    arrays = [x.data.astype(np.int64) for x in numbers if isinstance(x, Constant)]
    if len(arrays) < len(numbers):
        return None
    addend, shift, *multipliers = arrays
    unit = 0.5**shift
    # Halfway between two values that the sum can take, no way of rounding meets a tie.
    grid = functools.reduce(np.gcd, multipliers, 1 << np.minimum(shift, 62))
    offset = (addend // grid + 0.5) * grid * unit - 0.5
    terms = [_real(x, m * unit) for x, m in zip(integers, multipliers, strict=True)]
    offset = offset + sum(term_offset for _, term_offset in terms)
    first, *rest = (term for term, _ in terms)
    may_round_bias = not rest and (grid * unit < _COARSE_GRID).all()
    bias = _integer_bias(first, offset) if may_round_bias else None
    total = sum(rest, first + bias if bias else _plus(first, offset))
    rounded = ops.Quantize(op.dtype, op.low, op.high)(total, np.float32(1), np.int32(0))
    return ops.broadcast_to(rounded, node.shape)


def _integer_bias(layer: Expr, offset: np.ndarray) -> Expr | None:
    """The offset in steps of the sum, which lets a runtime fuse the layer into an int8 kernel."""
    match layer:
        case Call(ops.Conv(), (_, Call(ops.Dequantize(), (_, Constant(scale), _)))):
            if not _is_by_output(offset, layer) or not (scale > 0).all():
                return None
            steps = np.broadcast_to(offset.ravel() / scale.ravel(), layer.shape[1:2])  # type: ignore[arg-type]
            error = np.abs(np.rint(steps) - steps) * scale.ravel()
            is_close = error.mean() <= _MEAN_BIAS_ERROR and error.max() <= _LARGEST_BIAS_ERROR
            if is_close and np.abs(steps).max() < 2**30:
                bias = _dequantized(Constant(np.rint(steps).astype(np.int32)), scale.ravel())
                return ops.along_axis(bias, 1, layer.type.rank)
    return None


def _dequantize(node: Call) -> Expr | None:
    match node:
        case Call(ops.Cast("float32"), (x,)) if _is_integer_layer(x):
            return _plus(*_real(x, _ONE))
        case Call(ops.Dequantize(), (x, scale, zero_point)) if _is_integer_layer(x):
            if isinstance(scale, Constant) and isinstance(zero_point, Constant):
                real, offset = _real(x, scale.data.astype(np.float64))
                return _plus(real, offset - zero_point.data * scale.data.astype(np.float64))
            return (x.astype("float32") - zero_point.astype("float32")) * scale
    return None


def _integer_layer(node: Call) -> Expr | None:
    return _plus(*_real(node, _ONE)).astype(node.dtype) if _is_integer_layer(node) else None


def _real(x: Expr, scale: np.ndarray) -> tuple[Expr, np.ndarray]:
    """`x * scale`, as a float tensor plus a constant."""
    scale = compact(np.asarray(scale))
    if not isinstance(x, Call) or not _is_integer_layer(x):
        return _dequantized(x, scale), np.zeros(())
    op: Any = dataclasses.replace(x.op, out_dtype="")  # type: ignore[call-arg]
    data, weight, *fill = x.args
    has_weights = isinstance(weight, Constant) and not isinstance(op, ops.BatchMatmul)
    # A dead layer has no bias, without which onnxruntime would fuse it wrongly into its rounding.
    takes_scale = has_weights and scale.any() and _is_by_output(scale, x)
    inner = scale.reshape((-1,) + (1,) * (weight.type.rank - 1)) if takes_scale else _ONE
    zero_point, offset = np.zeros(()), np.zeros(())
    if fill and isinstance(fill[0], Constant) and isinstance(weight, Constant):
        zero_point = compact(fill[0].data.reshape((-1,) + (1,) * (data.type.rank - 2)))
        offset = _response(op, weight.data, fill[0].data) * scale
    elif fill:
        data, op = _padded(op, data, fill[0])
    operands = _dequantized(data, _ONE, zero_point), _unsigned_weights(weight, compact(inner))
    layer: Expr = Call(op, operands, x.name)
    is_scaled = takes_scale or (scale == 1).all()
    return layer if is_scaled else layer * scale.astype(np.float32), offset


def _unsigned_weights(weight: Expr, scale: np.ndarray) -> Expr:
    """Without VNNI, onnxruntime's x86 kernels saturate on int8 weights, but not on uint8 ones."""
    if isinstance(weight, Constant) and weight.dtype == "int8":
        return _dequantized(Constant(weight.data.view(np.uint8) ^ 128, weight.name), scale, 128)
    if weight.dtype == "int8":
        steps = _dequantized(weight, _ONE)
        unsigned = ops.Quantize("uint8", 0, 255)(steps, np.float32(1), np.int32(128))
        return _dequantized(unsigned, scale, 128)
    return _dequantized(weight, scale)


def _response(conv: ops.Conv, weight: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """What a convolution gives for an image that equals its padding."""
    grouped = weight.reshape(conv.groups, len(weight) // conv.groups, weight.shape[1], -1)
    sums = grouped.sum(3, dtype=np.int64) * fill.reshape(conv.groups, 1, -1)
    return sums.sum(2).reshape((-1,) + (1,) * (weight.ndim - 2))


def _padded(conv: ops.Conv, x: Expr, fill: Expr) -> tuple[Expr, ops.Conv]:
    rank = len(conv.strides)
    before, after = (0, 0, *conv.padding[:rank]), (0, 0, *conv.padding[rank:])
    padded = ops.pad(x, before, after, ops.along_axis(fill, 1, rank + 2))
    return padded, dataclasses.replace(conv, padding=(0,) * 2 * rank)


def _dequantized(q: Expr, scale: np.ndarray, zero_point: np.ndarray | int = 0) -> Expr:
    return ops.Dequantize()(q, compact(scale.astype(np.float32)), np.asarray(zero_point, np.int32))


def _plus(x: Expr, offset: np.ndarray) -> Expr:
    return x + compact(np.asarray(offset, np.float32)) if offset.any() else x


def _is_by_output(values: np.ndarray, layer: Call) -> bool:
    """True if `values` vary only along the layer's output channels."""
    axis = 1 - layer.type.rank if isinstance(layer.op, ops.Conv) else -1
    return values.size == 1 or (values.ndim >= -axis and values.shape[axis] == values.size)


def _is_integer_layer(node: Expr) -> bool:
    return (
        isinstance(node, Call)
        and isinstance(node.op, ops.MatrixOp)
        and node.args[0].type.is_integer
    )
