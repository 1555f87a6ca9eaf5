"""Weights in the order that the microkernel reads them."""

from dataclasses import dataclass

import numpy as np

from gq.backends.cpu.heap import Heap, address_of, ceil_div, round_up
from gq.backends.cpu.isa import FLOATS, Isa, Product

# 255 times a pair of weights fits int16 if their sum is no further from zero than this.
_SAFE_PAIR = 128
_SAMPLED_COLUMNS = 64


# For each vector of a panel, the steps that come again with the weights they had to leave out.
Repeats = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class PackedPanel:
    address: int
    nbytes: int
    vectors: int
    group: int
    column: int
    columns: int
    repeats: Repeats


@dataclass(frozen=True)
class PackedFilters:
    """A filter is a series of runs, each of which reads adjacent bytes in whole words."""

    product: Product
    panels: tuple[PackedPanel, ...]
    run_starts: tuple[tuple[int, int], ...]  # the row and column of each run's first tap
    run_words: int
    group_channels: int
    nbytes: int


def activation_shift(dtype: str, product: Product) -> int:
    """What staging adds to an activation to give it the dtype that the product takes."""
    shifts = {("int8", "uint8"): 128, ("uint8", "int8"): -128}
    return shifts.get((dtype, product.activations), 0)


def exact_product(isa: Isa, dtype: str) -> Product:
    """The fastest product that is exact whatever the weights are."""
    if dtype == "float32":
        return FLOATS
    byte = isa.byte_product
    return isa.short_product if byte is None or byte.saturates else byte


def panel_spans(isa: Isa, columns: int) -> list[tuple[int, int]]:
    """The first column and the number of columns of each panel."""
    width = isa.tile_vectors * isa.lanes
    return [(start, min(width, columns - start)) for start in range(0, columns, width)]


def pack_filters(
    heap: Heap, isa: Isa, dtype: str, filters: np.ndarray, groups: int, joins_taps: bool
) -> PackedFilters:
    """`filters` is OIHW. With `joins_taps`, a row of the window is one run, which suits a stem."""
    filters, groups = _merge_groups(filters, groups, isa.lanes)
    count, channels, height, width = filters.shape
    starts = [(y, x) for y in range(height) for x in range(1 if joins_taps else width)]
    runs = filters.transpose(0, 2, 3, 1).reshape(count, len(starts), -1)
    product = _best_product(isa, dtype, runs)
    words = _as_words(runs, product)
    shift, per_group = activation_shift(dtype, product), count // groups
    panels = []
    for group in range(groups):
        for start, columns in panel_spans(isa, per_group):
            column = group * per_group + start
            vectors = ceil_div(columns, isa.lanes)
            panel, repeats = _pack_panel(
                heap, product, words[column : column + columns], isa.lanes, shift
            )
            place = address_of(panel), panel.nbytes, vectors, group, column, columns
            panels.append(PackedPanel(*place, repeats))
    run_words, nbytes = words.shape[1] // len(starts), sum(panel.nbytes for panel in panels)
    return PackedFilters(product, tuple(panels), tuple(starts), run_words, channels, nbytes)


def _merge_groups(filters: np.ndarray, groups: int, lanes: int) -> tuple[np.ndarray, int]:
    """Join narrow groups, with zeros between them, until they fill a vector.

    Not for floats, where a zero weight would pass on a neighbour's NaN.
    """
    count, channels, *window = filters.shape
    per_group = count // groups
    merged = max(n for n in range(1, max(lanes // per_group, 1) + 1) if groups % n == 0)
    if merged == 1 or filters.dtype.kind == "f":
        return filters, groups
    blocks = np.zeros((groups // merged, merged, per_group, merged, channels, *window), np.int8)
    for member in range(merged):
        blocks[:, member, :, member] = filters.reshape(groups, per_group, channels, *window)[
            member::merged
        ]
    return blocks.reshape(count, merged * channels, *window), groups // merged


def _as_words(runs: np.ndarray, product: Product) -> np.ndarray:
    """By column and step, the elements of each word."""
    count, _, length = runs.shape
    if spare := round_up(length, product.depth) - length:
        runs = np.pad(runs, ((0, 0), (0, 0), (0, spare)))
    return np.ascontiguousarray(runs).reshape(count, -1, product.depth)


def _unsafe_pairs(words: np.ndarray) -> np.ndarray:
    pairs = words.view(np.int16)
    return np.abs((pairs >> 8) + ((pairs << 8) >> 8)) > _SAFE_PAIR


def _steps_to_repeat(unsafe: np.ndarray, lanes: int) -> Repeats:
    by_step = unsafe.view(np.uint16)[:, :, 0]
    starts = range(0, len(unsafe), lanes)
    return tuple(np.flatnonzero(by_step[start : start + lanes].any(axis=0)) for start in starts)


def _best_product(isa: Isa, dtype: str, runs: np.ndarray) -> Product:
    """A saturating product, unless so many steps must be repeated that it is the slower one."""
    exact, byte = exact_product(isa, dtype), isa.byte_product
    if exact is FLOATS or byte is None or not byte.saturates:
        return exact
    sample = _as_words(runs[:_SAMPLED_COLUMNS], byte)
    repeats = _steps_to_repeat(_unsafe_pairs(sample), isa.lanes)
    steps = sample.shape[1] + np.mean([len(steps) for steps in repeats])
    exact_steps = runs.shape[1] * ceil_div(runs.shape[2], exact.depth)
    # Bytes need no widening and half the memory, which is worth about a tenth.
    return byte if steps * byte.cost < 1.1 * exact_steps * exact.cost else exact


def _pack_panel(
    heap: Heap, product: Product, words: np.ndarray, lanes: int, shift: int
) -> tuple[np.ndarray, Repeats]:
    (columns, steps, _), width = words.shape, round_up(len(words), lanes)
    initial = words.sum(axis=(1, 2), dtype=np.int32) * np.int32(-shift) if shift else 0
    if columns < width:
        words = np.pad(words, ((0, width - columns), (0, 0), (0, 0)))
    words = words.astype(product.weights, copy=False)
    words, repeats, excess = _without_excess(words, lanes) if product.saturates else (words, (), [])
    panel = heap.zeros([(1 + steps) * width + sum(part.size for part in excess)], np.int32)
    panel[:columns] = initial
    main, rest = np.split(panel[width:], [steps * width])
    main.reshape(steps, width)[:] = words.view(np.int32)[:, :, 0].T
    if excess:
        np.concatenate(excess, axis=None, out=rest)
    return panel, repeats


def _without_excess(words: np.ndarray, lanes: int) -> tuple[np.ndarray, Repeats, list[np.ndarray]]:
    """The second weight of each unsafe pair moves to a repeat, where it is alone in its pair."""
    unsafe, pairs = _unsafe_pairs(words), words.view(np.uint16)
    moved, repeats = (pairs & 0xFF00) * unsafe, _steps_to_repeat(unsafe, lanes)
    by_vector = moved.view(np.int32).reshape(len(repeats), lanes, -1)
    excess = [part[:, steps].T for part, steps in zip(by_vector, repeats, strict=True)]
    return pairs ^ moved, repeats, excess


def pack_depthwise(heap: Heap, isa: Isa, dtype: str, filters: np.ndarray) -> int:
    """The address of weights as `kernels.depthwise` describes them."""
    product, run = exact_product(isa, dtype), isa.tile_vectors * isa.lanes
    channels, _, height, width = filters.shape
    taps = np.zeros(
        (round_up(channels, run), round_up(height, product.depth), width), product.weights
    )
    taps[:channels, :height] = filters[:, 0]
    by_word = taps.reshape(len(taps) // run, run, -1, product.depth, width).transpose(0, 2, 4, 1, 3)
    words = np.ascontiguousarray(by_word).view(np.int32).reshape(len(by_word), -1, run)
    initial = np.zeros((len(words), 1, run), np.int32)
    if shift := activation_shift(dtype, product):
        initial[:, 0] = taps.sum(axis=(1, 2), dtype=np.int32).reshape(-1, run) * -shift
    return heap.put(np.concatenate([initial, words], axis=1))
