"""An emulated card on which chosen kernels misbehave, and whose clock tests can set."""

import os
import time
from dataclasses import replace

from gq.backends.cuda.driver import H100, KernelError
from gq.backends.cuda.driver.emulator import EmulatorDriver
from gq.errors import DeviceError

DEVICE = replace(H100, name="emulated card", multiprocessors=2)


class FaultyCard(EmulatorDriver):
    """`habits` maps the start of a kernel's name to a fault, or to the seconds that it takes."""

    def __init__(self, habits):
        super().__init__(DEVICE)
        self.habits = habits

    def record(self, launches):
        name = launches[0].source.entry
        habit = next((h for start, h in self.habits.items() if name.startswith(start)), 1e-4)
        self.seconds = habit * len(launches) if isinstance(habit, float) else 1.0
        match habit:
            case "hangs":
                time.sleep(600)
            case "dies":
                os._exit(9)
            case "faults":
                raise DeviceError("an illegal address")
            case "is refused":
                raise KernelError("too many resources")
            case "writes nothing":
                return super().record([])
        return super().record(launches[:1])

    def time(self, graph, repeats):
        graph.replay()
        return [self.seconds] * repeats


def no_card():
    raise DeviceError("the card is in exclusive use")
