"""Moving a rounding toward the kernel that computes its operand, so that no float is stored."""

import numpy as np

from gq import ops
from gq.ir import Call, Constant, Expr, Kind, dims
from gq.passes.views import matching_runs
from gq.quantization.noise import LARGEST_VALUE
from gq.quantization.scaled import Encode, Sum

MOST_MOVES = 32


def hoist_encoding(node: Call) -> Expr | None:
    """`encode(f(x))` as `f(encode(x))`, where `f` only moves or picks elements."""
    encode, source = node.op, node.args[0] if node.args else None
    if not isinstance(encode, Encode) or not isinstance(source, Call):
        return None
    if encode.moves >= MOST_MOVES:
        return None
    rank = node.type.rank
    factor, offset = (at_rank(a, rank) for a in np.broadcast_arrays(encode.factor, encode.offset))
    match source.op:
        case ops.Pool("max", layout="") if factor.min() > 0 and set(factor.shape[2:]) == {1}:
            return source.with_args([encode.moved(factor, offset)(source.args[0])])
        case ops.Concatenate(axis):
            return _into_parts(encode, source, axis, factor, offset)
        case ops.Pad():
            return encode.moved(factor, offset)(source.op.expand(*source.args))
        case op if op.kind is Kind.VIEW and not isinstance(op, ops.Slice):
            earlier_factor, earlier_offset = (before_view(source, a) for a in (factor, offset))
            if earlier_factor is not None and earlier_offset is not None:
                inner = encode.moved(earlier_factor, earlier_offset)
                return source.with_args([inner(source.args[0])])
    return None


def absorb_constants(node: Call) -> Expr | None:
    """Fold the constant factors and addends ahead of a rounding into it."""
    encode = node.op
    if not isinstance(encode, Encode) or encode.moves >= MOST_MOVES:
        return None
    match node.args[0]:
        case Call(ops.Add(), (x, Constant(addend))):
            scale = np.ones(())
        case Call(ops.Multiply(), (x, Constant(scale))):
            addend = np.zeros(())
        case source if (value := Sum.of(source)) and (term := value.only_term):
            x, scale, addend = term.values, term.scale, value.offset
        case _:
            return None
    factor = encode.factor * scale
    if (
        x.type != node.args[0].type
        or not factor.all()
        or not _is_moderate(factor, 1 / factor, addend)
    ):
        return None
    return encode.moved(factor, encode.offset + addend * encode.factor)(x)


def before_view(view: Call, values: np.ndarray) -> np.ndarray | None:
    """`values`, which have the rank of `view` and broadcast against it, laid out for its source."""
    source = view.args[0]
    match view.op:
        case ops.Transpose(axes):
            return values.transpose(np.argsort(axes))
        case ops.Reshape():
            return _before_reshape(view, values)
        case ops.Slice():
            return _before_slice(view, view.op, values)
        case ops.BroadcastTo():
            shape = values.shape[values.ndim - source.type.rank :]
            fits = all(size in (1, whole) for size, whole in zip(shape, source.shape, strict=True))
            return values.reshape(shape) if fits and np.prod(shape) == values.size else None
    return None


def _before_reshape(view: Call, values: np.ndarray) -> np.ndarray | None:
    source = view.args[0]
    spread: list[int] = []
    shape: list[int] = []
    for before, after in matching_runs(source.shape, view.shape):
        if set(values.shape[after]) <= {1}:
            spread += values.shape[after]
            shape += [1] * len(source.shape[before])
            continue
        if not isinstance(dims.product(view.shape[after]), int):
            return None
        spread += [dims.resolve(size, {}) for size in view.shape[after]]
        shape += [dims.resolve(size, {}) for size in source.shape[before]]
    return np.broadcast_to(values, spread).reshape(shape)


def _before_slice(view: Call, op: ops.Slice, values: np.ndarray) -> np.ndarray | None:
    for axis, whole in enumerate(view.args[0].shape):
        begin, size = op.begin[axis], values.shape[axis]
        if size > 1:
            if not isinstance(whole, int) or not isinstance(begin, int):
                return None
            nearest = np.clip((np.arange(whole) - begin) // op.step[axis], 0, size - 1)
            values = values.take(nearest, axis)
    return values


def _into_parts(
    encode: Encode, joined: Call, axis: int, factor: np.ndarray, offset: np.ndarray
) -> Expr | None:
    if factor.shape[axis] == 1:
        return joined.with_args([encode.moved(factor, offset)(part) for part in joined.args])
    ends = np.cumsum([dims.resolve(part.shape[axis], {}) for part in joined.args])[:-1]
    pieces = zip(
        joined.args, np.split(factor, ends, axis), np.split(offset, ends, axis), strict=True
    )
    return joined.with_args([encode.moved(f, o)(part) for part, f, o in pieces if f.size])


def _is_moderate(*arrays: np.ndarray) -> bool:
    """False for masks and the like, whose products could overflow float32."""
    return all(np.abs(array).max() < LARGEST_VALUE for array in arrays)


def at_rank(values: np.ndarray, rank: int) -> np.ndarray:
    return values.reshape((1,) * (rank - values.ndim) + values.shape)
