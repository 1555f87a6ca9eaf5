"""Moving reshapes and transposes past elementwise work, so that it stays with its producer."""

from collections.abc import Iterator

from gq import ops
from gq.ir import Call, Constant, Dim, Expr, Kind, Shape, dims, post_order, rebuild
from gq.ops.functions import FloatFunction

_POINTWISE = (ops.Primitive, FloatFunction, ops.Relu, ops.Clip)
_LONGEST_CHAIN = 8
# How much a value gains by staying in registers.
_STORED, _COMPUTED, _ACCUMULATED = range(3)


def sink_views(body: Expr) -> Expr:
    """Turn `f(view(x), y)` into `view(f(x, inverse_view(y)))` where a kernel computes `x`."""
    bound_for_reduction = _feeding_reductions(body)
    heat: dict[Expr, int] = {}

    def note(node: Expr) -> Expr:
        if isinstance(node, Call) and node.op.kind is Kind.ANCHOR:
            heat[node] = _ACCUMULATED
        elif _is_pointwise(node) and node.type.itemsize > 1:
            heat[node] = max(_COMPUTED, *(heat.get(arg, _STORED) for arg in node.args))
        return node

    def visit(node: Expr, args: list[Expr]) -> Expr:
        current = node.with_args(args)
        if not _is_pointwise(current) or not bound_for_reduction.isdisjoint(node.args):
            return note(current)
        assert isinstance(current, Call)
        passed: list[Call] = []
        while len(passed) < _LONGEST_CHAIN and (moved := _hoist(current, heat)):
            current, view = moved
            passed.append(view)
        result = note(current)
        for view in reversed(passed):
            result = view.with_args([result], current.name)
        return result

    return rebuild(body, visit)


def _is_pointwise(node: Expr) -> bool:
    return isinstance(node, Call) and isinstance(node.op, _POINTWISE)


def _is_bijection(node: Expr) -> bool:
    return isinstance(node, Call) and isinstance(node.op, ops.Reshape | ops.Transpose)


def _feeding_reductions(body: Expr) -> set[Expr]:
    """Views that elementwise work leads from into a reduction, whose kernel takes that work."""
    feeding: set[Expr] = set()
    for node in reversed(post_order(body)):
        reduces = isinstance(node, Call) and isinstance(node.op, ops.Reduce)
        if reduces or (node in feeding and _is_pointwise(node)):
            feeding.update(node.args)
    return set(filter(_is_bijection, feeding))


def _hoist(node: Call, heat: dict[Expr, int]) -> tuple[Call, Call] | None:
    """`node` ahead of one view of an operand, and that view."""

    def heat_behind(view: Expr) -> int:
        for _ in range(_LONGEST_CHAIN):
            view = view.args[0] if _is_bijection(view) else view
        return heat.get(view, _STORED)

    tables = int(isinstance(node.op, ops.Take))
    operands = node.args[tables:]
    views = [arg for arg in operands if _is_bijection(arg) and arg.shape == node.shape]
    view = max(views, key=heat_behind, default=None)
    if view is None or heat_behind(view) <= max(heat.get(arg, _STORED) for arg in operands):
        return None
    assert isinstance(view, Call)
    earlier = [undone for arg in operands if (undone := _undo(view, arg)) is not None]
    if len(earlier) < len(operands):
        return None
    return node.with_args([*node.args[:tables], *earlier]), view


def _undo(view: Call, operand: Expr) -> Expr | None:
    """`operand`, which broadcasts against `view`, made to broadcast against the view's source."""
    source = view.args[0]
    if (
        isinstance(operand, Call)
        and operand.op == view.op
        and operand.args[0].shape == source.shape
    ):
        return operand.args[0]
    if operand.type.rank == 0:
        return operand
    padded = (1,) * (view.type.rank - operand.type.rank) + operand.shape
    if isinstance(view.op, ops.Transpose):
        inverse = [view.op.axes.index(axis) for axis in range(view.type.rank)]
        return ops.transpose(ops.reshape(operand, padded), inverse)
    spread: list[Dim] = []
    shape: list[Dim] = []
    for before, after in matching_runs(source.shape, view.shape):
        whole, part = view.shape[after], padded[after]
        uniform = all(size == 1 for size in part)
        fixed = isinstance(operand, Constant) and isinstance(dims.product(whole), int)
        if not (uniform or part == whole or fixed):
            return None
        spread += part if uniform else whole
        shape += [1 if uniform else size for size in source.shape[before]]
    return ops.reshape(ops.broadcast_to(ops.reshape(operand, padded), spread), shape)


def matching_runs(before: Shape, after: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements on both sides of a reshape."""
    ends = {dims.product(after[:end]): end for end in range(len(after) + 1)}
    start = other_start = 0
    for end in range(1, len(before)):
        other_end = ends.get(dims.product(before[:end]), other_start)
        if other_start < other_end < len(after):
            yield slice(start, end), slice(other_start, other_end)
            start, other_start = end, other_end
    yield slice(start, None), slice(other_start, None)
