"""Turning float layers between `Dequantize` and `Quantize` into integer ones."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Kind, calls, evaluate, rewrite
from gq.ir.types import BYTE_DTYPES
from gq.ops.base import limits
from gq.ops.zero_points import split_product
from gq.passes.folding import fold_call

_LONGEST_SUM = (2**31 - 1) // 255**2
_LONGEST_SHIFT = 40
_DEEPEST_SUM = 3
# A ratio of scales that is a multiple of one over this puts many results exactly on a tie.
_TIE_DENOMINATOR = 2**10 * 15


def realize_integer_layers(root: Expr) -> Expr:
    """The same model, with every layer whose operands are both 8-bit on the integer kernels."""
    if not any(isinstance(call.op, ops.Dequantize) for call in calls(root)):
        return root
    rules = _fold_integers, _move_integers, _join_integers, _integer_layer, _requantize
    return rewrite(rewrite(root, *rules), fold_call)


def _fold_integers(node: Call) -> Expr | None:
    return None if isinstance(node.op, ops.Dequantize) else fold_call(node)


def _move_integers(node: Call) -> Expr | None:
    """An operator that only moves or picks values works on the integers themselves."""
    if not node.args or not (parts := _dequantized(node.args[0])):
        return None
    q, scale, zero_point = parts
    if q.dtype not in BYTE_DTYPES and not isinstance(q, Constant):
        return None
    is_uniform = scale.type.rank == zero_point.type.rank == 0
    match node:
        case Call(op) if op.kind is Kind.VIEW and is_uniform:
            return ops.Dequantize()(op(q), scale, zero_point)
        case Call(op) if op.kind is Kind.VIEW and _all_constant(*parts) and node.type.is_static:
            moved = (evaluate(op(ops.broadcast_to(x, q.shape))) for x in (scale, zero_point))
            return ops.Dequantize()(op(q), *(Constant(compact(array)) for array in moved))
        case Call(ops.Gather() as op, (_, indices)) if is_uniform:
            return ops.Dequantize()(op(q, indices), scale, zero_point)
        case Call(ops.Pool("max") as op) if is_uniform and _is_positive(scale):
            return ops.Dequantize()(op(q), scale, zero_point)
        case Call(ops.Pad() as op, (_, Constant(fill))) if not fill.any():
            padded = [i for i, (a, b) in enumerate(zip(q.shape, node.shape, strict=True)) if a != b]
            if all(_is_flat(x, padded, q.type.rank) for x in (scale, zero_point)):
                return ops.Dequantize()(op(q, zero_point.astype(q.dtype)), scale, zero_point)
    return None


def _join_integers(node: Call) -> Expr | None:
    match node:
        case Call(ops.Quantize() as op, (Call(ops.Concatenate() as join, parts), scale, zero)):
            if scale.type.rank == zero.type.rank == 0 and all(map(_dequantized, parts)):
                return join(*(op(part, scale, zero) for part in parts))
    return None


def _integer_layer(node: Call) -> Expr | None:
    if not isinstance(node.op, ops.MatrixOp | ops.ConvTranspose):
        return None
    data, weights = map(_dequantized, node.args[:2])
    if not data or not weights or not {data[0].dtype, weights[0].dtype} <= BYTE_DTYPES:
        return None
    if isinstance(node.op, ops.ConvTranspose):
        return node.op.expand(*node.args)
    (x, x_scale, x_zero), (w, w_scale, w_zero) = data, weights
    length, rank = node.op.reduction_length(x, w), w.type.rank
    is_conv = isinstance(node.op, ops.Conv)
    summed = list(range(1, rank)) if is_conv else [rank - 1]
    if isinstance(length, int) and length > _LONGEST_SUM:
        return None
    if not all(_is_flat(values, summed, rank) for values in (w_scale, w_zero)):
        return None
    if x_zero.type.rank and not (is_conv and _is_by_channel(x_zero, rank)):
        return None
    if (scale := _scale_of_sums(node, x_scale, w_scale)) is None:
        return None
    sums, offset = split_product(node.op, x, w, x_zero, w_zero)
    return ops.Dequantize()(sums, scale, -offset)


def _scale_of_sums(layer: Call, x_scale: Expr, w_scale: Expr) -> Expr | None:
    """The scale of each of the layer's sums, if all the products in a sum have the same."""
    (x, w), rank = layer.args, layer.type.rank
    is_conv = isinstance(layer.op, ops.Conv)
    if x_scale.type.rank:
        if not (is_conv and w.shape[1] == 1 and _is_by_channel(x_scale, rank)):
            return None
        copies = w.shape[0] // x.shape[1]  # each output of a depthwise layer reads one channel
        x_scale = ops.along_axis(ops.repeat(ops.reshape(x_scale, (-1,)), [copies]), 1, rank)
    if not w_scale.type.rank:
        return x_scale * w_scale
    if isinstance(layer.op, ops.BatchMatmul):
        return x_scale * ops.swap_last_axes(w_scale)
    return x_scale * ops.along_axis(w_scale, 1 if is_conv else -1, rank)


@dataclass(frozen=True)
class _Sum:
    """`offset` plus each integer tensor times its factor."""

    terms: list[tuple[Expr, np.ndarray]]
    offset: np.ndarray

    @classmethod
    def of(cls, node: Expr, depth: int = _DEEPEST_SUM) -> "_Sum | None":
        match node:
            case Constant(values):
                return cls([], values.astype(np.float64))
            case Call(ops.Dequantize(), (q, Constant(scale), Constant(zero_point))):
                factor = scale.astype(np.float64)
                if isinstance(q, Constant):
                    return cls([], (q.data - zero_point.astype(np.int64)) * factor)
                return cls([(q, factor)], -factor * zero_point)
            case Call(ops.Add(), operands) if depth:
                left, right = (cls.of(operand, depth - 1) for operand in operands)
                return left and right and cls(left.terms + right.terms, left.offset + right.offset)
        return None

    def in_steps(self, scale: np.ndarray, zero_point: np.ndarray) -> "_Sum":
        terms = [(q, factor / scale) for q, factor in self.terms]
        return _Sum(terms, self.offset / scale + zero_point)

    @property
    def largest(self) -> float:
        reaches = (np.abs(factor).max() * 2.0 ** (8 * q.type.itemsize) for q, factor in self.terms)
        return float(sum(reaches) + np.abs(self.offset).max())

    @property
    def often_ties(self) -> bool:
        multiples = (factor * _TIE_DENOMINATOR for _, factor in self.terms)
        return all(np.isclose(x, np.rint(x), rtol=0, atol=1e-3).mean() > 0.5 for x in multiples)


def _requantize(node: Call) -> Expr | None:
    """`Requantize` rounds a tie up and ONNX to even, so sums that often tie stay in float."""
    match node:
        case Call(ops.Quantize() as op, (x, Constant(scale) as positive, Constant(zero_point))):
            x, bounds = _without_clip(x)
        case _:
            return None
    value = _Sum.of(x)
    if not value or not value.terms or not _is_positive(positive) or 0 in node.shape:
        return None
    if bounds != (-np.inf, np.inf):
        if scale.ndim or zero_point.ndim:
            return None
        ends = np.clip(np.rint(np.array(bounds, np.float32) / scale) + zero_point, op.low, op.high)
        op = dataclasses.replace(op, low=int(ends[0]), high=int(ends[1]))
    steps = value.in_steps(scale, zero_point)
    (q, factor), *others = steps.terms
    is_same_grid = not others and (factor == 1).all() and np.abs(steps.offset).max() < 1e-6
    if is_same_grid and q.type == node.type:
        return q if (op.low, op.high) == limits(q.dtype) else ops.Clip(op.low, op.high)(q)
    result = None if steps.often_ties else _in_fixed_point(steps, op)
    return result if result and result.shape == node.shape else None


def _in_fixed_point(steps: _Sum, rounding: ops.Quantize) -> Expr | None:
    largest_factor = max(np.abs(factor).max() for _, factor in steps.terms)
    shift = min(30 - int(np.frexp(largest_factor)[1]), _LONGEST_SHIFT)
    if shift < 20 or not steps.largest * 2.0**shift < 2**62:
        return None
    operands: list[Expr] = [
        Constant(np.floor((steps.offset + 0.5) * 2.0**shift).astype(np.int64)),
        Constant(np.int32(shift)),
    ]
    for q, factor in steps.terms:
        operands += [q, Constant(np.rint(factor * 2.0**shift).astype(np.int32))]
    return ops.Requantize(rounding.dtype, rounding.low, rounding.high)(*operands)


def _without_clip(node: Expr) -> tuple[Expr, tuple[float, float]]:
    match node:
        case Call(ops.Relu(), (x,)):
            return x, (0, np.inf)
        case Call(ops.Clip(low, high), (x,)):
            return x, (low, high)
    return node, (-np.inf, np.inf)


def compact(array: np.ndarray) -> np.ndarray:
    """`array` with size 1 on each axis along which it does not vary; one value has no axes."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        array = first if array.strides[axis] == 0 or (array == first).all() else array
    return np.array(array.reshape(()) if array.size == 1 else array)


def _dequantized(node: Expr) -> tuple[Expr, ...]:
    """The integers, scale and zero point behind `node`, or nothing."""
    return node.args if isinstance(node, Call) and isinstance(node.op, ops.Dequantize) else ()


def _is_flat(values: Expr, axes: list[int], rank: int) -> bool:
    """True if `values`, broadcast to `rank`, do not vary along `axes`."""
    shape = (1,) * (rank - values.type.rank) + values.shape
    return all(shape[axis] == 1 for axis in axes)


def _is_by_channel(values: Expr, rank: int) -> bool:
    return _is_flat(values, [0, *range(2, rank)], rank)


def _is_positive(node: Expr) -> bool:
    return isinstance(node, Constant) and bool((node.data > 0).all())


def _all_constant(*nodes: Expr) -> bool:
    return all(isinstance(node, Constant) for node in nodes)
