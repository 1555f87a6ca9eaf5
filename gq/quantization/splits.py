"""Rounding the slices of one tensor, such as a joint query, key and value, in its own kernel."""

from dataclasses import replace

import numpy as np

from gq import ops
from gq.ir import Call, Expr, Kind, calls, rebuild, rewrite
from gq.quantization.hoisting import (
    MOST_MOVES,
    absorb_constants,
    at_rank,
    before_view,
    hoist_encoding,
)
from gq.quantization.scaled import Encode, compact

# Rounding a whole tensor to take a slice of it pays while the slice is at least this share.
_SMALLEST_SHARE = 0.25


def round_before_splits(body: Expr) -> Expr:
    """Move roundings ahead of slices, where those of one tensor become a single rounding.

    On the way, a factor of NaN marks the elements that a rounding does not care about.
    """
    body = rewrite(body, _hoist_over_slice, hoist_encoding, absorb_constants)
    joint: dict[Expr, list[Encode]] = {}  # by operand
    places: dict[Expr, int] = {}
    for node in calls(body):
        if isinstance(node.op, Encode) and np.isnan(node.op.factor).any():
            places[node] = _join(joint.setdefault(node.args[0], []), node.op)
    made: dict[tuple[Expr, int], Expr] = {}

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if node not in places:
            return node.with_args(args)
        encode = joint[node.args[0]][places[node]]
        factor = compact(np.nan_to_num(encode.factor, nan=np.nanmin(encode.factor)))
        rounded = replace(encode, factor=factor, offset=compact(encode.offset))(*args)
        return made.setdefault((node.args[0], places[node]), rounded)

    return rebuild(body, visit)


def _hoist_over_slice(node: Call) -> Expr | None:
    match node:
        case Call(Encode() as encode, (Call(ops.Slice() as op, (source,)) as view,)):
            if encode.moves >= MOST_MOVES or not _is_large_part(view) or _is_joined(source):
                return None
            rank = node.type.rank
            factor, offset = (
                before_view(view, at_rank(a, rank)) for a in (encode.factor, encode.offset)
            )
            if factor is None or offset is None:
                return None
            factor = np.where(_taken(op, source), factor, np.nan)
            return view.with_args([encode.moved(factor, offset)(source)])
    return None


def _taken(op: ops.Slice, source: Expr) -> np.ndarray:
    """Where in `source` the slice may lie, as a mask that broadcasts."""
    mask = np.ones((), bool)
    for begin, size, step, whole in zip(op.begin, op.size, op.step, source.shape, strict=True):
        mask = mask[..., None]
        if (
            isinstance(begin, int)
            and isinstance(size, int)
            and isinstance(whole, int)
            and size < whole
        ):
            mask = mask & np.isin(np.arange(whole), begin + np.arange(size) * step)
    return mask


def _join(joint: list[Encode], encode: Encode) -> int:
    """Add `encode` to one of `joint` that it does not overlap, or else to the list; say where."""
    is_free = np.isnan(encode.factor)
    for place, other in enumerate(joint):
        is_alike = (other.dtype, other.low, other.high) == (encode.dtype, encode.low, encode.high)
        if is_alike and (is_free | np.isnan(other.factor)).all():
            factor = np.where(is_free, other.factor, encode.factor)
            joint[place] = other.moved(factor, np.where(is_free, other.offset, encode.offset))
            return place
    joint.append(encode)
    return len(joint) - 1


def _is_large_part(view: Call) -> bool:
    share = 1.0
    for size, whole in zip(view.shape, view.args[0].shape, strict=True):
        if size != whole:
            share *= size / whole if isinstance(size, int) and isinstance(whole, int) else 0
    return share >= _SMALLEST_SHARE


def _is_joined(x: Expr) -> bool:
    """True for a view of a concatenation, whose every part would be rounded for each slice."""
    for _ in range(MOST_MOVES):
        if not isinstance(x, Call) or x.op.kind is not Kind.VIEW:
            break
        x = x.args[0]
    return isinstance(x, Call) and x.op.kind is Kind.JOIN
