"""Patterns of nodes: to match, to wrap in functions, and to rewrite with callbacks."""

from collections.abc import Mapping, Sequence
from typing import Any

from gq import ir
from gq.errors import GraphError
from gq.ir import Expr, Function, rebuild
from gq.ir.equality import structural_equal
from gq.passes.hooks import checked_replacement
from gq.passes.patterns import (
    DFPattern,
    LeafPattern,
    is_constant,
    is_op,
    is_tuple,
    is_tuple_get_item,
    is_var,
    wildcard,
)

__all__ = [
    "DFPattern", "DFPatternCallback", "has_dtype", "has_shape", "has_type", "is_constant",
    "is_expr", "is_op", "is_tuple", "is_tuple_get_item", "is_var", "rewrite", "wildcard",
]  # fmt: skip

_MAX_ROUNDS = 100


def is_expr(expr: Expr) -> DFPattern:
    """A node that is structurally equal to `expr`."""
    return LeafPattern(lambda node: structural_equal(node, expr), is_fixed=True)


def has_type(ttype: ir.Type, pattern: DFPattern | None = None) -> DFPattern:
    return (pattern or wildcard()).has_type(ttype)


def has_dtype(dtype: str, pattern: DFPattern | None = None) -> DFPattern:
    return (pattern or wildcard()).has_dtype(dtype)


def has_shape(shape: Sequence[int], pattern: DFPattern | None = None) -> DFPattern:
    return (pattern or wildcard()).has_shape(shape)


class DFPatternCallback:
    """A rewrite. A subclass sets `self.pattern` and defines `callback`."""

    pattern: DFPattern
    rewrite_once = False

    def __init__(self, require_type: bool = False, rewrite_once: bool = False) -> None:
        self.rewrite_once = rewrite_once

    def callback(self, pre: Expr, post: Expr, node_map: Mapping[DFPattern, list[Expr]]) -> Any:
        """What replaces a match, whose last node is `post`, and was `pre` before this round.

        `node_map[part][0]` is the node that a part of the pattern matched.
        """
        raise NotImplementedError

    def rewrite[Graph: (Expr, Function)](self, expr: Graph) -> Graph:
        return rewrite(self, expr)


def rewrite[Graph: (Expr, Function)](
    callbacks: DFPatternCallback | Sequence[DFPatternCallback], expr: Graph
) -> Graph:
    """Apply the callbacks in turn, round after round, until the graph stays the same."""
    if isinstance(expr, Function):
        return expr.with_body(rewrite(callbacks, expr.body))
    active = [callbacks] if isinstance(callbacks, DFPatternCallback) else list(callbacks)
    for _ in range(_MAX_ROUNDS):
        before = expr
        for callback in active:
            expr = _rewrite_once(callback, expr)
        active = [callback for callback in active if not callback.rewrite_once]
        if structural_equal(before, expr):
            return expr
    raise GraphError(f"the rewrite has not settled after {_MAX_ROUNDS} rounds")


def _rewrite_once(callback: DFPatternCallback, root: Expr) -> Expr:
    def visit(pre: Expr, args: list[Expr]) -> Expr:
        post = pre.with_args(args)
        for found in callback.pattern.matches(post, {}):
            node_map = {part: [node] for part, node in found.items()}
            return checked_replacement(post, callback.callback(pre, post, node_map))
        return post

    return rebuild(root, visit)
