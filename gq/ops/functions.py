"""Activations and transcendental functions, composed from the scalar primitives.

No library function is called, so every backend gives the same bits. The polynomials are minimax
fits. They reach float32 accuracy, on float64 too; the `fast` forms reach 4e-4.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.ir import Expr, Literal, Operand, TensorType, require
from gq.ops.base import Composite, limits
from gq.ops.scalar import Abs, Equal, Floor, Maximum, Minimum, MulAdd, Reinterpret, Where

# Adding this to a float32 under 2^22 rounds it, half to even, into the low bits of the sum.
ROUNDER = 1.5 * 2**23

_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_RANGE = -88.0, 89.0
_EXP = (1, 1, 0.499999934, 0.166665204, 0.04166839, 0.00836873971, 0.0013814574)
_FAST_EXP2 = (1, 0.693283007, 0.242211054, 0.0550082838)
_ERF = (
    (1.12837915, 0.190408264, 0.0527489237, 0.00376568573, 0.000284882765, 2.05005213e-06),
    (1, 0.502077671, 0.114109822, 0.0149693531, 0.00116254954, 3.80913568e-05),
)
_FAST_ERF = (
    1.12744155, -0.37091937, 0.104335337, -0.0205112897, 0.00260244721, -0.00018838929,
    5.84430188e-06,
)  # fmt: skip
_FAST_ERF_REACH = 2.75
_TANH = (
    (1, 0.133810145, 0.00349557485, 2.06088631e-05, 1.33543558e-08),
    (1, 0.467143301, 0.0258769317, 0.000328561308, 7.77643361e-07),
)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule; the constant term comes first."""
    total: Expr = MulAdd()(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = MulAdd()(total, x, coefficient)
    return total


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    """NaN stays NaN."""
    return Maximum()(Minimum()(x, high), low)


class FloatFunction(Composite):
    """A function of one float, computed in float32 by `formula`."""

    def formula(self, x: Expr) -> Expr:
        raise NotImplementedError

    def infer(self, x: TensorType) -> TensorType:
        require(x.is_float, "it takes floats")
        return x

    def expand(self, x: Expr) -> Expr:
        return self.formula(x.astype("float32")).astype(x.dtype)


@dataclass(frozen=True)
class Approximable(Composite):
    """An operator that has a cheaper, coarser form."""

    fast: bool = False

    @property
    def label(self) -> str:
        family, dot, name = type(self).name.rpartition(".")
        return f"{family}{dot}{'fast_' if self.fast else ''}{name}"

    def attributes(self, *args: Any, **_: Any) -> dict[str, Any]:
        return {key: value for key, value in super().attributes().items() if key != "fast"}


class Exp(Approximable, FloatFunction):
    """Results under 1e-38 are 0, and those over 2.4e38 are infinite."""

    name = "exp"

    def formula(self, x: Expr) -> Expr:
        mantissa, power = _exp_factors(x, 1, self.fast)
        return mantissa * power


class Log(FloatFunction):
    name = "log"

    def formula(self, x: Expr) -> Expr:
        subnormal = x < 2.0**-126
        bits = Reinterpret("int32")(Where()(subnormal, x * 2.0**23, x))
        exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
        mantissa = Reinterpret("float32")(bits - (exponent << 23))
        whole = Where()(subnormal, exponent - 23, exponent).astype("float32")
        ratio = (mantissa - 1) / (mantissa + 1)
        series = ratio * polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(5)])
        finite = series + whole * _LN2_LOW + whole * _LN2_HIGH
        edge = Where()(Equal()(x, 0), -math.inf, Where()(x < 0, math.nan, x))
        return Where()((x > 0) & (x < math.inf), finite, edge)


class Erf(Approximable, FloatFunction):
    name = "erf"

    def formula(self, x: Expr) -> Expr:
        if self.fast:
            x = clamp(x, -_FAST_ERF_REACH, _FAST_ERF_REACH)
            return x * polynomial(x * x, _FAST_ERF)
        return _odd_rational(x, 3.92, *_ERF)


class Tanh(Approximable, FloatFunction):
    name = "tanh"

    def formula(self, x: Expr) -> Expr:
        if self.fast:
            return 2 / _one_over_sigmoid(x * 2, fast=True) - 1
        return _odd_rational(x, 9, *_TANH)


class Sigmoid(Approximable, FloatFunction):
    name = "sigmoid"

    def formula(self, x: Expr) -> Expr:
        return 1 / _one_over_sigmoid(x, self.fast)


class Silu(Approximable, FloatFunction):
    name = "nn.silu"

    def formula(self, x: Expr) -> Expr:
        return x / _one_over_sigmoid(x, self.fast)


class Gelu(Approximable, FloatFunction):
    name = "nn.gelu"

    def formula(self, x: Expr) -> Expr:
        if not self.fast:
            return x * (Erf()(x * math.sqrt(0.5)) * 0.5 + 0.5)
        # The fast erf, with the factors on its operand and result folded into the coefficients.
        reach = _FAST_ERF_REACH * math.sqrt(2)
        inner = clamp(x, -reach, reach)
        folded = [c * 0.5 ** (power + 1.5) for power, c in enumerate(_FAST_ERF)]
        return Maximum()(x, -reach) * MulAdd()(inner, polynomial(inner * inner, folded), 0.5)


class HardSwish(FloatFunction):
    name = "nn.hardswish"

    def formula(self, x: Expr) -> Expr:
        return x * clamp(MulAdd()(x, 1 / 6, 0.5), 0, 1)


class RoundAway(Composite):
    """Halves go away from zero."""

    name = "round"

    def expand(self, x: Expr) -> Expr:
        magnitude = Abs()(x)
        whole = Floor()(magnitude)
        rounded = Where()(magnitude - whole >= 0.5, whole + 1, whole)
        return Where()(x < 0, -rounded, rounded)


class Relu(Composite):
    name = "nn.relu"

    def expand(self, x: Expr) -> Expr:
        return Maximum()(x, 0)


@dataclass(frozen=True)
class Clip(Composite):
    """`max(min(x, a_max), a_min)`. On integers the bounds are truncated toward zero."""

    a_min: float
    a_max: float
    name = "clip"

    def expand(self, x: Expr) -> Expr:
        lowest, highest = limits(x.dtype)

        def bound(value: Any) -> Expr:
            with np.errstate(over="ignore"):
                return Literal(np.array(min(max(value, lowest), highest), x.dtype))

        if self.a_max < highest:
            x = Minimum()(x, bound(self.a_max))
        return Maximum()(x, bound(self.a_min)) if self.a_min > lowest else x


def _exp_factors(x: Expr, sign: int, fast: bool) -> tuple[Expr, Expr]:
    """`exp(sign * x)` as a mantissa and a power of two. The sign goes into the constants."""
    x = clamp(x, *sorted(sign * bound for bound in _EXP_RANGE))
    log2e = sign * math.log2(math.e)
    biased = MulAdd()(x, log2e, ROUNDER + 127)
    minus_whole = (ROUNDER + 127) - biased
    if fast:
        mantissa = polynomial(MulAdd()(x, log2e, minus_whole), _FAST_EXP2)
    else:
        rest = MulAdd()(minus_whole, sign * _LN2_LOW, MulAdd()(minus_whole, sign * _LN2_HIGH, x))
        mantissa = polynomial(rest, [c * sign**power for power, c in enumerate(_EXP)])
    return mantissa, Reinterpret("float32")(Reinterpret("int32")(biased) << 23)


def _one_over_sigmoid(x: Expr, fast: bool) -> Expr:
    return MulAdd()(*_exp_factors(x, -1, fast), 1)


def _odd_rational(
    x: Expr, reach: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Expr:
    """An odd function that is flat at 1 from `reach` on."""
    x = clamp(x, -reach, reach)
    square = x * x
    return clamp(x * polynomial(square, numerator) / polynomial(square, denominator), -1, 1)
