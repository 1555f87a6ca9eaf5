"""Cutting a graph at its host operators, whose result sizes may depend on the data."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gq.ir import (
    Call,
    Constant,
    Expr,
    Function,
    Kind,
    TensorType,
    Tuple,
    TupleGetItem,
    Var,
    dims,
    flatten,
    post_order,
    substitute,
)
from gq.ir.sizes import names_in_attributes


@dataclass(frozen=True)
class Stage:
    """`function` computes the nodes `outputs` of the whole graph from its nodes `inputs`."""

    function: Function
    inputs: tuple[Expr, ...]
    outputs: tuple[Expr, ...]
    on_host: bool


def is_host_call(node: Expr) -> bool:
    return isinstance(node, Call) and node.op.kind is Kind.OPAQUE and bool(node.args)


def split_stages(params: Sequence[Var], results: Sequence[Expr]) -> list[Stage]:
    """One stage for a graph without host operators; it takes `params` and gives `results`."""
    order = post_order(*results)
    host_calls = list(filter(is_host_call, order))
    if not host_calls:
        whole = Function(params, Tuple(results))
        return [Stage(whole, whole.params, tuple(results), False)]
    levels = _levels(post_order(*host_calls, *results), params)
    reads: dict[int, dict[Expr, None]] = defaultdict(dict)
    for node, level in levels.items():
        for tensor in _stored_tensors(*node.args):
            if levels.get(tensor, -1) != level:
                reads[level][tensor] = None
    writes: dict[int, list[Expr]] = defaultdict(list)
    for node in dict.fromkeys([*results, *(arg for args in reads.values() for arg in args)]):
        if not isinstance(node, Var):
            writes[levels.get(node, 0)].append(node)
    return [_stage(list(reads[level]), writes[level], level % 2 == 1) for level in sorted(writes)]


def _levels(order: list[Expr], params: Sequence[Var]) -> dict[Expr, int]:
    """Device work has even levels and host work odd ones."""
    levels: dict[Expr, int] = {}
    known_after = dict.fromkeys((name for param in params for name in _names(param)), -1)
    for node in order:
        if isinstance(node, TupleGetItem):
            levels[node] = levels[node.tuple_value]
        elif isinstance(node, Call):
            waits = [levels.get(tensor, -1) for tensor in _stored_tensors(*node.args)]
            last = max([-1, *waits, *(known_after.get(name, -1) for name in _names(node))])
            levels[node] = (last + 1) | 1 if is_host_call(node) else last + last % 2
            for name in _names(node):
                known_after.setdefault(name, levels[node])
    return levels


def _stored_tensors(*nodes: Expr) -> Iterator[Expr]:
    """Tuples and constants belong to no stage: each stage that needs one has its own."""
    for node in nodes:
        if isinstance(node, Tuple):
            yield from _stored_tensors(*node.fields)
        elif not isinstance(node, Constant):
            yield node


def _names(node: Expr) -> set[str]:
    tensors = [node] if isinstance(node.checked_type, TensorType) else flatten(node)
    names = {name for tensor in tensors for size in tensor.shape for name in dims.names_in(size)}
    return names | names_in_attributes(node.op) if isinstance(node, Call) else names


def _stage(inputs: list[Expr], outputs: list[Expr], on_host: bool) -> Stage:
    params = [Var(f"input_{index}", node.type) for index, node in enumerate(inputs)]
    body = substitute(Tuple(outputs), dict(zip(inputs, params, strict=True)))
    return Stage(Function(params, body), tuple(inputs), tuple(outputs), on_host)
