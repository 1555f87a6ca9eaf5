"""Pools, of a few rows of pixels and one run of channels."""

from collections.abc import Callable

from gq.backends.cpu.isa import Isa
from gq.backends.cpu.jobs import Source, Windows
from gq.backends.cpu.kernels import primitives
from gq.backends.cpu.kernels.builder import (
    Code,
    Int,
    Value,
    Variable,
    element,
    size_of,
    vector,
)
from gq.backends.cpu.kernels.intrinsics import vector_kernel
from gq.ops.reduction import COMBINERS, identity


def pool(isa: Isa, reducer: str, dtype: str, sums: str, lanes: int) -> Callable[..., None]:
    kind = element(dtype)

    def body(
        code: Code,
        address: Int,
        image: Int,
        top: Int,
        rows: Int,
        left: Int,
        columns: Int,
        channel: Int,
        to: Int,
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

        with code.loop(0, rows) as row, code.loop(0, columns) as column:
            total = reduce(image + channel * size_of(kind), top + row, left + column)
            code.store(total, to, (row * columns + column) * job.pitch)

    return vector_kernel(isa, body)
