"""The groups that kernels are made of, written into the graph as functions."""

from collections import Counter, defaultdict

from gq.ir import Call, Expr, Function, Kind, Op, calls, find_users, post_order
from gq.passes.grouping import MAX_GROUP_SIZE, find_groups
from gq.passes.outlining import Region, outline

_LEFT_ALONE = (Kind.OPAQUE, Kind.BARRIER)
_INJECTIVE = (Kind.ELEMENTWISE, Kind.VIEW)


def fuse(body: Expr, level: int) -> Expr:
    """Wrap each group in a function with the attribute `Primitive`; at level 0, each call."""
    fusable = [node for node in calls(body) if node.op.kind not in _LEFT_ALONE]
    keys = _join_views(body, _kernels(body)) if level else {node: node for node in fusable}

    def as_op(function: Function, _: Region) -> Op:
        return function.with_attr("Primitive", 1)

    kept: dict[Expr, object] = {node: keys[node] for node in fusable}
    return outline(body, kept, as_op, embeds=lambda constant, _: constant.data.ndim == 0)


def is_fused(function: Function) -> bool:
    return "Primitive" in function.attrs and "Compiler" not in function.attrs


def _kernels(body: Expr) -> dict[Call, object]:
    """One group for each call. A call that several kernels recompute gets a group of its own."""
    groups = find_groups(body)
    copies = Counter(node for group in groups for node in group.members)
    keys: dict[Call, object] = {}
    for group in groups:
        for node in group.members:
            follows = any(isinstance(x, Call) and keys.get(x) is group for x in node.args)
            keys.setdefault(node, group if copies[node] == 1 or follows else node)
    return keys


def _join_views(body: Expr, keys: dict[Call, object]) -> dict[Call, object]:
    """A view is only other strides, so it joins its one reader, and so does the work before it."""
    order = post_order(body)
    users = find_users(order)
    members: dict[object, list[Call]] = defaultdict(list)
    for node in calls(body):
        members[keys[node]].append(node)
    kinds = {key: {node.op.kind for node in nodes} for key, nodes in members.items()}
    for node in reversed(calls(body)):
        key = keys[node]
        nodes = members[key]
        if node is not nodes[-1] or node is body or not kinds[key].issubset(_INJECTIVE):
            continue
        readers = {keys.get(u) if isinstance(u, Call) else None for x in nodes for u in users[x]}
        reader, *others = readers - {key} or {None}
        if others or reader is None or not kinds[reader].isdisjoint((Kind.ANCHOR, *_LEFT_ALONE)):
            continue
        if len(nodes) + len(members[reader]) <= MAX_GROUP_SIZE:
            members[reader] = nodes + members[reader]
            keys.update(dict.fromkeys(nodes, reader))
    return keys
