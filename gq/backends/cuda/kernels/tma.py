"""The operands of a product as the sources of hopper_sources.cuh."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gq.backends.cuda.codegen.printer import c_type
from gq.backends.cuda.codegen.space import VECTOR_BYTES, vector_width
from gq.backends.cuda.codegen.text import ceil_div, divisor, ints, round_up, template
from gq.backends.cuda.driver import Argument, Buffer
from gq.backends.cuda.driver.tensor_map import TensorMap, Tiles, Windows
from gq.backends.cuda.kernels.product import packed_rows
from gq.backends.cuda.memory import Memory
from gq.runtime.program import ConvStep, Pair
from gq.runtime.views import View

_MOST_TAP_OFFSET = 255


@dataclass(frozen=True)
class Feed:
    """An operand of `rows` rows a batch, of which a tile takes `steps` loads of `loaded_rows`."""

    type: str
    rows: int
    loaded_rows: int
    steps: int
    argument: Callable[[Memory], Argument]
    taps: int = 1  # the products that one load serves
    unpadding: tuple[Argument, ...] = ()  # the members of `Unpadded`, if rows count padding


def matrix(view: View, tile_rows: int, depth: int) -> Feed | None:
    """A view of (outer batch, inner batch, row, depth), unless TMA cannot address it."""
    *_, rows, length = view.shape
    overlapping = rows > 1 and view.strides[2] < length
    if vector_width(view) < VECTOR_BYTES or min(view.strides) < 0 or overlapping:
        return None

    def argument(memory: Memory) -> Argument:
        return _tiled(_from_offset(memory, view), view, tile_rows, depth)

    kind = template("TiledSource", c_type(view.dtype), depth)
    return Feed(kind, rows, tile_rows, ceil_div(length, depth), argument)


def weights(step: ConvStep, groups: int, tile_columns: int, depth: int, run: int) -> Feed:
    """Filters with each tap padded to whole loads, and in the order that gives a thread runs."""
    taps, channels = math.prod(step.geometry.size), step.image.shape[-1] // groups
    columns, pitch = step.shape[-1] // groups, round_up(channels, depth)
    shape = (1, groups, round_up(columns, 4 * run), taps * pitch)

    def pack() -> np.ndarray:
        rows = packed_rows(step, groups)[:, : taps * channels]
        padded = np.zeros((groups, shape[2], taps, pitch), rows.dtype)
        padded[:, :columns, :, :channels] = rows.reshape(groups, columns, taps, channels)
        # `column_of` in tile.cuh: (lane, pair) becomes (pair, lane).
        return padded.reshape(-1, 4, run // 2, 2, taps * pitch).swapaxes(1, 2)

    def argument(memory: Memory) -> Argument:
        packed = memory.packed(step.weights, ("tma", step.groups, pitch, run), pack)
        return _tiled(packed, View.allocate("int8", shape), tile_columns, depth)

    kind = template("TiledSource", c_type(step.weights.dtype), depth)
    return Feed(kind, columns, tile_columns, shape[3] // depth, argument)


def windows(step: ConvStep, groups: int, tile_rows: int, depth: int) -> Feed | None:
    """A convolution's image, loaded once for each tap."""
    g = step.geometry
    argument = _gathered(step, groups, g.output, g.size[1], tile_rows, depth)
    if argument is None:
        return None
    steps = math.prod(g.size) * ceil_div(step.image.shape[-1] // groups, depth)
    kind = template("WindowSource", c_type(step.image.dtype), depth)
    return Feed(kind, math.prod(step.shape[:2]), tile_rows, steps, argument)


def patches(step: ConvStep, tile_rows: int, depth: int) -> Feed | None:
    """The image of a convolution with a stride of 1, loaded once for all taps."""
    g = step.geometry
    batch, *image, channels = step.image.shape
    reach = [(size - 1) * gap for size, gap in zip(g.size, g.dilation, strict=True)]
    # The padding before a row also serves as that after the last row, and likewise for images.
    height, width = (
        max(size + before, count + extra - before, count)
        for size, before, count, extra in zip(image, g.before, g.output, reach, strict=True)
    )
    pixels = round_up(tile_rows + reach[0] * width + reach[1], 8)
    argument = _gathered(step, 1, (height, width), 1, pixels, depth)
    if argument is None or g.strides != (1, 1) or batch * height * width >= 2**30:
        return None
    kind = template("PatchSource", c_type(step.image.dtype), depth, *g.size)
    unpadding = divisor(width), divisor(height), *ints(*reversed(g.output))
    steps, taps = ceil_div(channels, depth), math.prod(g.size)
    return Feed(kind, batch * height * width, pixels, steps, argument, taps, unpadding)


def _gathered(
    step: ConvStep, groups: int, counts: Pair, filter_width: int, pixels: int, depth: int
) -> Callable[[Memory], Argument] | None:
    """The members of a `WindowSource` with `counts` windows down and across each image."""
    image, g = step.image, step.geometry
    _, height, width, channels = image.shape
    lower = (-g.before[1], -g.before[0])
    upper = (
        lower[0] + (counts[1] - 1) * g.strides[1] + 1 - width,
        lower[1] + (counts[0] - 1) * g.strides[0] + 1 - height,
    )
    transfer = Windows(depth, pixels, lower, upper, (g.strides[1], g.strides[0]))
    strides = (channels, width * channels, height * width * channels)

    def tensor(buffer: Buffer) -> TensorMap:
        return TensorMap(buffer, image.shape[::-1], strides, depth, transfer)

    def argument(memory: Memory) -> Argument:
        slides = [
            (divisor(counts[axis]), *ints(g.strides[axis], g.before[axis], g.dilation[axis]))
            for axis in (1, 0)
        ]
        return tensor(_from_offset(memory, image)), *slides, *ints(filter_width, channels // groups)

    # TMA pads with zeros only.
    is_filled = step.fill is not None and step.fill.any()
    farthest = max((size - 1) * gap for size, gap in zip(g.size, g.dilation, strict=True))
    if is_filled or farthest > _MOST_TAP_OFFSET or channels // groups % VECTOR_BYTES:
        return None
    return None if tensor(Buffer(image.offset, image.size, None)).violation() else argument


def _tiled(memory: Buffer, view: View, tile_rows: int, depth: int) -> Argument:
    """The members of a `TiledSource`. An axis that broadcasts gets a size of 1."""
    shape, strides, span = [view.shape[3]], [], view.shape[3]
    for size, stride in zip(view.shape[2::-1], view.strides[2::-1], strict=True):
        shape.append(size if stride else 1)
        strides.append(stride or span)
        span = max(span, shape[-1] * strides[-1])
    tensor = TensorMap(memory, tuple(shape), tuple(strides), depth, Tiles((depth, tile_rows, 1, 1)))
    return tensor, divisor(view.shape[1]), *ints(shape[2] - 1, shape[3] - 1)


def _from_offset(memory: Memory, view: View) -> Buffer:
    whole = memory.buffer(view.buffer)
    assert whole is not None
    return whole.view(view.offset, whole.nbytes - view.offset)
