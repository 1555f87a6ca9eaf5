"""Joining a multiply and an add at the ends of float work into one fused multiply-add."""

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Literal, find_users, post_order, rebuild


def contract(body: Expr) -> Expr:
    """It rounds once instead of twice, and the graph says so, so every backend does the same."""
    users = find_users(post_order(body))

    def visit(node: Expr, args: list[Expr]) -> Expr:
        new = node.with_args(args)
        if isinstance(new, Call) and args and len(users[node.args[0]]) == 1:
            return fused.named(new.name) if (fused := _fused(new)) else new
        return new

    return rebuild(body, visit)


def _fused(node: Call) -> Call | None:
    match node:
        case Call(ops.Add(), (Call(ops.Dequantize(), (q, scale, Constant(zero))), Constant() as c)):
            return None if zero.any() else ops.MulAdd()(q.astype("float32"), scale, c)
        case Call(ops.Add(), (Call(ops.Multiply(), (x, scale)), Constant() as c)):
            return ops.MulAdd()(x, scale, c) if x.dtype == "float32" else None
        case Call(ops.Quantize(), (_, Literal(), _)):
            return None
        case Call(
            ops.Quantize(reciprocal=True),
            (Call(ops.Add(), (x, Constant(addend))), Constant(factor) as scale, zero_point),
        ):
            steps = ops.MulAdd()(x, scale, addend * factor)
            return node.op(steps, Literal(np.float32(1)), zero_point)
    return None
