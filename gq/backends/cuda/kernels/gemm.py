"""The `mma.sync` product, in several tiles, with the depth split between blocks or not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace

from gq.backends.cuda import cost
from gq.backends.cuda.candidate import Candidate, Kernel
from gq.backends.cuda.codegen.epilogue import define_epilogue
from gq.backends.cuda.codegen.space import Space, vector_width
from gq.backends.cuda.codegen.text import ceil_div, divisor, ints, template
from gq.backends.cuda.driver import Argument, Device, Launch
from gq.backends.cuda.kernels.product import Product, transposed_matrix
from gq.backends.cuda.memory import Memory
from gq.runtime.program import MatmulStep, Step

_SPLITS = (2, 4, 8)
SPLIT_LATENCY = 3 * cost.MEMORY_LATENCY  # to store and fence, to count, and to load
BARRIER_LATENCY = 60
_SETUP_INSTRUCTIONS, _STEP_INSTRUCTIONS = 150, 30  # of each thread, for addresses
SHORT_FORMULA = 16  # instructions: one that needs few registers beside a large tile's sums
# A larger epilogue, unrolled over a warp's sums, would not fit the instruction cache.
_MOST_EPILOGUE_INSTRUCTIONS = 3000


@dataclass(frozen=True)
class Tile:
    """The `Tile` of gemm.cuh."""

    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    slices: int
    stages: int

    @property
    def type(self) -> str:
        return template("Tile", *astuple(self))

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}" + "_deep" * (self.depth > 256)

    @property
    def warps(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * self.slices

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def sums(self) -> int:
        """How many accumulators a thread has."""
        return self.warp_rows * self.warp_columns // 32

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.depth

    def run(self, product: Product) -> int:
        return min(product.widest_run, self.warp_columns // 4)

    def split(self, memory: Memory, grid: tuple[int, int]) -> Argument:
        """The `Split` of gemm.cuh, for a grid of (tiles, blocks that share each)."""
        tiles, sharers = grid
        if sharers == 1:
            return None, None
        return memory.scratch(tiles * sharers * self.rows * self.columns * 4), memory.counters(
            tiles
        )

    def fitted(self, device: Device) -> Tile:
        """With the stages that leave room for a second block; Turing has no use for over two."""
        room = device.shared_bytes_per_multiprocessor // 2 - 1024
        stages = min(self.stages, room // self.stage_bytes) if device.arch >= 80 else 2
        return replace(self, stages=max(stages, 2))


# Large tiles reuse operands most. Small ones fill the card at batch 1; they are deep, and split
# each stage between warps, so that many loads are in flight at once.
TILES = (
    Tile(128, 128, 64, 64, 64, 1, 4),
    Tile(256, 64, 64, 64, 64, 1, 4),
    Tile(128, 64, 64, 32, 64, 1, 4),
    Tile(128, 32, 64, 32, 32, 1, 4),
    Tile(128, 16, 64, 32, 16, 1, 4),
    Tile(64, 64, 128, 32, 32, 1, 4),
    Tile(32, 64, 128, 16, 32, 1, 6),
    Tile(32, 32, 256, 16, 32, 4, 6),
    Tile(16, 32, 256, 16, 32, 4, 8),
    Tile(16, 32, 512, 16, 32, 8, 4),
    Tile(16, 16, 512, 16, 16, 8, 6),
)


def candidates(step: Step, device: Device) -> Iterator[Candidate]:
    product = Product.of(step)
    if product and not product.is_float:
        yield from tilings(with_transposing_loader(product), device)


def tilings(product: Product, device: Device) -> Iterator[Candidate]:
    """A candidate for each tile that suits, and split forms where its blocks are too few."""
    for tile in (tile.fitted(device) for tile in TILES if _suits(tile, product)):
        whole = _Gemm(product, tile, 1)
        yield whole.candidate(device)
        most = min(2 * device.multiprocessors // whole.tiles, whole.steps // 2)
        splits = (count for count in _SPLITS if count <= most and tile.sums <= 64)
        yield from (_Gemm(product, tile, count).candidate(device) for count in splits)


def with_transposing_loader(product: Product) -> Product:
    """The same product, whose `b` is read in words if it is stored depth-major."""
    step = product.step
    if not isinstance(step, MatmulStep) or vector_width(step.b, axis=-2) < 4:
        return product
    return replace(product, b=transposed_matrix(step.b))


def epilogue_traffic(space: Space) -> int:
    """The bytes that an epilogue loads and stores for one element."""
    views = (view for view in space.inputs + space.outputs if view.strides[-1])
    return sum(view.buffer.itemsize for view in views if space.varies_by_row(view))


def _suits(tile: Tile, product: Product) -> bool:
    """Deep tiles need the depth; large ones lack registers for narrow loads and long formulas."""
    if tile.sums <= 32:
        return tile.depth <= max(product.depth, 128)
    narrowest = min(product.a.width, product.b.width)
    length = tile.sums * cost.instruction_count(product.step.formula)
    aligned = product.space.columns % tile.run(product) == 0
    if tile.sums > 64:
        return narrowest == 16 and aligned and length <= _MOST_EPILOGUE_INSTRUCTIONS
    return narrowest >= 8 and length <= 2 * _MOST_EPILOGUE_INSTRUCTIONS


@dataclass(frozen=True)
class _Gemm:
    product: Product
    tile: Tile
    splits: int

    @property
    def name(self) -> str:
        family = "mapped" if self.product.producer else "gemm"
        name = f"{family}_{self.tile.name}"
        return name if self.splits == 1 else f"{name}_split{self.splits}"

    @property
    def down(self) -> int:
        return ceil_div(self.product.space.rows, self.tile.rows)

    @property
    def across(self) -> int:
        return ceil_div(self.product.space.columns, self.tile.columns)

    @property
    def tiles(self) -> int:
        return self.product.space.batches * self.down * self.across

    @property
    def steps(self) -> int:
        """Of one block."""
        return ceil_div(self.product.depth, self.tile.depth * self.splits)

    @property
    def grid(self) -> tuple[int, int]:
        return self.tiles, ceil_div(self.product.depth, self.steps * self.tile.depth)

    @property
    def shared_bytes(self) -> int:
        tile = self.tile
        joining = (tile.slices - 1) * tile.rows * tile.columns * 4
        return max(min(self.steps, tile.stages) * tile.stage_bytes, joining)

    @property
    def resident(self) -> int:
        """Left alone, the compiler takes a few registers too many for a third block."""
        lean = self.product.a.width == 16 and epilogue_traffic(self.product.space) <= 2
        short = cost.instruction_count(self.product.step.formula) <= SHORT_FORMULA
        return 3 if self.tile.sums == 64 and self.splits == 1 and lean and short else 1

    def candidate(self, device: Device) -> Candidate:
        seconds = cost.estimate(device, self._work(), self.product.bytes_moved)
        return Candidate(self.name, self.product.steps, seconds, self._build, self.product.hidden)

    def _build(self, memory: Memory) -> Launch:
        product, tile = self.product, self.tile
        space = product.tiled_space(tile.run(product), tile.columns)
        sources = product.a.type, product.b.type
        kind = template("Gemm", tile.type, *sources, "Epilogue", self.splits > 1)
        name = self.name.rstrip("0123456789") if self.splits > 1 else self.name
        definitions = [define_epilogue("Epilogue", space)]
        if producer := product.a.formula:
            definitions.append(define_epilogue("Producer", producer, producer.outputs[0].buffer))
        kernel = Kernel(name, "gemm.cuh", definitions, kind, tile.threads, self.resident)
        tiling = divisor(self.down), divisor(self.across), tile.split(memory, self.grid)
        members = (*product.members(memory, space.run), *tiling, *ints(self.steps))
        return kernel.launch(memory, self.grid, members, self.shared_bytes)

    def _work(self) -> cost.Work:
        product, tile, space = self.product, self.tile, self.product.space
        depth, outputs = self.steps * tile.depth, tile.rows * tile.columns
        rows, columns = min(tile.rows, space.rows), min(tile.columns, space.columns)
        operands = (rows + columns) * min(depth, product.depth)
        partial = 0 if self.splits == 1 else 4 * outputs * self.splits
        fragments = depth * outputs * (1 / tile.warp_rows + 1 / tile.warp_columns)
        return cost.Work(
            blocks=self.grid[0] * self.grid[1],
            threads=tile.threads,
            registers=min(tile.sums * 3 // 2 + 72, 255),
            shared_bytes=self.shared_bytes,
            macs=outputs * depth,
            instructions=self._instructions(),
            global_traffic=operands + partial + rows * columns * epilogue_traffic(space),
            shared_traffic=fragments + self.steps * tile.stage_bytes,
            latency=self._latency(),
        )

    def _instructions(self) -> float:
        product, tile = self.product, self.tile
        copying = tile.rows * product.a.instructions + tile.columns * product.b.instructions
        step = tile.depth * copying + tile.threads * _STEP_INSTRUCTIONS
        # A column's constants are loaded once for all of a warp's rows.
        output = cost.instruction_count(product.step.formula) + 48 / tile.warp_rows
        return self.steps * step + tile.threads * (tile.sums * output + _SETUP_INSTRUCTIONS)

    def _latency(self) -> float:
        """Loads that pass through registers wait one by one."""
        asynchronous = min(self.product.a.width, self.product.b.width) >= 4
        waits = 1 + max(self.steps / (self.tile.stages if asynchronous else 1), 1)
        barriers = self.steps + 3 * (self.tile.slices > 1)
        joining = SPLIT_LATENCY * (self.splits > 1)
        return waits * cost.MEMORY_LATENCY + barriers * BARRIER_LATENCY + joining
