"""Multiplying integers by a real ratio, through a multiplier of 31 bits and one rounding."""

import numpy as np
from numpy.typing import ArrayLike

from gq.ir import Constant, Expr, require
from gq.ops.base import limits
from gq.ops.functions import clamp
from gq.ops.quantized import Requantize

ROUNDINGS = ("UPWARD", "TONEAREST")
_LARGEST_SHIFT = 62


def fixed_point(ratio: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The int64 `m` and `s` for which `m / 2^s` is `ratio`, rounded to 31 bits."""
    # From 2^31 on, every value but 0 saturates.
    fraction, exponent = np.frexp(np.clip(np.asarray(ratio, np.float64), -(2.0**31), 2.0**31))
    multiplier = np.trunc(fraction * 2**31 + np.copysign(0.5, fraction)).astype(np.int64)
    carry = (abs(multiplier) == 2**31).astype(np.int64)
    shift = 31 - exponent - carry
    multiplier = (multiplier >> carry) << np.maximum(-shift, 0)
    return np.where(shift > _LARGEST_SHIFT, 0, multiplier), np.clip(shift, 0, _LARGEST_SHIFT)


def rescale(
    q: Expr, ratio: ArrayLike, input_zero: Expr, output_zero: Expr, dtype: str, rounding: str
) -> Expr:
    """`round((q - input_zero) * ratio) + output_zero`, clipped to `dtype`. Operands broadcast.

    Ties go toward +infinity if `rounding` is "UPWARD", and away from zero if it is "TONEAREST".
    """
    require(rounding in ROUNDINGS, f"rounding is one of {ROUNDINGS}, not {rounding!r}")
    require(q.type.is_integer and q.type.itemsize <= 4, "it takes integers of up to 32 bits")
    multiplier, shift = fixed_point(ratio)
    half = (1 << shift) >> 1
    if isinstance(input_zero, Constant) and abs(input_zero.data.astype(np.int64)).max() < 2**24:
        offset = half - input_zero.data * multiplier
    else:
        q, input_zero, offset = q.astype("int32") - input_zero, Constant(np.int32(0)), half
    terms = [q, Constant(multiplier)]
    if rounding == "TONEAREST":
        zero = input_zero.astype("int32")
        minus_one_below = clamp(q.astype("int32"), zero - 1, zero) - zero
        terms += [minus_one_below, Constant(np.sign(multiplier) * (shift > 0))]

    def requantize(offset: np.ndarray, dtype: str) -> Expr:
        return Requantize(dtype, *limits(dtype))(Constant(offset), Constant(shift), *terms)

    if isinstance(output_zero, Constant) and (abs(output_zero.data * 2.0**shift) < 2**60).all():
        return requantize(offset + (output_zero.data.astype(np.int64) << shift), dtype)
    no_shift, one = Constant(np.int32(0)), Constant(np.int32(1))
    add_zero_point = Requantize(dtype, *limits(dtype))
    return add_zero_point(output_zero, no_shift, requantize(offset, "int64"), one)
