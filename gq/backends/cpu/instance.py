"""A program laid out in memory: its arena and a task for each step."""

from gq.backends.cpu.elementwise import plan_map, plan_rows
from gq.backends.cpu.gemm import plan_conv, plan_matmul
from gq.backends.cpu.heap import LINE, address_of, pages, round_up
from gq.backends.cpu.jobs import SLACK, Binding
from gq.backends.cpu.site import Planned, Site
from gq.backends.cpu.windows import is_depthwise, plan_depthwise, plan_pool
from gq.backends.cpu.winograd import plan_winograd, suits_winograd
from gq.runtime.memory import plan_arena
from gq.runtime.program import ConvStep, MapStep, MatmulStep, PoolStep, Program, RowStep, Step


class Instance:
    """`arguments` is the address of an array with the address of each input, then each output."""

    def __init__(self, program: Program, site: Site, arguments: int) -> None:
        outside = [view.buffer for view in program.inputs + program.outputs]
        uses = [[view.buffer for view in step.reads + step.outputs] for step in program.steps]
        offsets, size = plan_arena(uses, set(outside), LINE)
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
