"""Winograd's F(4x4, 3x3), exactly, in integers.

The filter transform is scaled to whole numbers, so both transformed operands fit int16. The output
transform then gives each sum times 9 and a power of two up to 64, modulo 2^32. Multiplying by the
inverse of 9 and shifting recovers every sum that is under 2^25.

Transformed filters would take eight times the memory, so they are made again for each block, a few
at a time, in the first-level cache.

Transformed inputs lie as [position][chunk][tile][step], and products as [position][tile][column].
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gq.backends.cpu.isa import WORD, Isa
from gq.backends.cpu.jobs import CHUNK_STEPS, PANEL_VECTORS, POINTS, TILE, Source, Winograd
from gq.backends.cpu.kernels.builder import I8, I16, I32, Code, Int, Value, Variable, vector
from gq.backends.cpu.kernels.drivers import fetch_rows, locate, source_at
from gq.backends.cpu.kernels.intrinsics import call, least, peek, poke, reader, vector_kernel
from gq.backends.cpu.kernels.products import step

_OUTPUT_SHIFTS = (3, 2, 1, 1)
_INVERSE_OF_9 = pow(9, -1, 2**32)
_CHUNK_BYTES = CHUNK_STEPS * WORD
_job_at = reader(Winograd)


class _Term:
    """A vector with the arithmetic that the transforms are written in."""

    def __init__(self, code: Code, value: Value) -> None:
        self._code, self.value = code, value

    def __add__(self, other: "_Term") -> "_Term":
        return _Term(self._code, self._code.ir.add(self.value, other.value))

    def __sub__(self, other: "_Term") -> "_Term":
        return _Term(self._code, self._code.ir.sub(self.value, other.value))

    def __rmul__(self, factor: int) -> "_Term":
        code = self._code
        return _Term(code, code.ir.mul(self.value, code.like(self.value, factor)))


def _input_points(d: Sequence[_Term]) -> list[_Term]:
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    near, far = d[4] - d[2], d[3] - d[1]
    first, last = 4 * (d[0] - d[2]) + near, (d[5] - d[3]) - 4 * far
    return [first, even + odd, even - odd, near + 2 * far, near - 2 * far, last]


def _filter_points(g: Sequence[_Term]) -> list[_Term]:
    ends, scaled_ends, middle = g[0] + g[2], g[0] + 4 * g[2], 2 * g[1]
    return [g[0], ends + g[1], ends - g[1], scaled_ends + middle, scaled_ends - middle, g[2]]


def _outputs(m: Sequence[_Term]) -> list[_Term]:
    """Four sums, times 24, 12, 6 and 6."""
    inner, inner_gap, outer, outer_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    first, last = 6 * m[0] - 4 * inner + outer, 6 * m[5] + 2 * outer_gap - inner_gap
    return [first, outer_gap - 2 * inner_gap, outer - inner, last]


def _both_ways(transform: Callable[..., list[_Term]], load: Callable[[int, int], _Term]) -> Any:
    """Yields the row, the column and the value of each result."""
    rows = [transform([load(y, x) for x in range(POINTS)]) for y in range(POINTS)]
    for x, column in enumerate(zip(*rows, strict=True)):
        for y, term in enumerate(transform(column)):
            yield y, x, term.value


def transform_input(isa: Isa, dtype: str) -> Callable[..., None]:
    """The tile whose first output is at `(y, x)`."""
    lanes = 2 * isa.lanes

    def body(code: Code, address: Int, image: Int, y: Int, x: Int, to: Int) -> None:
        job = code.record(Winograd, address)
        source = code.record(Source, job.source)
        top, left = y - source.pad_y, x - source.pad_x
        pixels = {}
        for row in range(POINTS):
            line = image + (top + row) * source.row_stride
            width = code.select((top + row).within(source.height), source.width, 0)
            for column in range(POINTS):
                pixel = line + (left + column) * source.pixel_stride
                pixels[row, column] = code.select((left + column).within(width), pixel, source.fill)
        with code.loop(0, source.channels, lanes) as channel:

            def load(row: int, column: int) -> _Term:
                values = code.load(vector(I8, lanes), pixels[row, column], channel)
                return _Term(code, code.widen(values, dtype, I16))

            chunk, within = 2 * channel // _CHUNK_BYTES, 2 * channel % _CHUNK_BYTES
            start = to + chunk * job.tiles * _CHUNK_BYTES + within
            for row, column, value in _both_ways(_input_points, load):
                code.store(value, start + row * POINTS * job.input_pitch, column * job.input_pitch)

    return vector_kernel(isa, body)


def _transform_filters(code: Code, row: int, weights: Int, steps: Int, to: Int) -> None:
    """One row of positions, as [step][position][register].

    Weights are, for each step and register, the 9 taps of its bytes.
    """
    width = code.isa.vector_bytes

    def tap(start: Int, y: int, x: int) -> _Term:
        values = code.load(vector(I8, width // 2), start, (3 * y + x) * width // 2)
        return _Term(code, code.widen(values, "int8", I16))

    with code.loop(0, steps) as index:
        for part in range(PANEL_VECTORS):
            start = weights + (index * PANEL_VECTORS + part) * (9 * width // 2)
            columns = [_filter_points([tap(start, y, x) for y in range(3)])[row] for x in range(3)]
            for n, term in enumerate(_filter_points(columns)):
                code.store(
                    term.value,
                    to + index * (POINTS * PANEL_VECTORS * width),
                    (n * PANEL_VECTORS + part) * width,
                )


class _RegisterTile:
    """The products of `height` tiles and one panel at one position."""

    def __init__(self, code: Code, height: int, initial: Callable[[int, int], Value]) -> None:
        self._code = code
        self.totals = [
            [Variable(code, initial(row, part)) for part in range(PANEL_VECTORS)]
            for row in range(height)
        ]

    def take_two_steps(self, inputs: Int, filters: Int, index: Int) -> None:
        for n in (2 * index, 2 * index + 1):
            b = self._filters(filters, n)
            for row, totals in enumerate(self.totals):
                a = self._input(inputs, row, n)
                for total, column in zip(totals, b, strict=True):
                    self._add(total, a, column)

    def take_paired_steps(self, inputs: Int, filters: Int, index: Int) -> None:
        """This step and the one half a chunk on, in three multiplies instead of four.

        For the first register, `(a0 + b1) (a1 + b0)` stands for `a0 b0 + a1 b1`. The `a0 a1` and
        `b0 b1` that it has too much are taken from the initial sums.
        """
        ir, steps = self._code.ir, (index, index + CHUNK_STEPS // 2)
        b0, b1 = (self._filters(filters, n) for n in steps)
        for row, (paired, plain) in enumerate(self.totals):
            a0, a1 = (self._input(inputs, row, n) for n in steps)
            pairs = ((a0, b1[0]), (a1, b0[0]))
            self._add(paired, *(ir.add(*(self._code.view(x, I16) for x in p)) for p in pairs))
            self._add(plain, a0, b0[1])
            self._add(plain, a1, b1[1])

    def _add(self, total: Variable, a: Value, b: Value) -> None:
        total.set(step(self._code, self._code.isa.short_product, total.get(), a, b))

    def _input(self, inputs: Int, row: int, index: Int) -> Value:
        word = self._code.load(I32, inputs + index * WORD, row * _CHUNK_BYTES)
        return self._code.splat(word, self._code.isa.lanes)

    def _filters(self, filters: Int, index: Int) -> list[Value]:
        isa = self._code.isa
        start = filters + index * (POINTS * PANEL_VECTORS * isa.vector_bytes)
        offsets = range(0, PANEL_VECTORS * isa.vector_bytes, isa.vector_bytes)
        return [self._code.load(vector(I32, isa.lanes), start, offset) for offset in offsets]


def multiply(isa: Isa, height: int, is_paired: bool) -> Callable[..., None]:
    """All 36 products of a block's tiles with one panel, `height` tiles at a time."""
    register, width = vector(I32, isa.lanes), isa.vector_bytes
    row_bytes = PANEL_VECTORS * width

    def body(
        code: Code, address: Int, weights: Int, excess: Int, tiles: Int, to: Int, scratch: Int
    ) -> None:
        job = code.record(Winograd, address)
        filters = scratch + job.filters
        # The next panel is fetched at an even pace over all this one's steps.
        upcoming = Variable(code, weights + job.panel_bytes)
        turns = job.steps // 2 * POINTS**2 * ((tiles + height - 1) // height)
        pace = job.panel_bytes // turns + 1

        def start_of(position: Int, top: Int, row: int, part: int) -> Value:
            if part or not is_paired:
                return register(None)
            own = code.load(
                I32, scratch + job.excess + (position * job.tiles + top) * WORD, row * WORD
            )
            return code.ir.sub(
                code.load(register, excess, position * width), code.splat(own, isa.lanes)
            )

        def run_tile(position: Int, top: Int, first: Int, steps: Int, columns: Int) -> None:
            inputs = scratch + job.inputs + position * job.input_pitch
            inputs += first * WORD * job.tiles + top * _CHUNK_BYTES
            sums = to + position * job.product_pitch + top * row_bytes
            tile = _RegisterTile(code, height, functools.partial(start_of, position, top))
            totals = list(enumerate(itertools.chain(*tile.totals)))
            with code.when(first > 0):
                for n, total in totals:
                    total.set(code.load(register, sums, n * width))
            with code.loop(0, steps // 2) as index:
                code.prefetch(upcoming.get())
                upcoming.set(upcoming.get() + pace)
                (tile.take_paired_steps if is_paired else tile.take_two_steps)(
                    inputs, columns, index
                )
            for n, total in totals:
                code.store(total.get(), sums, n * width)

        with code.loop(0, POINTS) as row, code.loop(0, job.steps, CHUNK_STEPS) as first:
            steps = code.min(job.steps - first, CHUNK_STEPS)
            for number in range(POINTS):
                with code.when((row - number).within(1)):
                    chunk = weights + first * (9 * row_bytes // 2)
                    _transform_filters(code, number, chunk, steps, filters)
            with code.loop(0, POINTS) as column, code.loop(0, tiles, height) as top:
                run_tile(row * POINTS + column, top, first, steps, filters + column * row_bytes)

    return vector_kernel(isa, body)


def input_excess(isa: Isa) -> Callable[..., None]:
    """For one tile and each position, the sum of the `a0 a1` of paired steps."""
    register, half = vector(I32, isa.lanes), _CHUNK_BYTES // 2

    def body(code: Code, address: Int, inputs: Int, to: Int) -> None:
        job = code.record(Winograd, address)
        with code.loop(0, POINTS) as row:
            totals = [Variable(code, register(None)) for _ in range(POINTS)]
            with code.loop(0, job.steps, CHUNK_STEPS) as first:
                chunk = inputs + row * POINTS * job.input_pitch + first * WORD * job.tiles
                for (column, total), part in itertools.product(
                    enumerate(totals), range(0, half, isa.vector_bytes)
                ):
                    start = chunk + column * job.input_pitch + part
                    a0, a1 = (code.load(register, start, offset) for offset in (0, half))
                    total.set(step(code, isa.short_product, total.get(), a0, a1))
            for column, total in enumerate(totals):
                whole = code.call(f"llvm.vector.reduce.add.v{isa.lanes}i32", I32, total.get())
                code.store(whole, to, (row * POINTS + column) * job.tiles * WORD)

    return vector_kernel(isa, body)


def transform_output(isa: Isa) -> Callable[..., None]:
    """A row of tiles, for one panel, into rows of sums that are `pixels` long.

    It goes from right to left, so that what the last tile has too much is overwritten.
    """
    register, width = vector(I32, isa.lanes), isa.vector_bytes

    def body(code: Code, address: Int, products: Int, pixels: Int, sums: Int) -> None:
        job = code.record(Winograd, address)
        tiles, pitch = (pixels + TILE - 1) // TILE, job.strip * WORD
        with code.loop(0, tiles) as turn, code.loop(0, PANEL_VECTORS * width, width) as part:
            tile = tiles - 1 - turn
            start = products + tile * (PANEL_VECTORS * width) + part

            def load(row: int, column: int) -> _Term:
                line = start + row * POINTS * job.product_pitch
                return _Term(code, code.load(register, line, column * job.product_pitch))

            for y, x, value in sorted(_both_ways(_outputs, load), key=lambda result: result[0]):
                scaled = code.ir.mul(value, code.like(value, _INVERSE_OF_9))
                total = code.ir.ashr(
                    scaled, code.like(value, _OUTPUT_SHIFTS[y] + _OUTPUT_SHIFTS[x])
                )
                code.store(total, sums + (y * pixels + tile * TILE) * pitch + part, x * pitch)

    return vector_kernel(isa, body)


def driver(isa: Isa) -> Callable[..., None]:
    def kernel(address: int, item: int, scratch: int) -> None:
        job = _job_at(address, 0)
        source = source_at(job.source, 0)
        block, share = item // job.shares, item % job.shares
        image, top, left, images, height, width = locate(source, block)
        down, across = (height + TILE - 1) // TILE, (width + TILE - 1) // TILE
        tiles = images * down * across
        if peek(scratch) != block:
            fetch_rows(source, source.address + image * source.image_stride, top, height)
            for tile in range(tiles):
                start = source.address + (image + tile // (down * across)) * source.image_stride
                y, x = top + tile // across % down * TILE, left + tile % across * TILE
                to = scratch + job.inputs + tile * _CHUNK_BYTES
                call(job.transform_input, address, start, y, x, to)
                if job.input_excess:
                    call(job.input_excess, address, to, scratch + job.excess + tile * WORD)
            poke(scratch, block)
        panel_columns = PANEL_VECTORS * job.lanes
        row_bytes, excess_bytes = panel_columns * WORD, POINTS**2 * job.lanes * WORD
        strips = (job.columns + job.strip - 1) // job.strip
        sums, pitch = scratch + job.sums, job.strip * WORD
        for strip in range(strips * share // job.shares, strips * (share + 1) // job.shares):
            column = strip * job.strip
            columns = least(job.strip, job.columns - column)
            panels = (columns + panel_columns - 1) // panel_columns
            for panel in range(panels):
                number = column // panel_columns + panel
                weights = job.weights + number * job.panel_bytes
                excess = job.filter_excess + number * excess_bytes
                products = scratch + job.products + panel * job.tiles * row_bytes
                call(job.multiply, address, weights, excess, tiles, products, scratch)
            for band in range(images * down):
                for panel in range(panels):
                    products = (
                        scratch + job.products + (panel * job.tiles + band * across) * row_bytes
                    )
                    call(job.transform_output, address, products, width, sums + panel * row_bytes)
                y = top + band % down * TILE
                rows = least(TILE, top + height - y)
                together = rows if width == source.output_width else 1
                for row in range(0, rows, together):
                    call(
                        job.finish,
                        job.operands,
                        image + band // down,
                        (y + row) * source.output_width + left,
                        together * width,
                        column,
                        columns,
                        sums + row * width * pitch,
                        pitch,
                    )

    return kernel
