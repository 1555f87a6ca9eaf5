"""Recognising operators that exporters spell out, so that the quantizer sees them whole."""

import math

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, rewrite

_MOST_FACTORS = 4


def recognise_idioms(root: Expr) -> Expr:
    rules = _gated_activation, _layer_norm, _affine_layer_norm, _guarded_softmax, _empty_mask
    return rewrite(root, *rules)


def _gated_activation(node: Call) -> Expr | None:
    """`x` times a function of `x` and some numbers, multiplied in any order."""
    if not isinstance(node.op, ops.Multiply | ops.Divide) or not node.type.is_float:
        return None
    factors, number = _factors(node)
    if len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        if x.shape != node.shape:
            continue
        match gate:
            case Call(ops.Sigmoid(False), (inner,)) if inner is x and number == 1:
                return ops.Silu()(x)
            case Call(ops.HardSigmoid(slope, 0.5), (inner,)) if inner is x and number == 1:
                return ops.HardSwish()(x) if _near(slope, 1 / 6) else None
            case Call(ops.Clip(0, 6), (inner,)) if _near(number, 1 / 6) and _less(inner, 3) is x:
                return ops.HardSwish()(x)
        match _less(gate, 1):
            case Call(ops.Erf(False), (inner,)) if _near(number, 0.5):
                scaled, scale = _factors(inner, x)
                if scaled == [x] and _near(scale, math.sqrt(0.5)):
                    return ops.Gelu()(x)
    return None


def _layer_norm(node: Call) -> Expr | None:
    match node:
        case Call(ops.Divide(), (centred, Call(ops.Sqrt(), (Call(ops.Add(), (spread, epsilon)),)))):
            number = _number(epsilon)
        case _:
            return None
    match spread:
        case Call(ops.Mean(axes), (Call(ops.Multiply(), (a, b)),)) if a is b and number:
            x = _uncentred(centred, axes)
            if x is not None and x is _uncentred(a, axes) and x.shape == node.shape:
                return ops.LayerNorm(axes, number)(x, np.ones((), x.dtype), np.zeros((), x.dtype))
    return None


def _affine_layer_norm(node: Call) -> Expr | None:
    """A layer norm takes in the scale and shift that follow it."""
    if not isinstance(node.op, ops.Multiply | ops.Add):
        return None
    for norm, other in _both_orders(node):
        match norm, other:
            case Call(ops.LayerNorm() as op, (x, gamma, beta)), Constant():
                if _number(beta) != 0 or norm.shape != node.shape:
                    return None
                if isinstance(node.op, ops.Add):
                    return op(x, gamma, other)
                return op(x, other, beta) if _number(gamma) == 1 else None
    return None


def _guarded_softmax(node: Call) -> Expr | None:
    """PyTorch turns the NaN of a fully masked row into 0. A maximum does the same in one step."""
    match node:
        case Call(ops.Where(), (Call(ops.IsNan(), (tested,)), zero, Call(ops.Softmax()) as kept)):
            if tested is kept and _number(zero) == 0 and kept.shape == node.shape:
                return ops.Maximum()(0, kept)
    return None


def _empty_mask(node: Call) -> Expr | None:
    """An attention mask that hides nothing is a sum with zeros, stretched over the batch."""
    match node:
        case Call(ops.Add(), (x, Call(ops.BroadcastTo(), (Constant(mask),)))) if not mask.any():
            return x if x.shape == node.shape else None
    return None


def _uncentred(node: Expr, axes: tuple[int, ...]) -> Expr | None:
    """`x`, if `node` is `x - mean(x)`."""
    match node:
        case Call(ops.Subtract(), (x, Call(ops.Mean(over), (averaged,)))):
            return x if x is averaged and over == axes else None
    return None


def _factors(product: Expr, whole: Expr | None = None) -> tuple[list[Expr], float]:
    """The tensors in a short product, of which `whole` is not split, and its numbers' product."""
    tensors, number, stack = [], 1.0, [product]
    for _ in range(2 * _MOST_FACTORS):
        match node := stack.pop():
            case Constant() if (value := _number(node)) is not None:
                number *= value
            case Call(ops.Multiply(), operands) if node is not whole:
                stack.extend(operands)
            case Call(ops.Divide(), (top, bottom)) if node is not whole and (by := _number(bottom)):
                number /= by
                stack.append(top)
            case _:
                tensors.append(node)
        if not stack:
            break
    return tensors + stack, number


def _less(total: Expr, number: float) -> Expr | None:
    """`x`, if `total` is `x + number`."""
    if not isinstance(total, Call) or not isinstance(total.op, ops.Add):
        return None
    return next((x for x, other in _both_orders(total) if _number(other) == number), None)


def _both_orders(node: Call) -> list[tuple[Expr, Expr]]:
    a, b = node.args
    return [(a, b), (b, a)]


def _number(node: Expr) -> float | None:
    return node.data.item() if isinstance(node, Constant) and node.data.size == 1 else None


def _near(value: float, target: float) -> bool:
    """Loose enough for a constant that was stored as float16."""
    return math.isclose(value, target, rel_tol=3e-4)
