"""Questions about a graph."""

from collections import Counter
from typing import Any

from gq import ir
from gq.expr_functor import post_order_visit
from gq.ir import Call, Expr, Function, GlobalVar, IRModule, Var
from gq.ir.equality import structural_equal
from gq.ops import MatrixOp

__all__ = ["alpha_equal", "free_vars", "get_total_mac_number", "list_op_freqs", "post_order_visit"]

alpha_equal = structural_equal


def free_vars(expr: Expr | Function) -> list[Var]:
    """The variables that no function binds, in order of first use."""
    return [] if isinstance(expr, Function) else ir.free_vars(expr)


def list_op_freqs(mod: IRModule | Function | Expr) -> Counter[str]:
    """How many calls each operator has, inside functions too."""
    return Counter(call.op.label for call in _operator_calls(mod))


def get_total_mac_number(expr: IRModule | Function | Expr) -> ir.Dim:
    """The multiply-accumulates of the convolutions, dense layers and matrix products."""
    layers = ((call, call.op) for call in _operator_calls(expr) if isinstance(call.op, MatrixOp))
    return sum(call.type.size * op.reduction_length(*call.args) for call, op in layers)


def _operator_calls(graph: IRModule | Function | Expr) -> list[Call]:
    nodes: list[Any] = []
    for root in graph.functions.values() if isinstance(graph, IRModule) else [graph]:
        post_order_visit(root, nodes.append)
    return [x for x in nodes if isinstance(x, Call) and not isinstance(x.op, Function | GlobalVar)]
