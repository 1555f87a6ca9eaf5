"""Resizing and sampling images."""

import dataclasses
import itertools
import math
from fractions import Fraction

import numpy as np

from gq import ops
from gq.formats.onnx.node import Node, constant, converts, padded, scalar, supported
from gq.ir import Dim, Expr, TensorType, dims
from gq.ops.base import normal_axis
from gq.ops.functions import clamp

_TRIAL_LENGTH = 8


@converts("Resize", "Upsample", note="not `tf_crop_and_resize`; integers only by `nearest`")
def resize(node: Node, x: Expr, *operands: Expr | None) -> Expr:
    is_old = node.op_type == "Upsample" or node.opset < 11
    scales, sizes = padded(operands, 2) if is_old else padded(operands, 3)[1:]
    axes = [normal_axis(axis, x.type.rank) for axis in node.get("axes", range(x.type.rank))]
    lengths = [x.shape[axis] for axis in axes]
    if sizes is not None and sizes.type.size != 0:
        targets = _by_sizes(node, lengths, node.sizes("sizes", sizes))
    else:
        factors = constant("scales", scales).tolist() if scales else node.get("scales")
        targets = [(_scaled(n, by), by) for n, by in zip(lengths, factors, strict=True)]
    steps = [
        _resize_op(node, x, axis, size, scale, is_old)
        for axis, (size, scale) in zip(axes, targets, strict=True)
        if size != x.shape[axis] or scale not in (0, 1)
    ]
    counts = {op.axis: count for op in steps if (count := _repeat_count(op, x.shape[op.axis]))}
    for op in steps:
        x = x if op.axis in counts else op(x)
    return ops.repeat(x, [counts.get(axis, 1) for axis in range(x.type.rank)])


def _by_sizes(node: Node, lengths: list[Dim], sizes: list[Dim]) -> list[tuple[Dim, float]]:
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return [(size, 0.0) for size in sizes]
    supported(TensorType(lengths + sizes).is_static, "keeping the aspect of a dynamic size")
    old, new = TensorType(lengths).concrete_shape, TensorType(sizes).concrete_shape
    scale = (min if policy == "not_larger" else max)(a / b for a, b in zip(new, old, strict=True))
    return [(int(length * scale + 0.5), scale) for length in old]


def _scaled(length: Dim, scale: float) -> Dim:
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    ratio = Fraction(scale).limit_denominator(100_000)
    return length * ratio.numerator // ratio.denominator


def _resize_op(node: Node, x: Expr, axis: int, size: Dim, scale: float, is_old: bool) -> ops.Resize:
    mode = node.get("mode", "nearest")
    transform = "asymmetric" if is_old else node.get("coordinate_transformation_mode", "half_pixel")
    supported(transform != "tf_crop_and_resize", transform)
    supported(mode == "nearest" or x.type.is_float, "interpolating integers")
    if mode == "nearest":
        old_rounding = "ceil" if scale < 1 else "floor"
        mode = old_rounding if is_old else node.get("nearest_mode", "round_prefer_floor")
    flags = (bool(node.get(name, 0)) for name in ("antialias", "exclude_outside"))
    return ops.Resize(axis, size, mode, transform, scale, node.get("cubic_coeff_a", -0.75), *flags)


def _repeat_count(op: ops.Resize, length: Dim) -> int:
    """How often `op` repeats each element, or 0 if it does something else."""
    count = op.size // length if length != 0 else 0
    if not isinstance(count, int) or count * length != op.size or not count:
        return 0
    if not isinstance(length, int):
        if op.transform == "align_corners" or op.scale not in (0, count):
            return 0
        length = _TRIAL_LENGTH  # the other transforms treat every length alike
    return count * dataclasses.replace(op, size=count * length).repeats(length)


@converts("GridSample", note="not `cubic`")
def grid_sample(node: Node, x: Expr, grid: Expr) -> Expr:
    mode = node.get("mode", "linear")
    supported(mode in ("linear", "bilinear", "nearest") and x.type.is_float, f"{mode} sampling")
    batch, channels, *spatial = x.shape
    points = grid.shape[1:-1]
    taps = []
    for axis, length in enumerate(spatial):
        along = ops.window(grid.astype(x.dtype), -1, len(spatial) - 1 - axis, 1)
        taps.append(_grid_taps(node, ops.reshape(along, (batch, 1, *points)), length))
    planes = ops.reshape(ops.Arange(batch * channels)(), (batch, channels) + (1,) * len(points))
    terms = []
    for corner in itertools.product(*taps):
        index = planes
        for (position, _), length in zip(corner, spatial, strict=True):
            index = index * ops.size_value(length, "int32") + position
        terms.append(math.prod((weight for _, weight in corner), start=ops.Take()(x, index)))
    return sum(terms[1:], terms[0])


def _grid_taps(node: Node, normalised: Expr, length: Dim) -> list[tuple[Expr, Expr]]:
    """The int32 positions that each point reads along one axis, with their weights."""
    margin = 0 if node.get("align_corners", 0) else 0.5
    last = ops.size_value(dims.maximum(length - 1, 0), normalised.dtype)
    span = last + 2 * margin
    offset = (normalised + 1) * span * 0.5
    padding = node.get("padding_mode", "zeros")
    if padding == "reflection":
        offset = span - abs(ops.FloorMod()(offset, ops.Maximum()(span * 2, 1)) - span)
    centre = offset - margin if padding == "zeros" else clamp(offset - margin, 0, last)
    sources: list[tuple[Expr, Expr]]
    if node.get("mode", "linear") == "nearest":
        sources = [(ops.RoundEven()(centre), scalar(1, centre))]
    else:
        below = ops.Floor()(centre)
        sources = [(below, 1 - (centre - below)), (below + 1, centre - below)]
    return [
        (clamp(at, 0, last).astype("int32"), ops.Where()((at >= 0) & (at <= last), weight, 0))
        for at, weight in sources
    ]
