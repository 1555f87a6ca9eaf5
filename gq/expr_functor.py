"""Visitors and mutators to subclass.

`visit` handles each node once, and a node's operands before the node. So when a method calls
`self.visit` on an operand, the answer is already there, and no graph is too deep.
"""

from collections.abc import Callable
from typing import Any

from gq.ir import (
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    Op,
    Tuple,
    TupleGetItem,
    Var,
    post_order,
)

_METHODS = {
    Call: "visit_call",
    Var: "visit_var",
    Constant: "visit_constant",
    Tuple: "visit_tuple",
    TupleGetItem: "visit_tuple_getitem",
    Function: "visit_function",
    GlobalVar: "visit_global_var",
    Op: "visit_op",
}


class ExprFunctor:
    """Calls the `visit_...` method for each kind of node, and remembers the results."""

    def __init__(self) -> None:
        self.memo_map: dict[Any, Any] = {}

    def visit(self, expr: Expr | Op) -> Any:
        memo = self.memo_map
        for node in post_order(expr, stop=memo) if isinstance(expr, Expr) else [expr]:
            if node not in memo:
                method = next(name for kind, name in _METHODS.items() if isinstance(node, kind))
                memo[node] = getattr(self, method)(node)
        return memo[expr]


class ExprVisitor(ExprFunctor):
    """Looks at each node. The default methods do nothing but lead into functions."""

    def visit_call(self, call: Call) -> None:
        self.visit(call.op)

    def visit_function(self, fn: Function) -> None:
        for node in (*fn.params, fn.body):
            self.visit(node)

    def _ignore(self, _: Expr | Op) -> None:
        pass

    visit_var = visit_constant = visit_tuple = visit_tuple_getitem = _ignore
    visit_global_var = visit_op = _ignore


class ExprMutator(ExprFunctor):
    """Makes a new graph. The default methods rebuild a node over its visited operands."""

    def visit_call(self, call: Call) -> Expr:
        op, args = self.visit(call.op), [self.visit(arg) for arg in call.args]
        return call.with_args(args) if op == call.op else Call(op, args, call.name)

    def visit_function(self, fn: Function) -> Function:
        params = tuple(map(self.visit, fn.params))
        body = self.visit(fn.body)
        return fn.with_body(body, None if params == fn.params else params)

    def _rebuild(self, node: Expr) -> Expr:
        return node.with_args([self.visit(arg) for arg in node.args])

    def _keep(self, op: Op) -> Op:
        return op

    visit_var = visit_constant = visit_tuple = visit_tuple_getitem = _rebuild
    visit_global_var = visit_op = _keep


def post_order_visit(expr: Expr | Function, fvisit: Callable[[Any], object]) -> None:
    """Call `fvisit` once on each node and function, operands first and from the left."""
    seen: set[Expr | Function] = set()
    stack: list[tuple[Any, bool]] = [(expr, False)]
    while stack:
        node, parts_done = stack.pop()
        if parts_done:
            fvisit(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += ((part, False) for part in reversed(_parts(node)))


def _parts(node: Expr | Function) -> tuple[Expr | Function, ...]:
    if isinstance(node, Function):
        return (*node.params, node.body)
    if isinstance(node, Call) and isinstance(node.op, Function):
        return (node.op, *node.args)
    return node.args
