"""Planning convolutions, dense layers and matrix products on the one microkernel."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gq.backends.cpu import images
from gq.backends.cpu.elementwise import finisher, finishing, rows_run_on
from gq.backends.cpu.heap import LINE, ceil_div, round_up
from gq.backends.cpu.isa import WORD, Product
from gq.backends.cpu.jobs import (
    HEADER,
    SLACK,
    STRIP,
    STRIP_PITCH,
    Gemm,
    Matrices,
    Panel,
    Source,
    Strip,
)
from gq.backends.cpu.packing import (
    PackedFilters,
    Repeats,
    activation_shift,
    exact_product,
    pack_filters,
    panel_spans,
)
from gq.backends.cpu.site import Planned, Site
from gq.errors import LimitError
from gq.runtime.program import ConvStep, MatmulStep, Step

_BLOCK_BYTES = 256 << 10  # of activations, which stay in the second-level cache for every panel
_SMALL_WEIGHTS = 256 << 10  # these stay there themselves, so blocks may be short
_SHORT_BLOCK = 192
_LEAST_ROWS = 12
_SHARED_WEIGHTS = 320 << 10  # up to here, every thread reads all the weights and keeps its pixels
_FUSED_STEPS, _FUSED_INSTRUCTIONS, _FUSED_SIDE = 64, 24, 14
_CHUNK_ROWS = 48  # their sums take a quarter of the first-level cache


def plan_conv(site: Site, step: ConvStep) -> Planned:
    dtype, joins_taps = step.image.dtype, step.groups == 1 and step.geometry.dilation[1] == 1
    packed = site.weights.once(
        (step.weights, "direct", dtype, step.groups, joins_taps),
        lambda: pack_filters(
            site.weights.heap, site.isa, dtype, step.filters, step.groups, joins_taps
        ),
    )
    product, joins_images = packed.product, rows_run_on(step)
    source = _flattened(images.source_of(site, step), joins_images)
    wanted = site.items_for(_cycles(site, step, product))
    pixels = _block_pixels(source, product, packed.nbytes, wanted)
    least_blocks = min(wanted, site.threads) // ceil_div(step.shape[-1], STRIP)
    if least_blocks > 1:  # too few columns to share out
        pixels = min(pixels, ceil_div(images.output_pixels(source), least_blocks))
    is_cut_across = pixels < source.output_width
    grain = 1, site.isa.tile_rows if is_cut_across else 1
    source = images.with_blocks(source, pixels, joins_images, grain)
    if images.is_padded(source) or dtype != product.activations:
        source = images.with_staging(site, source, dtype, product.activations, step.fill)
    panels = _filter_panels(site, step, packed, source)
    return _plan(site, step, product, source, panels, wanted)


def plan_matmul(site: Site, step: MatmulStep) -> Planned:
    a, b, isa = step.a, step.b, site.isa
    (outer, inner, rows, columns), depth = step.shape, a.shape[-1]
    product = exact_product(isa, a.dtype)
    outer_stride, inner_stride, row_stride = (n * a.buffer.itemsize for n in a.strides[:3])
    source = images.rows_as_source(site.address(a), outer * inner, rows, row_stride, depth)
    source = source._replace(
        inner_images=inner, outer_stride=outer_stride, image_stride=inner_stride
    )
    wanted = site.items_for(_cycles(site, step, product))
    # Each block packs its own panels, so blocks are long.
    source = images.with_blocks(source, _most_pixels(source, product), False, (isa.tile_rows, 1))
    if a.dtype != product.activations:
        source = images.with_staging(site, source, a.dtype, product.activations, None)
    steps = ceil_div(depth, product.depth)
    offsets = _offsets(site, np.arange(steps) * WORD)
    shifted, by_column = activation_shift(a.dtype, product) != 0, b.strides[2] != 1
    panels = []
    for column, count in panel_spans(isa, columns):
        vectors = ceil_div(count, isa.lanes)
        multiply = site.kernel("products.multiply", product, vectors)
        prepare = site.kernel("products.pack", product, vectors, shifted, by_column)
        place = column % STRIP * WORD * (steps + 1)
        nbytes = vectors * isa.vector_bytes * (steps + 1)
        panels.append(Panel(multiply, place, nbytes, steps, offsets, 0, 0, column, count, prepare))
    matrices = Matrices._make([site.address(b), *(n * b.buffer.itemsize for n in b.strides), depth])
    return _plan(site, step, product, source, panels, wanted, matrices)


def _cycles(site: Site, step: Step, product: Product) -> float:
    steps = step.macs / (site.isa.lanes * product.depth) * product.cost / 2
    return steps + math.prod(step.shape) * len(step.formula.instructions) / (2 * site.isa.lanes)


def _flattened(source: Source, joins_images: bool) -> Source:
    """A pointwise layer's pixels as one row, which can be cut anywhere."""
    window = source.reach_y, source.reach_x, source.stride_y, source.stride_x
    same_size = (source.height, source.width) == (source.output_height, source.output_width)
    if window != (1, 1, 1, 1) or not same_size or images.is_padded(source):
        return source
    count = 1 if joins_images else source.images
    width = images.output_pixels(source) // count
    return source._replace(images=count, height=1, width=width, output_height=1, output_width=width)


def _most_pixels(source: Source, product: Product) -> int:
    pixel_bytes = source.stride_y * source.stride_x * source.channels * WORD // product.depth
    return max(_BLOCK_BYTES // pixel_bytes, _CHUNK_ROWS)


def _block_pixels(source: Source, product: Product, weight_bytes: int, wanted: int) -> int:
    """Threads split whichever is larger, the pixels or the weights, and both read the other."""
    total, most = images.output_pixels(source), _most_pixels(source, product)
    if weight_bytes <= _SMALL_WEIGHTS:
        most = min(most, _SHORT_BLOCK)
    input_bytes = total * source.channels * WORD // product.depth
    if total < _LEAST_ROWS * wanted or weight_bytes > max(2 * input_bytes, _SHARED_WEIGHTS):
        return most
    return ceil_div(total, round_up(ceil_div(total, most), wanted))


def _offsets(site: Site, offsets: np.ndarray) -> int:
    if offsets.max() >= 2**31:
        raise LimitError("one window of a convolution spans 2 GiB or more: use a smaller image")
    return site.heap.put(offsets.astype(np.int32))


def _filter_panels(
    site: Site, step: ConvStep, packed: PackedFilters, source: Source
) -> list[Panel]:
    _, row_stride, pixel_stride = images.strides_read(source)
    taps = np.array(packed.run_starts) * step.geometry.dilation @ (row_stride, pixel_stride)
    offsets = np.add.outer(taps, np.arange(packed.run_words) * WORD).ravel()
    plain = _offsets(site, offsets)
    group_bytes = packed.group_channels * WORD // packed.product.depth
    widths = {panel.vectors for panel in packed.panels}
    kernels = {n: site.kernel("products.multiply", packed.product, n) for n in widths}
    return [
        Panel(
            multiply=kernels[panel.vectors],
            weights=panel.address,
            nbytes=panel.nbytes,
            steps=len(offsets),
            offsets=plain,
            repeats=_repeat_table(site, panel.repeats, offsets) if panel.repeats else 0,
            start=panel.group * group_bytes,
            column=panel.column,
            columns=panel.columns,
            prepare=0,
        )
        for panel in packed.panels
    ]


def _repeat_table(site: Site, repeats: Repeats, offsets: np.ndarray) -> int:
    ends = [0, *itertools.accumulate(map(len, repeats))]
    return site.heap.put(np.concatenate([ends, *(offsets[n] for n in repeats)]).astype(np.int32))


def _strips(site: Site, panels: Sequence[Panel]) -> list[Strip]:
    """A panel stores whole vectors; the next one in its strip overwrites what is too much."""
    strips: list[Strip] = []
    for number, panel in enumerate(panels):
        stored = round_up(panel.columns, site.isa.lanes)
        if strips and (last := strips[-1]).columns + stored <= STRIP:
            strips[-1] = last._replace(end_panel=number + 1, columns=last.columns + panel.columns)
        else:
            strips.append(Strip(number, number + 1, panel.column, panel.columns, 0))
    return strips


def _with_fusion(
    site: Site, step: Step, product: Product, strip: Strip, panels: Sequence[Panel]
) -> Strip:
    """A kernel for one formula and width pays where storing short sums is much of the work.

    The choice rests on nothing that a batch size or a sequence length changes.
    """
    is_image = isinstance(step, ConvStep) and step.geometry.output[0] >= _FUSED_SIDE
    is_short = panels[strip.first_panel].steps <= _FUSED_STEPS
    is_short &= len(step.formula.instructions) <= _FUSED_INSTRUCTIONS
    is_lone = strip.end_panel == strip.first_panel + 1
    if not (site.isa.has_masks and is_image and is_short and is_lone):
        return strip
    kernel = site.kernel("products.multiply_and_finish", product, strip.columns, finishing(step))
    return strip._replace(fused=kernel)


def _plan(
    site: Site,
    step: Step,
    product: Product,
    source: Source,
    panels: Sequence[Panel],
    wanted: int,
    matrices: Matrices | None = None,
) -> Planned:
    strips, blocks = _strips(site, panels), images.block_count(source)
    strips = [_with_fusion(site, step, product, strip, panels) for strip in strips]
    shares = min(ceil_div(wanted, blocks), len(strips))
    strides = np.multiply(images.strides_read(source), (1, source.stride_y, source.stride_x))
    row_offsets = strides @ np.indices(images.block_shape(source)).reshape(3, -1)
    chunk = round_up(_CHUNK_ROWS, site.isa.tile_rows)
    if len(row_offsets) < 1.5 * chunk:
        chunk = len(row_offsets)
    patch = HEADER + chunk * STRIP_PITCH
    packed = round_up(patch + source.block_images * source.patch_image + SLACK, LINE)
    finish, operands = finisher(site, step)
    job = Gemm(
        source=site.heap.records(source),
        row_offsets=_offsets(site, row_offsets),
        panels=site.heap.records(*panels),
        strips=site.heap.records(*strips),
        strip_count=len(strips),
        shares=shares,
        tile_rows=site.isa.tile_rows,
        chunk=chunk,
        finish=finish,
        operands=operands,
        matrices=site.heap.records(matrices) if matrices else 0,
        patch=patch,
        packed=packed,
        sums=HEADER,
    )
    scratch = packed + (STRIP_PITCH * (panels[0].steps + 1) if matrices else 0)
    name = f"{'matmul' if matrices else 'conv'}_{product.name}"
    return Planned(name, site.task("drivers.gemm", blocks * shares, job), scratch)
