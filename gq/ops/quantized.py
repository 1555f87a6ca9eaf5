"""The arithmetic between floats and scaled integers, defined once.

An integer `q` stands for `(q - zero_point) * scale`. Scales, zero points and multipliers are
operands that broadcast, so they may be per tensor, per channel, or computed per row at run time.
"""

from dataclasses import dataclass

import numpy as np

from gq.ir import Constant, Expr, TensorType, broadcast_shapes, require
from gq.ir.types import BYTE_DTYPES
from gq.ops.base import Composite, limits
from gq.ops.functions import ROUNDER, Clip, RoundAway
from gq.ops.scalar import Maximum, Minimum, MulAddHigh, Reinterpret, RoundEven, Take


@dataclass(frozen=True)
class Quantize(Composite):
    """`clip(round(x / scale) + zero_point, low, high)`, of float32 and an int32 zero point.

    Halves go to even unless `ties_away`; NaN becomes `low`. With `reciprocal`, the second operand
    is `1 / scale` and multiplies, which is cheaper than dividing and can round differently.
    """

    dtype: str
    low: int
    high: int
    reciprocal: bool = False
    ties_away: bool = False
    name = "quantize"

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        dtypes = x.dtype, scale.dtype, zero_point.dtype
        require(dtypes == ("float32", "float32", "int32"), "it takes float32, float32 and int32")
        return _clipped_type(self.dtype, self.low, self.high, x, scale, zero_point)

    def expand(self, x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        steps = x * scale if self.reciprocal else x / scale
        steps = RoundAway()(steps) if self.ties_away else steps
        if np.dtype(self.dtype).itemsize > 2:
            shifted = RoundEven()(steps).astype("float64") + zero_point.astype("float64")
            return Minimum()(Maximum()(self.low, shifted), self.high).astype(self.dtype)
        centred = _is_zero(zero_point)
        origin = zero_point.astype("float32")
        low, high = (self.low, self.high) if centred else (self.low - origin, self.high - origin)
        # The low 16 bits of ROUNDER are zero, so narrowing leaves just the rounded value.
        bits = Reinterpret("int32")(Minimum()(Maximum()(low, steps), high) + ROUNDER)
        return (bits if centred else bits + zero_point).astype(self.dtype)


class Dequantize(Composite):
    """`float32(q - zero_point) * scale`, with an int32 zero point."""

    name = "dequantize"

    def expand(self, q: Expr, scale: Expr, zero_point: Expr) -> Expr:
        require(q.type.is_integer and zero_point.dtype == "int32", "it takes integers")
        centred = q if _is_zero(zero_point) else q.astype("int32") - zero_point
        return centred.astype("float32") * scale


@dataclass(frozen=True)
class Requantize(Composite):
    """`clip((c + x0 * m0 + x1 * m1 + ...) >> s, low, high)` of `c, s, x0, m0, ...`, in 64 bits.

    `c` holds the bias, the rounding term and the zero points; a residual is a second term.
    """

    dtype: str
    low: int
    high: int
    name = "requantize"

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) >= 4 and len(operands) % 2 == 0, "it takes c, s, then pairs")
        require(all(operand.is_integer for operand in operands), "it takes integers")
        return _clipped_type(self.dtype, self.low, self.high, *operands)

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        total, shift, *pairs = (operand.astype(np.int64) for operand in operands)
        for x, multiplier in zip(pairs[::2], pairs[1::2], strict=True):
            total = total + x * multiplier
        return np.clip(total >> shift, self.low, self.high).astype(self.dtype)

    def expand(self, offset: Expr, shift: Expr, *pairs: Expr) -> Expr:
        terms = list(zip(pairs[::2], pairs[1::2], strict=True))
        shifted = _from_high_word(offset, shift, terms)
        if shifted is None:
            products = (x.astype("int64") * m.astype("int64") for x, m in terms)
            shifted = sum(products, offset.astype("int64")) >> shift.astype("int64")
        return Clip(self.low, self.high)(shifted).astype(self.dtype)


class Lookup(Composite):
    """A function of one 8-bit value: entry 0 of the table belongs to the dtype's lowest value."""

    name = "lookup"

    def expand(self, q: Expr, table: Expr) -> Expr:
        require(q.dtype in BYTE_DTYPES and table.shape == (256,), "it takes 8 bits and 256 entries")
        index = q.astype("int32")
        return Take()(table, index + 128 if q.dtype == "int8" else index)


def _from_high_word(offset: Expr, shift: Expr, terms: list[tuple[Expr, Expr]]) -> Expr | None:
    """The same shifted sum, scaled up so that its low 32 bits can be dropped, if that fits."""
    if not isinstance(offset, Constant) or not isinstance(shift, Constant):
        return None
    if shift.data.min() < 0 or shift.data.max() > 63:
        return None
    raise_by = np.maximum(32 - shift.data.astype(np.int64), 0)
    bound = _magnitude(offset.data, raise_by)
    operands: list[Expr] = []
    for x, multiplier in terms:
        if not isinstance(multiplier, Constant) or limits(x.dtype)[1] >= 2**31:
            return None
        reach = 2 ** (8 * x.type.itemsize - (x.dtype[0] == "i"))
        largest = _magnitude(multiplier.data, raise_by)
        bound += reach * largest
        if largest < 2**31:
            raised = multiplier.data.astype(np.int64) << raise_by
            operands += [x.astype("int32"), Constant(raised.astype(np.int32))]
        elif _magnitude(multiplier.data, 0) < 2**31 and _magnitude(reach, raise_by) <= 2**31:
            count = Constant(raise_by.astype(np.int32))
            operands += [x.astype("int32") << count, multiplier.astype("int32")]
        else:
            return None
    if bound >= 2**62:
        return None
    high = MulAddHigh()(Constant(offset.data.astype(np.int64) << raise_by), *operands)
    rest = np.maximum(shift.data.astype(np.int32) - 32, 0)
    return high >> Constant(rest) if rest.any() else high


def _magnitude(values: np.ndarray | int, raise_by: np.ndarray | int) -> float:
    return float(np.max(np.abs(np.asarray(values, np.float64)) * 2.0**raise_by))


def _is_zero(zero_point: Expr) -> bool:
    return isinstance(zero_point, Constant) and zero_point.data.ndim == 0 and not zero_point.data


def _clipped_type(dtype: str, low: int, high: int, *operands: TensorType) -> TensorType:
    result = TensorType(broadcast_shapes(*(operand.shape for operand in operands)), dtype)
    lowest, highest = limits(dtype)
    require(result.is_integer and lowest <= low <= high <= highest, f"{dtype} lacks that range")
    return result
