"""Choosing the order in which a tensor's axes are stored, so that its readers need no copy."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gq import ops
from gq.ir import Call, Expr, Kind
from gq.runtime.views import View

Order = tuple[int, ...]
_VIEWS_FOLLOWED = 6


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def apply_view(node: Call, view: View) -> View | None:
    """The view that `node` takes of its operand, or None if the operand must be copied first."""
    op: Any = node.op  # every size in it is an int by now
    if isinstance(op, ops.Transpose):
        return view.transpose(op.axes)
    if isinstance(op, ops.Slice):
        return view.slice(*vars(op).values())
    if isinstance(op, ops.BroadcastTo):
        return view.broadcast(node.type.concrete_shape)
    return view.reshape(node.type.concrete_shape)


def order_of(operands: Sequence[View], rank: int) -> Order:
    """The order of the largest operand, with its axes of size 1 first.

    An axis that it broadcasts along follows the one before, so that upsampling can merge the two.
    """
    largest = max(operands, key=lambda view: view.distinct_size, default=None)
    if largest is None:
        return tuple(range(rank))
    keys, before = [], -math.inf
    for size, stride in zip(largest.shape, largest.strides, strict=True):
        before = -abs(stride) or before
        keys.append(-math.inf if size == 1 else before)
    return tuple(sorted(range(rank), key=keys.__getitem__))


def longest_joins(order: Sequence[Expr]) -> dict[Expr, Expr]:
    """For each concatenation, the longest that begins with the same parts and so can hold it.

    A DenseNet then copies each feature once, instead of once for every later layer.
    """
    prefixes: dict[tuple[object, Expr], int] = {}  # a trie, keyed by a prefix and the next part
    ends: dict[Expr, int] = {}
    for node in order:
        if isinstance(node, Call) and isinstance(node.op, ops.Concatenate):
            first, *rest = node.args
            is_nested = isinstance(first, Call) and first.op == node.op
            end = ends[first] if is_nested else prefixes.setdefault((node.op, first), len(prefixes))
            for part in rest:
                end = prefixes.setdefault((end, part), len(prefixes))
            ends[node] = end
    longest: dict[object, Expr] = {end: node for node, end in ends.items()}
    for (shorter, _), end in reversed(prefixes.items()):
        longest[shorter] = longest[end]
    return {node: longest[end] for node, end in ends.items()}


def choose_storage(
    node: Expr,
    users: Mapping[Expr, list[Expr]],
    natural: Order,
    writable: Callable[[View], bool] = lambda view: True,
) -> View:
    """A new buffer for `node`, in its `natural` order unless another spares its readers a copy."""
    rank = node.type.rank
    orders = [natural, tuple(range(rank)), channels_last(rank)]
    for user in users[node]:
        if isinstance(user, Call) and isinstance(user.op, ops.Transpose):
            orders.append(user.op.axes)
    candidates = [View.allocate(node.dtype, node.type.concrete_shape, order) for order in orders]
    suitable = (view for view in candidates if writable(view) and suits_readers(node, view, users))
    return next(suitable, candidates[0])


def suits_readers(
    node: Expr, view: View, users: Mapping[Expr, list[Expr]], depth: int = _VIEWS_FOLLOWED
) -> bool:
    def suits(user: Expr) -> bool:
        match user:
            case Call(ops.Conv() | ops.Pool()):
                return view.transpose(channels_last(4)).is_dense
            case Call(ops.Dense()):
                return view.is_dense
            case Call(ops.BatchMatmul(), (a, _)):
                return view.is_contiguous(-1) or (node is not a and view.is_contiguous(-2))
            case Call(op) if op.kind in (Kind.VIEW, Kind.BARRIER) and depth:
                seen = apply_view(user, view)
                return seen is not None and suits_readers(user, seen, users, depth - 1)
        return isinstance(user, Call) or view.is_dense  # a tuple holds the model's outputs

    return all(map(suits, users[node]))
