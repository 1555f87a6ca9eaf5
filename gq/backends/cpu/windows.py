"""Planning depthwise convolutions and pools."""

import math

import numpy as np

from gq.backends.cpu import images
from gq.backends.cpu.elementwise import finisher
from gq.backends.cpu.heap import ceil_div, round_up
from gq.backends.cpu.jobs import HEADER, STRIP, STRIP_PITCH, Source, Task, Windows
from gq.backends.cpu.packing import exact_product, pack_depthwise
from gq.backends.cpu.site import Planned, Site
from gq.runtime.program import ConvStep, PoolStep, WindowStep

_CHUNK_PIXELS = 64
_LONGEST_ROW = 128
_LARGEST_SLIDING_WINDOW = 25
_SPARE_PIXELS = 4  # a depthwise tile may run past the end of a row


def is_depthwise(step: ConvStep) -> bool:
    return step.groups == step.image.shape[-1] == step.shape[-1] and step.groups > 1


def plan_depthwise(site: Site, step: ConvStep) -> Planned:
    dtype, isa = step.image.dtype, site.isa
    product = exact_product(isa, dtype)
    weights = site.weights.once(
        (step.weights, "depthwise", dtype),
        lambda: pack_depthwise(site.weights.heap, isa, dtype, step.filters),
    )
    source = images.source_of(site, step)
    source = source._replace(fill=images.fill_row(site, step.fill, dtype, source.channels, 1))
    run, (height, width) = isa.tile_vectors * isa.lanes, step.geometry.size
    if step.geometry.dilation == (1, 1) and height * width <= _LARGEST_SLIDING_WINDOW:
        last = ceil_div(source.channels % run or run, isa.lanes)
        window = product, dtype, (height, width), source.stride_x
        kernels = [
            site.kernel("depthwise.sliding", *window, vectors)
            for vectors in (isa.tile_vectors if source.channels > run else last, last)
        ]
        name, words = "depthwise", 0
    else:
        kernels = [site.kernel("depthwise.any_window", product, dtype)] * 2
        longest = min(source.output_width, _LONGEST_ROW) + _SPARE_PIXELS
        _, span = images.patch_size(source, 1, longest)
        name, words = "depthwise_staged", (ceil_div(height, product.depth) * span + 1) * STRIP_PITCH
    task, scratch = _plan(site, step, source, (*kernels, run, weights), STRIP_PITCH)
    return Planned(f"{name}_{product.name}", task, scratch + words)


def plan_pool(site: Site, step: PoolStep) -> Planned:
    dtype = np.dtype(step.image.dtype)
    widens = step.reducer == "sum" and dtype.itemsize < 4
    sums = np.dtype(np.int32) if widens else dtype
    run = min(STRIP, 4 * site.isa.vector_bytes // sums.itemsize)
    kernel = site.kernel("pools.pool", step.reducer, dtype.name, sums.name, run)
    source, pitch = images.source_of(site, step), STRIP * sums.itemsize
    return Planned("pool", *_plan(site, step, source, (kernel, kernel, run, 0), pitch))


def _plan(
    site: Site, step: WindowStep, source: Source, reduction: tuple[int, ...], pitch: int
) -> tuple[Task, int]:
    """The task and its scratch bytes. `reduction` is the fields of `Windows` up to the weights."""
    work = math.prod(step.geometry.size) + len(step.formula.instructions)
    wanted = site.items_for(math.prod(step.shape) * work / (3 * site.isa.lanes))
    # Channels are shared out only when there are too few rows.
    shares = ceil_div(wanted, source.images * source.output_height)
    shares = min(shares, ceil_div(source.channels, STRIP))
    share = round_up(ceil_div(source.channels, shares), STRIP)
    pixels = ceil_div(images.output_pixels(source), ceil_div(wanted, shares))
    if source.output_width > _LONGEST_ROW:
        pixels = min(pixels, _LONGEST_ROW)
    source = images.with_blocks(source, pixels, joins_images=True)
    chunk = max(_CHUNK_PIXELS // source.block_width, 1)
    words = (chunk * source.block_width + _SPARE_PIXELS) * pitch
    (size_y, size_x), (gap_y, gap_x) = step.geometry.size, step.geometry.dilation
    finish, operands = finisher(site, step)
    reduce, reduce_last, run, weights = reduction
    job = Windows(
        source=site.heap.records(source),
        reduce=reduce,
        reduce_last=reduce_last,
        run=run,
        weights=weights,
        size_y=size_y,
        size_x=size_x,
        gap_y=gap_y,
        gap_x=gap_x,
        share=share,
        chunk=chunk,
        finish=finish,
        operands=operands,
        pitch=pitch,
        words=words,
    )
    items = images.block_count(source) * ceil_div(source.channels, share)
    return site.task("drivers.windows", items, job), HEADER + words
