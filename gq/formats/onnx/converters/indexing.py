"""Gathers and scatters. Each becomes one index into a flattened tensor."""

from collections.abc import Sequence

import numpy as np

from gq import ops
from gq.formats.onnx.converters.movement import with_new_axes
from gq.formats.onnx.node import Node, constant, converts, supported
from gq.ir import Constant, Dim, Expr, Shape, dims, require
from gq.ops.base import normal_axis


@converts("Gather")
def gather(node: Node, x: Expr, indices: Expr) -> Expr:
    axis = node.axis(x, 0)
    view = _as_slice(x, axis, indices.data) if isinstance(indices, Constant) else None
    if view is None:
        return ops.Gather(axis)(x, indices)
    return ops.reshape(view, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _as_slice(x: Expr, axis: int, indices: np.ndarray) -> Expr | None:
    """Evenly spaced indices need no gather."""
    flat = indices.ravel().astype(np.int64)
    steps = set(np.diff(flat).tolist()) or {1}
    if not flat.size or len(steps) > 1 or 0 in steps or flat.min() < 0 <= flat.max():
        return None
    first = int(flat[0])
    return ops.window(x, axis, first + x.shape[axis] if first < 0 else first, flat.size, *steps)


@converts("GatherElements")
def gather_elements(node: Node, x: Expr, indices: Expr) -> Expr:
    return ops.Gather(0)(ops.reshape(x, (-1,)), _element_positions(node, x, indices))


@converts("GatherND")
def gather_nd(node: Node, x: Expr, indices: Expr) -> Expr:
    rows, positions = _row_positions(x, indices, node.get("batch_dims", 0))
    return ops.Gather(0)(rows, positions)


_SCATTER = "not `mean`; on the host if the indices depend on the data or there is a reduction"


@converts("ScatterElements", "Scatter", note=_SCATTER)
def scatter_elements(node: Node, x: Expr, indices: Expr, updates: Expr) -> Expr:
    positions = _element_positions(node, x, indices)
    return ops.reshape(_scatter(node, ops.reshape(x, (-1,)), positions, updates), x.shape)


@converts("ScatterND", note=_SCATTER)
def scatter_nd(node: Node, x: Expr, indices: Expr, updates: Expr) -> Expr:
    return ops.reshape(_scatter(node, *_row_positions(x, indices, 0), updates), x.shape)


def _scatter(node: Node, rows: Expr, positions: Expr, updates: Expr) -> Expr:
    positions = node.folder.fold(ops.reshape(positions, (positions.type.size,)))
    updates = ops.reshape(updates, positions.shape + rows.shape[1:])
    reducer = {"add": "sum", "mul": "prod"}.get(name := node.get("reduction", "none"), name)
    supported(reducer != "mean", "scattering a mean")
    if reducer != "none" or isinstance(rows, Constant) or positions.shape == (0,):
        return ops.Scatter(reducer)(rows, positions, updates)
    # Only the rows' numbers are scattered, which constant indices do once and for all.
    old, new = rows.shape[0], positions.shape[0]
    numbers = ops.Arange(new)() + ops.size_value(old, "int32")
    sources = ops.Scatter("none")(ops.Arange(old)(), positions, numbers)
    return ops.Gather(0)(ops.concatenate([rows, updates], 0), sources)


@converts("OneHot")
def one_hot(node: Node, indices: Expr, depth: Expr, values: Expr) -> Expr:
    (count,), rank = node.sizes("depth", depth), indices.type.rank + 1
    axis = normal_axis(node.get("axis", -1), rank)
    chosen = with_new_axes(_from_the_start(indices.astype("int64"), count), [axis])
    off, on = (ops.reshape(ops.window(values, 0, index, 1), ()) for index in (0, 1))
    return ops.Where()(ops.Equal()(chosen, _counter(count, axis, rank)), on, off)


@converts("Compress", note="with a constant condition")
def compress(node: Node, x: Expr, condition: Expr) -> Expr:
    kept = Constant(np.flatnonzero(constant("condition", condition)))
    return gather(node, ops.reshape(x, (-1,)) if node.get("axis", None) is None else x, kept)


@converts("NonZero", note="of a constant")
def nonzero(node: Node, x: Expr) -> Expr:
    return Constant(np.array(np.nonzero(np.atleast_1d(constant("input", x))), np.int64))


def _element_positions(node: Node, x: Expr, indices: Expr) -> Expr:
    axis, rank = node.axis(x, 0), x.type.rank
    require(indices.type.rank == rank, "the indices must have the data's rank")
    coordinates = [_counter(size, index, rank) for index, size in enumerate(indices.shape)]
    coordinates[axis] = _checked(indices, x.shape[axis])
    return _flat_positions(coordinates, x.shape)


def _row_positions(x: Expr, indices: Expr, batch_axes: int) -> tuple[Expr, Expr]:
    """`x` with its indexed axes merged, and the place of each index tuple along that axis."""
    *shape, depth = indices.shape
    indexed = x.shape[: batch_axes + dims.resolve(depth, {})]
    coordinates = [_counter(size, axis, len(shape)) for axis, size in enumerate(shape[:batch_axes])]
    for index, size in enumerate(indexed[batch_axes:]):
        coordinates.append(_checked(ops.reshape(ops.window(indices, -1, index, 1), shape), size))
    rows = ops.reshape(x, (dims.product(indexed), *x.shape[len(indexed) :]))
    return rows, _flat_positions(coordinates, indexed)


def _flat_positions(coordinates: Sequence[Expr], shape: Shape) -> Expr:
    total = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape[1:], strict=True):
        total = total * ops.size_value(size, "int64") + coordinate
    return total


def _counter(size: Dim, axis: int, rank: int) -> Expr:
    return ops.along_axis(ops.Arange(size, "int64")(), axis, rank)


def _from_the_start(indices: Expr, size: Dim) -> Expr:
    return ops.Where()(indices < 0, indices + ops.size_value(size, "int64"), indices)


def _checked(indices: Expr, size: Dim) -> Expr:
    """Indices from the start of their axis, through a gather that refuses those out of range."""
    return ops.Gather(0)(ops.Arange(size, "int64")(), indices)
