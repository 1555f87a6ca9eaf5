"""The contract between the CUDA backend and the device that runs its kernels."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from gq.backends.cuda.driver.tensor_map import TensorMap
from gq.errors import DeviceError


class KernelError(DeviceError):
    """A kernel does not compile, cannot be launched as asked, or faults."""


class OutOfMemoryError(DeviceError):
    """The device has no room for an allocation."""


@dataclass(frozen=True)
class Device:
    """What planning may know about a card."""

    name: str
    arch: int  # compute capability: 90 is 9.0
    multiprocessors: int
    shared_bytes_per_block: int
    shared_bytes_per_multiprocessor: int
    l2_bytes: int
    driver_version: int = 0


H100 = Device("H100", 90, 132, 232_448, 233_472, 50 << 20)
A100 = Device("A100", 80, 108, 166_912, 167_936, 40 << 20)
T4 = Device("T4", 75, 40, 65_536, 65_536, 4 << 20)


@dataclass(frozen=True)
class Source:
    """CUDA C++ that defines `extern "C" __global__ void <entry>(...)`.

    It may include any header of `cuda_kernels`, and no other.
    """

    text: str = field(repr=False)
    entry: str


@dataclass(frozen=True)
class Buffer:
    """A range of device memory, which keeps its allocation alive."""

    address: int
    nbytes: int
    owner: object = field(compare=False, repr=False)

    def view(self, offset: int, nbytes: int) -> "Buffer":
        """A part of this range."""
        if not 0 <= offset <= offset + nbytes <= self.nbytes:
            raise ValueError(f"{nbytes} bytes at {offset} are outside a buffer of {self.nbytes}")
        return Buffer(self.address + offset, nbytes, self.owner)


# A buffer is a pointer and None a null one, a NumPy scalar goes by value with its own size, and a
# tuple is a C struct of its members.
type Argument = Buffer | np.generic | TensorMap | tuple[Argument, ...] | None


@dataclass(frozen=True)
class Launch:
    """One run of a kernel, which touches no memory but the buffers among its arguments."""

    source: Source
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    # The kernel calls `ptx::wait_for_previous_launch`, so it may start before the last one ends.
    overlaps: bool = False


class Graph(Protocol):
    """Recorded launches. It keeps their buffers alive."""

    def replay(self) -> None:
        """Queue them all."""


class Driver(Protocol):
    """A device with one queue of work, which runs in order."""

    device: Device

    def compile(self, sources: Iterable[Source]) -> None:
        """Build and load kernels, several at a time. Launching does so too, where needed."""

    def allocate(self, nbytes: int) -> Buffer:
        """Memory of unspecified content, aligned to 256 bytes and freed with its last view."""

    def fill(self, buffer: Buffer, byte: int) -> None:
        """Queue the setting of every byte."""

    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        """Copy an array, in C order, to the start of a buffer. The array may change on return."""

    def download(self, buffer: Buffer, out: np.ndarray) -> None:
        """Wait for the queue, then fill a C-contiguous array from the start of a buffer."""

    def run(self, launches: Sequence[Launch]) -> None:
        """Queue launches one by one."""

    def record(self, launches: Sequence[Launch]) -> Graph:
        """Turn launches into one CUDA graph, without running them."""

    def synchronize(self) -> None:
        """Wait for the queue."""

    def time(self, graph: Graph, repeats: int) -> list[float]:
        """Seconds taken by each of `repeats` replays, by the device's own clock."""


def compile_workers() -> int:
    """How many kernels a driver compiles at a time."""
    return min(os.cpu_count() or 1, 16)
