"""Planning 3x3 convolutions by Winograd's method, where that is provably exact and faster."""

import itertools
import math

import numpy as np

from gq.backends.cpu import images
from gq.backends.cpu.elementwise import finisher
from gq.backends.cpu.heap import LINE, Heap, address_of, ceil_div, round_up
from gq.backends.cpu.isa import WORD, Isa
from gq.backends.cpu.jobs import CHUNK_STEPS, HEADER, PANEL_VECTORS, POINTS, TILE, Source, Winograd
from gq.backends.cpu.site import Planned, Site
from gq.runtime.program import ConvStep

EXACT_BELOW = 2**25
_FILTER_TRANSFORM = ((1, 0, 0), (1, 1, 1), (1, -1, 1), (1, 2, 4), (1, -2, 4), (0, 0, 1))

_INPUT_BYTES = 480 << 10  # of transformed inputs in a block
_MOST_TILES = 56
_STRIP = 32  # columns
_LEAST_TILES = 16  # with fewer, transforming the filters takes much of the time

# In multiplies of a vector, as measured.
_FILTER_COST = 120  # a register of filters
_INPUT_COST = 200  # a register of a tile's inputs
_OUTPUT_COST = 200  # a register of a tile's outputs
_PAIRED_SHARE = 0.78


def largest_sum(filters: np.ndarray, dtype: str) -> int:
    """The magnitude that no sum can pass, whatever the image."""
    flat = filters.reshape(len(filters), -1)
    total = flat.sum(axis=1, dtype=np.int64)
    magnitude = np.abs(flat).view(np.uint8).sum(axis=1, dtype=np.int64)
    if dtype == "int8":
        return 128 * int(magnitude.max())
    return 255 * int((magnitude + np.abs(total)).max()) // 2


def suits_winograd(site: Site, step: ConvStep) -> bool:
    g, dtype = step.geometry, step.image.dtype
    if (g.size, g.strides, g.dilation, step.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    if dtype == "float32" or _cost(site, step) > 0.95 * _direct_cost(site.isa, step):
        return False
    key = step.weights, "largest sum", dtype
    return site.weights.once(key, lambda: largest_sum(step.filters, dtype)) < EXACT_BELOW


def _direct_cost(isa: Isa, step: ConvStep) -> float:
    product = isa.byte_product or isa.short_product
    count, pixels, columns = step.shape
    steps = 3 * ceil_div(3 * step.image.shape[-1], product.depth)
    return count * pixels * ceil_div(columns, isa.lanes) * steps * product.cost


def _cost(site: Site, step: ConvStep) -> float:
    isa, source, channels = site.isa, _blocked(site, step), step.image.shape[-1]
    vectors = round_up(ceil_div(step.shape[-1], isa.lanes), PANEL_VECTORS)
    sizes = source.output_height, source.output_width
    tiles = source.images * math.prod(ceil_div(size, TILE) for size in sizes)
    block = _block_tiles(source)
    rows = tiles * round_up(block, _height(isa, block)) / block
    registers = ceil_div(channels, 2) * vectors
    products = registers * rows * POINTS**2 * isa.short_product.cost
    products *= _PAIRED_SHARE if _is_paired(isa, step) else 1
    transforms = tiles * (ceil_div(channels, 2 * isa.lanes) * _INPUT_COST + vectors * _OUTPUT_COST)
    return products + transforms + registers * images.block_count(source) * _FILTER_COST


def _block_tiles(source: Source) -> int:
    count, height, width = images.block_shape(source)
    return count * ceil_div(height, TILE) * ceil_div(width, TILE)


def _heights(isa: Isa) -> tuple[int, ...]:
    return (8, 7, 4) if isa.tile_vectors > PANEL_VECTORS else (6, 5, 4)


def _height(isa: Isa, tiles: int) -> int:
    """The register tile that wastes least; each one also pays for about half a row of loads."""
    return min(_heights(isa), key=lambda height: ceil_div(tiles, height) * (height + 0.5))


def _blocked(site: Site, step: ConvStep) -> Source:
    source = images.source_of(site, step)
    down, across = ceil_div(source.output_height, TILE), ceil_div(source.output_width, TILE)
    total = source.images * down * across
    most = min(_INPUT_BYTES // (POINTS**2 * 2 * source.channels), _MOST_TILES)
    if total >= 2 * _LEAST_TILES * site.threads:
        most = ceil_div(total, round_up(ceil_div(total, max(most, _LEAST_TILES)), site.threads))
    return images.with_blocks(source, max(most, _LEAST_TILES) * TILE**2, True, (TILE, TILE))


def _pack(heap: Heap, isa: Isa, filters: np.ndarray) -> np.ndarray:
    """As [panel][step][register][tap][lane][channel of the pair], with an even number of steps."""
    count, channels = filters.shape[:2]
    padding = -count % (PANEL_VECTORS * isa.lanes), -channels % 4
    if any(padding):
        filters = np.pad(filters, [(0, n) for n in (*padding, 0, 0)])
    taps = filters.view(np.uint8).reshape(-1, PANEL_VECTORS, isa.lanes, filters.shape[1] // 2, 2, 9)
    pairs = (taps[..., 1, :].astype(np.uint16) << 8 | taps[..., 0, :]).transpose(0, 3, 1, 4, 2)
    packed = heap.zeros(pairs.shape, np.uint16)
    packed[...] = pairs
    return packed


def _is_paired(isa: Isa, step: ConvStep) -> bool:
    """Pairing steps trades a multiply for two adds. The sums fit int16: 17340 + 6272 at most."""
    return isa.has_spare_adders and step.image.shape[-1] % (2 * CHUNK_STEPS) == 0


def _filter_excess(isa: Isa, filters: np.ndarray) -> np.ndarray:
    """It is bilinear in the taps, so no filter has to be transformed."""
    width, chunks = PANEL_VECTORS * isa.lanes, filters.shape[1] // (2 * CHUNK_STEPS)
    filters = np.pad(filters, [(0, -len(filters) % width), (0, 0), (0, 0), (0, 0)])
    paired = filters.reshape(-1, width, chunks, 2, CHUNK_STEPS, 9)[:, : isa.lanes]
    early, late = np.moveaxis(paired, 3, 0).reshape(2, len(paired), isa.lanes, -1, 9).astype(float)
    transform = np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM)
    excess = ((transform @ (early.mT @ late)) * transform).sum(axis=-1)
    return (-excess.mT).astype(np.int64).astype(np.int32)


def _pairing(site: Site, step: ConvStep) -> tuple[int, int]:
    if not _is_paired(site.isa, step):
        return 0, 0
    excess = site.weights.once(
        (step.weights, "winograd excess"),
        lambda: site.weights.heap.put(_filter_excess(site.isa, step.filters)),
    )
    return excess, site.kernel("winograd.input_excess")


def _scratch_layout(isa: Isa, tiles: int, steps: int, width: int) -> tuple[dict[str, int], int]:
    """The fields of `Winograd` that describe scratch, and its size."""
    # An odd number of lines keeps the 36 positions out of each other's cache sets.
    layout = {
        "input_pitch": tiles * round_up(steps, CHUNK_STEPS) * WORD | LINE,
        "product_pitch": tiles * _STRIP * WORD | LINE,
    }
    sizes = {
        "inputs": POINTS**2 * layout["input_pitch"],
        "filters": POINTS * CHUNK_STEPS * PANEL_VECTORS * isa.vector_bytes,
        "products": POINTS**2 * layout["product_pitch"],
        "sums": (TILE * width + TILE) * _STRIP * WORD,
        "excess": POINTS**2 * tiles * WORD,
    }
    *starts, end = itertools.accumulate(sizes.values(), initial=HEADER)
    return layout | dict(zip(sizes, starts, strict=True)), end


def plan_winograd(site: Site, step: ConvStep) -> Planned:
    isa, dtype, columns = site.isa, step.image.dtype, step.shape[-1]
    packed = site.weights.once(
        (step.weights, "winograd"), lambda: _pack(site.weights.heap, isa, step.filters)
    )
    source = _blocked(site, step)
    source = source._replace(fill=images.fill_row(site, step.fill, dtype, source.channels, 1))
    blocks, height = images.block_count(source), _height(isa, _block_tiles(source))
    tiles, steps = round_up(_block_tiles(source), height), packed.shape[1]
    layout, scratch = _scratch_layout(isa, tiles, steps, source.block_width)
    # Loading every height now means that no other batch size compiles one.
    multipliers = {
        n: site.kernel("winograd.multiply", n, _is_paired(isa, step)) for n in _heights(isa)
    }
    shares = min(ceil_div(site.items_for(_cost(site, step) / 2), blocks), ceil_div(columns, _STRIP))
    filter_excess, input_excess = _pairing(site, step)
    finish, operands = finisher(site, step)
    job = Winograd(
        source=site.heap.records(source),
        weights=address_of(packed),
        panel_bytes=packed.strides[0],
        steps=steps,
        columns=columns,
        lanes=isa.lanes,
        strip=_STRIP,
        shares=shares,
        filter_excess=filter_excess,
        input_excess=input_excess,
        transform_input=site.kernel("winograd.transform_input", dtype),
        multiply=multipliers[height],
        transform_output=site.kernel("winograd.transform_output"),
        finish=finish,
        operands=operands,
        tiles=tiles,
        **layout,
    )
    task = site.task("winograd.driver", blocks * shares, job)
    return Planned(f"winograd_{isa.short_product.name}", task, scratch)
