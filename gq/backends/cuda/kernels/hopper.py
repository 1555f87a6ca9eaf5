"""The `wgmma` product of hopper.cuh, in several tiles, with its weights resident or not."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from gq.backends.cuda import cost
from gq.backends.cuda.candidate import Candidate, Kernel
from gq.backends.cuda.codegen.epilogue import define_epilogue
from gq.backends.cuda.codegen.space import Space, reshaped
from gq.backends.cuda.codegen.text import ceil_div, divisor, ints, round_up, template
from gq.backends.cuda.driver import Argument, Device, Launch
from gq.backends.cuda.kernels import tma
from gq.backends.cuda.kernels.gemm import epilogue_traffic
from gq.backends.cuda.kernels.product import Product, is_pointwise
from gq.backends.cuda.memory import Memory
from gq.runtime.program import ConvStep, MatmulStep, Step

_BARRIER_BYTES = 1024
_STAGE_ALIGNMENT = 1024
_MOST_STAGES = 32
_MOST_PATCH_TAPS = 25
_BAND = 16
_MOST_EPILOGUE_INSTRUCTIONS = 4000
_OTHER_REGISTERS = 44  # addresses, loop counters and the like
_STEP_CYCLES = 70  # the least that a stage takes


@dataclass(frozen=True)
class Tile:
    """The `HopperTile` of hopper.cuh."""

    slabs: int
    width: int
    down: int
    across: int
    teams: int

    @property
    def rows(self) -> int:
        return 64 * self.slabs * self.down

    @property
    def columns(self) -> int:
        return self.width * self.across

    @property
    def warpgroups(self) -> int:
        """Those that multiply."""
        return self.down * self.across * self.teams

    @property
    def threads(self) -> int:
        return 128 * (1 + self.warpgroups)

    @property
    def registers(self) -> int:
        """Of a multiplying thread, once the producer's warpgroup has given up its own."""
        return 232 if self.warpgroups == 2 else 160

    @property
    def sums(self) -> int:
        return self.slabs * self.width // 2


# One team of two warpgroups reuses operands most, for deep products. Several teams hide epilogues.
# A warpgroup that is only 64 wide has room to keep its columns' constants in registers.
TILES = (
    Tile(1, 256, 2, 1, 1),
    Tile(1, 192, 2, 1, 1),
    Tile(2, 128, 2, 1, 1),
    Tile(2, 64, 1, 2, 1),
    Tile(1, 256, 1, 1, 2),
    Tile(1, 192, 1, 1, 2),
    Tile(2, 128, 1, 1, 2),
    Tile(2, 96, 1, 1, 2),
    Tile(2, 64, 1, 1, 2),
    Tile(2, 64, 1, 1, 3),
    Tile(1, 128, 1, 1, 3),
    Tile(1, 64, 1, 1, 3),
    Tile(2, 32, 1, 1, 3),
)


def candidates(step: Step, device: Device) -> Iterator[Candidate]:
    product = Product.of(step) if device.arch == 90 else None
    if product is None or product.is_float:
        return
    depth = _stage_depth(product)
    for tile in TILES:
        run = _run(tile, product)
        if run is None or tile.columns >= 2 * round_up(product.space.columns, 32):
            continue
        for a, b, mode in _operands(product, tile, depth, run):
            gemm = _Gemm(product, device, tile, depth, run, a, b, mode)
            if gemm.blocks and gemm.stages >= 2:
                yield Candidate(gemm.name, (step,), gemm.seconds(), gemm.build)


def _stage_depth(product: Product) -> int:
    """The widest swizzle that pads the depth, or each tap of a filter, by a quarter at most."""
    step = product.step
    length = step.image.shape[-1] // product.space.batches if isinstance(step, ConvStep) else 0
    length = length or product.depth
    return next(d for d in (128, 64, 32) if 4 * round_up(length, d) <= 5 * round_up(length, 32))


def _run(tile: Tile, product: Product) -> int | None:
    """The widest run whose epilogue fits the registers that the sums leave."""
    space, length = product.space, cost.instruction_count(product.step.formula)
    if tile.sums * length > _MOST_EPILOGUE_INSTRUCTIONS and tile.sums > 32:
        return None
    runs = (16, 8, 4) if isinstance(product.step, ConvStep) else (8, 2)
    for run in runs:
        fits = tile.sums + _epilogue_registers(space, tile, run) <= tile.registers
        whole = tile.width % (4 * run) == 0 and (space.columns % run == 0 or run == runs[-1])
        if fits and whole and run <= product.widest_run:
            return run
    return None


def _epilogue_registers(space: Space, tile: Tile, run: int) -> int:
    """A residual of bytes is loaded for a whole tile ahead, and the rest for one run."""
    nbytes = sum(run * view.buffer.itemsize for view in space.outputs)
    for view in space.inputs:
        width = max(view.buffer.itemsize * (run if view.strides[-1] else 1), 4)
        is_ahead = view.strides[-1] and view.buffer.itemsize == 1
        copies = tile.sums // run if is_ahead else 2 * tile.slabs
        nbytes += width * (copies if space.varies_by_row(view) else 1)
    temporaries = run + cost.instruction_count(space.formula) // 10 * 10
    return nbytes // 4 + temporaries + _OTHER_REGISTERS


def _operands(
    product: Product, tile: Tile, depth: int, run: int
) -> Iterator[tuple[tma.Feed, tma.Feed, str]]:
    """Each way to feed a tile: the two sources, and the `Right` of hopper.cuh."""
    step, groups = product.step, product.space.batches
    if isinstance(step, MatmulStep):
        a, b = tma.matrix(step.a, tile.rows, depth), tma.matrix(step.b, tile.columns, depth)
        if a and b:
            yield a, b, "plain"
        return
    b = tma.weights(step, groups, tile.columns, depth, run)
    if groups == 1 and is_pointwise(step):
        rows = reshaped(step.image, (1, 1, product.space.rows, product.depth))
        a = tma.matrix(rows, tile.rows, depth)
    else:
        a = tma.windows(step, groups, tile.rows, depth)
    if a:
        yield a, b, "packed"
    if a and groups == 1:
        yield a, b, "resident"
        patches = tma.patches(step, tile.rows, depth)
        if patches and 1 < patches.taps <= _MOST_PATCH_TAPS:
            yield patches, b, "resident"


@dataclass(frozen=True)
class _Gemm:
    product: Product
    device: Device
    tile: Tile
    depth: int
    run: int
    a: tma.Feed
    b: tma.Feed
    mode: str

    @property
    def name(self) -> str:
        form = "patches" if self.a.taps > 1 else self.mode
        return f"wgmma_{self.tile.rows}x{self.tile.columns}x{self.tile.teams}_{form}"

    @property
    def is_resident(self) -> bool:
        return self.mode == "resident"

    @property
    def down(self) -> int:
        return ceil_div(self.a.rows, self.tile.rows)

    @property
    def across(self) -> int:
        return ceil_div(self.b.rows, self.tile.columns)

    @property
    def tiles(self) -> int:
        return self.product.space.batches * self.down * self.across

    @property
    def blocks(self) -> int:
        """A multiple of `across` keeps each block in the columns whose weights it holds."""
        grain = self.across if self.is_resident else 1
        return min(self.tiles, self.device.multiprocessors // grain * grain)

    @property
    def turns(self) -> int:
        return ceil_div(self.tiles, self.blocks)

    @property
    def weight_bytes(self) -> int:
        return self.b.steps * self.tile.columns * self.depth * self.is_resident

    @property
    def left_bytes(self) -> int:
        return self.a.loaded_rows * self.depth

    @property
    def loaded_bytes(self) -> int:
        return self.left_bytes + self.tile.columns * self.depth * (not self.is_resident)

    @property
    def stage_bytes(self) -> int:
        return round_up(self.loaded_bytes, _STAGE_ALIGNMENT)

    @property
    def stages(self) -> int:
        room = self.device.shared_bytes_per_block - _BARRIER_BYTES - self.weight_bytes
        return min(room // self.stage_bytes, _MOST_STAGES, max(self.turns * self.a.steps, 2))

    def build(self, memory: Memory) -> Launch:
        tile, space = self.tile, self.product.tiled_space(self.run, self.tile.columns)
        finish, epilogue = "Epilogue", space.argument(memory)
        if self.a.unpadding:
            finish, epilogue = template("Unpadded", finish), (epilogue, *self.a.unpadding)
        shape = template("HopperTile", *astuple(tile), tile.registers)
        sources = self.a.type, self.b.type
        kind = template("HopperGemm", shape, self.depth, *sources, finish, f"Right::{self.mode}")
        definitions = [define_epilogue("Epilogue", space)]
        kernel = Kernel(self.name, "hopper.cuh", definitions, kind, tile.threads)
        sizes = self.weight_bytes, self.stage_bytes, self.left_bytes, self.loaded_bytes
        ring = divisor(self.stages), *ints(*sizes)
        feeds = self.a.argument(memory), self.b.argument(memory)
        members = (*feeds, epilogue, self._order(), ring, *ints(self.a.steps))
        shared_bytes = _BARRIER_BYTES + self.weight_bytes + self.stages * self.stage_bytes
        return kernel.launch(memory, (self.blocks,), members, shared_bytes)

    def seconds(self) -> float:
        tile, space, steps = self.tile, self.product.space, self.a.steps
        outputs, depth = tile.rows * tile.columns, self.b.steps * self.depth
        # Each thread loads its columns' constants for its own few rows, through L1.
        reloaded = self._reloaded_column_bytes() / (2 * tile.slabs)
        # Each row of a load or store takes a cycle of L1, however narrow the runs.
        accesses = sum(v.strides[-1] * space.varies_by_row(v) for v in space.inputs + space.outputs)
        exchange = 4 if self.mode == "plain" and self.run > 2 else 0
        formula = cost.instruction_count(space.formula) + exchange + reloaded / 8 + 8 / self.run
        operands = depth * tile.rows * tile.across * (1 + tile.width / 64)
        part_sectors = max(8 / (self.run * space.outputs[0].buffer.itemsize), 1)
        work = cost.Work(
            blocks=self.tiles,
            threads=tile.threads,
            macs=outputs * depth,
            instructions=outputs * formula,
            global_traffic=steps * self.loaded_bytes
            + outputs * epilogue_traffic(space) * part_sectors,
            shared_traffic=operands
            + steps * self.loaded_bytes
            + outputs * (reloaded + accesses * 32 / self.run),
            latency=steps * max(cost.MEMORY_LATENCY / (self.stages - 1), _STEP_CYCLES),
        )
        return cost.persistent(
            self.device, work, self.turns, tile.teams, self.weight_bytes, self.product.bytes_moved
        )

    def _reloaded_column_bytes(self) -> int:
        """Of one column, for each tile; none if they can stay in registers."""
        space, tile = self.product.space, self.tile
        views = [view for view in space.inputs if view.strides[-1]]
        by_row = sum(view.buffer.itemsize for view in views if space.varies_by_row(view))
        by_column = sum(view.buffer.itemsize for view in views) - by_row
        held = tile.sums * (4 + by_row) + tile.width // 4 * by_column
        stay = self.is_resident and held <= 4 * (tile.registers - _OTHER_REGISTERS)
        return 0 if stay else by_column

    def _order(self) -> Argument:
        """Bands pay only where B is too large for L2."""
        is_large = self.b.rows * self.product.depth > self.device.l2_bytes // 4
        most = _BAND if is_large and not self.is_resident else 1
        band = next(n for n in itertools.count(most, -1) if self.down % n == 0)
        return *ints(self.tiles), *map(divisor, (band, self.across, self.down // band))
