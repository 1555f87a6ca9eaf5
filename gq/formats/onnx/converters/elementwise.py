"""Arithmetic, logic, casts and activations."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from gq import ops
from gq.formats.onnx.node import Node, converts, scalar, supported
from gq.formats.onnx.reading import type_name, working_dtype
from gq.ir import Constant, Expr
from gq.ops.base import limits

_LARGEST_UNROLLED_POWER = 8

_ONE_TO_ONE: dict[str, Callable[..., Expr]] = {
    "Abs": ops.Abs(),
    "Add": ops.Add(),
    "And": ops.BitwiseAnd(),
    "Atan": ops.Atan(),
    "BitwiseAnd": ops.BitwiseAnd(),
    "BitwiseNot": lambda x: x ^ ~np.zeros((), x.dtype),
    "BitwiseOr": ops.BitwiseOr(),
    "BitwiseXor": ops.BitwiseXor(),
    "Ceil": ops.Ceil(),
    "Cos": ops.Cos(),
    "Div": ops.Divide(),
    "Equal": ops.Equal(),
    "Erf": ops.Erf(),
    "Exp": ops.Exp(),
    "Floor": ops.Floor(),
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "HardSwish": ops.HardSwish(),
    "Identity": lambda x: x,
    "IsNaN": ops.IsNan(),
    "Less": ops.Less(),
    "LessOrEqual": ops.LessEqual(),
    "Log": ops.Log(),
    "Mish": lambda x: x * ops.Tanh()(ops.Softplus()(x)),
    "Mul": ops.Multiply(),
    "Neg": ops.Negative(),
    "Not": lambda x: x ^ True,
    "Or": ops.BitwiseOr(),
    "Reciprocal": lambda x: 1 / x,
    "Relu": ops.Relu(),
    "Round": ops.RoundEven(),
    "Sigmoid": ops.Sigmoid(),
    "Sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "Sin": ops.Sin(),
    "Softplus": ops.Softplus(),
    "Softsign": lambda x: x / (abs(x) + 1),
    "Sqrt": ops.Sqrt(),
    "Sub": ops.Subtract(),
    "Tan": lambda x: ops.Sin()(x) / ops.Cos()(x),
    "Tanh": ops.Tanh(),
    "Where": ops.Where(),
    "Xor": ops.BitwiseXor(),
}


@converts(*_ONE_TO_ONE)
def one_to_one(node: Node, *operands: Expr) -> Expr:
    supported(node.get("axis", None) is None, "the broadcasting of opsets before 7")
    return _ONE_TO_ONE[node.op_type](*operands)


@converts("Sum", "Mean")
def total(node: Node, *operands: Expr) -> Expr:
    result = functools.reduce(operator.add, operands)
    return result / len(operands) if node.op_type == "Mean" else result


@converts("Max", "Min")
def extreme(node: Node, *operands: Expr) -> Expr:
    # The first operand wins a comparison with NaN, so constants go last.
    ordered = sorted(operands, key=lambda operand: isinstance(operand, Constant))
    return functools.reduce(ops.Maximum() if node.op_type == "Max" else ops.Minimum(), ordered)


@converts("Mod")
def modulo(node: Node, a: Expr, b: Expr) -> Expr:
    return (ops.TruncatedMod if node.get("fmod", 0) else ops.FloorMod)()(a, b)


@converts("BitShift")
def shift(node: Node, x: Expr, count: Expr) -> Expr:
    return x << count if node.get("direction") == "LEFT" else x >> count


@converts("IsInf")
def is_infinite(node: Node, x: Expr) -> Expr:
    low, high = (
        ops.Equal()(x, sign * math.inf if node.get(f"detect_{side}", 1) else math.nan)
        for side, sign in (("negative", -1), ("positive", 1))
    )
    return low | high


@converts("Pow")
def power(node: Node, x: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Constant) and exponent.data.size == 1:
        x = ops.reshape(x, (1,) * (exponent.type.rank - x.type.rank) + x.shape)
        value = exponent.data.item()
        if value in range(1, _LARGEST_UNROLLED_POWER + 1):
            return functools.reduce(operator.mul, [x] * int(value))
        if x.type.is_float and value in (0.5, -0.5, -1):
            root = x if value == -1 else ops.Sqrt()(x)
            return root if value > 0 else 1 / root
    if x.type.is_integer and exponent.type.is_integer:
        return ops.Power()(x, exponent.astype(x.dtype))
    working = x.dtype if x.type.is_float else "float32"
    return ops.Power()(x.astype(working), exponent.astype(working)).astype(x.dtype)


@converts("Cast", note="not to or from strings, or types under 8 bits or of 8-bit floats")
def cast(node: Node, x: Expr) -> Expr:
    target = node.get("to")
    supported(not type_name(target).endswith(("INT4", "INT2")), "casts to types under 8 bits")
    return x.astype(working_dtype(target))


@converts("CastLike")
def cast_like(node: Node, x: Expr, like: Expr) -> Expr:
    return x.astype(like.dtype)


@converts("Dropout", note="not in training mode")
def dropout(
    node: Node, x: Expr, ratio: Expr | None = None, training: Expr | None = None
) -> list[Expr]:
    supported(training is None or not any(node.ints("training_mode", training)), "training")
    return [x, ops.broadcast_to(Constant(np.True_), x.shape)]


@converts("Clip")
def clip(node: Node, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    if all(bound is None or isinstance(bound, Constant) for bound in (low, high)):
        lowest, highest = limits(x.dtype)
        a_min = low.data.item() if isinstance(low, Constant) else node.get("min", lowest)
        a_max = high.data.item() if isinstance(high, Constant) else node.get("max", highest)
        if a_min == 0 and a_max == highest:
            return ops.Relu()(x)
        return ops.Clip(min(a_min, a_max), a_max)(x)
    x = ops.Maximum()(x, low) if low else x
    return ops.Minimum()(x, high) if high else x


@converts("Gelu")
def gelu(node: Node, x: Expr) -> Expr:
    return (ops.TanhGelu() if node.get("approximate", "none") == "tanh" else ops.Gelu())(x)


@converts("Swish")
def swish(node: Node, x: Expr) -> Expr:
    alpha = node.get("alpha", 1.0)
    return ops.Silu()(x) if alpha == 1 else x * ops.Sigmoid()(x * alpha)


@converts("HardSigmoid")
def hard_sigmoid(node: Node, x: Expr) -> Expr:
    return ops.HardSigmoid(node.get("alpha", 0.2), node.get("beta", 0.5))(x)


@converts("LeakyRelu")
def leaky_relu(node: Node, x: Expr) -> Expr:
    return ops.PRelu()(x, scalar(node.get("alpha", 0.01), x))


@converts("PRelu")
def parametric_relu(node: Node, x: Expr, slope: Expr) -> Expr:
    if node.opset < 7 and slope.type.rank == 1 and x.type.rank > 1:
        slope = ops.along_axis(slope, 1, x.type.rank)
    return ops.PRelu()(x, slope)


@converts("Elu")
def elu(node: Node, x: Expr) -> Expr:
    return _exponential_linear(x, node.get("alpha", 1.0))


@converts("Selu")
def selu(node: Node, x: Expr) -> Expr:
    return _exponential_linear(x, node.get("alpha", 1.67326319)) * node.get("gamma", 1.05070102)


@converts("Celu")
def celu(node: Node, x: Expr) -> Expr:
    alpha = node.get("alpha", 1.0)
    return ops.Where()(x < 0, (ops.Exp()(x / alpha) - 1) * alpha, x)


@converts("ThresholdedRelu")
def thresholded_relu(node: Node, x: Expr) -> Expr:
    return ops.Where()(x > node.get("alpha", 1.0), x, 0)


@converts("Shrink")
def shrink(node: Node, x: Expr) -> Expr:
    bound, bias = node.get("lambd", 0.5), node.get("bias", 0.0)
    return ops.Where()(x < -bound, x + bias, ops.Where()(x > bound, x - bias, 0))


@converts("Sinh", "Cosh")
def hyperbolic(node: Node, x: Expr) -> Expr:
    cosh = ops.Exp()(x) * 0.5 + ops.Exp()(-x) * 0.5
    return cosh if node.op_type == "Cosh" else cosh * ops.Tanh()(x)


@converts("Log1p")
def log_of_one_more(node: Node, x: Expr) -> Expr:
    return _log1p(x)


@converts("Expm1")
def exp_less_one(node: Node, x: Expr) -> Expr:
    return ops.Where()(abs(x) < 1, ops.Tanh()(x * 0.5) * (ops.Exp()(x) + 1), ops.Exp()(x) - 1)


@converts("Atanh")
def inverse_tanh(node: Node, x: Expr) -> Expr:
    return (_log1p(x) - _log1p(-x)) * 0.5


def _log1p(x: Expr) -> Expr:
    """The quotient makes up for what rounding `1 + x` lost."""
    whole = x + 1
    correction = ops.Where()(x < 1, x / (whole - 1), 1)
    return ops.Where()(ops.Equal()(whole, 1), x, ops.Log()(whole) * correction)


@converts("Asin")
def arcsine(node: Node, x: Expr) -> Expr:
    return ops.Atan()(x / ops.Sqrt()((1 - x) * (1 + x)))


@converts("Acos")
def arccosine(node: Node, x: Expr) -> Expr:
    return ops.Atan()(ops.Sqrt()((1 - x) / (1 + x))) * 2


def _exponential_linear(x: Expr, alpha: float) -> Expr:
    return ops.Where()(x < 0, (ops.Exp()(x) - 1) * alpha, x)
