"""The register-blocked microkernel, its inner steps, and the kernels that lay out its operands."""

from collections.abc import Callable
from typing import Any

from gq.backends.cpu.isa import WORD, Isa, Product
from gq.backends.cpu.jobs import STRIP_PITCH, Elementwise, Gemm, Matrices, Panel
from gq.backends.cpu.kernels.builder import (
    F32,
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
from gq.backends.cpu.kernels.formulas import Operands
from gq.backends.cpu.kernels.intrinsics import vector_kernel
from gq.backends.cpu.kernels.maps import row_finisher, wide_lanes


def step(code: Code, product: Product, sums: Value, a: Value, b: Value) -> Value:
    """Add to each lane the dot product of its words of activations and weights, all as int32."""
    ir, kind = code.ir, sums.type
    match product.name:
        case "fma":
            operands = (code.view(value, F32) for value in (a, b, sums))
            return code.view(code.overloaded("fmuladd", *operands), I32)
        case "vpdpbusd" | "vpdpwssd":
            encoding = "" if code.isa.has_masks else "{vex} "
            return code.x86(encoding + product.name, kind, sums, a, b, updates=True)
        case "pmaddubsw":
            pairs = code.x86("vpmaddubsw", kind, a, b)
            return ir.add(sums, code.x86("vpmaddwd", kind, pairs, code.like(sums, 0x00010001)))
        case "pmaddwd":
            return ir.add(sums, code.x86("vpmaddwd", kind, a, b))
        case "sdot":
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            return code.call(name, kind, sums, code.view(b, I8), code.view(a, I8))
    products = ir.mul(*(code.widen(code.view(value, I16), "int16", I32) for value in (a, b)))
    even, odd = (code.shuffle(products, products, range(n, 2 * kind.count, 2)) for n in (0, 1))
    return ir.add(sums, ir.add(even, odd))


def convert_elements(code: Code, values: Value, dtype: str, target: str) -> Value:
    """Between int8 and uint8 this adds or takes 128, which the initial sums make up for."""
    if dtype == target:
        return values
    if target == "int16":
        return code.widen(values, dtype, I16)
    return code.ir.xor(values, code.like(values, -128))


class _Tile:
    """The sums of a few rows and one panel, in registers."""

    def __init__(
        self, code: Code, product: Product, vectors: int, weights: Int, starts: list[Int]
    ) -> None:
        self._code, self._product, self._vectors = code, product, vectors
        self._weights, self._starts = weights, starts
        initial = self._words(code.int(0))
        self._totals = [[Variable(code, value) for value in initial] for _ in starts]

    def _words(self, index: Int) -> list[Value]:
        width, register = self._code.isa.vector_bytes, vector(I32, self._code.isa.lanes)
        start = self._weights + index * (self._vectors * width)
        return [self._code.load(register, start, n * width) for n in range(self._vectors)]

    def take_steps(self, panel: Any, prefetcher: "_Prefetcher") -> None:
        code = self._code
        with code.loop(0, panel.steps) as index:
            offset, b = code.read(panel.offsets, index, I32), self._words(index + 1)
            prefetcher.advance()
            for start, totals in zip(self._starts, self._totals, strict=True):
                a = code.splat(code.load(I32, start, offset), code.isa.lanes)
                for total, column in zip(totals, b, strict=True):
                    total.set(step(code, self._product, total.get(), a, column))
        if self._product.saturates:
            self._take_repeats(panel)

    def _take_repeats(self, panel: Any) -> None:
        """Add the products that were left out of a step because its pairs could saturate."""
        code, width = self._code, self._code.isa.vector_bytes
        words = self._weights + (panel.steps + 1) * (self._vectors * width)
        for n in range(self._vectors):
            first, end = (code.read(panel.repeats, n + side, I32) for side in (0, 1))
            with code.loop(first, end) as index:
                offset = code.read(panel.repeats, index + self._vectors + 1, I32)
                b = code.load(vector(I32, code.isa.lanes), words, index * width)
                for start, totals in zip(self._starts, self._totals, strict=True):
                    a = code.splat(code.load(I32, start, offset), code.isa.lanes)
                    totals[n].set(step(code, self._product, totals[n].get(), a, b))

    def sums(self) -> list[list[Value]]:
        return [[total.get() for total in totals] for totals in self._totals]


class _Prefetcher:
    """Fetches the weights that come next, at the pace that has them there after `rows` rows."""

    def __init__(self, code: Code, ahead: Int, vectors: int, rows: Int) -> None:
        tile_bytes = vectors * code.isa.vector_bytes * code.isa.tile_rows
        self._code, self._next = code, Variable(code, ahead)
        self._pace = code.min((rows + tile_bytes - 1) // rows, 64)

    def advance(self) -> None:
        self._code.prefetch(self._next.get())
        self._next.set(self._next.get() + self._pace)


def multiply(isa: Isa, product: Product, vectors: int) -> Callable[..., None]:
    """Some of a block's `all_rows` times one panel, into a strip of sums."""

    def body(
        code: Code,
        address: Int,
        weights: Int,
        start: Int,
        row_offsets: Int,
        rows: Int,
        sums: Int,
        ahead: Int,
        all_rows: Int,
    ) -> None:
        panel, prefetcher = code.record(Panel, address), _Prefetcher(code, ahead, vectors, all_rows)
        done = code.int(0)
        for height in sorted({isa.tile_rows, 4, 3, 2, 1}, reverse=True):
            stop = rows - (rows - done) % height
            with code.loop(done, stop, height) as top:
                starts = [start + code.read(row_offsets, top + n, I32) for n in range(height)]
                tile = _Tile(code, product, vectors, weights, starts)
                tile.take_steps(panel, prefetcher)
                for row, totals in enumerate(tile.sums()):
                    for n, total in enumerate(totals):
                        offset = row * STRIP_PITCH + n * isa.vector_bytes
                        code.store(total, sums + top * STRIP_PITCH, offset)
            done = stop

    return vector_kernel(isa, body)


def multiply_and_finish(
    isa: Isa, product: Product, columns: int, spec: Elementwise
) -> Callable[..., None]:
    """Whole tiles of rows times a panel, and on through the formula without leaving registers."""
    height, vectors = isa.tile_rows, -(-columns // isa.lanes)
    together = vectors if columns == wide_lanes(isa, spec) else 1

    def body(
        code: Code,
        job_address: Int,
        panel_address: Int,
        start: Int,
        outer: Int,
        first_row: Int,
        rows: Int,
    ) -> None:
        job, panel = code.record(Gemm, job_address), code.record(Panel, panel_address)
        operands, lanes = Operands(code, spec, job.operands, outer), together * isa.lanes
        counts = {
            n: code.int(columns - n) if columns - n < lanes else None
            for n in range(0, columns, lanes)
        }
        finishers = [row_finisher(operands, panel.column + n, lanes, counts[n]) for n in counts]
        prefetcher = _Prefetcher(code, panel.weights + panel.nbytes, vectors, rows)
        with code.loop(0, rows, height) as top:
            starts = [start + code.read(job.row_offsets, top + n, I32) for n in range(height)]
            tile = _Tile(code, product, vectors, panel.weights, starts)
            tile.take_steps(panel, prefetcher)
            for row, sums in enumerate(tile.sums()):
                for n, finish_row in enumerate(finishers):
                    finish_row(first_row + top + row, code.join(sums[n * together :][:together]))

    return vector_kernel(isa, body)


def convert(isa: Isa, dtype: str, target: str) -> Callable[..., None]:
    """Copies elements for `drivers.stage`, in whole vectors."""
    kind = element(dtype)
    lanes = isa.vector_bytes // size_of(element(target))

    def body(code: Code, to: Int, source: Int, count: Int) -> None:
        with code.loop(0, count, lanes) as index:
            values = code.load(vector(kind, lanes), source, index * size_of(kind))
            converted = convert_elements(code, values, dtype, target)
            code.store(converted, to, index * size_of(element(target)))

    return vector_kernel(isa, body)


def pack(
    isa: Isa, product: Product, vectors: int, shifted: bool, by_column: bool
) -> Callable[..., None]:
    """Makes a panel of a matrix that is known only at run time.

    The matrix is contiguous `by_column`, along the summed axis, or else across columns.
    `shifted` says that the activations are moved by 128.
    """
    dtype = "float32" if product.depth == 1 else "int8"
    kind, depth, lanes = element(dtype), product.depth, isa.lanes

    def from_columns(
        code: Code, start: Int, stride: Int, count: Int, index: Int, left: Int
    ) -> Value:
        words = vector(element(f"int{8 * depth * size_of(kind)}"), lanes)
        square, line = code.temporary(words, lanes), index // depth % lanes
        with code.when(line < 1):
            code.transpose(words, start, stride, count, square)
        values = code.view(code.load(words, square, line * size_of(words)), kind)
        places = vector(I8, depth * lanes)(list(range(depth)) * lanes)
        limit = code.splat(code.ir.trunc(code.min(left, depth).value, I8), depth * lanes)
        return code.ir.select(code.ir.icmp_signed("<", places, limit), values, values.type(None))

    def from_rows(code: Code, start: Int, stride: Int, left: Int) -> Value:
        rows = []
        for row in range(depth):
            values = code.load(vector(kind, lanes), start, code.min(left - 1, row) * stride)
            rows.append(code.ir.select(left > row, values, values.type(None)))
        return code.interleave(rows)

    def body(code: Code, address: Int, panel: Int, matrix: Int, columns: Int) -> None:
        b = code.record(Matrices, address)
        zero = vector(I32, lanes)(None)
        with code.loop(0, vectors) as part:
            to, total = panel + part * isa.vector_bytes, Variable(code, zero)
            with code.loop(0, b.depth, depth) as index:
                start = matrix + part * lanes * b.column_stride + index * b.depth_stride
                left = b.depth - index
                if by_column:
                    count = columns - part * lanes
                    values = from_columns(code, start, b.column_stride, count, index, left)
                else:
                    values = from_rows(code, start, b.depth_stride, left)
                words = code.view(convert_elements(code, values, dtype, product.weights), I32)
                code.store(words, to, (index // depth + 1) * (vectors * isa.vector_bytes))
                if shifted:
                    moved_zero = code.view(code.splat(I8(-128), lanes * WORD), I32)
                    total.set(step(code, product, total.get(), moved_zero, words))
            code.store(code.ir.sub(zero, total.get()), to)

    return vector_kernel(isa, body)
