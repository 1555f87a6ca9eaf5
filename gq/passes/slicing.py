"""Computing only the rows that are read, as when a classifier takes one token of a sequence."""

from dataclasses import dataclass, replace

from gq import ops
from gq.ir import Call, Dim, Expr, dims, post_order, rebuild


@dataclass(frozen=True)
class _Part:
    axis: int
    begin: Dim
    size: Dim


def hoist_slices(body: Expr) -> Expr:
    """Move a slice ahead of every call that treats its axis row by row and has no other reader.

    No value changes. The graph must be expanded to primitives.
    """
    asked = _parts_asked(body)
    narrowed = {node for node, parts in asked.items() if any(parts) and not _is_source(node)}

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if node not in narrowed:
            return (
                args[0] if _is_source(node) and node.args[0] in narrowed else node.with_args(args)
            )
        assert isinstance(node, Call)
        parts = asked[node]
        args = [
            ops.window(new, part.axis, part.begin, part.size)
            if part and old not in narrowed
            else new
            for old, new, part in zip(node.args, args, parts, strict=True)
        ]
        if isinstance(node.op, ops.Reshape) and parts[0]:
            axis = _matching_axis(node.args[0], parts[0].axis, node)
            shape = tuple(parts[0].size if i == axis else n for i, n in enumerate(node.shape))
            return Call(ops.Reshape(shape), args, node.name)
        return node.with_args(args)

    return rebuild(body, visit) if narrowed else body


def _parts_asked(body: Expr) -> dict[Expr, list[_Part | None]]:
    """The part of each operand that each node needs; None is all of it."""
    wanted: dict[Expr, _Part | None] = {body: None}
    asked: dict[Expr, list[_Part | None]] = {}
    for node in reversed(post_order(body)):
        part = wanted[node]
        parts = _through(node, part) if part and isinstance(node, Call) else []
        asked[node] = parts or [_sliced_part(node)] * len(node.args)
        for arg, needed in zip(node.args, asked[node], strict=True):
            wanted[arg] = needed if wanted.get(arg, needed) == needed else None
    return asked


def _is_source(node: Expr) -> bool:
    return _sliced_part(node) is not None


def _sliced_part(node: Expr) -> _Part | None:
    """What `node` takes, if it is a plain slice along one axis."""
    match node:
        case Call(ops.Slice(begin, size, step), (x,)) if set(step) == {1}:
            cut = [axis for axis, whole in enumerate(x.shape) if size[axis] != whole]
            if len(cut) == 1:
                return _Part(cut[0], begin[cut[0]], size[cut[0]])
    return None


def _through(node: Call, part: _Part) -> list[_Part | None]:
    """The parts of its operands from which `node` can compute `part`, or nothing if it cannot."""
    op, axis, rank = node.op, part.axis, node.type.rank
    if isinstance(op, ops.Primitive):
        tables = int(isinstance(op, ops.Take))
        parts: list[_Part | None] = [None] * tables
        for arg in node.args[tables:]:
            own = axis - rank + arg.type.rank
            broadcasts = own < 0 or arg.shape[own] == 1
            if not broadcasts and arg.shape[own] != node.shape[axis]:
                return []  # another named size, which may turn out to be 1
            parts.append(None if broadcasts else replace(part, axis=own))
        return parts
    if isinstance(op, ops.Reduce) and axis not in op.axes:
        return [part]
    if isinstance(op, ops.Dense) and axis < rank - 1:
        return [part, None]
    if isinstance(op, ops.BatchMatmul) and axis == rank - 2:
        return [replace(part, axis=node.args[0].type.rank - 2), None]
    if isinstance(op, ops.Transpose):
        return [replace(part, axis=op.axes[axis])]
    if isinstance(op, ops.Reshape) and (own := _matching_axis(node, axis, node.args[0])) >= 0:
        return [replace(part, axis=own)]
    return []


def _matching_axis(node: Expr, axis: int, other: Expr) -> int:
    """The axis that `axis` of `node` is in its reshaped form `other`, or -1."""
    place = dims.product(node.shape[:axis]), node.shape[axis]
    places = [(dims.product(other.shape[:i]), size) for i, size in enumerate(other.shape)]
    return places.index(place) if place in places else -1
