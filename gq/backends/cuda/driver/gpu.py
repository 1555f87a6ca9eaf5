"""The driver of a real GPU. CuPy supplies memory, streams, events and graphs."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gq.backends.cuda.driver import nvrtc
from gq.backends.cuda.driver.detection import explain, gpu_present, usable_cupy
from gq.backends.cuda.driver.protocol import Buffer, Device, Graph, Launch, OutOfMemoryError, Source
from gq.errors import DeviceError

if TYPE_CHECKING:
    from gq.backends.cuda.driver.arguments import Parameters
    from gq.backends.cuda.driver.launcher import GpuKernel

__all__ = ["GpuDriver", "gpu_present"]

_OLDEST_ARCH = 75
_OUT_OF_MEMORY = 2
_MOST_IDLE_BYTES = 1 << 28  # kept for reuse; plans of ever new sizes would pile up more


@dataclass(frozen=True)
class GpuGraph:
    """A CUDA graph, with the launches whose buffers it refers to."""

    driver: "GpuDriver"
    graph: Any
    launches: Sequence[Launch]

    def replay(self) -> None:
        with self.driver.current():
            self.graph.launch(self.driver.stream)


class GpuDriver:
    """GPU number `index`, through a stream of its own."""

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self.cupy = usable_cupy(index)
        self._runtime = self.cupy.cuda.runtime
        self._kernels: dict[Source, GpuKernel] = {}
        nvrtc.version()
        with self.current():
            self.device = self._describe()
            self.stream = self.cupy.cuda.Stream(non_blocking=True)
            self._pool = self.cupy.cuda.MemoryPool()
        if self.device.arch < _OLDEST_ARCH:
            raise DeviceError(
                f"{self.device.name} is too old: gq needs compute capability 7.5 (Turing) or "
                "later; use device='cpu'"
            )

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this card the calling thread's, and turn CuPy's errors into gq's."""
        runtime = self._runtime
        try:
            previous = runtime.getDevice()
            # Even where it is the same, since a new thread has no context until this call.
            runtime.setDevice(self.index)
            try:
                yield
            finally:
                if previous != self.index:
                    runtime.setDevice(previous)
        except self.cupy.cuda.memory.OutOfMemoryError as error:
            raise self._out_of_memory(error) from error
        except runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise self._out_of_memory(error) from error
            raise DeviceError(f"cuda:{self.index} failed: {explain(error)}") from error

    def compile(self, sources: Iterable[Source]) -> None:
        missing = list(dict.fromkeys(source for source in sources if source not in self._kernels))
        if not missing:
            return
        cubins = nvrtc.compile_cubins(missing, self.device.arch)
        with self.current():
            for source, cubin in zip(missing, cubins, strict=True):
                self._kernels[source] = _load(cubin, source.entry, self.device, self.index)

    def allocate(self, nbytes: int) -> Buffer:
        # The pool reuses a freed block only on the stream that was current here, so in order.
        with self.current(), self.stream:
            if self._pool.free_bytes() > _MOST_IDLE_BYTES:
                self._pool.free_all_blocks()
            memory = self._pool.malloc(max(nbytes, 1))
        return Buffer(memory.ptr, nbytes, (memory, self._pool))

    def fill(self, buffer: Buffer, byte: int) -> None:
        with self.current():
            self._runtime.memsetAsync(buffer.address, byte, buffer.nbytes, self.stream.ptr)

    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        array = np.ascontiguousarray(array)
        self._copy(buffer.view(0, array.nbytes).address, array.ctypes.data, array.nbytes)

    def download(self, buffer: Buffer, out: np.ndarray) -> None:
        if not out.flags.c_contiguous:
            raise ValueError("a download needs a C-contiguous array")
        self._copy(out.ctypes.data, buffer.view(0, out.nbytes).address, out.nbytes)

    def run(self, launches: Sequence[Launch]) -> None:
        parameters = self._prepare(launches)
        with self.current():
            self._launch(launches, parameters, self.stream)

    def record(self, launches: Sequence[Launch]) -> Graph:
        parameters = self._prepare(launches)
        with self.current():
            # On the driver's own stream, the capture would swallow the work of other threads.
            stream = self.cupy.cuda.Stream(non_blocking=True)
            stream.begin_capture()
            try:
                self._launch(launches, parameters, stream)
            except BaseException:
                with contextlib.suppress(self._runtime.CUDARuntimeError):
                    stream.end_capture()
                raise
            return GpuGraph(self, stream.end_capture(), tuple(launches))

    def synchronize(self) -> None:
        with self.current():
            self.stream.synchronize()

    def time(self, graph: Graph, repeats: int) -> list[float]:
        cuda = self.cupy.cuda
        with self.current():
            events = [cuda.Event() for _ in range(repeats + 1)]
            # An untimed replay lets the host run ahead, so that the first gap is like the rest.
            for event in events:
                graph.replay()
                event.record(self.stream)
            self.stream.synchronize()
            return [cuda.get_elapsed_time(*pair) / 1e3 for pair in itertools.pairwise(events)]

    def _describe(self) -> Device:
        properties = self._runtime.getDeviceProperties(self.index)
        return Device(
            name=properties["name"].decode(),
            arch=10 * properties["major"] + properties["minor"],
            multiprocessors=properties["multiProcessorCount"],
            shared_bytes_per_block=properties["sharedMemPerBlockOptin"],
            shared_bytes_per_multiprocessor=properties["sharedMemPerMultiprocessor"],
            l2_bytes=properties["l2CacheSize"],
            driver_version=self._runtime.driverGetVersion(),
        )

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        with self.current():
            if nbytes:
                kind = self._runtime.memcpyDefault
                self._runtime.memcpyAsync(target, source, nbytes, kind, self.stream.ptr)
            self.stream.synchronize()

    def _prepare(self, launches: Sequence[Launch]) -> list["Parameters"]:
        self.compile(launch.source for launch in launches)
        with self.current():
            return [self._kernels[launch.source].prepare(launch) for launch in launches]

    def _launch(
        self, launches: Sequence[Launch], parameters: Sequence["Parameters"], stream: Any
    ) -> None:
        for position, (launch, encoded) in enumerate(zip(launches, parameters, strict=True)):
            # The first follows work that is not gq's, or that writes what it takes for constant.
            overlap = launch.overlaps and position > 0 and self.device.arch >= 90
            self._kernels[launch.source].launch(launch, encoded, stream.ptr, overlap)

    def _out_of_memory(self, error: Exception) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"cuda:{self.index} is out of memory ({error}); use a smaller batch, or free the card"
        )


@functools.cache
def _load(cubin: nvrtc.Cubin, entry: str, device: Device, index: int) -> "GpuKernel":
    """Load a cubin once on each card. Graphs in flight may use it, so it is never unloaded."""
    from gq.backends.cuda.driver.launcher import GpuKernel

    return GpuKernel(cubin, entry, device)
