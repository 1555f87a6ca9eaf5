"""A CUDA backend that takes each kernel in turn, where the usual one takes the fastest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gq.backends.cuda.backend import CudaBackend
from gq.backends.cuda.candidate import Candidate
from gq.backends.cuda.plan import CudaPlan
from gq.backends.cuda.selection import schedule
from gq.runtime.program import Program


class Rotation(CudaBackend):
    def __init__(self, usual: Any) -> None:
        super().__init__(usual.driver, self._pick)
        self._tried: set[str] = set()
        self.has_more = False  # another plan of the last program would try another kernel

    def plan(self, program: Program) -> CudaPlan:
        taken = self._next_kernels(program)
        try:
            return super().plan(program)
        finally:
            self._tried |= taken
            self.has_more = not self._next_kernels(program) <= self._tried

    def _next_kernels(self, program: Program) -> set[str]:
        return {option.name for option in schedule(program, self.driver.device, self._pick)}

    def _pick(self, options: Sequence[Candidate]) -> Candidate | None:
        untried = next((option for option in options if option.name not in self._tried), None)
        if len(options[0].steps) == 1:
            return untried or options[0]
        return replace(untried, seconds=0.0) if untried else None
