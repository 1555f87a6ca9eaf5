"""A CUDA backend that takes each kernel in turn, where the usual one takes the fastest."""

from collections.abc import Sequence
from typing import Any

from gq.backends.cuda.backend import CudaBackend
from gq.backends.cuda.candidate import Candidate


class Rotation(CudaBackend):
    def __init__(self, usual: Any) -> None:
        super().__init__(usual.driver, self._pick)
        self._tried: set[str] = set()
        self._offered: set[str] = set()

    def has_more(self) -> bool:
        """True if the plans since the last call passed over a kernel that has had no turn."""
        offered, self._offered = self._offered, set()
        return not offered <= self._tried

    def _pick(self, options: Sequence[Candidate]) -> Candidate:
        self._offered.update(option.name for option in options)
        pick = next((option for option in options if option.name not in self._tried), options[0])
        self._tried.add(pick.name)
        return pick
