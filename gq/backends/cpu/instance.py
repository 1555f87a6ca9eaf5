"""A program laid out in memory: its arena and a task for each step."""

import collections

from gq.backends.cpu.elementwise import plan_map, plan_rows
from gq.backends.cpu.gemm import plan_conv, plan_matmul
from gq.backends.cpu.heap import LINE, address_of, pages, round_up
from gq.backends.cpu.jobs import SLACK, Binding
from gq.backends.cpu.site import Planned, Site
from gq.backends.cpu.windows import is_depthwise, plan_depthwise, plan_pool
from gq.backends.cpu.winograd import plan_winograd, suits_winograd
from gq.runtime.memory import plan_arena
from gq.runtime.program import ConvStep, MapStep, MatmulStep, PoolStep, Program, RowStep, Step
from gq.runtime.views import Buffer

_CACHED_BYTES = 2 << 20


class Instance:
    """`arguments` is the address of an array with the address of each input, then each output."""

    def __init__(self, program: Program, site: Site, arguments: int) -> None:
        outside = [view.buffer for view in program.inputs + program.outputs]
        offsets, size = _place_buffers(program, set(outside), site.threads)
        self._arena = pages(size)
        start = address_of(self._arena)
        site.places.update((buffer, start + offset) for buffer, offset in offsets.items())
        self.planned = [_plan_step(site, step) for step in program.steps]
        largest = max((planned.scratch_bytes for planned in self.planned), default=0)
        self.scratch_bytes = round_up(largest + SLACK, 4096)
        self.bindings = [
            Binding(place, arguments + 8 * outside.index(to.buffer), to, to.buffer.nbytes)
            for place, to in site.heap.relatives
        ]
        self._heap = site.heap

    @property
    def nbytes(self) -> int:
        return self._arena.nbytes + self._heap.nbytes


def _plan_step(site: Site, step: Step) -> Planned:
    match step:
        case ConvStep() if is_depthwise(step):
            return plan_depthwise(site, step)
        case ConvStep() if suits_winograd(site, step):
            return plan_winograd(site, step)
        case ConvStep():
            return plan_conv(site, step)
        case MatmulStep():
            return plan_matmul(site, step)
        case PoolStep():
            return plan_pool(site, step)
        case RowStep():
            return plan_rows(site, step)
    assert isinstance(step, MapStep)
    return plan_map(site, step)


def _place_buffers(
    program: Program, outside: set[Buffer], threads: int
) -> tuple[dict[Buffer, int], int]:
    """Small buffers share bytes only with others of their size, which threads split alike.

    Otherwise a thread would keep writing lines that are in another core's cache.
    """
    uses: dict[int, dict[int, list[Buffer]]] = collections.defaultdict(dict)
    for index, step in enumerate(program.steps):
        for buffer in (view.buffer for view in step.reads + step.outputs):
            is_apart = threads > 1 and buffer.nbytes <= _CACHED_BYTES
            uses[buffer.nbytes if is_apart else 0].setdefault(index, []).append(buffer)
    offsets: dict[Buffer, int] = {}
    total = 0
    for steps in uses.values():
        found, size = plan_arena(list(steps.values()), outside, LINE)
        offsets.update((buffer, total + offset) for buffer, offset in found.items())
        total += size
    return offsets, total
