"""Growing a tensor with copies of its own elements, as views wherever that is possible."""

from collections.abc import Sequence

from gq.ir import Dim, Expr, require
from gq.ops.elementary import FloorMod
from gq.ops.movement import Arange, Gather, broadcast_to, concatenate, reshape, size_value, window
from gq.ops.scalar import Maximum, Minimum


def repeat(x: Expr, counts: Sequence[Dim]) -> Expr:
    """Each element, as many times in a row along each axis as `counts` says."""
    pairs = list(zip(x.shape, counts, strict=True))
    spaced = reshape(
        x, [n for size, count in pairs for n in ((size, 1) if count != 1 else (size,))]
    )
    full = [n for size, count in pairs for n in ((size, count) if count != 1 else (size,))]
    return reshape(broadcast_to(spaced, full), [size * count for size, count in pairs])


def repeat_along(x: Expr, axis: int, count: Dim) -> Expr:
    return repeat(x, [count if index == axis else 1 for index in range(x.type.rank)])


def pad_from_itself(x: Expr, before: Sequence[Dim], after: Sequence[Dim], mode: str) -> Expr:
    """`np.pad` in its "edge", "reflect" or "wrap" mode."""
    require(mode in ("edge", "reflect", "wrap"), f"there is no padding mode {mode!r}")
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        if low != 0 or high != 0:
            x = _pad_axis(x, axis, low, high, mode)
    return x


def _pad_axis(x: Expr, axis: int, low: Dim, high: Dim, mode: str) -> Expr:
    length = x.shape[axis]
    if mode == "edge":
        first = repeat_along(window(x, axis, 0, 1), axis, low)
        last = repeat_along(window(x, axis, length - 1, 1), axis, high)
    elif any(isinstance(spare, int) and spare < 1 for spare in (length - low, length - high)):
        return Gather(axis)(x, _folded_positions(length, low, high, mode))
    elif mode == "reflect":
        first, last = window(x, axis, low, low, -1), window(x, axis, length - 2, high, -1)
    else:
        first, last = window(x, axis, length - low, low), window(x, axis, 0, high)
    return concatenate([part for part in (first, x, last) if part.shape[axis] != 0], axis)


def _folded_positions(length: Dim, low: Dim, high: Dim, mode: str) -> Expr:
    """Where each element comes from, when the border is wider than the tensor."""
    positions = Arange(low + length + high)() - size_value(low, "int32")
    if mode == "wrap":
        return FloorMod()(positions, size_value(length, "int32"))
    period = Maximum()(size_value(2 * length - 2, "int32"), 1)
    phase = FloorMod()(positions, period)
    return Minimum()(phase, period - phase)
