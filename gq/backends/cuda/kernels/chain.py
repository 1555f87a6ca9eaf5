"""A convolution fused with the one or two pointwise ones after it, as in a bottleneck."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gq.backends.cuda import cost
from gq.backends.cuda.candidate import Candidate, Kernel, bytes_moved
from gq.backends.cuda.codegen.epilogue import define_epilogue
from gq.backends.cuda.codegen.printer import c_type
from gq.backends.cuda.codegen.text import ceil_div, divisor, ints, round_up, template
from gq.backends.cuda.driver import Argument, Device, Launch
from gq.backends.cuda.flow import Flow, has_side_channel
from gq.backends.cuda.kernels.gemm import BARRIER_LATENCY, SHORT_FORMULA, Tile, epilogue_traffic
from gq.backends.cuda.kernels.product import Product, is_pointwise, is_ungrouped
from gq.backends.cuda.memory import Memory
from gq.runtime.program import ConvStep, Step
from gq.runtime.views import Buffer

_LONGEST = 3
_TILES = (
    Tile(128, 64, 64, 32, 64, 1, 3),
    Tile(128, 128, 64, 32, 64, 1, 3),
    Tile(64, 128, 64, 32, 64, 1, 4),
    Tile(32, 64, 64, 16, 32, 1, 8),
    Tile(16, 128, 128, 16, 32, 1, 4),
)


def fusions(last: Step, flow: Flow, device: Device) -> Iterator[Candidate]:
    if not is_ungrouped(last):
        return
    steps = [last]
    while len(steps) < _LONGEST and (earlier := pointwise_source(steps[0], flow)):
        steps.insert(0, earlier)
        if not is_ungrouped(earlier) or has_side_channel(steps):
            return
        products = tuple(product for step in steps if (product := Product.of(step)))
        hidden = flow.hidden(steps, [step.image for step in steps[1:]])
        chains = (_Chain(products, tile, hidden) for tile in _TILES)
        yield from (chain.candidate(device) for chain in chains if chain.fits(device))


def pointwise_source(step: ConvStep, flow: Flow) -> ConvStep | None:
    """If `step` is pointwise, the convolution whose pixels it takes."""
    source = flow.writer(step.image) if is_pointwise(step) else None
    if isinstance(source, ConvStep) and source.shape[-1] == step.image.shape[-1]:
        return source
    return None


@dataclass(frozen=True)
class _Chain:
    products: tuple[Product, ...]
    tile: Tile
    hidden: frozenset[Buffer]

    @property
    def name(self) -> str:
        return f"chain{len(self.products)}_{self.tile.name}"

    @property
    def widths(self) -> list[int]:
        """Tiles are at least as wide as they are deep, so these cover the next layer's steps."""
        return [round_up(product.space.columns, self.tile.columns) for product in self.products]

    @property
    def layout(self) -> tuple[list[int], int]:
        """Where each layer's results start in shared memory, and its size.

        The ring comes first. Later layers stream only weights, so the second layer's results may
        lie over the rest of it.
        """
        tile = self.tile
        first, second = (tile.rows * width for width in self.widths[:2])
        weights = tile.stages * tile.columns * tile.depth
        steps = min(ceil_div(self.products[0].depth, tile.depth), tile.stages)
        start = max(steps * tile.stage_bytes, weights + second * (len(self.products) > 2))
        return [start, weights, 0], start + first

    @property
    def resident(self) -> int:
        return 3 if self.tile.rows == 128 and self.tile.threads == 128 else 1

    def fits(self, device: Device) -> bool:
        first = self.products[0]
        longest = max(cost.instruction_count(product.step.formula) for product in self.products)
        roomy = first.a.width == 16 and longest <= SHORT_FORMULA
        aligned = all(p.space.columns % self.tile.run(p) == 0 for p in self.products)
        registers = self.tile.sums <= 32 or (roomy and aligned)
        return registers and first.a.width >= 4 and self.layout[1] <= device.shared_bytes_per_block

    def candidate(self, device: Device) -> Candidate:
        steps = tuple(product.step for product in self.products)
        seconds = cost.estimate(device, self._work(), bytes_moved(steps, self.hidden))
        return Candidate(self.name, steps, seconds, self._build, self.hidden)

    def _build(self, memory: Memory) -> Launch:
        tile, (outputs, shared_bytes) = self.tile, self.layout
        images = [product.step.reads[0] for product in self.products]
        passed = [*(image.buffer for image in images[1:]), None]
        definitions, kind = [f"using Shape = {tile.type};"], "ChainEnd"
        link: Argument = ()
        for index, product in reversed(list(enumerate(self.products))):
            space, name = product.space.with_run(tile.run(product)), f"Epilogue{index}"
            definitions.append(define_epilogue(name, space, passed[index], self.hidden))
            kind = template("Link", "Shape", c_type(images[index].dtype), name, kind)
            steps = divisor(ceil_div(product.depth, tile.depth))
            places = steps, *ints(self.widths[index], outputs[index])
            link = (product.b.argument(memory), space.argument(memory), *places, link)
        first = self.products[0]
        kind = template("Chain", "Shape", first.a.type, kind)
        kernel = Kernel(self.name, "chain.cuh", definitions, kind, tile.threads, self.resident)
        grid = (ceil_div(first.space.rows, tile.rows),)
        return kernel.launch(memory, grid, (first.a.argument(memory), link), shared_bytes)

    def _work(self) -> cost.Work:
        tile, first = self.tile, self.products[0]
        depths = [round_up(product.depth, tile.depth) for product in self.products]
        weights = sum(width * depth for width, depth in zip(self.widths, depths, strict=True))
        passes = self.widths[0] // tile.columns
        gathered = passes * tile.rows * depths[0]
        steps = weights // (tile.columns * tile.depth)
        formulas = traffic = 0.0
        for product, width in zip(self.products, self.widths, strict=True):
            formulas += width * (cost.instruction_count(product.step.formula) + 2)
            traffic += product.space.columns * epilogue_traffic(product.space)
        return cost.Work(
            blocks=ceil_div(first.space.rows, tile.rows),
            threads=tile.threads,
            registers=168 if self.resident == 3 else min(tile.sums * 2 + 112, 255),
            shared_bytes=self.layout[1],
            macs=tile.rows * weights,
            instructions=(weights + gathered) / 2 + tile.rows * formulas + 300 * tile.threads,
            global_traffic=weights + gathered + tile.rows * (traffic - sum(self._hidden_columns())),
            shared_traffic=weights * (1 + tile.rows * (1 / tile.warp_rows + 1 / tile.warp_columns)),
            latency=cost.MEMORY_LATENCY * (passes + len(depths) / 2 + steps / tile.stages)
            + BARRIER_LATENCY * steps,
        )

    def _hidden_columns(self) -> Iterator[int]:
        images = (product.step.reads[0] for product in self.products)
        return (image.shape[-1] for image in images if image.buffer in self.hidden)
