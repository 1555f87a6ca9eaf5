"""Layers that move elements."""

from collections.abc import Sequence

import numpy as np

from gq import ops
from gq.frontend.building import as_integers, builder
from gq.ir import Constant, Expr, TensorType, dims, require
from gq.ops.copies import pad_from_itself, repeat_along


@builder
def batch_flatten(data: Expr) -> Expr:
    """`data` as `[batch, everything else]`."""
    require(data.type.rank > 0, "it needs a batch axis")
    return ops.BatchFlatten((data.shape[0], dims.product(data.shape[1:])))(data)


@builder
def pad(
    data: Expr,
    pad_width: Sequence[Sequence[int]],
    pad_value: float | Expr = 0,
    pad_mode: str = "constant",
) -> Expr:
    """`np.pad`, in mode "constant", "edge" or "reflect". A negative width crops."""
    widths = list(map(as_integers, pad_width))
    paired = len(widths) == data.type.rank and all(len(pair) == 2 for pair in widths)
    require(paired, "it needs a pair of widths for each axis")
    for axis, (low, high) in enumerate(widths):
        data = ops.slice_axis(data, axis, max(-low, 0), high if high < 0 else None)
    before, after = ([max(pair[side], 0) for pair in widths] for side in (0, 1))
    if pad_mode != "constant":
        return pad_from_itself(data, before, after, pad_mode)
    fill = pad_value.astype(data.dtype) if isinstance(pad_value, Expr) else pad_value
    return ops.pad(data, before, after, fill)


@builder
def upsampling(
    data: Expr,
    scale_h: float = 1,
    scale_w: float = 1,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Expr:
    """An image enlarged by "nearest_neighbor" or "bilinear" sampling."""
    require(method in ("nearest_neighbor", "bilinear"), f"there is no method {method!r}")
    require(sorted(layout) == sorted("NCHW") and data.type.rank == 4, "it takes a 4-D image")
    for axis, scale in ((layout.index("H"), scale_h), (layout.index("W"), scale_w)):
        if method == "nearest_neighbor" and scale == int(scale) and not align_corners:
            data = repeat_along(data, axis, int(scale))
            continue
        (length,) = TensorType([data.shape[axis]]).concrete_shape
        count = int(length * scale + 0.5)
        step = (length - 1) / max(count - 1, 1) if align_corners else length / count
        positions = np.arange(count) * step
        if method == "bilinear":
            data = _interpolate(data, axis, positions, length)
        else:
            data = _rows(data, axis, positions + (0.5 if align_corners else 1e-5), length)
    return data


def _rows(data: Expr, axis: int, positions: np.ndarray, length: int) -> Expr:
    return ops.Gather(axis)(data, Constant(np.minimum(positions, length - 1).astype(np.int32)))


def _interpolate(data: Expr, axis: int, positions: np.ndarray, length: int) -> Expr:
    require(data.type.is_float, "bilinear sampling takes floats")
    first, second = (_rows(data, axis, positions + offset, length) for offset in (0, 1))
    share = ops.along_axis(Constant((positions % 1).astype(data.dtype)), axis, 4)
    return first + (second - first) * share
