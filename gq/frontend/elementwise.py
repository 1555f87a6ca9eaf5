"""Elementwise operators. Operands broadcast, and a Python number takes the tensor's dtype."""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from gq import ops
from gq.frontend.building import builder, named
from gq.frontend.values import const
from gq.ir import Expr, Operand, require
from gq.ir.types import dtype_name
from gq.ops.base import limits


def _unary(name: str, doc: str, formula: Callable[[Any], Expr]) -> Callable[[Expr], Expr]:
    return named(name, doc, lambda data: formula(data))


def _binary(
    name: str, doc: str, formula: Callable[[Any, Any], Expr]
) -> Callable[[Operand, Operand], Expr]:
    return named(name, doc, lambda lhs, rhs: formula(lhs, rhs))


def _on_floats(op: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A rounding, which leaves integers as they are."""
    return lambda x: x if x.type.is_integer else op(x)


def _logical(op: ops.Primitive) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: op(a.astype("bool"), b if isinstance(b, bool) else b.astype("bool"))


def _floor_divide(a: Operand, b: Operand) -> Expr:
    quotient = ops.Divide()(a, b)
    if quotient.type.is_float:
        return ops.Floor()(quotient)
    remainders_differ = ops.Equal()(ops.FloorMod()(a, b), ops.TruncatedMod()(a, b)) ^ True
    return quotient - remainders_differ.astype(quotient.dtype)


def _sign(x: Expr) -> Expr:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _invert(x: Expr) -> Expr:
    lowest, highest = limits(x.dtype)
    return x ^ (-1 if lowest else highest)


abs = _unary("abs", "The magnitude.", ops.Abs())
negative = _unary("negative", "`-data`.", ops.Negative())
sign = _unary("sign", "-1, 0 or 1.", _sign)
sqrt = _unary("sqrt", "The square root.", ops.Sqrt())
rsqrt = _unary("rsqrt", "`1 / sqrt(data)`.", lambda x: 1 / ops.Sqrt()(x))
exp = _unary("exp", "The exponential.", ops.Exp())
log = _unary("log", "The natural logarithm.", ops.Log())
log2 = _unary("log2", "The logarithm to base 2.", lambda x: ops.Log()(x) / 0.6931471805599453)
erf = _unary("erf", "The error function.", ops.Erf())
tanh = _unary("tanh", "The hyperbolic tangent.", ops.Tanh())
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-data))`.", ops.Sigmoid())
sin = _unary("sin", "The sine.", ops.Sin())
cos = _unary("cos", "The cosine.", ops.Cos())
atan = _unary("atan", "The arc tangent.", ops.Atan())
floor = _unary("floor", "Rounded down.", _on_floats(ops.Floor()))
ceil = _unary("ceil", "Rounded up.", _on_floats(ops.Ceil()))
round = _unary("round", "Rounded, halves away from zero.", _on_floats(ops.RoundAway()))
trunc = _unary(
    "trunc",
    "Rounded toward zero.",
    _on_floats(lambda x: ops.Where()(x < 0, ops.Ceil()(x), ops.Floor()(x))),
)
isnan = _unary("isnan", "True for NaN.", ops.IsNan())
logical_not = _unary("logical_not", "`not data`.", lambda x: x.astype("bool") ^ True)
bitwise_not = _unary("bitwise_not", "`~data`.", _invert)
copy = _unary("copy", "`data` itself, since no value ever changes.", lambda x: x)

add = _binary("add", "`lhs + rhs`.", ops.Add())
subtract = _binary("subtract", "`lhs - rhs`.", ops.Subtract())
multiply = _binary("multiply", "`lhs * rhs`.", ops.Multiply())
divide = _binary("divide", "`lhs / rhs`; integers truncate toward zero.", ops.Divide())
floor_divide = _binary("floor_divide", "`lhs // rhs`.", _floor_divide)
mod = _binary("mod", "The remainder, with the sign of `lhs`.", ops.TruncatedMod())
floor_mod = _binary("floor_mod", "The remainder, with the sign of `rhs`.", ops.FloorMod())
power = _binary("power", "`lhs ** rhs`.", ops.Power())
maximum = _binary("maximum", "The larger operand.", ops.Maximum())
minimum = _binary("minimum", "The smaller operand.", ops.Minimum())
left_shift = _binary("left_shift", "`lhs << rhs`.", ops.LeftShift())
right_shift = _binary("right_shift", "`lhs >> rhs`, which floors.", ops.RightShift())
bitwise_and = _binary("bitwise_and", "`lhs & rhs`.", ops.BitwiseAnd())
bitwise_or = _binary("bitwise_or", "`lhs | rhs`.", ops.BitwiseOr())
bitwise_xor = _binary("bitwise_xor", "`lhs ^ rhs`.", ops.BitwiseXor())
logical_and = _binary("logical_and", "`lhs and rhs`.", _logical(ops.BitwiseAnd()))
logical_or = _binary("logical_or", "`lhs or rhs`.", _logical(ops.BitwiseOr()))
logical_xor = _binary("logical_xor", "True where just one is.", _logical(ops.BitwiseXor()))
equal = _binary("equal", "`lhs == rhs`.", ops.Equal())
not_equal = _binary("not_equal", "`lhs != rhs`.", lambda a, b: ops.Equal()(a, b) ^ True)
less = _binary("less", "`lhs < rhs`.", ops.Less())
less_equal = _binary("less_equal", "`lhs <= rhs`.", ops.LessEqual())
greater = _binary("greater", "`lhs > rhs`.", lambda a, b: ops.Less()(b, a))
greater_equal = _binary("greater_equal", "`lhs >= rhs`.", lambda a, b: ops.LessEqual()(b, a))


@builder
def clip(a: Expr, a_min: float, a_max: float) -> Expr:
    """`max(min(a, a_max), a_min)`. The bounds are numbers, and may be infinite."""
    numbers = not isinstance(a_min, Expr) and not isinstance(a_max, Expr)
    require(numbers, "its bounds are numbers; for tensors, use maximum and minimum")
    # An integer bound stays one, because a float cannot hold every int64.
    low, high = (bound if type(bound) is int else float(bound) for bound in (a_min, a_max))
    return ops.Clip(low, high)(a)


@builder
def cast(data: Expr, dtype: DTypeLike) -> Expr:
    """A float becomes an integer by truncating and saturating; a narrowed integer wraps."""
    return data.astype(dtype)


def cast_like(data: Expr, dtype_like: Expr) -> Expr:
    return cast(data, dtype_like.dtype)


@builder
def reinterpret(data: Expr, dtype: DTypeLike) -> Expr:
    """The same bits, as another dtype of the same width."""
    return ops.Reinterpret(dtype_name(dtype))(data)


@builder
def where(condition: Expr, x: Operand, y: Operand) -> Expr:
    """`x` where `condition` is not zero, and `y` elsewhere."""
    if not isinstance(x, Expr) and not isinstance(y, Expr):
        x = const(x)
    return ops.Where()(condition.astype("bool"), x, y)
