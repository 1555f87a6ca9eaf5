"""Like layers on one input become one wide layer, with their like epilogues, and then slices."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gq import ops
from gq.ir import Call, Constant, Expr, Kind, Literal, Var, find_users, post_order, rebuild, rewrite
from gq.passes.channels import ChannelAxes, channel_axes
from gq.passes.folding import fold_call

# Elementwise operators whose operands do not simply broadcast.
_INDEXED = (ops.Take, ops.Gather, ops.Lookup, ops.QnnOp)
# Those whose other operands are vectors along their `axis`.
_BY_VECTOR = (ops.BiasAdd, ops.BatchNorm)


@dataclass(frozen=True)
class _Branch:
    """A layer and the elementwise calls after it, each of which is the only reader of the last."""

    nodes: list[Call]
    signatures: list[Hashable]  # equal where two branches can share the call


def combine_parallel(
    body: Expr, chosen: Callable[[Call], bool], min_branches: int, free_only: bool = False
) -> Expr:
    """Combine `chosen` layers, with as much of their epilogues as they have in common.

    With `free_only`, that must be all of them, and only matrix products may read the slices. Then
    no fusion is lost and no slice is copied.
    """
    order = post_order(body)
    users = find_users(order)
    families: dict[Hashable, list[_Branch]] = defaultdict(list)
    for node in order:
        axes = channel_axes(node)
        if isinstance(node, Call) and axes and chosen(node) and _can_widen(node, axes):
            branch = _follow(node, axes, users)
            if not free_only or _is_read_in_place(branch.nodes[-1], users):
                families[tuple(branch.signatures[: None if free_only else 1])].append(branch)

    places: dict[Expr, tuple[list[_Branch], int, int]] = {}
    for family in families.values():
        if len(family) >= max(min_branches, 2):
            steps = zip(*(branch.signatures for branch in family), strict=False)
            differs = [len(set(step)) > 1 for step in steps]
            depth = [*differs, True].index(True)
            places |= {b.nodes[depth - 1]: (family, i, depth) for i, b in enumerate(family)}

    new: dict[Expr, Expr] = {}
    slices: dict[Call, list[Expr]] = {}

    def visit(node: Expr, args: list[Expr]) -> Expr:
        new[node] = node.with_args(args)
        if node in places:
            family, index, depth = places[node]
            first = family[0].nodes[0]
            if first not in slices:
                slices[first] = _combine([branch.nodes[:depth] for branch in family], new)
            new[node] = slices[first][index]
        return new[node]

    return rebuild(body, visit)


def _can_widen(layer: Call, axes: ChannelAxes) -> bool:
    weight = layer.args[1]
    is_stored = isinstance(weight, Constant | Var) and weight.type.is_static
    return is_stored and axes.groups == 1


def _follow(layer: Call, axes: ChannelAxes, users: Mapping[Expr, list[Expr]]) -> _Branch:
    x, weight, *fill = layer.args
    filter_shape = [size for i, size in enumerate(weight.shape) if i != axes.weight_outputs]
    nodes = [layer]
    signatures: list[Hashable] = [(layer.op, x, weight.dtype, *filter_shape, *fill)]
    while len(readers := users[nodes[-1]]) == 1 and isinstance(user := readers[0], Call):
        if not (signature := _signature(user, nodes[-1], axes.data)):
            break
        nodes.append(user)
        signatures.append(signature)
    return _Branch(nodes, signatures)


def _is_read_in_place(node: Expr, users: Mapping[Expr, list[Expr]]) -> bool:
    """True if every path from `node` leads through views to a product, which takes any strides."""
    waiting = [node]
    while waiting:
        readers = users[waiting.pop()]
        views = [x for x in readers if isinstance(x, Call) and x.op.kind is Kind.VIEW]
        products = [x for x in readers if isinstance(x, Call) and isinstance(x.op, ops.BatchMatmul)]
        if not readers or len(views) + len(products) < len(readers):
            return False
        waiting += views
    return True


def _signature(node: Call, previous: Expr, axis: int) -> Hashable:
    op = node.op
    if op.kind is not Kind.ELEMENTWISE or isinstance(op, _INDEXED) or node.shape != previous.shape:
        return None
    if isinstance(op, _BY_VECTOR) and op.axis != axis:
        return None
    roles: list[Hashable] = [op]
    for arg in node.args:
        shape = _aligned_shape(node, arg, axis)
        is_uniform = shape.pop(axis) == 1
        if arg is previous:
            roles.append("branch")
        elif isinstance(arg, Literal):
            roles.append((arg.type, arg.data.tobytes()))
        elif isinstance(arg, Constant) or (isinstance(arg, Var) and not is_uniform):
            roles.append((isinstance(arg, Var), arg.dtype, *shape))
        elif is_uniform:  # such as a scale for each row, which every branch must share
            roles.append(arg)
        else:
            return None
    return tuple(roles)


def _combine(branches: list[list[Call]], new: Mapping[Expr, Expr]) -> list[Expr]:
    """Each branch's result, as a slice of the wide one."""
    layers = [branch[0] for branch in branches]
    axes = channel_axes(layers[0])
    assert axes is not None
    x, _, *fill = layers[0].args
    weights = _joined([layer.args[1] for layer in layers], axes.weight_outputs)
    wide = Call(layers[0].op, [new[x], weights, *(new[value] for value in fill)], _name(layers))
    for step in range(1, len(branches[0])):
        nodes = [branch[step] for branch in branches]
        args = [
            wide if arg is branches[0][step - 1] else _wide_operand(nodes, index, axes.data, new)
            for index, arg in enumerate(nodes[0].args)
        ]
        wide = Call(nodes[0].op, args, _name(nodes))
    return list(_slices(wide, [layer.shape[axes.data] for layer in layers], axes.data))


def _wide_operand(nodes: list[Call], index: int, axis: int, new: Mapping[Expr, Expr]) -> Expr:
    operands = [node.args[index] for node in nodes]
    first = operands[0]
    if _aligned_shape(nodes[0], first, axis)[axis] == 1 and all(_same(first, x) for x in operands):
        return new.get(first, first)
    if isinstance(nodes[0].op, _BY_VECTOR):
        return _joined(operands, 0)
    parts = []
    for node, operand in zip(nodes, operands, strict=True):
        shape = _aligned_shape(node, operand, axis)
        aligned = ops.reshape(operand, shape)
        shape[axis] = node.shape[axis]
        parts.append(ops.broadcast_to(aligned, shape))
    return _joined(parts, axis)


def _aligned_shape(node: Call, operand: Expr, axis: int) -> list[Any]:
    """The operand's shape, at the rank of `node`."""
    rank = node.type.rank
    if isinstance(node.op, _BY_VECTOR) and operand.type.rank == 1:
        return [operand.shape[0] if index == axis else 1 for index in range(rank)]
    return [1] * (rank - operand.type.rank) + list(operand.shape)


def _same(a: Expr, b: Expr) -> bool:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return a.type == b.type and a.data.tobytes() == b.data.tobytes()
    return a is b


def _joined(parts: Sequence[Expr], axis: int) -> Expr:
    return rewrite(ops.concatenate(parts, axis), fold_call)


def _slices(wide: Expr, widths: list[Any], axis: int) -> Iterator[Expr]:
    begin = 0
    for width in widths:
        yield ops.window(wide, axis, begin, width)
        begin += width


def _name(nodes: list[Call]) -> str:
    return " + ".join(dict.fromkeys(node.name for node in nodes if node.name))
