"""Kernels that apply a formula to each element of a block: alone, or to the sums of a layer."""

from collections.abc import Callable
from typing import Any

from gq.backends.cpu.isa import Isa
from gq.backends.cpu.jobs import Access, Elementwise
from gq.backends.cpu.kernels import primitives
from gq.backends.cpu.kernels.builder import I8, Code, Int, Value, element, size_of, vector
from gq.backends.cpu.kernels.formulas import Evaluation, Operands
from gq.backends.cpu.kernels.intrinsics import vector_kernel
from gq.runtime.formula import Accumulator

_LONGEST_UNROLLED = 150  # instructions; a longer formula gains nothing but compile time


def wide_lanes(isa: Isa, spec: Elementwise) -> int:
    """Four registers at a time hide latency, and fill one register with bytes."""
    instructions = spec.formula.instructions
    by_lane = Access.STRIDED in spec.inputs + spec.outputs
    by_lane |= not all(spec.tables) or (bool(spec.tables) and not isa.is_x86)
    return isa.lanes if by_lane or len(instructions) > _LONGEST_UNROLLED else 4 * isa.lanes


def over_columns(
    code: Code, start: Int, columns: Int, wide: int, visit: Callable[[Int, int, Int | None], None]
) -> None:
    """Call `visit(column, lanes, count)` for whole wide vectors, then for single registers."""
    narrow, stop = code.isa.lanes, start + columns
    if wide > narrow:
        rest = start + (columns & -wide)
        with code.loop(start, rest, wide) as column:
            visit(column, wide, None)
        start = rest
    with code.loop(start, stop, narrow) as column:
        visit(column, narrow, code.min(stop - column, narrow))


def elementwise(isa: Isa, spec: Elementwise) -> Callable[..., None]:
    """Row after row."""

    def body(
        code: Code, table: Int, outer: Int, top: Int, rows: Int, left: Int, columns: Int
    ) -> None:
        operands = Operands(code, spec, table, outer)
        with code.loop(top, top + rows) as row:
            fixed = operands.loads(Access.SCALAR, Access.PER_ROW)
            widths = {isa.lanes, wide_lanes(isa, spec)}
            known = {n: Evaluation(operands, row, left, n).values(fixed) for n in sorted(widths)}

            def visit(column: Int, lanes: int, count: Int | None) -> None:
                evaluation = Evaluation(operands, row, column, lanes, count, known[lanes])
                for output in range(len(spec.outputs)):
                    evaluation.store(output)

            over_columns(code, left, columns, max(widths), visit)

    return vector_kernel(isa, body)


def transposing(isa: Isa, spec: Elementwise) -> Callable[..., None]:
    """In squares, so that inputs with adjacent rows are read as whole vectors too."""
    side = isa.lanes

    def body(
        code: Code, table: Int, outer: Int, top: Int, rows: Int, left: Int, columns: Int
    ) -> None:
        operands, end = Operands(code, spec, table, outer), left + columns

        def turned(load: Any, row: Int, column: Int) -> Callable[[Int], Value]:
            operand, kind = operands.inputs[load.index], vector(element(load.dtype), side)
            start = operand.address + row * operand.row_stride + column * operand.column_stride
            square = code.temporary(kind, side)
            code.transpose(kind, start, operand.column_stride, end - column, square)
            return lambda n: primitives.from_memory(
                code, code.load(kind, square, n * size_of(kind)), load.dtype
            )

        with code.loop(top, top + rows, side) as row, code.loop(left, end, side) as column:
            squares = {
                position: turned(spec.formula.instructions[position], row, column)
                for position in operands.loads(Access.TRANSPOSED)
            }
            with code.loop(0, code.min(top + rows - row, side)) as n:
                known = {position: line(n) for position, line in squares.items()}
                count = code.min(end - column, side)
                evaluation = Evaluation(operands, row + n, column, side, count, known)
                for output in range(len(spec.outputs)):
                    evaluation.store(output)

    return vector_kernel(isa, body)


def row_finisher(
    operands: Operands, column: Int, lanes: int, count: Int | None
) -> Callable[[Int, Value], None]:
    """Load a run of columns' constants, and return what finishes a row, given its sums."""
    code, formula = operands.code, operands.formula
    fixed = operands.loads(Access.SCALAR, Access.PER_COLUMN)
    known = Evaluation(operands, code.int(0), column, lanes, count).values(fixed)

    def finish_row(row: Int, sums: Value) -> None:
        evaluation = Evaluation(operands, row, column, lanes, count, known)
        for position, instruction in enumerate(formula.instructions):
            if isinstance(instruction, Accumulator):
                evaluation.known[position] = code.view(sums, element(instruction.dtype))
        for output in range(len(formula.results)):
            evaluation.store(output)

    return finish_row


def finish(isa: Isa, spec: Elementwise) -> Callable[..., None]:
    """Down each run of columns, so that per-channel constants stay in registers."""
    accumulators = (n for n in spec.formula.instructions if isinstance(n, Accumulator))
    sum_bytes = max((size_of(element(n.dtype)) for n in accumulators), default=1)

    def body(
        code: Code,
        table: Int,
        outer: Int,
        top: Int,
        rows: Int,
        left: Int,
        columns: Int,
        sums: Int,
        pitch: Int,
    ) -> None:
        operands = Operands(code, spec, table, outer)

        def visit(column: Int, lanes: int, count: Int | None) -> None:
            finish_row = row_finisher(operands, column, lanes, count)
            start = sums + (column - left) * sum_bytes
            with code.loop(0, rows) as row:
                finish_row(top + row, code.load(vector(I8, lanes * sum_bytes), start, row * pitch))

        over_columns(code, left, columns, wide_lanes(isa, spec), visit)

    return vector_kernel(isa, body)


def interleaving(isa: Isa, spec: Elementwise, rows: int) -> Callable[..., None]:
    """Transposes a few planes into pixels, as from an NCHW image to an NHWC one."""

    def body(
        code: Code, table: Int, outer: Int, _top: Int, _rows: Int, left: Int, columns: Int
    ) -> None:
        operands = Operands(code, spec, table, outer)

        def visit(column: Int, lanes: int, count: Int | None) -> None:
            planes = [Evaluation(operands, code.int(n), column, lanes, count) for n in range(rows)]
            for output, result in zip(operands.outputs, spec.formula.results, strict=True):
                dtype = spec.formula.instructions[result].dtype
                values = [primitives.to_memory(code, p.value(result), dtype) for p in planes]
                address = output.address + column * output.column_stride
                if count is None:
                    # Byte shuffles are cheap only within 16 bytes.
                    pieces = zip(
                        *(code.split(value, min(lanes, 16)) for value in values), strict=True
                    )
                    for n, piece in enumerate(pieces):
                        pixels = code.interleave(piece)
                        code.store(pixels, address, n * size_of(pixels.type))
                else:
                    for row, value in enumerate(values):
                        start = address + row * size_of(element(dtype))
                        code.scatter(value, start, output.column_stride, count)

        over_columns(code, left, columns, wide_lanes(isa, spec), visit)

    return vector_kernel(isa, body)
