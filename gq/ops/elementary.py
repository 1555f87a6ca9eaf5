"""Powers, remainders, trigonometry and the rarer activations, from the scalar primitives."""

import math
from dataclasses import dataclass

from gq.ir import Expr
from gq.ops.base import Composite
from gq.ops.functions import Exp, FloatFunction, Log, Sigmoid, clamp, polynomial
from gq.ops.scalar import Ceil, Equal, Floor, Maximum, Minimum, RoundEven, Where

_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
_ARCTANGENT = [(-1) ** k / (2 * k + 1) for k in range(9)]
_TWICE_ARTANH = [2 / (2 * k + 1) for k in range(7)]
_EXPONENT_BITS = 6


class IsNan(Composite):
    name = "isnan"

    def expand(self, x: Expr) -> Expr:
        return Equal()(x, x) ^ True


@dataclass(frozen=True)
class HardSigmoid(FloatFunction):
    slope: float
    offset: float
    name = "nn.hard_sigmoid"

    def formula(self, x: Expr) -> Expr:
        return clamp(x * self.slope + self.offset, 0, 1)


class TanhGelu(FloatFunction):
    """The approximation of GELU by a hyperbolic tangent, which some models are trained with."""

    name = "nn.tanh_gelu"

    def formula(self, x: Expr) -> Expr:
        gain = 2 * math.sqrt(2 / math.pi)
        return x * Sigmoid()(x * polynomial(x * x, (gain, gain * 0.044715)))


class Softplus(FloatFunction):
    name = "nn.softplus"

    def formula(self, x: Expr) -> Expr:
        small = Exp()(-abs(x))
        ratio = small / (small + 2)  # log(1 + small) is twice its inverse hyperbolic tangent
        return Maximum()(x, 0) + ratio * polynomial(ratio * ratio, _TWICE_ARTANH)


class Sin(FloatFunction):
    """Accurate to float32 for angles up to 1e8."""

    name = "sin"

    def formula(self, x: Expr) -> Expr:
        return _sine(x.astype("float64"))


class Cos(FloatFunction):
    name = "cos"

    def formula(self, x: Expr) -> Expr:
        return _sine(x.astype("float64") + math.pi / 2)


class Atan(FloatFunction):
    name = "atan"

    def formula(self, x: Expr) -> Expr:
        size = abs(x)
        is_steep, is_middling = size > math.sqrt(2) + 1, size > math.sqrt(2) - 1
        near = Where()(is_steep, -1 / size, Where()(is_middling, (size - 1) / (size + 1), size))
        eighths = is_steep.astype("float32") + is_middling.astype("float32")
        angle = eighths * (math.pi / 4) + near * polynomial(near * near, _ARCTANGENT)
        return Where()(x < 0, -angle, angle)


class Power(Composite):
    """Small whole exponents multiply out. For integers, a negative one truncates toward zero."""

    name = "power"

    def expand(self, x: Expr, exponent: Expr) -> Expr:
        if x.type.is_integer:
            count = abs(exponent)
            whole = _multiplied_out(x, Minimum()(count, (count & 1) + (2**_EXPONENT_BITS - 2)))
            return Where()(exponent < 0, Where()(Equal()(abs(x), 1), whole, 0), whole)
        is_whole = Equal()(exponent, Floor()(exponent))
        whole = _multiplied_out(x, abs(exponent).astype("int32"))
        size = Where()(Equal()(abs(x), 1), 1, Exp()(Log()(abs(x)) * exponent))
        of_negative = Where()(is_whole, size * _alternating(exponent), math.nan)
        return Where()(
            is_whole & (abs(exponent) < 2**_EXPONENT_BITS),
            Where()(exponent < 0, 1 / whole, whole),
            Where()(x < 0, of_negative, size),
        )


class TruncatedMod(Composite):
    """The remainder with the dividend's sign, as C's `fmod`."""

    name = "mod"

    def expand(self, a: Expr, b: Expr) -> Expr:
        if a.type.is_integer:
            return a - a / b * b
        top, bottom = a.astype("float64"), b.astype("float64")
        ratio = top / bottom
        whole = Where()(ratio < 0, Ceil()(ratio), Floor()(ratio))
        return Where()(Equal()(whole, 0), top, top - whole * bottom).astype(a.dtype)


class FloorMod(Composite):
    """The remainder with the divisor's sign, as Python's `%`."""

    name = "floor_mod"

    def expand(self, a: Expr, b: Expr) -> Expr:
        rest = TruncatedMod()(a, b)
        return Where()(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


def _sine(angle: Expr) -> Expr:
    half_turns = RoundEven()(angle * (1 / math.pi))
    rest = (angle - half_turns * math.pi) * _alternating(half_turns)
    near = clamp(rest.astype("float32"), -math.pi / 2, math.pi / 2)
    return near * polynomial(near * near, _SINE)


def _alternating(whole: Expr) -> Expr:
    """-1 to the power of a whole float."""
    return 1 - (whole - Floor()(whole * 0.5) * 2) * 2


def _multiplied_out(x: Expr, count: Expr) -> Expr:
    result = Where()((count & 1) > 0, x, 1)
    for bit in range(1, _EXPONENT_BITS):
        x = x * x
        result = Where()((count & (1 << bit)) > 0, result * x, result)
    return result
