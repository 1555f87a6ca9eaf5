"""Products without tensor cores: the plain kernel for any shape, and a tiled one for float32."""

from collections.abc import Iterator

from gq.backends.cuda import cost
from gq.backends.cuda.candidate import Candidate, Kernel
from gq.backends.cuda.codegen.epilogue import define_epilogue
from gq.backends.cuda.codegen.text import ceil_div, divisor, ints, template
from gq.backends.cuda.driver import Device, Launch
from gq.backends.cuda.kernels.product import Product
from gq.backends.cuda.memory import Memory
from gq.runtime.program import Step

_THREADS = 128
_DEPTH_TO_SHARE = 128  # from here on a warp computes each output, so that its loads coalesce
_FLOAT_TILES = ((64, 64), (128, 128))
_FLOAT_THREADS, _FLOAT_DEPTH = 256, 16


def plain_candidates(step: Step, device: Device) -> Iterator[Candidate]:
    if product := Product.of(step):
        yield _plain(product, device)


def float_candidates(step: Step, device: Device) -> Iterator[Candidate]:
    product = Product.of(step)
    if product and product.is_float:
        yield from (_tiled(product, device, *tile) for tile in _FLOAT_TILES)
        # With a row or two, tiles are mostly empty and the plain kernel is the faster.
        yield _plain(product, device)


def _plain(product: Product, device: Device) -> Candidate:
    space, name = product.space, "plain_float" if product.is_float else "plain_dp4a"
    outputs = space.batches * space.rows * space.columns
    sharers = 32 if product.depth >= _DEPTH_TO_SHARE else 1

    def build(memory: Memory) -> Launch:
        sources = product.a.type, product.b.type
        kind = template("PlainProduct", *sources, "Epilogue", _THREADS, sharers)
        kernel = Kernel(name, "plain.cuh", [define_epilogue("Epilogue", space)], kind, _THREADS)
        sizes = divisor(space.rows), divisor(space.columns), *ints(outputs)
        grid = (ceil_div(outputs * sharers, _THREADS),)
        return kernel.launch(memory, grid, (*product.members(memory, 1), *sizes))

    instructions = outputs * (product.depth * (12 if product.is_float else 4) + 40 * sharers)
    seconds = cost.streaming(device, instructions, product.bytes_moved)
    return Candidate(name, (product.step,), seconds, build)


def _tiled(product: Product, device: Device, rows: int, columns: int) -> Candidate:
    space, name = product.space.with_run(4), f"float_gemm_{rows}x{columns}"
    down, across = ceil_div(space.rows, rows), ceil_div(space.columns, columns)
    steps = ceil_div(product.depth, _FLOAT_DEPTH)
    work = cost.Work(
        blocks=space.batches * down * across,
        threads=_FLOAT_THREADS,
        registers=rows,
        shared_bytes=2 * _FLOAT_DEPTH * (rows + columns + 8) * 4,
        instructions=steps * _FLOAT_DEPTH * (rows * columns + 12 * (rows + columns)),
        global_traffic=product.depth * (rows + columns) * 4,
        latency=steps * cost.MEMORY_LATENCY / 2,
    )

    def build(memory: Memory) -> Launch:
        kind = template("FloatGemm", product.a.type, product.b.type, "Epilogue", rows, columns)
        definitions = [define_epilogue("Epilogue", space)]
        kernel = Kernel(name, "float_gemm.cuh", definitions, kind, work.threads)
        members = (*product.members(memory, space.run), divisor(down), divisor(across))
        return kernel.launch(memory, (work.blocks,), members, work.shared_bytes)

    return Candidate(name, (product.step,), cost.estimate(device, work, product.bytes_moved), build)
