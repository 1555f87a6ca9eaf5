"""Comparing graphs by structure. Names of variables and of layers do not count."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from gq.errors import GraphError
from gq.ir.expr import Call, Constant, Expr, Op, TupleGetItem, Var
from gq.ir.module import Function, IRModule
from gq.ir.traversal import post_order


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    """True if two modules, functions, expressions or types are alike, in what they share too.

    Variables that no function binds must be the same objects, unless `map_free_vars`.
    """
    return next(_differences(lhs, rhs, map_free_vars), None) is None


def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    """Raise an error that names the first difference, if there is one."""
    for a, b in _differences(lhs, rhs, map_free_vars):
        raise GraphError(f"the graphs differ: {a!r} against {b!r}")


def structural_hash(node: Expr | Function | IRModule) -> int:
    """A hash on which structurally equal graphs agree."""
    if isinstance(node, IRModule):
        return hash(frozenset((name, structural_hash(f)) for name, f in node.functions.items()))
    nodes = post_order(node.body if isinstance(node, Function) else node)
    return hash(tuple((x.op.label, x.checked_type) for x in nodes if isinstance(x, Call)))


def _differences(lhs: Any, rhs: Any, map_free_vars: bool) -> Iterator[tuple[Any, Any]]:
    waiting = [(lhs, rhs)]
    while waiting:
        a, b = waiting.pop()
        if isinstance(a, IRModule) and isinstance(b, IRModule):
            if a.functions.keys() != b.functions.keys():
                yield sorted(a.functions), sorted(b.functions)
            waiting += [(a[name], b[name]) for name in a.functions]
        elif isinstance(a, Function) and isinstance(b, Function):
            if (a.attrs, a.checked_type) != (b.attrs, b.checked_type):
                yield (a, dict(a.attrs)), (b, dict(b.attrs))
            pairs: dict[Expr, Expr] = dict(zip(a.params, b.params, strict=True))
            yield from _node_differences(a.body, b.body, pairs, False, waiting)
        elif isinstance(a, Expr) and isinstance(b, Expr):
            yield from _node_differences(a, b, {}, map_free_vars, waiting)
        elif isinstance(a, Op) and type(a) is type(b) and fields(a):
            # Field by field, because one may hold a function.
            waiting += [(getattr(a, f.name), getattr(b, f.name)) for f in fields(a)]
        elif a != b:
            yield a, b


def _node_differences(
    lhs: Expr, rhs: Expr, partner: dict[Expr, Expr], map_vars: bool, ops: list[tuple[Any, Any]]
) -> Iterator[tuple[Any, Any]]:
    """Pair the nodes one to one. Operators that may still be equal are appended to `ops`."""
    taken = set(partner.values())
    waiting = [(lhs, rhs)]
    while waiting:
        a, b = waiting.pop()
        if isinstance(a, Constant) and isinstance(b, Constant):
            if a.type != b.type or not np.array_equal(a.data, b.data, equal_nan=True):
                yield a.data, b.data
        elif a in partner or b in taken:
            if partner.get(a) is not b:
                yield a, b
        elif not _alike(a, b, map_vars):
            yield a, b
        else:
            partner[a] = b
            taken.add(b)
            waiting += zip(a.args, b.args, strict=True)
            if isinstance(a, Call) and isinstance(b, Call) and a.op != b.op:
                ops.append((a.op, b.op))


def _alike(a: Expr, b: Expr, map_vars: bool) -> bool:
    if isinstance(a, Var) and isinstance(b, Var):
        return a is b or (map_vars and a.type_annotation == b.type_annotation)
    if any(isinstance(a, kind) != isinstance(b, kind) for kind in (Var, Constant, Call)):
        return False
    indices = (x.index if isinstance(x, TupleGetItem) else None for x in (a, b))
    return len(a.args) == len(b.args) and len(set(indices)) == 1
