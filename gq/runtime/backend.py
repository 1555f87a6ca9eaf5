"""What the engine asks of a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gq.runtime.program import Program, Step


@dataclass(frozen=True)
class Launch:
    """One kernel call of a forward pass, as reports see it."""

    kernel: str  # names the variant, such as "conv_mma_128x64"
    steps: tuple[Step, ...]  # the steps that it carries out; none for a helper such as a repack
    source: str
    bytes_moved: int  # the size of the tensors and weights that it reads and writes


class Plan(Protocol):
    """A program made ready to run. The engine never runs one plan from two threads at once."""

    @property
    def launches(self) -> Sequence[Launch]: ...

    @property
    def nbytes(self) -> int:
        """The memory that dropping this plan would free."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """New arrays for the outputs, from C-contiguous inputs of the program's types."""

    def time(self, inputs: Sequence[Any], repeats: int) -> list[float]:
        """The seconds that each of `repeats` forward passes takes, inputs already on the device."""

    def profile(self, inputs: Sequence[Any], repeats: int) -> list[float]:
        """The median seconds of each launch."""


class Backend(Protocol):
    """One engine's hold on a device. It keeps what plans share: kernels and packed weights."""

    @property
    def name(self) -> str: ...

    def adopt(self, array: Any) -> Any:
        """An input that is not a NumPy array, as one, or as an array on this device."""

    def plan(self, program: Program) -> Plan: ...
