"""Kernels that reduce a window within each channel: depthwise convolutions and pools.

Each leaves the sums of a few rows of pixels and up to `STRIP` channels at the start of scratch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gq.backends.cpu.isa import Isa, Product
from gq.backends.cpu.jobs import HEADER, STRIP, STRIP_PITCH, Source, Windows
from gq.backends.cpu.kernels import primitives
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
from gq.ops.reduction import COMBINERS, identity


def pool(isa: Isa, reducer: str, dtype: str, sums: str) -> Callable[..., None]:
    kind = element(dtype)
    lanes = min(STRIP, 4 * isa.vector_bytes // size_of(element(sums)))

    def body(
        code: Code,
        address: Int,
        image: Int,
        top: Int,
        rows: Int,
        left: Int,
        columns: Int,
        channel: Int,
        scratch: Int,
    ) -> None:
        job = code.record(Windows, address)
        source = code.record(Source, job.source)

        def reduce(start: Int, y: Int, x: Int) -> Value:
            total = Variable(code, primitives.constant(code, identity(reducer, sums), lanes))
            y, x = y * source.stride_y - source.pad_y, x * source.stride_x - source.pad_x
            bottom = code.min(y + source.reach_y, source.height)
            right = code.min(x + source.reach_x, source.width)
            with code.loop(y, bottom, job.gap_y) as line, code.when(line >= 0):  # noqa: SIM117
                with code.loop(x, right, job.gap_x) as column, code.when(column >= 0):
                    offset = line * source.row_stride + column * source.pixel_stride
                    tap = code.load(vector(kind, lanes), start, offset)
                    pair = [total.get(), primitives.cast(code, tap, dtype, sums)]
                    total.set(primitives.apply(code, COMBINERS[reducer], sums, pair))
            return total.get()

        with code.loop(0, code.min(source.channels - channel, STRIP), lanes) as part:
            start = image + (channel + part) * size_of(kind)
            to = scratch + HEADER + part * size_of(element(sums))
            with code.loop(0, rows) as row, code.loop(0, columns) as column:
                total = reduce(start, top + row, left + column)
                code.store(total, to, (row * columns + column) * job.pitch)

    return vector_kernel(isa, body)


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


def depthwise(isa: Isa, product: Product, dtype: str) -> Callable[..., None]:
    """For any window. Vertical neighbours make a word, so that one step takes in several taps.

    Weights are, for each run of `tile_vectors` registers, the initial sums and then the words of
    each band of `product.depth` rows and each column.
    """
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
        scratch: Int,
    ) -> None:
        job = code.record(Windows, address)
        source = code.record(Source, job.source)
        bands = (job.size_y + product.depth - 1) // product.depth
        span = (columns - 1) * source.stride_x + source.reach_x
        words = scratch + job.words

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
                    for pixel, sums in enumerate(totals):
                        a = code.load(register, first + source.stride_x * pixel * pitch, n * width)
                        sums[n].set(step(code, product, sums[n].get(), a, b))
            for pixel, sums in enumerate(totals):
                for n, total in enumerate(sums):
                    code.store(total.get(), to, pixel * STRIP_PITCH + n * width)

        with code.loop(0, code.min(source.channels - channel, STRIP), run) as part:
            weights = job.weights + (channel + part) // run * (bands * job.size_x + 1) * pitch
            with code.loop(0, rows) as row:
                stage(top + row, channel + part)
                with code.loop(0, columns, tile) as column:
                    to = scratch + HEADER + (row * columns + column) * STRIP_PITCH + part * 4
                    sum_tile(weights, column, to)

    return vector_kernel(isa, body)
