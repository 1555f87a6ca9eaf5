"""A realized graph with its integers held in floats, which takes the very same roundings."""

import dataclasses

import numpy as np

from gq import ops
from gq.ir import Call, Expr, Kind, evaluate, post_order, rewrite
from gq.passes.folding import fold_call

# Up to this shift, the sum behind an 8-bit result is exact in float32.
_LONGEST_FLOAT32_SHIFT = 15
_SAME_ON_FLOATS = (
    ops.Add, ops.Subtract, ops.Multiply, ops.Maximum, ops.Minimum, ops.Relu, ops.Less,
    ops.Pool, ops.Reduce, ops.Concatenate, ops.StopFusion,
)  # fmt: skip


def simulate(body: Expr) -> Expr:
    """The same values as `body`, for as long as each layer's sums stay under 2^24."""
    new: dict[Expr, Expr] = {}
    for node in post_order(body):
        args = [new[arg] for arg in node.args]
        pairs = list(zip(node.args, args, strict=True))
        twin = None
        if isinstance(node, Call):
            reads_twin = any(old.checked_type != arg.checked_type for old, arg in pairs)
            twin = (
                _on_floats(node, args) if reads_twin or isinstance(node.op, ops.Quantize) else None
            )
        if isinstance(twin, Call):
            twin = twin.named(twin.name or node.name)
        new[node] = twin or node.with_args([_as_before(old, arg) for old, arg in pairs])
    return rewrite(_as_before(body, new[body]), fold_call)


def _as_before(old: Expr, new: Expr) -> Expr:
    return new if new.checked_type == old.checked_type else new.astype(old.dtype)


def _on_floats(node: Call, args: list[Expr]) -> Expr | None:
    op = node.op
    if op.kind is Kind.OPAQUE:
        return None
    floats = [arg if arg.type.is_float else arg.astype(_holder(arg.dtype)) for arg in args]
    match op:
        case ops.Quantize():
            x, scale, zero_point = floats
            steps = x * scale if op.reciprocal else x / scale
            rounded = (ops.RoundAway() if op.ties_away else ops.RoundEven())(steps) + zero_point
            return ops.Minimum()(ops.Maximum()(op.low, rounded), op.high)
        case ops.Dequantize():
            return (floats[0].astype("float32") - floats[2]) * floats[1]
        case ops.Requantize():
            return _requantize(op, args)
        case ops.MatrixOp():
            return dataclasses.replace(op, out_dtype="")(*floats)
        case ops.Cast("float32"):
            return floats[0].astype("float32")
        case ops.Cast(dtype) if dtype != "bool" and np.can_cast(node.args[0].dtype, dtype):
            return floats[0].astype(_holder(dtype))
        case ops.LeftShift():
            return floats[0] * _power_of_two(args[1], 1, floats[0].dtype)
        case ops.RightShift():
            return ops.Floor()(floats[0] * _power_of_two(args[1], -1, floats[0].dtype))
        case ops.Mean() | ops.AvgPool():
            return ops.Floor()(op(*floats))
    return op(*floats) if isinstance(op, _SAME_ON_FLOATS) or op.kind is Kind.VIEW else None


def _requantize(op: ops.Requantize, args: list[Expr]) -> Expr:
    offset, shift, *pairs = args
    dtype = "float32" if evaluate(shift).max() <= _LONGEST_FLOAT32_SHIFT else "float64"
    total = offset.astype(dtype)
    for x, multiplier in zip(pairs[::2], pairs[1::2], strict=True):
        total = total + x.astype(dtype) * multiplier.astype(dtype)
    shifted = ops.Floor()(total * _power_of_two(shift, -1, dtype))
    return ops.Clip(op.low, op.high)(shifted).astype("float32")


def _power_of_two(exponent: Expr, sign: int, dtype: str) -> np.ndarray:
    return np.asarray(2.0 ** (sign * evaluate(exponent).astype(np.int64)), dtype)


def _holder(dtype: str) -> str:
    """The float type that holds the values of `dtype`."""
    return "float64" if np.dtype(dtype).itemsize == 8 else "float32"
