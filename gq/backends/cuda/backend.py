"""The backend for NVIDIA GPUs, and for the emulator that stands in for one."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from gq.backends.cuda.driver import Driver, nvrtc
from gq.backends.cuda.driver.gpu import GpuDriver
from gq.backends.cuda.memory import Constants
from gq.backends.cuda.plan import CudaPlan
from gq.backends.cuda.selection import Judge, schedule, trust_estimates
from gq.backends.cuda.transfer import GpuTransfers, Run, Transfers
from gq.backends.cuda.tuning.qualification import Qualifier, tuning_budget
from gq.runtime.program import Program


class CudaBackend:
    """On a GPU, kernels are qualified and tuned; on the emulator, the cost model picks them.

    A `judge` overrides both; see `gq.backends.cuda.selection`.
    """

    def __init__(self, driver: Driver, judge: Judge | None = None) -> None:
        self.driver = driver
        self.name = "emulator"
        self._constants = Constants(driver)
        self._transfers = Transfers(driver)
        self._schedule = partial(schedule, device=driver.device, judge=judge or trust_estimates)
        if isinstance(driver, GpuDriver):
            self.name = "cuda"
            self._transfers = GpuTransfers(driver)
            if judge is None:
                reopen = partial(type(driver), driver.index)
                qualifier = Qualifier(driver.device, reopen, nvrtc.version(), tuning_budget())
                self._schedule = partial(qualifier.schedule)

    def adopt(self, array: Any) -> Any:
        return self._transfers.adopt(array)

    def plan(self, program: Program) -> CudaPlan:
        return CudaPlan(self._constants, program, self._schedule(program), self._transfers)

    def pipeline(self, run: Run, batches: Iterable[Sequence[Any]]) -> Iterator[list[Any]]:
        """`map(run, batches)` as host arrays, with each batch's copies beside another's work."""
        return self._transfers.pipeline(run, batches)
