"""Depthwise convolutions, of a few rows of pixels and one run of channels.

Vertical neighbours make a word, so that one inner step takes in several taps. For each run of
`tile_vectors` registers, weights are the initial sums, then the words of each band and column.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from gq.backends.cpu.isa import WORD, Isa, Product
from gq.backends.cpu.jobs import STRIP_PITCH, Source, Windows
from gq.backends.cpu.kernels.builder import (
    I8,
    I16,
    I32,
    Code,
    Int,
    Value,
    Variable,
    element,
    size_of,
    vector,
)
from gq.backends.cpu.kernels.intrinsics import vector_kernel
from gq.backends.cpu.kernels.products import convert_elements, step


def _unpack(code: Code, a: Value, b: Value, kind: Any) -> list[Value]:
    """x86's cheap interleave, which keeps within each 16 bytes: the low halves, then the high."""
    letters = "bw" if kind == I8 else "wd"
    return [code.x86(f"vpunpck{half}{letters}", a.type, a, b) for half in "lh"]


def _words(code: Code, product: Product, dtype: str, taps: list[Int], vectors: int) -> list[Value]:
    """For each channel a word of the pixels at `taps`; the rest of a short word is arbitrary."""
    lanes, kind = code.isa.lanes, element(dtype)
    if product.depth == 4 and code.isa.is_x86:
        order = np.arange(lanes).reshape(4, -1).T.ravel().tolist()
        rows = []
        for tap in taps:
            row = code.load(vector(I8, 4 * lanes), tap)
            row = code.view(convert_elements(code, row, dtype, product.activations), I32)
            rows.append(code.shuffle(row, row, order))
        rows += rows[-1:] * (4 - len(rows))
        upper, lower = (_unpack(code, rows[n], rows[n + 1], I8) for n in (0, 2))
        pairs = zip(upper, lower, strict=True)
        return [word for a, b in pairs for word in _unpack(code, a, b, I16)][:vectors]
    words = []
    for part in range(vectors):
        rows = [code.load(vector(kind, lanes), tap, part * lanes * size_of(kind)) for tap in taps]
        mixed = code.interleave(rows + rows[-1:] * (product.depth - len(rows)))
        words.append(code.view(convert_elements(code, mixed, dtype, product.activations), I32))
    return words


def any_window(isa: Isa, product: Product, dtype: str) -> Callable[..., None]:
    """The words of a row go through scratch, so the window's size need not be compiled in."""
    vectors, width, itemsize = isa.tile_vectors, isa.vector_bytes, size_of(element(dtype))
    register, run, pitch = vector(I32, isa.lanes), vectors * isa.lanes, vectors * width
    tile = 4

    def body(
        code: Code,
        address: Int,
        image: Int,
        top: Int,
        rows: Int,
        left: Int,
        columns: Int,
        channel: Int,
        sums: Int,
    ) -> None:
        job = code.record(Windows, address)
        source = code.record(Source, job.source)
        bands = (job.size_y + product.depth - 1) // product.depth
        span = (columns - 1) * source.stride_x + source.reach_x
        words = sums + job.words

        def stage(y: Int, first: Int) -> None:
            fill = source.fill + first * itemsize
            with code.loop(0, bands) as band, code.loop(0, span) as column:
                x = left * source.stride_x - source.pad_x + column
                taps = []
                for tap in range(product.depth):
                    line = y * source.stride_y - source.pad_y
                    line += (band * product.depth + tap) * job.gap_y
                    inside = code.ir.and_(line.within(source.height), x.within(source.width))
                    pixel = image + line * source.row_stride + x * source.pixel_stride
                    taps.append(code.select(inside, pixel + first * itemsize, fill))
                for n, word in enumerate(_words(code, product, dtype, taps, vectors)):
                    code.store(word, words + (band * span + column) * pitch, n * width)

        def sum_tile(weights: Int, column: Int, to: Int) -> None:
            initial = [code.load(register, weights, n * width) for n in range(vectors)]
            totals = [[Variable(code, value) for value in initial] for _ in range(tile)]
            with code.loop(0, bands) as band, code.loop(0, job.size_x) as tap:
                factors = weights + (band * job.size_x + tap + 1) * pitch
                first = words + (band * span + column * source.stride_x + tap * job.gap_x) * pitch
                for n in range(vectors):
                    b = code.load(register, factors, n * width)
                    for pixel, row in enumerate(totals):
                        a = code.load(register, first + source.stride_x * pixel * pitch, n * width)
                        row[n].set(step(code, product, row[n].get(), a, b))
            for pixel, row in enumerate(totals):
                for n, total in enumerate(row):
                    code.store(total.get(), to, pixel * STRIP_PITCH + n * width)

        weights = job.weights + channel // run * (bands * job.size_x + 1) * pitch
        with code.loop(0, rows) as row:
            stage(top + row, channel)
            with code.loop(0, columns, tile) as column:
                sum_tile(weights, column, sums + (row * columns + column) * STRIP_PITCH)

    return vector_kernel(isa, body)


def sliding(
    isa: Isa, product: Product, dtype: str, size: tuple[int, int], stride: int, vectors: int
) -> Callable[..., None]:
    """For a small window without gaps. Each column is read once, into all the sums that need it.

    It does `vectors` registers of channels.
    """
    register, width, itemsize = vector(I32, isa.lanes), isa.vector_bytes, size_of(element(dtype))
    (height, taps), depth = size, product.depth
    bands, pitch = -(-height // depth), isa.tile_vectors * width
    kept, in_flight = max(taps - stride, 0), -(-taps // stride)

    def body(
        code: Code,
        address: Int,
        image: Int,
        top: Int,
        rows: Int,
        left: Int,
        columns: Int,
        channel: Int,
        sums: Int,
    ) -> None:
        job = code.record(Windows, address)
        source = code.record(Source, job.source)
        weights = job.weights + channel // (pitch // WORD) * (bands * taps + 1) * pitch
        initial, *factors = (
            [code.load(register, weights, entry * pitch + n * width) for n in range(vectors)]
            for entry in range(1 + bands * taps)
        )
        fill, first = source.fill + channel * itemsize, left * source.stride_x - source.pad_x

        def column_words(lines: list[tuple[Int, Int]], x: Int) -> list[Value]:
            """Those of each band in turn."""
            offset = x * source.pixel_stride
            pixels = [code.select(x.within(limit), line + offset, fill) for line, limit in lines]
            groups = (pixels[start : start + depth] for start in range(0, height, depth))
            return [w for group in groups for w in _words(code, product, dtype, group, vectors)]

        def take_in(totals: list[list[Value]], offset: int, words: list[Value]) -> None:
            """Add the column at `offset` in the first pixel's window to each pixel that sees it."""
            for pixel, tap in zip(totals, range(offset, -1, -stride), strict=False):
                for band, n in itertools.product(range(bands), range(vectors)):
                    a, b = words[band * vectors + n], factors[band * taps + tap][n]
                    pixel[n] = step(code, product, pixel[n], a, b)

        with code.loop(0, rows) as row:
            lines = []
            for tap in range(height):
                y = (top + row) * source.stride_y - source.pad_y + tap
                limit = code.select(y.within(source.height), source.width, 0)
                lines.append((image + y * source.row_stride + channel * itemsize, limit))
            totals = [list(initial) for _ in range(in_flight)]
            for n in range(kept):
                take_in(totals, n, column_words(lines, first + n))
            held = [[Variable(code, total) for total in pixel] for pixel in totals[:-1]]
            with code.loop(0, columns) as column:
                totals = [[total.get() for total in pixel] for pixel in held] + [list(initial)]
                for n in range(kept, taps):
                    take_in(totals, n, column_words(lines, first + column * stride + n))
                for n, total in enumerate(totals[0]):
                    code.store(total, sums + (row * columns + column) * STRIP_PITCH, n * width)
                for variables, pixel in zip(held, totals[1:], strict=True):
                    for variable, total in zip(variables, pixel, strict=True):
                        variable.set(total)

    return vector_kernel(isa, body)
