"""Constant folding, through each operator's reference."""

import math

from gq.ir import Call, Constant, Expr, Literal, Tuple, rewrite
from gq.ir.evaluation import evaluate_node
from gq.ir.sizes import is_symbolic
from gq.ops import Primitive

# An outer sum or product past this size is cheaper to compute in a kernel than to store.
_LARGEST_BROADCAST = 1 << 16


def fold_constants(body: Expr) -> Expr:
    return rewrite(body, fold_call)


def fold_call(node: Call) -> Expr | None:
    arrays = [arg.data for arg in node.args if isinstance(arg, Constant)]
    if len(arrays) < len(node.args) or not node.op.foldable or is_symbolic(node.op):
        return None
    if isinstance(node.op, Primitive):
        size = math.prod(node.type.concrete_shape)
        if size > max(_LARGEST_BROADCAST, *(array.size for array in arrays)):
            return None
    value = evaluate_node(node, arrays, {})
    if isinstance(value, tuple):
        return Tuple([Constant(field) for field in value])
    if node.args and value.size == 1 and all(isinstance(arg, Literal) for arg in node.args):
        return Literal(value)
    return Constant(value, next((arg.name for arg in node.args if arg.name), node.name))
