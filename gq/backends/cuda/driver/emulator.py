"""The driver that runs the real kernel sources on the CPU, checking them as they go."""

import ctypes
import functools
import mmap
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from gq.backends.cuda.driver import host_abi, host_compiler
from gq.backends.cuda.driver.arguments import Parameters, buffers, check_limits, three
from gq.backends.cuda.driver.host_abi import Counters
from gq.backends.cuda.driver.protocol import (
    H100,
    Buffer,
    Device,
    Graph,
    KernelError,
    Launch,
    OutOfMemoryError,
    Source,
    compile_workers,
)

# Fresh memory reads as 127, a huge float or a half NaN, so that relying on it shows.
_JUNK = 0x7F
# Around each allocation, lest an access past its end land in the next one and pass for valid.
_GAP_BYTES = 64 << 10
_FIRST_STAMP = 2
_LAST_STAMP = 1 << 30


class _Allocation:
    """Host memory, and the last write and read of each byte. Untouched pages cost nothing."""

    def __init__(self, nbytes: int) -> None:
        self.data = _pages(nbytes + 2 * _GAP_BYTES)[_GAP_BYTES:-_GAP_BYTES]
        self.stamps = _pages(8 * nbytes).view(np.uint32).reshape(2, nbytes)
        self.written = ctypes.c_uint32(False)
        self.data.fill(_JUNK)


@dataclass(frozen=True)
class _Prepared:
    launch: Launch
    kernel: host_compiler.HostKernel
    parameters: Parameters
    regions: ctypes.Array[host_abi.Region]


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]


class EmulatorDriver:
    """Poses as `device`. A race or a stray access raises `KernelError`, with its source line.

    With `count_traffic`, `counters` describes each launch of the last run or replay.
    """

    def __init__(self, device: Device = H100, count_traffic: bool = False) -> None:
        self.device = replace(device, name=f"emulated {device.name.removeprefix('emulated ')}")
        self.count_traffic = count_traffic
        self.counters: list[Counters] = []
        self._kernels: dict[Source, host_compiler.HostKernel] = {}
        self._allocations: weakref.WeakSet[_Allocation] = weakref.WeakSet()
        self._next_stamp = _FIRST_STAMP
        self._lock = threading.Lock()

    def compile(self, sources: Iterable[Source]) -> None:
        missing = list(dict.fromkeys(source for source in sources if source not in self._kernels))
        if not missing:
            return
        build = functools.partial(host_compiler.kernel_image, arch=self.device.arch)
        with ThreadPoolExecutor(compile_workers()) as pool:
            runtime = pool.submit(host_compiler.runtime)
            images = list(pool.map(build, missing))
            runtime.result()
        self._kernels.update(zip(missing, map(host_compiler.load_kernel, images), strict=True))

    def allocate(self, nbytes: int) -> Buffer:
        try:
            allocation = _Allocation(nbytes)
        except OSError as error:
            raise OutOfMemoryError(
                f"the emulator is out of memory for {nbytes:,} bytes; use a smaller batch"
            ) from error
        self._allocations.add(allocation)
        return Buffer(allocation.data.ctypes.data, nbytes, allocation)

    def fill(self, buffer: Buffer, byte: int) -> None:
        ctypes.memset(buffer.address, byte, buffer.nbytes)

    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        array = np.ascontiguousarray(array)
        ctypes.memmove(buffer.view(0, array.nbytes).address, array.ctypes.data, array.nbytes)

    def download(self, buffer: Buffer, out: np.ndarray) -> None:
        if not out.flags.c_contiguous:
            raise ValueError("a download needs a C-contiguous array")
        ctypes.memmove(out.ctypes.data, buffer.view(0, out.nbytes).address, out.nbytes)

    def run(self, launches: Sequence[Launch]) -> None:
        self.record(launches).replay()

    def record(self, launches: Sequence[Launch]) -> Graph:
        self.compile(launch.source for launch in launches)
        return _Graph(functools.partial(self._replay, list(map(self._prepare, launches))))

    def synchronize(self) -> None:
        """Work is done by the time it is queued."""

    def time(self, graph: Graph, repeats: int) -> list[float]:
        """The emulator's own running time, which says nothing about a GPU's."""
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            graph.replay()
            seconds.append(time.perf_counter() - start)
        return seconds

    def _prepare(self, launch: Launch) -> _Prepared:
        check_limits(launch, self.device)
        kernel = self._kernels[launch.source]
        parameters = Parameters(launch, kernel.parameter_sizes, host_abi.encode_tensor_map)
        regions = [_region(buffer) for buffer in buffers(launch.arguments)]
        return _Prepared(launch, kernel, parameters, (host_abi.Region * len(regions))(*regions))

    def _replay(self, launches: Sequence[_Prepared]) -> None:
        with self._lock:
            self.counters = [self._launch(prepared) for prepared in launches]

    def _launch(self, prepared: _Prepared) -> Counters:
        if self._next_stamp > _LAST_STAMP:
            self._forget_accesses()
        launch = prepared.launch
        request = host_abi.Request(
            kernel=prepared.kernel.address,
            arguments=prepared.parameters.address,
            regions=prepared.regions,
            region_count=len(prepared.regions),
            grid=three(launch.grid),
            block=three(launch.block),
            shared_bytes=launch.shared_bytes,
            overlaps=launch.overlaps and self.device.arch >= 90,
            count_traffic=self.count_traffic,
            next_stamp=self._next_stamp,
        )
        host_compiler.runtime().gq_emulator_launch(request)
        self._next_stamp = request.next_stamp
        if request.fault:
            places = prepared.kernel.locate(offset for offset in request.frames if offset)
            where = f" (at {' < '.join(places)})" if places else ""
            raise KernelError(f"{launch.source.entry}: {request.fault.decode()}{where}")
        return Counters(*request.counters)

    def _forget_accesses(self) -> None:
        """Start the stamps afresh, long before they could wrap."""
        for allocation in self._allocations:
            if allocation.written:
                allocation.stamps.fill(0)
        self._next_stamp = _FIRST_STAMP


def _pages(nbytes: int) -> np.ndarray:
    """Zeros from the system itself; the heap would touch them all, and keep them once freed."""
    return np.frombuffer(mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE), np.uint8, nbytes)


def _region(buffer: Buffer) -> host_abi.Region:
    allocation = buffer.owner
    assert isinstance(allocation, _Allocation), "the buffer belongs to another driver"
    offset = buffer.address - allocation.data.ctypes.data
    last_write, last_read = (row.ctypes.data + row.itemsize * offset for row in allocation.stamps)
    written = ctypes.addressof(allocation.written)
    return host_abi.Region(buffer.address, buffer.nbytes, last_write, last_read, None, written)
