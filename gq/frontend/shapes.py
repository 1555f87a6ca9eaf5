"""Operators that move elements."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from gq import ops
from gq.frontend.building import Sizes, TupleWrapper, as_integers, builder
from gq.ir import Constant, Dim, Expr, Shape, TensorType, dims, require
from gq.ops.base import normal_axis
from gq.ops.copies import repeat_along

_COPY_ONE, _INFER, _COPY_REST, _MERGE_TWO, _SPLIT_ONE = 0, -1, -2, -3, -4


@builder
def reshape(
    data: Expr, newshape: Dim | Sequence[Dim | str] | Expr, allowzero: bool = False
) -> Expr:
    """`data` in another shape.

    In `newshape`, 0 copies a size, -1 is inferred, -2 copies all remaining sizes, -3 merges two,
    and -4 splits one into the two that follow.
    """
    if isinstance(newshape, Expr):
        newshape = _fixed(newshape, "the new shape")
    codes = map(dims.as_dim, newshape if isinstance(newshape, Iterable) else [newshape])
    shape = list(_decode(codes, data.shape, allowzero))
    require(shape.count(_INFER) <= 1, "only one size can be inferred")
    return ops.reshape(data, shape)


@builder
def reshape_like(
    data: Expr,
    shape_like: Expr,
    lhs_begin: int = 0,
    lhs_end: int | None = None,
    rhs_begin: int = 0,
    rhs_end: int | None = None,
) -> Expr:
    """`data`, with a run of its sizes (by default all) replaced by a run of `shape_like`'s."""
    shape = list(data.shape)
    shape[lhs_begin:lhs_end] = shape_like.shape[rhs_begin:rhs_end]
    return ops.reshape(data, shape)


@builder
def transpose(data: Expr, axes: Sequence[int] | None = None) -> Expr:
    """`data` with its axes in this order, or reversed."""
    return ops.transpose(data, range(data.type.rank)[::-1] if axes is None else axes)


@builder
def expand_dims(data: Expr, axis: int, num_newaxis: int = 1) -> Expr:
    axis = normal_axis(axis, data.type.rank + 1)
    return ops.reshape(data, data.shape[:axis] + (1,) * num_newaxis + data.shape[axis:])


@builder
def squeeze(data: Expr, axis: Sizes | None = None) -> Expr:
    """`data` without these axes, or without all those of size 1."""
    units = {index for index, size in enumerate(data.shape) if size == 1}
    chosen = units if axis is None else {normal_axis(a, data.type.rank) for a in as_integers(axis)}
    require(chosen <= units, "only an axis of size 1 can go")
    return ops.reshape(data, [size for i, size in enumerate(data.shape) if i not in chosen])


@builder
def broadcast_to(data: Expr, shape: Sequence[Dim | str]) -> Expr:
    return ops.broadcast_to(data, TensorType(shape).shape)


def broadcast_to_like(data: Expr, broadcast_type: Expr) -> Expr:
    return broadcast_to(data, broadcast_type.shape)


@builder
def concatenate(data: Iterable[Expr], axis: int) -> Expr:
    """The tensors of a list or a tuple, joined along `axis`."""
    return ops.concatenate(list(data), axis)


@builder
def stack(data: Iterable[Expr], axis: int) -> Expr:
    """The tensors of a list or a tuple, joined along a new axis."""
    return ops.concatenate([expand_dims(part, axis) for part in data], axis)


@builder
def split(data: Expr, indices_or_sections: Sizes, axis: int = 0) -> TupleWrapper:
    """So many equal parts, or the parts between these positions."""
    length = data.shape[normal_axis(axis, data.type.rank)]
    cuts: list[Dim] = list(as_integers(indices_or_sections))
    if np.ndim(indices_or_sections) == 0:
        (count,) = as_integers(indices_or_sections)
        require(count > 0 and dims.may_equal(length % count, 0), f"it has no {count} equal parts")
        cuts = [length // count * index for index in range(1, count)]
    edges = pairwise([0, *cuts, length])
    return TupleWrapper([ops.window(data, axis, begin, end - begin) for begin, end in edges])


@builder
def strided_slice(
    data: Expr,
    begin: Sequence[int | None] | Expr,
    end: Sequence[int | None] | Expr,
    strides: Sequence[int] | Expr | None = None,
    axes: Sequence[int] | None = None,
    slice_mode: str = "end",
) -> Expr:
    """`data[begin:end:strides]` along `axes`, which default to the first ones.

    With `slice_mode="size"`, `end` holds lengths, of which -1 takes all that is left.
    """
    require(slice_mode in ("end", "size"), f"there is no slice mode {slice_mode!r}")
    begins, ends, steps = (
        _fixed(x, "each bound") if isinstance(x, Expr) else list(() if x is None else x)
        for x in (begin, end, strides)
    )
    for index, axis in enumerate(
        range(max(map(len, (begins, ends, steps)))) if axes is None else axes
    ):
        start, stop, step = (
            None if index >= len(x) or x[index] is None else int(x[index] or 0)
            for x in (begins, ends, steps)
        )
        if slice_mode == "size":
            data = ops.slice_axis(data, axis, start, None)
            start, stop, step = 0, None if stop == -1 else stop, 1
        data = ops.slice_axis(data, axis, start, stop, 1 if step is None else step)
    return data


@builder
def slice_like(data: Expr, shape_like: Expr, axes: Sequence[int] | None = None) -> Expr:
    """The start of `data` along `axes`, as long as `shape_like` is there."""
    rank = data.type.rank
    for axis in range(min(rank, shape_like.type.rank)) if axes is None else axes:
        data = ops.window(data, axis, 0, shape_like.shape[normal_axis(axis, rank)])
    return data


@builder
def reverse(data: Expr, axis: int) -> Expr:
    return ops.slice_axis(data, axis, None, None, -1)


@builder
def repeat(data: Expr, repeats: int, axis: int) -> Expr:
    """Each element, `repeats` times in a row along `axis`."""
    return repeat_along(data, normal_axis(axis, data.type.rank), repeats)


@builder
def tile(data: Expr, reps: Sizes) -> Expr:
    """`np.tile`."""
    counts = as_integers(reps)
    rank = max(len(counts), data.type.rank)
    pairs = list(zip(_padded(counts, rank), _padded(data.shape, rank), strict=True))
    spaced = ops.reshape(data, [n for _, size in pairs for n in (1, size)])
    copies = ops.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return ops.reshape(copies, [count * size for count, size in pairs])


@builder
def take(
    data: Expr, indices: Expr, axis: int | None = None, batch_dims: int = 0, mode: str = "clip"
) -> Expr:
    """`np.take`. An index out of range is clipped, wrapped or, in mode "fast", refused."""
    require(batch_dims == 0, "batch_dims is not supported")
    require(mode in ("clip", "wrap", "fast"), f"there is no mode {mode!r}")
    if axis is None:
        data, axis = ops.reshape(data, [-1]), 0
    axis = normal_axis(axis, data.type.rank)
    require(indices.type.is_integer, "indices must be integers")
    indices = indices.astype("int32") if indices.type.itemsize < 4 else indices
    length = ops.size_value(data.shape[axis], indices.dtype)
    if mode == "clip":
        indices = ops.Maximum()(ops.Minimum()(indices, length - 1), 0)
    elif mode == "wrap":
        indices = ops.FloorMod()(indices, length)
    return ops.Gather(axis)(data, indices)


@builder
def layout_transform(data: Expr, src_layout: str, dst_layout: str) -> Expr:
    """`data` in another layout. In "NCHW16c", the channels lie in inner blocks of 16."""
    return ops.LayoutTransform(src_layout, dst_layout)(data)


def _decode(codes: Iterator[Dim], shape: Shape, allowzero: bool) -> Iterator[Dim]:
    sizes = iter(shape)

    def take_sizes(count: int) -> list[Dim]:
        taken = list(islice(sizes, count))
        require(len(taken) == count, "the new shape refers to an axis that is not there")
        return taken

    for code in codes:
        if code == _COPY_ONE and not allowzero:
            yield from take_sizes(1)
        elif code == _COPY_REST:
            yield from sizes
        elif code == _MERGE_TWO:
            yield dims.product(take_sizes(2))
        elif code == _SPLIT_ONE:
            (whole,), parts = take_sizes(1), list(islice(codes, 2))
            require(len(parts) == 2 and parts != [_INFER] * 2, "-4 needs two sizes after it")
            yield from (whole // -dims.product(parts) if n == _INFER else n for n in parts)
        else:
            next(sizes, None)
            yield code


def _fixed(vector: Expr, what: str) -> list[int]:
    require(isinstance(vector, Constant), f"{what} must be constant")
    assert isinstance(vector, Constant)
    return list(as_integers(vector.data))


def _padded(sizes: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(sizes)) + sizes
