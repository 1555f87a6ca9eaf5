"""Rules that keep the work between matrix layers in integers."""

import math
from dataclasses import replace

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Kind, TensorType, dims, evaluate
from gq.quantization.arithmetic import as_one_term, common_unit, requantize
from gq.quantization.config import QConfig
from gq.quantization.scaled import Encode, Sum, Term, constant

_MOST_TERMS = 4
_LARGEST_VALUE = 1e30


def fuse(node: Call, config: QConfig) -> Expr | None:
    """`node` without a float in between, if it reads a scaled value and there is such a form."""
    if isinstance(node.op, Encode):
        value = Sum.of(node.args[0])
        fused = requantize(value, node.op, config) if value else _gated(node.op, node.args[0])
        return fused if fused is not None and fused.shape == node.shape else None
    values = [Sum.of(arg) for arg in node.args]
    if not any(values) or not isinstance(node.checked_type, TensorType):
        return None
    result = _in_section(node, values, config) if config.integer_sections else None
    result = result or _linear(node, values, config) or _averaged(node, values[0])
    if result is None or not result.largest < _LARGEST_VALUE:
        return None
    fused = result.node()
    return fused if fused.shape == node.shape else None


def _linear(node: Call, values: list[Sum | None], config: QConfig) -> Sum | None:
    """Clips, sums, and products with constants."""
    match node.op, values:
        case ops.Relu(), [Sum() as value]:
            return _clipped(value, 0, math.inf)
        case ops.Clip(low, high), [Sum() as value] if low <= high:
            return _clipped(value, low, high)
        case ops.Divide(), [Sum() as value, None] if not value.is_clipped:
            divisor = node.args[1]
            is_fixed = isinstance(divisor, Constant) and divisor.data.size and divisor.data.all()
            return value.times(1 / evaluate(divisor).astype(np.float64)) if is_fixed else None
        case ops.Add() | ops.Subtract() | ops.Multiply(), _:
            pass
        case _:
            return None
    left, right = (
        arg.data.astype(np.float64) if isinstance(arg, Constant) else _unclipped(value, config)
        for arg, value in zip(node.args, values, strict=True)
    )
    if left is None or right is None:
        return None
    if isinstance(node.op, ops.Subtract):
        right = right.times(-1) if isinstance(right, Sum) else -right
    if not isinstance(left, Sum):
        left, right = right, left
    assert isinstance(left, Sum)
    if isinstance(right, Sum):
        return None if isinstance(node.op, ops.Multiply) else _added(left, right, config)
    if not right.size or not np.isfinite(right).all():
        return None
    return left.times(right) if isinstance(node.op, ops.Multiply) else left.plus(right)


def _clipped(value: Sum, low: float, high: float) -> Sum:
    return replace(value, low=min(max(value.low, low), high), high=min(max(value.high, low), high))


def _unclipped(value: Sum | None, config: QConfig) -> Sum | None:
    if value is None or not (value.is_clipped or len(value.terms) >= _MOST_TERMS):
        return value
    term = as_one_term(value, config) if config.integer_sections else None
    return Sum([term], np.zeros(())) if term else None


def _added(left: Sum, right: Sum, config: QConfig) -> Sum | None:
    terms = [*left.terms, *right.terms]
    # A second accumulator would be stored whole, which a float does as well.
    if sum(not term.is_narrow for term in terms) > 1 and not config.integer_sections:
        return None
    return Sum(sorted(terms, key=lambda term: term.is_narrow), left.offset).plus(right.offset)


def _averaged(node: Call, value: Sum | None) -> Sum | None:
    """A mean or average pool as an exact sum, with the divisor in the scale."""
    term = value.only_term if value else None
    if value is None or term is None or not term.is_narrow:
        return None
    varying = np.broadcast_shapes(term.scale.shape, value.offset.shape, (1,) * node.type.rank)
    match node.op:
        case ops.Mean(axes) if all(varying[axis] == 1 for axis in axes):
            count = dims.product(node.args[0].shape[axis] for axis in axes)
            if not isinstance(count, int) or not 0 < count * term.reach < 2**31:
                return None
            total = ops.Reduce("sum", axes)(term.values.astype("int32"))
            return Sum.single(total, term.scale / count, count * term.reach, value.offset)
        case ops.AvgPool(window, layout="") if set(varying[2:]) == {1}:
            spatial, reach = node.args[0].shape[2:], math.prod(window.size) * term.reach
            if reach >= 2**31 or (
                any(window.padding) and not isinstance(dims.product(spatial), int)
            ):
                return None
            inside_only = ops.AvgPool(window, (0,) * len(window.padding))
            counts, inside = (evaluate(pool.counts(spatial)) for pool in (node.op, inside_only))
            total = ops.Pool("sum", window)(term.values)
            return Sum.single(total, term.scale / counts, reach, value.offset * (inside / counts))
    return None


def _gated(encode: Encode, product: Expr) -> Expr | None:
    """A stored image times a gate, with every scale folded into the much smaller gate."""
    if not isinstance(product, Call) or not isinstance(product.op, ops.Multiply):
        return None
    for image, gate in (product.args, product.args[::-1]):
        value = Sum.of(image)
        term = value.only_term if value else None
        if not (value and term and term.is_narrow and term.scale.all()):
            continue
        if image.shape != product.shape or gate.shape == product.shape:
            continue
        steps = term.values.astype("float32")
        if value.offset.any():
            steps = steps + constant(value.offset / term.scale, "float32")
        factors = gate * constant(term.scale * encode.factor, "float32")
        if not encode.offset.any():
            quantize = ops.Quantize(encode.dtype, encode.low, encode.high, reciprocal=True)
            return quantize(steps, factors, constant(0, "int32"))
        return replace(encode, factor=np.ones(()))(steps * factors)
    return None


def _in_section(node: Call, values: list[Sum | None], config: QConfig) -> Sum | None:
    """The operators that Relay applies to the integers themselves."""
    known = [value for value in values if value]
    if len(known) < len(values):
        return None
    op = node.op
    keeps_scale = isinstance(op, ops.Relu | ops.StopFusion) or op.kind is Kind.VIEW
    averages = isinstance(op, ops.Mean | ops.AvgPool)
    is_max_pool = isinstance(op, ops.Pool) and op.reducer == "max"
    if not (
        keeps_scale or averages or is_max_pool or isinstance(op, ops.Multiply | ops.Concatenate)
    ):
        return None
    unit = common_unit(known) if isinstance(op, ops.Concatenate) else None
    terms = [term for value in known if (term := as_one_term(value, config, unit))]
    if len(terms) < len(values):
        return None
    first, reach = terms[0], max(term.reach for term in terms)
    if averages:
        return _rounded_average(node, first)
    if isinstance(op, ops.Multiply):
        reach = first.reach * terms[1].reach
        product = first.values.astype("int32") * terms[1].values.astype("int32")
        return Sum.single(product, first.scale * terms[1].scale, reach) if reach < 2**31 else None
    dtype = np.result_type(*(term.values.dtype for term in terms))
    return Sum.single(op(*(term.values.astype(dtype) for term in terms)), first.scale, reach)


def _rounded_average(node: Call, term: Term) -> Sum | None:
    """An int32 average at the operand's scale, rounded to nearest."""
    count = node.args[0].type.size // node.type.size
    if isinstance(node.op, ops.AvgPool):
        count = 0 if any(node.op.counted_padding) else math.prod(node.op.window.size)
    # Odd positive multiples make the truncating division round: floor(2 * mean + 1) >> 1.
    lift = 2 * term.reach + 1
    if not isinstance(count, int) or not 0 < count * 2 * lift < 2**31:
        return None
    doubled = node.op((term.values.astype("int32") << 1) + lift)
    return Sum.single((doubled >> 1) - term.reach, term.scale, term.reach)
