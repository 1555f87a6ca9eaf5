"""The arithmetic of each rounding and scaled value: integer where it can be, else float."""

import math
from dataclasses import replace

import numpy as np

from gq import ops
from gq.ir import Call, Expr, Literal
from gq.ops.base import limits
from gq.ops.fixed_point import fixed_point
from gq.quantization.config import QConfig
from gq.quantization.scaled import Encode, Scaled, Sum, Term, compact, constant

# Kernels take the high word of a 64-bit sum for free.
_FREE_SHIFT = 32
_LONGEST_SHIFT = 54
# Below this, one shift for all channels would leave the small multipliers too few bits.
_SHORTEST_SHARED_SHIFT = 26


def requantize(value: Sum, encode: Encode, config: QConfig) -> Expr | None:
    """`encode(value)` in integers alone, unless 64 bits could overflow."""
    if any(term.values.type.is_float for term in value.terms):
        return None
    steps = value.times(encode.factor).plus(encode.offset)
    if config.integer_sections:  # Relay's ratios are float32
        terms = [replace(t, scale=compact(t.scale.astype(np.float32))) for t in steps.terms]
        steps = replace(steps, terms=terms)
    low, high = _bounds(value, encode)
    if _is_on_the_grid(steps, encode) and (low == encode.low).all() and (high == encode.high).all():
        return steps.terms[0].values
    if not config.integer_sections:
        steps = replace(steps, terms=list(map(_with_small_ratio, steps.terms)))
    shift, is_pure = _choose_shift(steps, config)
    fixed = steps.times(2.0**shift)
    if fixed.largest >= 2**62 or any(np.abs(t.scale).max() >= 2**31 - 0.5 for t in fixed.terms):
        return None
    half = 0.5 if config.round_for_shift or not is_pure else 0
    offset = np.floor(fixed.offset + half * 2.0**shift)
    pairs: list[Expr] = []
    for term in fixed.terms:
        pairs += [term.values, constant(np.floor(term.scale + 0.5), "int32")]
    if config.rounding == "TONEAREST" and not is_pure:
        pairs += _less_one_if_negative(offset - half * 2.0**shift, pairs)
    op = ops.Requantize(encode.dtype, int(low.min()), int(high.max()))
    result: Expr = op(constant(offset, "int64"), constant(shift, "int32"), *pairs)
    if low.ndim:
        result = ops.Maximum()(result, constant(low, encode.dtype))
    return ops.Minimum()(result, constant(high, encode.dtype)) if high.ndim else result


def as_one_term(value: Sum, config: QConfig, unit: float | None = None) -> Term | None:
    """`value` as an int32 tensor with one scale, which is coarse enough to rule out overflow."""
    term = value.only_term
    if term and not term.scale.ndim and not value.offset.any() and unit in (None, term.scale):
        return term if term.scale > 0 else None
    unit = unit or common_unit([value])
    encode = Encode(compact(1 / unit), compact(0), "int32", *limits("int32"))
    integers = requantize(value, encode, replace(config, round_for_shift=True))
    reach = math.ceil(value.largest / unit) + 1
    return None if integers is None else Term(integers, compact(unit), reach)


def common_unit(values: list[Sum]) -> float:
    """The finest scale in `values`, doubled until int32 holds each of them."""
    scales = (np.abs(term.scale) for value in values for term in value.terms)
    finest = min(float(scale.min(initial=1e30, where=scale > 0)) for scale in scales)
    excess = max(value.largest for value in values) / finest / (2**31 - 4)
    return finest * 2.0 ** math.ceil(math.log2(max(excess, 1)))


def lower(node: Call, config: QConfig) -> Expr | None:
    """A rounding or scaled value that is left over, as ordinary operators."""
    if isinstance(node.op, Encode):
        return _quantize(node.args[0], node.op, config)
    if isinstance(node.op, Scaled) and (value := Sum.of(node)):
        return ops.broadcast_to(_dequantize(value), node.shape)
    return None


def _quantize(x: Expr, encode: Encode, config: QConfig) -> Expr:
    op = ops.Quantize(encode.dtype, encode.low, encode.high, True, config.ties_away)
    factor = (
        Literal(np.float32(1)) if (encode.factor == 1).all() else constant(encode.factor, "float32")
    )
    offset = encode.offset
    if offset.ndim or offset != np.rint(offset) or abs(offset) > 2**16:
        # One float addend is cheaper in a kernel than a zero point and two bounds a channel.
        x, offset = x + constant(offset / encode.factor, "float32"), np.zeros(())
    return op(x, factor, constant(offset, "int32"))


def _dequantize(value: Sum) -> Expr:
    first, *rest = map(_real_value, value.terms)
    total: Expr = first + constant(value.offset, "float32") if value.offset.any() else first
    total = sum(rest, total)
    if (value.low, value.high) == (0, math.inf):
        return ops.Relu()(total)
    return ops.Clip(value.low, value.high)(total) if value.is_clipped else total


def _real_value(term: Term) -> Expr:
    scale = constant(term.scale, "float32")
    if term.values.type.is_float:
        return term.values * scale
    return ops.Dequantize()(term.values, scale, constant(0, "int32"))


def _with_small_ratio(term: Term) -> Term:
    """An accumulator shifted left until its ratio is under 1/2, as the cheap form needs."""
    bits = math.frexp(np.abs(term.scale).max() * 1.001)[1] + 1
    if term.values.dtype != "int32" or bits <= 0 or term.reach << bits >= 2**31:
        return term
    return Term(term.values << constant(bits, "int32"), term.scale / 2**bits, term.reach << bits)


def _is_on_the_grid(steps: Sum, encode: Encode) -> bool:
    first, *others = steps.terms
    fits = first.values.dtype == encode.dtype and first.reach <= encode.high
    return (
        fits and not others and np.allclose(first.scale, 1, 1e-9) and np.allclose(steps.offset, 0)
    )


def _bounds(value: Sum, encode: Encode) -> tuple[np.ndarray, np.ndarray]:
    """The value's own clip, on the integer grid and within its range."""
    ends = [bound * encode.factor + encode.offset for bound in (value.low, value.high)]
    low, high = (
        compact(np.clip(np.floor(end + 0.5), encode.low, encode.high))
        for end in (np.minimum(*ends), np.maximum(*ends))
    )
    return low, high


def _choose_shift(steps: Sum, config: QConfig) -> tuple[np.ndarray, bool]:
    """The shift, and whether every multiplier is then an exact power of two."""
    ratios = np.stack(np.broadcast_arrays(*(np.abs(term.scale) for term in steps.terms)))
    fractions, exponents = np.frexp(ratios)
    if (fractions == 0.5).all():
        shift = np.maximum(1 - exponents.min(0), 0)
        if (exponents + shift).max() <= 31 and shift.max() <= _LONGEST_SHIFT:
            return compact(shift), True
    shift = np.where(ratios.max(0) > 0, fixed_point(ratios.max(0))[1], _LONGEST_SHIFT)
    if config.integer_sections:
        room = 61 - math.frexp(steps.largest)[1]
        return compact(np.minimum(shift, min(_LONGEST_SHIFT, max(room, 0)))), False
    shift = np.minimum(shift, _FREE_SHIFT)
    return compact(shift.min() if shift.min() >= _SHORTEST_SHARED_SHIFT else shift), False


def _less_one_if_negative(bias: np.ndarray, pairs: list[Expr]) -> list[Expr]:
    """The extra term that sends a negative tie away from zero."""
    total: Expr = constant(bias, "int64")
    for integers, multiplier in zip(pairs[::2], pairs[1::2], strict=True):
        total = total + integers.astype("int64") * multiplier.astype("int64")
    return [(total < 0).astype("int8"), constant(-1, "int32")]
