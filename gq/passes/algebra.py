"""Algebraic simplification. Only `merge_constants` and `drop_added_zero` can change a bit."""

import dataclasses
from collections.abc import Callable, Hashable

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Kind, TupleGetItem, find_users, post_order, rebuild
from gq.ir.traversal import Rule
from gq.ops.base import limits


def merge_views(node: Call) -> Expr | None:
    match node:
        case Call(ops.Reshape() | ops.BroadcastTo(), (x,)) if x.shape == node.shape:
            return x
        case Call(ops.Reshape(shape), (Call(ops.Reshape(), (x,)),)):
            return ops.reshape(x, shape)
        case Call(ops.LayoutTransform(middle, target), (Call(ops.LayoutTransform() as op, (x,)),)):
            if op.dst_layout == middle:
                return ops.relayout(x, op.src_layout, target)
    outer = _permutation(node)
    if outer is None:
        return None
    inner = _permutation(node.args[0])
    if inner is not None:
        return ops.transpose(node.args[0].args[0], [inner[axis] for axis in outer])
    return node.args[0] if outer == sorted(outer) else None


def merge_batch_reshapes(node: Call) -> Expr | None:
    """Exporters flatten the batch axes, swap the last two, and restore them. One swap does that."""
    match node:
        case Call(ops.Reshape(shape), (Call(ops.Transpose(axes), (Call(ops.Reshape(), (x,)),)),)):
            rank, inner = len(axes), node.args[0].args[0]
            swaps_last = axes == (*range(rank - 2), rank - 1, rank - 2)
            if swaps_last and shape[-2:] == inner.shape[-2:][::-1]:
                return ops.swap_last_axes(ops.reshape(x, shape[:-2] + inner.shape[-2:]))
    return None


def merge_casts(node: Call) -> Expr | None:
    match node:
        case Call(ops.Cast(dtype), (x,)) if x.dtype == dtype:
            return x
        case Call(ops.Cast(dtype), (Call(ops.Cast(middle), (x,)) as inner,)):
            # Integers wrap where floats saturate, so a cast between the two kinds must stay.
            if np.can_cast(x.dtype, middle) and x.type.is_float == inner.type.is_float:
                return x.astype(dtype)
    return None


def merge_clips(node: Call) -> Expr | None:
    match node:
        case Call(ops.Relu(), (Call(ops.Relu()) as inner,)):
            return inner
        case Call(ops.Clip(low, high), (x,)):
            lowest, highest = _known_range(x)
            if low <= lowest and highest <= high:
                return x
            if isinstance(x, Call) and isinstance(x.op, ops.Clip) and x.type.is_integer:
                low, high = max(low, x.op.a_min), min(high, x.op.a_max)
                return ops.Clip(low, high)(*x.args) if low <= high else None
    return None


def narrow_saturation(node: Call) -> Expr | None:
    """A clip or relu after a quantizer becomes the quantizer's own bounds."""
    if not isinstance(node.op, ops.Clip | ops.Relu):
        return None
    match node.args[0]:
        case Call(ops.Quantize() | ops.Requantize() as inner, args):
            low, high = node.op.reference(np.array([inner.low, inner.high], inner.dtype)).tolist()
            if inner.low <= low <= high <= inner.high:
                return dataclasses.replace(inner, low=low, high=high)(*args)
    return None


def drop_identities(node: Call) -> Expr | None:
    match node:
        case Call(ops.Multiply() | ops.Divide(), (x, one)) if _is_all(one, 1, x, node):
            return x
        case Call(ops.LeftShift() | ops.RightShift(), (x, zero)) if _is_all(zero, 0, x, node):
            return x
    return None


def drop_added_zero(node: Call) -> Expr | None:
    """On floats this keeps a negative zero that the sum would have lost."""
    match node:
        case Call(ops.Add() | ops.Subtract(), (x, zero)) if _is_all(zero, 0, x, node):
            return x
    return None


def put_constant_last(node: Call) -> Expr | None:
    match node:
        case Call(ops.Add() | ops.Multiply() as op, (Constant() as constant, x)):
            return None if isinstance(x, Constant) else op(x, constant)
    return None


def fold_padding(node: Call) -> Expr | None:
    """A border of zeros before a convolution becomes the convolution's padding."""
    match node:
        case Call(ops.Conv() as conv, (Call(ops.Pad() as pad, (x, Constant(fill))), weight)):
            plain = "NC" + ops.layout.SPATIAL_AXES[len(conv.strides)]
            layout = conv.data_layout or plain
            if fill.any() or not layout.isupper():
                return None
            axes = [layout.index(letter) for letter in plain]
            if any(side[axis] for side in (pad.before, pad.after) for axis in axes[:2]):
                return None
            extra = [side[axis] for side in (pad.before, pad.after) for axis in axes[2:]]
            padding = tuple(a + b for a, b in zip(conv.padding, extra, strict=True))
            return dataclasses.replace(conv, padding=padding)(x, weight)
    return None


EXACT_RULES: tuple[Rule, ...] = (
    merge_views,
    merge_batch_reshapes,
    merge_casts,
    merge_clips,
    narrow_saturation,
    put_constant_last,
    drop_identities,
)


def merge_constants(body: Expr, may_follow: Callable[[Expr], bool] = lambda _: True) -> Expr:
    """`(x + a) + b` becomes `x + (a + b)`, and so for products, where `may_follow(x)`."""
    users = find_users(post_order(body))

    def visit(node: Expr, args: list[Expr]) -> Expr:
        current = node.with_args(args)
        outer = _with_constant(current)
        inner = outer and len(users[node.args[0]]) == 1 and _with_constant(args[0])
        if not outer or not inner or outer[0] != inner[0] or not may_follow(args[0].args[0]):
            return current
        (op, a), (_, b) = inner, outer
        if np.broadcast(a, b).size > max(a.size, b.size):
            return current
        with np.errstate(all="ignore"):
            merged = np.asarray(op.reference(a, b))
        if not np.isfinite(merged).all():
            return current
        return op(args[0].args[0], Constant(merged)).named(node.name or args[0].name)

    return rebuild(body, visit)


def merge_common_subexpressions(body: Expr, skip: Callable[[Expr], bool] | None = None) -> Expr:
    """Equal calls on the same operands become one. Scalar constants are compared by value."""
    first: dict[Hashable, Expr] = {}

    def visit(node: Expr, args: list[Expr]) -> Expr:
        node = node.with_args(args)
        if isinstance(node, TupleGetItem):
            return first.setdefault((node.index, *args), node)
        # A host operator may draw random numbers.
        if not isinstance(node, Call) or (node.op.kind is Kind.OPAQUE and args):
            return node
        if skip and skip(node):
            return node
        return first.setdefault((node.op, *map(_identity, args)), node)

    return rebuild(body, visit)


def _identity(node: Expr) -> object:
    if isinstance(node, Constant) and node.data.size == 1:
        return type(node), node.type, node.data.tobytes()
    return node


def _with_constant(node: Expr) -> tuple[ops.Primitive, np.ndarray] | None:
    match node:
        case Call(ops.Add() | ops.Multiply() as op, (_, Constant(data))):
            return op, data
        case Call(ops.Subtract(), (_, Constant(data))):
            return ops.Add(), np.negative(data)
    return None


def _permutation(node: Expr) -> list[int] | None:
    match node:
        case Call(ops.Transpose(axes)):
            return list(axes)
        case Call(ops.LayoutTransform(source, target)) if (source + target).isupper():
            return [source.index(letter) for letter in target]
    return None


def _known_range(x: Expr) -> tuple[float, float]:
    match x:
        case Call(ops.Clip(low, high)) if low <= high:
            return low, high
        case Call(ops.Cast(dtype), (narrow,)) if np.can_cast(narrow.dtype, dtype):
            return limits(narrow.dtype)
    return limits(x.dtype)


def _is_all(operand: Expr, value: int, x: Expr, result: Expr) -> bool:
    fits = isinstance(operand, Constant) and x.shape == result.shape
    return fits and isinstance(operand, Constant) and bool((operand.data == value).all())
