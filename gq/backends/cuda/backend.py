"""The backend for NVIDIA GPUs, and for the emulator that stands in for one."""

from typing import Any

import numpy as np

from gq.backends.cuda.driver import Driver
from gq.backends.cuda.memory import Constants
from gq.backends.cuda.plan import CudaPlan
from gq.backends.cuda.selection import Judge, schedule, trust_estimates
from gq.runtime.program import Program


class CudaBackend:
    """`judge` picks each launch from its candidates; see `gq.backends.cuda.selection`."""

    def __init__(self, driver: Driver, judge: Judge = trust_estimates) -> None:
        self.driver = driver
        self.name = "emulator" if driver.device.name.startswith("emulated") else "cuda"
        self._judge = judge
        self._constants = Constants(driver)

    def adopt(self, array: Any) -> Any:
        return np.from_dlpack(array)

    def plan(self, program: Program) -> CudaPlan:
        chosen = schedule(program, self.driver.device, self._judge)
        return CudaPlan(self._constants, program, chosen)
