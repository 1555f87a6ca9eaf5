"""Constants, shapes, views, joins and padding."""

import itertools
import math

import numpy as np

from gq import ops
from gq.errors import UnsupportedError
from gq.formats.onnx.node import Node, constant, converts, scalar, supported
from gq.formats.onnx.reading import working_dtype
from gq.ir import Constant, Dim, Expr, Shape, Tuple, broadcast_shapes, dims, require
from gq.ops.base import normal_axis

_CONSTANT_KINDS = {
    "value": None,
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


@converts("Constant", note="not strings or sparse tensors")
def constant_node(node: Node) -> Expr:
    for name, dtype in _CONSTANT_KINDS.items():
        if (value := node.get(name, None)) is not None:
            return Constant(np.asarray(value, dtype))
    raise UnsupportedError("gq has no strings or sparse tensors")


@converts("ConstantOfShape")
def constant_of_shape(node: Node, shape: Expr) -> Expr:
    value = node.get("value", np.zeros(1, np.float32)).reshape(())
    return ops.broadcast_to(Constant(value), node.sizes("shape", shape))


@converts("Shape")
def shape_of(node: Node, x: Expr) -> Expr:
    return ops.Sizes(x.shape[node.get("start", 0) : node.get("end", None)])()


@converts("Size")
def size_of(node: Node, x: Expr) -> Expr:
    return ops.size_value(x.type.size, "int64")


@converts("Range")
def arange(node: Node, start: Expr, limit: Expr, delta: Expr) -> Expr:
    step = constant("delta", delta).item()
    count: Dim
    if isinstance(start, Constant) and isinstance(limit, Constant):
        count = math.ceil((limit.data.item() - start.data.item()) / step)
    elif start.type.is_float:
        (count,) = node.sizes("limit", ops.Ceil()((limit - start) / delta))
    else:
        (span,) = node.sizes("limit", limit - start if step > 0 else start - limit)
        count = (span + abs(step) - 1) // abs(step)
    steps: Expr = ops.Arange(dims.maximum(count, 0), start.dtype)()
    steps = steps if step == 1 else steps * ops.reshape(delta, ())
    is_from_zero = isinstance(start, Constant) and not start.data.any()
    return steps if is_from_zero else steps + ops.reshape(start, ())


@converts("EyeLike")
def eye_like(node: Node, x: Expr) -> Expr:
    dtype = working_dtype(node.get("dtype")) if node.get("dtype", 0) else x.dtype
    return ops.Equal()(diagonal_offsets(x.shape), node.get("k", 0)).astype(dtype)


@converts("Trilu")
def triangle(node: Node, x: Expr, k: Expr | None = None) -> Expr:
    offsets = diagonal_offsets(x.shape[-2:]).astype("int64")
    edge = ops.reshape(k, ()) if k else 0
    return ops.Where()(offsets >= edge if node.get("upper", 1) else offsets <= edge, x, 0)


def diagonal_offsets(shape: Shape) -> Expr:
    """Column less row, for each element of a matrix."""
    rows, columns = shape
    return ops.Arange(columns)() - ops.reshape(ops.Arange(rows)(), (rows, 1))


@converts("Reshape")
def reshape(node: Node, x: Expr, shape: Expr | None = None) -> Expr:
    sizes = node.sizes("shape", shape)
    if not node.get("allowzero", 0):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    require(sizes.count(-1) < 2, "only one size can be -1")
    return ops.reshape(x, sizes)


@converts("Flatten")
def flatten(node: Node, x: Expr) -> Expr:
    return as_matrix(x, node.get("axis", 1))


def as_matrix(x: Expr, axis: int) -> Expr:
    return ops.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@converts("Squeeze", note="without `axes`, a named dimension is kept")
def squeeze(node: Node, x: Expr, axes: Expr | None = None) -> Expr:
    chosen = node.ints("axes", axes, []) or [i for i, size in enumerate(x.shape) if size == 1]
    dropped = {normal_axis(axis, x.type.rank) for axis in chosen}
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def unsqueeze(node: Node, x: Expr, axes: Expr | None = None) -> Expr:
    return with_new_axes(x, node.ints("axes", axes))


def with_new_axes(x: Expr, axes: list[int]) -> Expr:
    shape = list(x.shape)
    for axis in sorted(normal_axis(axis, x.type.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return ops.reshape(x, shape)


@converts("Transpose")
def transpose(node: Node, x: Expr) -> Expr:
    return ops.transpose(x, node.get("perm", range(x.type.rank)[::-1]))


@converts("Expand")
def expand(node: Node, x: Expr, shape: Expr) -> Expr:
    return ops.broadcast_to(x, broadcast_shapes(x.shape, tuple(node.sizes("shape", shape))))


@converts("Tile")
def tile(node: Node, x: Expr, repeats: Expr) -> Expr:
    pairs = list(zip(node.sizes("repeats", repeats), x.shape, strict=True))
    spaced = ops.reshape(x, [n for _, size in pairs for n in (1, size)])
    repeated = ops.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return ops.reshape(repeated, [count * size for count, size in pairs])


@converts("Concat")
def concat(node: Node, *parts: Expr) -> Expr:
    axis = node.axis(parts[0])
    return ops.concatenate([part for part in parts if part.shape[axis] != 0] or parts[:1], axis)


@converts("Split")
def split(node: Node, x: Expr, lengths: Expr | None = None) -> list[Expr]:
    axis, count = node.axis(x, 0), len(node.proto.output)
    sizes = node.sizes("split", lengths, [])
    if not sizes:
        most = (x.shape[axis] + count - 1) // count
        sizes = [*[most] * (count - 1), x.shape[axis] - most * (count - 1)]
    return _pieces(x, axis, sizes)


def _pieces(x: Expr, axis: int, sizes: list[Dim]) -> list[Expr]:
    *starts, end = itertools.accumulate(sizes, initial=0)
    require(dims.may_equal(end, x.shape[axis]), f"{sizes} do not add up to {x.shape[axis]}")
    return [ops.window(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


@converts("Slice")
def strided_slice(
    node: Node,
    x: Expr,
    starts: Expr | None = None,
    ends: Expr | None = None,
    axes: Expr | None = None,
    steps: Expr | None = None,
) -> Expr:
    begins, stops = node.sizes("starts", starts), node.sizes("ends", ends)
    chosen = node.ints("axes", axes, range(len(begins)))
    strides = node.ints("steps", steps, [1] * len(begins))
    for axis, begin, stop, step in zip(chosen, begins, stops, strides, strict=True):
        x = ops.slice_axis(x, axis, begin, stop, step)
    return x


@converts("Pad")
def pad(
    node: Node,
    x: Expr,
    pads: Expr | None = None,
    value: Expr | None = None,
    axes: Expr | None = None,
) -> Expr:
    widths, rank = node.sizes("pads", pads), x.type.rank
    chosen = node.ints("axes", axes, range(rank))
    before: list[Dim] = [0] * rank
    after = before.copy()
    for axis, low, high in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        before[axis], after[axis] = low, high
    grow_before, grow_after = ([dims.maximum(n, 0) for n in side] for side in (before, after))
    mode = node.get("mode", "constant")
    if mode != "constant":
        return ops.pad_from_itself(_cropped(x, before, after), grow_before, grow_after, mode)
    has_value = value is not None and value.type.size == 1
    fill = ops.reshape(value, ()) if value and has_value else scalar(node.get("value", 0), x)
    return _cropped(ops.pad(x, grow_before, grow_after, fill), before, after)


def _cropped(x: Expr, before: list[Dim], after: list[Dim]) -> Expr:
    """A negative width crops."""
    for axis, widths in enumerate(zip(before, after, strict=True)):
        start, cut = (dims.maximum(width, 0) - width for width in widths)
        x = ops.window(x, axis, start, x.shape[axis] - start - cut)
    return x


@converts("DepthToSpace")
def depth_to_space(node: Node, x: Expr) -> Expr:
    block = node.get("blocksize")
    batch, channels, height, width = x.shape
    depth = channels // block**2
    if node.get("mode", "DCR") == "DCR":
        split, order = (block, block, depth), (0, 3, 4, 1, 5, 2)
    else:
        split, order = (depth, block, block), (0, 1, 4, 2, 5, 3)
    moved = ops.transpose(ops.reshape(x, (batch, *split, height, width)), order)
    return ops.reshape(moved, (batch, depth, height * block, width * block))


@converts("SpaceToDepth")
def space_to_depth(node: Node, x: Expr) -> Expr:
    block = node.get("blocksize")
    batch, channels, height, width = x.shape
    blocks = ops.reshape(x, (batch, channels, height // block, block, width // block, block))
    order = (0, 3, 5, 1, 2, 4) if node.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    shape = batch, channels * block**2, height // block, width // block
    return ops.reshape(ops.transpose(blocks, order), shape)


_INSIDE = "sequences have a fixed length and stay inside the model"


@converts("SequenceConstruct", "SequenceEmpty", note=_INSIDE)
def sequence(node: Node, *tensors: Expr) -> Expr:
    return Tuple(tensors)


@converts("SequenceInsert", note=_INSIDE)
def sequence_insert(node: Node, tensors: Expr, tensor: Expr, position: Expr | None = None) -> Expr:
    fields = list(tensors)
    fields.insert(node.ints("position", position, [len(fields)])[0], tensor)
    return Tuple(fields)


@converts("SequenceAt", note=_INSIDE)
def sequence_at(node: Node, tensors: Expr, position: Expr) -> Expr:
    return list(tensors)[node.ints("position", position)[0]]


@converts("SequenceLength", note=_INSIDE)
def sequence_length(node: Node, tensors: Expr) -> Expr:
    return ops.size_value(len(list(tensors)), "int64")


@converts("SplitToSequence", note=_INSIDE)
def split_to_sequence(node: Node, x: Expr, lengths: Expr | None = None) -> Expr:
    axis = node.axis(x, 0)
    if lengths and lengths.type.rank:
        return Tuple(_pieces(x, axis, node.sizes("split", lengths)))
    (step,), total = node.ints("split", lengths, [1]), x.shape[axis]
    supported(isinstance(total, int), "sequences whose length depends on the input")
    starts = range(0, dims.resolve(total, {}), step)
    pieces = [ops.slice_axis(x, axis, start, start + step) for start in starts]
    if lengths is None and not node.get("keepdims", 1):
        pieces = [ops.reshape(piece, x.shape[:axis] + x.shape[axis + 1 :]) for piece in pieces]
    return Tuple(pieces)


@converts("ConcatFromSequence", note=_INSIDE)
def concat_from_sequence(node: Node, tensors: Expr) -> Expr:
    new_axes = [node.get("axis")] if node.get("new_axis", 0) else []
    return concat(node, *(with_new_axes(tensor, new_axes) for tensor in tensors))
