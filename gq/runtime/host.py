"""Running a function on each operator's NumPy reference: the `reference` device and host stages."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.ir import Function, evaluate
from gq.runtime.backend import Launch


@dataclass(frozen=True)
class HostPlan:
    """It neither fuses nor lowers, so it shares none of the backends' possible mistakes."""

    function: Function
    sizes: Mapping[str, int]
    launches: Sequence[Launch] = ()
    nbytes: int = 0

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.function.params, map(to_host, inputs), strict=True))
        results = evaluate(self.function.body, given, self.sizes)
        return [np.array(result, order="C") for result in results]

    def time(self, inputs: Sequence[Any], repeats: int) -> list[float]:
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            self.run(inputs)
            seconds.append(time.perf_counter() - start)
        return seconds

    def profile(self, inputs: Sequence[Any], repeats: int) -> list[float]:
        return []


def to_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else np.from_dlpack(array, device="cpu")
