"""What the planner of each kind of step is given, and what it gives back."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gq.backends.cpu import native
from gq.backends.cpu.heap import Heap, Relative, address_of
from gq.backends.cpu.isa import PORTABLE, Isa
from gq.backends.cpu.jobs import Task
from gq.runtime.views import Buffer, View

_ITEMS_PER_THREAD = 4  # enough to even out a thread that starts late or runs slowly
_LEAST_ITEM_CYCLES = 3000  # handing work to another core costs about as much
_USUAL_ITEM_CYCLES = 60_000


class Planned(NamedTuple):
    kernel: str
    task: Task
    scratch_bytes: int


@dataclass
class Weights:
    """The packed weights that an engine's plans share."""

    heap: Heap = field(default_factory=lambda: Heap(1 << 18))
    _packed: dict[Hashable, Any] = field(default_factory=dict)

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._packed:
            self._packed[key] = make()
        return self._packed[key]


@dataclass
class Site:
    """One plan in the making."""

    isa: Isa
    threads: int
    weights: Weights
    heap: Heap
    places: dict[Buffer, int]

    def kernel(self, name: str, *parameters: Hashable) -> int:
        return native.address(name, self.isa, *parameters)

    def address(self, view: View) -> int:
        """Only for storing in a record as it is, since it may be `Relative`."""
        buffer, offset = view.buffer, view.offset * view.buffer.itemsize
        if buffer.data is not None and buffer not in self.places:
            self.places[buffer] = self.heap.put(buffer.data)
        return self.places[buffer] + offset if buffer in self.places else Relative(offset, buffer)

    def table_address(self, view: View) -> int:
        """No read leaves a table, so a constant one, which may be huge, needs no padded copy."""
        if view.buffer.data is None:
            return self.address(view)
        return address_of(view.buffer.data) + view.offset * view.buffer.itemsize

    def items_for(self, cycles: float) -> int:
        """How many pieces work of about this length is best cut into."""
        if self.threads == 1 or cycles < _LEAST_ITEM_CYCLES * self.threads:
            return max(min(int(cycles / _LEAST_ITEM_CYCLES), self.threads), 1)
        each = int(cycles / (self.threads * _USUAL_ITEM_CYCLES))
        return self.threads * max(min(each, _ITEMS_PER_THREAD), 1)

    def task(self, driver: str, items: int, *jobs: tuple[int, ...]) -> Task:
        """Drivers have no vector code, so one build serves every instruction set."""
        return Task(native.address(driver, PORTABLE), self.heap.records(*jobs), items)
