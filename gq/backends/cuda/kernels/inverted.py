"""An inverted residual block, fused: expand, depthwise and, where it follows directly, project."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gq.backends.cuda import cost
from gq.backends.cuda.candidate import Candidate, Kernel, bytes_moved
from gq.backends.cuda.codegen.epilogue import define_epilogue
from gq.backends.cuda.codegen.printer import c_type
from gq.backends.cuda.codegen.space import Space
from gq.backends.cuda.codegen.text import ceil_div, divisor, ints, round_up, template
from gq.backends.cuda.driver import Argument, Device, Launch
from gq.backends.cuda.flow import Flow, has_side_channel
from gq.backends.cuda.kernels.chain import pointwise_source
from gq.backends.cuda.kernels.gemm import BARRIER_LATENCY, SHORT_FORMULA, SPLIT_LATENCY, Tile
from gq.backends.cuda.kernels.product import (
    Product,
    geometry_argument,
    is_pointwise,
    is_ungrouped,
    panel_pitch,
)
from gq.backends.cuda.kernels.windows import Patch, is_depthwise
from gq.backends.cuda.memory import Memory
from gq.runtime.program import ConvStep, Step
from gq.runtime.views import Buffer

_THREADS, _CHUNK = 128, 32
_MOST_INPUT_CHANNELS = 256
_MOST_HALO_ROWS = 384
_MOST_HELD_REGISTERS = 140  # for sums, and for a patch's pixels and filters
_SPLITS = (1, 3, 6)


def fusions(last: Step, flow: Flow, device: Device) -> Iterator[Candidate]:
    if not isinstance(last, ConvStep):
        return
    project = Product.of(last) if is_ungrouped(last) else None
    depthwise = pointwise_source(last, flow) if project else last
    expand = _expansion(depthwise, flow) if depthwise else None
    if not depthwise or not expand:
        return
    steps = [expand.step, depthwise] + [last] * bool(project)
    hidden = flow.hidden(steps, [step.reads[0] for step in steps[1:]])
    if depthwise.image.buffer not in hidden or has_side_channel(steps):
        return
    for patch in Patch.all_for(depthwise):
        block = _Block(expand, patch, project, hidden)
        if block.fits(device):
            yield from (variant.candidate(device) for variant in block.shared_out(device))


def _expansion(depthwise: ConvStep, flow: Flow) -> Product | None:
    step = flow.writer(depthwise.image)
    if not is_depthwise(depthwise) or not is_ungrouped(step):
        return None
    fits = step.shape[-1] == depthwise.shape[-1] and len(step.outputs) == 1
    product = Product.of(step) if fits and is_pointwise(step) else None
    usable = product and product.a.width >= 4 and product.depth <= _MOST_INPUT_CHANNELS
    return product if usable else None


@dataclass(frozen=True)
class _Block:
    expand: Product
    patch: Patch
    project: Product | None
    hidden: frozenset[Buffer]
    splits: int = 1

    @property
    def name(self) -> str:
        kind = "inverted" if self.project else "expand_depthwise"
        return "{}_{}x{}".format(kind, *self.tile) + "_split" * self.adds_up

    @property
    def adds_up(self) -> bool:
        return bool(self.project) and self.grid[1] > 1

    @property
    def tile(self) -> tuple[int, ...]:
        return tuple(4 * n for n in self.patch.size)

    @property
    def tiles(self) -> tuple[int, ...]:
        """Images, and tiles down and across each."""
        step = self.patch.step
        return step.shape[0], *map(ceil_div, step.geometry.output, self.tile)

    @property
    def chunks(self) -> int:
        """Of one block."""
        return ceil_div(self.expand.space.columns, _CHUNK * self.splits)

    @property
    def grid(self) -> tuple[int, int]:
        return math.prod(self.tiles), ceil_div(self.expand.space.columns, _CHUNK * self.chunks)

    @property
    def halo_rows(self) -> int:
        tall, wide = self.tile
        return round_up(math.prod(replace(self.patch, size=(tall, wide)).reach), 64)

    @property
    def projection(self) -> Tile:
        """How the four warps share the projection; it has no columns if there is none."""
        rows = math.prod(self.tile)
        down = min(rows // 16, 4)
        columns = ceil_div(self.project.space.columns if self.project else 0, 4 // down)
        columns = round_up(columns, 16 if columns <= 16 else 32)
        return Tile(rows, columns * (4 // down), 64, rows // down, columns, 1, 2)

    @property
    def shared_bytes(self) -> int:
        pitch, projection = panel_pitch(self.expand.depth), self.projection
        stages = 3 * _CHUNK * (pitch + projection.columns)
        return stages + self.halo_rows * (pitch + 48) + projection.rows * _CHUNK

    @property
    def held_registers(self) -> int:
        return self.projection.sums + self.patch.registers + self.halo_rows // 4

    @property
    def resident(self) -> int:
        """A third block fits if the formulas are short enough to leave it registers."""
        longest = max(
            cost.instruction_count(s.formula) for s in (self.expand.step, self.patch.step)
        )
        held = self.held_registers + self.projection.sums * self.adds_up
        return 3 if held <= 125 and longest <= SHORT_FORMULA else 1

    def fits(self, device: Device) -> bool:
        small = self.halo_rows <= _MOST_HALO_ROWS and self.held_registers <= _MOST_HELD_REGISTERS
        spaced = self.patch.size[1] * self.patch.step.geometry.strides[1] in (2, 4)
        fitting = self.shared_bytes <= device.shared_bytes_per_block
        return small and spaced and fitting and self.patch.size[0] <= 2

    def shared_out(self, device: Device) -> list[_Block]:
        """The ways to share the wide channels between blocks, where tiles alone are too few."""
        wanted = ceil_div(4 * device.multiprocessors, self.grid[0])
        if not self.project:
            return [replace(self, splits=wanted)]
        counts = (n for n in _SPLITS if n <= min(wanted, self.chunks))
        return [replace(self, splits=count) for count in counts]

    def candidate(self, device: Device) -> Candidate:
        last = (self.project.step,) if self.project else ()
        steps = (self.expand.step, self.patch.step, *last)
        seconds = cost.estimate(device, self._work(), bytes_moved(steps, self.hidden))
        name = f"{self.name}{self.splits}" if self.adds_up else self.name
        return Candidate(name, steps, seconds, self._build, self.hidden)

    def _build(self, memory: Memory) -> Launch:
        expand, step = self.expand, self.patch.step
        filtered = Space.of(step).with_run(4)
        passed = self.project.step.reads[0].buffer if self.project else None
        definitions = [
            define_epilogue("Expansion", expand.space.with_run(8), step.image.buffer),
            define_epilogue("Filtered", filtered, passed, self.hidden),
        ]
        project_kind, project = self._projecting(memory, definitions)
        depth = ceil_div(expand.depth, 32), panel_pitch(expand.depth)
        layers = "Expansion", self.patch.type, "Filtered", project_kind
        kind = template("Inverted", expand.a.type, *depth, *layers)
        members = (
            *expand.members(memory, 8),
            *(self.patch.packed(memory), filtered.argument(memory), project),
            geometry_argument(step.image, step.geometry),
            *(divisor(self.tiles[2]), divisor(self.tiles[1]), *ints(self.chunks * _CHUNK)),
        )
        kernel = Kernel(self.name, "inverted.cuh", definitions, kind, _THREADS, self.resident)
        return kernel.launch(memory, self.grid, members, self.shared_bytes)

    def _projecting(self, memory: Memory, definitions: list[str]) -> tuple[str, Argument]:
        if not self.project:
            return "NoProjection", ()
        tile, operand = self.projection, c_type(self.project.step.reads[0].dtype)
        space = self.project.space.with_run(min(tile.run(self.project), 8))
        definitions.append(define_epilogue("Projected", space))
        kind = template("Projection", tile.type, operand, "Projected", self.adds_up)
        weights = self.project.b.argument(memory)
        return kind, (weights, space.argument(memory), tile.split(memory, self.grid))

    def _work(self) -> cost.Work:
        depth, projection = round_up(self.expand.depth, 32), self.projection
        channels, outputs = self.chunks * _CHUNK, projection.rows * projection.columns
        expanding = self.halo_rows * (cost.instruction_count(self.expand.step.formula) + 1)
        filtering = (self.patch.instructions + 60) * _THREADS / _CHUNK
        finishing = cost.instruction_count(self.project.step.formula) + 3 if self.project else 0
        stored = outputs * (2 + 4 * self.grid[1] * self.adds_up) or projection.rows * channels
        return cost.Work(
            blocks=math.prod(self.grid),
            threads=_THREADS,
            registers=min(self.held_registers + 72, 168 if self.resident == 3 else 255),
            shared_bytes=self.shared_bytes,
            macs=channels * (self.halo_rows * depth + outputs),
            instructions=channels * (expanding + filtering) + outputs * finishing + 300 * _THREADS,
            global_traffic=self.halo_rows * depth
            + channels * (depth + projection.columns)
            + stored,
            shared_traffic=channels * self.halo_rows * (depth / _CHUNK + 4),
            latency=cost.MEMORY_LATENCY * (2 + self.chunks / 2)
            + 2 * BARRIER_LATENCY * self.chunks
            + SPLIT_LATENCY * self.adds_up,
        )
