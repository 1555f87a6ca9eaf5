"""Convolutions over at most four channels, with the conversion before and the pool after."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from gq.backends.cuda import cost
from gq.backends.cuda.candidate import Candidate, Kernel, bytes_moved
from gq.backends.cuda.codegen.epilogue import define_epilogue
from gq.backends.cuda.codegen.printer import c_type
from gq.backends.cuda.codegen.space import Space, reshaped
from gq.backends.cuda.codegen.text import ceil_div, divisor, ints, round_up, template
from gq.backends.cuda.driver import Argument, Device, Launch
from gq.backends.cuda.flow import Flow, has_side_channel, pixel_shape
from gq.backends.cuda.kernels.gemm import SHORT_FORMULA
from gq.backends.cuda.kernels.product import (
    geometry_argument,
    is_ungrouped,
    panel_pitch,
    weights_argument,
)
from gq.backends.cuda.memory import Memory
from gq.ir.types import BYTE_DTYPES
from gq.runtime.body import copy_formula
from gq.runtime.program import ConvStep, Geometry, MapStep, Pair, PoolStep, Step
from gq.runtime.views import Buffer

_THREADS = 128
_LARGEST_WINDOW, _LARGEST_STRIDE = 11, 4
_TILES = ((16, 16), (8, 16))
_POOLED_TILES = ((7, 8), (3, 8))  # under a 3x3 pool of stride 2, just short of 256 and 128 pixels


def candidates(step: Step, device: Device) -> Iterator[Candidate]:
    if _is_stem(step):
        yield from _tilings(None, step, None, frozenset(), device)


def fusions(last: Step, flow: Flow, device: Device) -> Iterator[Candidate]:
    pool = last if _is_small_max_pool(last) else None
    conv = flow.writer(pool.image) if pool else last
    if not _is_stem(conv) or (pool and not _pools_all_of(pool, conv)):
        return
    convert = flow.conversion(conv)
    steps = [step for step in (convert, conv, pool) if step]
    passed = [conv.image] * bool(convert) + ([pool.image] if pool else [])
    hidden = flow.hidden(steps, passed)
    if passed and len(hidden) == len(passed) and not has_side_channel(steps):
        yield from _tilings(convert, conv, pool, hidden, device)


def _is_stem(step: Step | None) -> TypeGuard[ConvStep]:
    if not is_ungrouped(step):
        return False
    g = step.geometry
    small = 1 < max(g.size) <= _LARGEST_WINDOW and max(g.strides) <= _LARGEST_STRIDE
    return small and g.dilation == (1, 1) and step.image.shape[-1] <= 4


def _is_small_max_pool(step: Step) -> TypeGuard[PoolStep]:
    if not isinstance(step, PoolStep) or step.reducer != "max":
        return False
    g = step.geometry
    return max(g.size) <= 3 and max(g.strides) <= 2 and g.dilation == (1, 1)


def _pools_all_of(pool: PoolStep, conv: ConvStep) -> bool:
    shape = (conv.shape[0], *conv.geometry.output, conv.shape[-1])
    return pool.image.shape == shape and pool.image.dtype in BYTE_DTYPES and len(conv.outputs) == 1


def _tilings(
    convert: MapStep | None,
    conv: ConvStep,
    pool: PoolStep | None,
    hidden: frozenset[Buffer],
    device: Device,
) -> Iterator[Candidate]:
    for tile in _POOLED_TILES if pool else _TILES:
        stem = _Stem(convert, conv, pool, hidden, tile, device)
        if stem.shared_bytes <= device.shared_bytes_per_block:
            seconds = cost.estimate(device, stem.work, bytes_moved(stem.steps, hidden))
            yield Candidate(stem.name, stem.steps, seconds, stem.build, hidden)


def _reach(tile: Pair, size: Pair, strides: Pair) -> Pair:
    tall, wide = ((n - 1) * s + k for n, s, k in zip(tile, strides, size, strict=True))
    return tall, wide


def _fixed_window(geometry: Geometry) -> str:
    return template("FixedWindow", *geometry.size, *geometry.strides)


@dataclass(frozen=True)
class _Stem:
    convert: MapStep | None
    conv: ConvStep
    pool: PoolStep | None
    hidden: frozenset[Buffer]
    tile: Pair
    device: Device

    @property
    def name(self) -> str:
        parts = ["convert"] * bool(self.convert) + ["stem"] + ["pool"] * bool(self.pool)
        return "{}_{}x{}".format("_".join(parts), *self.tile)

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for step in (self.convert, self.conv, self.pool) if step)

    @property
    def columns(self) -> int:
        """Of one block. Long formulas get fewer, to leave them registers."""
        most = 64 if cost.instruction_count(self.conv.formula) <= SHORT_FORMULA else 32
        return next((n for n in (16, 32) if self.conv.shape[-1] <= n), most)

    @property
    def window(self) -> Pair:
        """With each row padded to whole quads of taps."""
        height, width = self.conv.geometry.size
        return height, round_up(width, 4)

    @property
    def depth(self) -> int:
        return math.prod(self.window) * 4

    @property
    def conv_tile(self) -> Pair:
        pool = self.pool
        return _reach(self.tile, pool.geometry.size, pool.geometry.strides) if pool else self.tile

    @property
    def patch_pixels(self) -> int:
        return math.prod(_reach(self.conv_tile, self.window, self.conv.geometry.strides))

    @property
    def shared_bytes(self) -> int:
        results = math.prod(self.conv_tile) if self.pool else 0
        return (panel_pitch(self.depth) + results) * self.columns + self.patch_pixels * 4

    @property
    def tiles(self) -> tuple[int, ...]:
        """Images, and tiles down and across each."""
        return self.conv.shape[0], *map(
            ceil_div, (self.pool or self.conv).geometry.output, self.tile
        )

    @property
    def work(self) -> cost.Work:
        rows, depth = round_up(math.prod(self.conv_tile), 32), round_up(self.depth, 32)
        converting = 3 * cost.instruction_count(self.convert.formula) if self.convert else 0
        each = cost.instruction_count(self.conv.formula) + 2 + 3 * bool(self.pool)
        return cost.Work(
            blocks=math.prod(self.tiles) * ceil_div(self.conv.shape[-1], self.columns),
            threads=_THREADS,
            registers=168,
            shared_bytes=self.shared_bytes,
            macs=rows * self.columns * depth,
            instructions=self.patch_pixels * (25 + converting) + rows * self.columns * each,
            global_traffic=self.patch_pixels * 12 + math.prod(self.tile) * self.columns,
            shared_traffic=rows * depth * (1 + self.columns / 32),
            latency=2 * cost.MEMORY_LATENCY,
        )

    def build(self, memory: Memory) -> Launch:
        conv, pool, image = self.conv, self.pool, self.conv.image
        pixels = self._conversion()
        widest = max(view.buffer.itemsize for view in conv.outputs)
        space = Space.of(conv).with_run(max(min(16 // widest, self.columns // 4), 4))
        definitions = [
            define_epilogue("Convert", pixels, image.buffer),
            define_epilogue("Epilogue", space, pool.image.buffer if pool else None),
        ]
        pool_kind, pool_argument = self._pooling(memory, definitions)
        kind = template(
            "Stem",
            *(c_type(image.dtype), image.shape[-1], _fixed_window(conv.geometry), *self.tile),
            *(self.columns, panel_pitch(self.depth), "Convert", "Epilogue", pool_kind),
        )
        packed = memory.packed(conv.weights, "stem", self._pack)
        fill = b"" if conv.fill is None else conv.fill.tobytes()
        members = (
            *(pixels.argument(memory), weights_argument(packed, conv.shape[-1], self.depth)),
            *(space.argument(memory), pool_argument, geometry_argument(image, conv.geometry)),
            *(divisor(self.tiles[2]), divisor(self.tiles[1]), *ints(math.prod(self.tiles))),
            np.uint32(int.from_bytes(fill, "little")),
        )
        slots = self.device.multiprocessors * cost.resident_blocks(self.device, self.work)
        grid = min(math.prod(self.tiles), slots), ceil_div(conv.shape[-1], self.columns)
        kernel = Kernel(self.name, "stem.cuh", definitions, kind, _THREADS, resident=3)
        return kernel.launch(memory, grid, members, self.shared_bytes)

    def _conversion(self) -> Space:
        """The formula that makes each input pixel: a plain copy if there is no step for it."""
        image, shape = self.conv.image, pixel_shape(self.conv)
        if self.convert:
            return Space.of(self.convert, 1, lambda view: reshaped(view, shape)).with_run(4)
        pixels = (reshaped(image, shape),)
        return Space(copy_formula(image.dtype), pixels, (), pixels, batch_rank=1, run=4)

    def _pooling(self, memory: Memory, definitions: list[str]) -> tuple[str, Argument]:
        if not self.pool:
            return "NoPool", ints(0, 0)
        space, g = Space.of(self.pool).with_run(16), self.pool.geometry
        definitions.append(define_epilogue("Pooled", space))
        kind = template("MaxPool", c_type(self.pool.image.dtype), _fixed_window(g), "Pooled")
        return kind, (*ints(*g.before, *g.output), space.argument(memory))

    def _pack(self) -> np.ndarray:
        filters = self.conv.filters.transpose(0, 2, 3, 1)
        *_, width, channels = filters.shape
        return np.pad(filters, ((0, 0), (0, 0), (0, -width % 4), (0, 4 - channels)))
