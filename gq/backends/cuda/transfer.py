"""Moving a plan's inputs and outputs: through the host, or on the card without leaving it."""

from __future__ import annotations

import itertools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gq.backends.cuda.driver import Buffer, Driver, Graph
from gq.backends.cuda.driver.gpu import GpuDriver
from gq.errors import InputError
from gq.runtime.views import View

Run = Callable[[Sequence[Any]], list[Any]]

_ON_A_CARD = (2, 13)  # DLPack's device types for CUDA's own and managed memory
_CHUNK_BYTES = 4 << 20
_STAGING_THREADS = 4  # one cannot copy as fast as the bus


class Transfers:
    """Plain blocking copies, which suit any driver."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def adopt(self, array: Any) -> Any:
        return np.from_dlpack(array)

    def run(
        self,
        graph: Graph,
        inputs: Sequence[tuple[Buffer, Any]],
        outputs: Sequence[tuple[Buffer, View]],
    ) -> list[Any]:
        """New arrays with the outputs of one replay."""
        self.send(inputs)
        graph.replay()
        arrays = [np.empty(view.shape, view.dtype) for _, view in outputs]
        for (buffer, _), array in zip(outputs, arrays, strict=True):
            self._driver.download(buffer, array)
        return arrays

    def send(self, inputs: Sequence[tuple[Buffer, Any]]) -> None:
        for buffer, array in inputs:
            self._driver.upload(buffer, array)

    def pipeline(self, run: Run, batches: Iterable[Sequence[Any]]) -> Iterator[list[Any]]:
        """The results of `run` for each batch."""
        return map(run, batches)


class GpuTransfers(Transfers):
    """Arrays on the card give arrays on the card, and host arrays cross through pinned memory.

    Work runs on the driver's stream, after and before the work on the caller's.
    """

    def __init__(self, driver: GpuDriver) -> None:
        super().__init__(driver)
        self._gpu, self._cupy = driver, driver.cupy
        self._stagers = ThreadPoolExecutor(_STAGING_THREADS)
        self._in_use: deque[tuple[Any, object]] = deque()
        self._releasing = threading.Lock()

    def adopt(self, array: Any) -> Any:
        kind, index = array.__dlpack_device__()
        if kind not in _ON_A_CARD:
            return np.from_dlpack(array)
        if index != self._gpu.index:
            raise InputError(
                f"an input is on cuda:{index}, but the engine on cuda:{self._gpu.index}; move it, "
                f"or build with device='cuda:{index}'"
            )
        with self._gpu.current():
            array = (
                array if isinstance(array, self._cupy.ndarray) else self._cupy.from_dlpack(array)
            )
            return array.astype(array.dtype, order="C", copy=False)

    def run(
        self,
        graph: Graph,
        inputs: Sequence[tuple[Buffer, Any]],
        outputs: Sequence[tuple[Buffer, View]],
    ) -> list[Any]:
        stream = self._gpu.stream
        stays = any(not isinstance(array, np.ndarray) for _, array in inputs)
        with self._gpu.current():
            # Allocated first, so that the wait in `send` also covers the memory's last user.
            make = self._cupy.empty if stays else self._pinned
            results = [make(view.shape, view.dtype) for _, view in outputs]
            self.send(inputs)
            graph.replay()
            for (buffer, _), array in zip(outputs, results, strict=True):
                self._copy(_address(array), buffer.address, buffer.nbytes, stream)
            if not stays:
                self._wait(self._keep(results, stream))
                return [array.copy() for array in results]
            finished = self._keep(results, stream)
            for caller in self._caller_streams():
                self._cupy.cuda.runtime.streamWaitEvent(caller, finished.ptr)
            return results

    def send(self, inputs: Sequence[tuple[Buffer, Any]]) -> None:
        stream = self._gpu.stream
        with self._gpu.current():
            if any(not isinstance(array, np.ndarray) for _, array in inputs):
                stream.wait_event(self._mark(self._cupy.cuda.get_current_stream()))
            for buffer, array in inputs:
                if isinstance(array, np.ndarray):
                    self._stage(buffer.address, array, stream)
                else:
                    self._copy(buffer.address, _address(array), array.nbytes, stream)
                    self._keep(array, stream)

    def pipeline(self, run: Run, batches: Iterable[Sequence[Any]]) -> Iterator[list[Any]]:
        """Each batch of host arrays crosses while the one before it is computed."""
        with self._gpu.current():
            streams = [self._cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
        pending: deque[tuple[list[Any], Any]] = deque()
        for batch, stream in zip(batches, itertools.cycle(streams)):
            with self._gpu.current(), stream:
                outputs = run([self._to_card(array, stream) for array in batch])
                results = [self._to_host(array, stream) for array in outputs]
                pending.append((results, self._keep((outputs, results), stream)))
            if len(pending) == len(streams):
                yield self._collect(*pending.popleft())
        while pending:
            yield self._collect(*pending.popleft())

    def _to_card(self, array: Any, stream: Any) -> Any:
        """Only bulky kinds go ahead: the engine checks and converts the rest on the host."""
        if type(array) is not np.ndarray or array.dtype not in (np.float32, np.uint8):
            return array
        target = self._cupy.empty(array.shape, array.dtype)
        self._stage(_address(target), np.ascontiguousarray(array), stream)
        return target

    def _to_host(self, array: Any, stream: Any) -> np.ndarray:
        if isinstance(array, np.ndarray):
            return array
        target = self._pinned(array.shape, array.dtype)
        self._copy(_address(target), _address(array), array.nbytes, stream)
        return target

    def _collect(self, results: list[Any], finished: Any) -> list[Any]:
        with self._gpu.current():
            self._wait(finished)
        return [array.copy() for array in results]

    def _stage(self, address: int, array: np.ndarray, stream: Any) -> None:
        """Each chunk crosses the bus while later ones are still copied into pinned memory."""
        source = array.reshape(-1).view(np.uint8)
        pinned = self._pinned(source.shape, np.uint8)

        def fill(start: int) -> np.ndarray:
            chunk = pinned[start : start + _CHUNK_BYTES]
            chunk[:] = source[start : start + _CHUNK_BYTES]
            return chunk

        starts = range(0, source.size, _CHUNK_BYTES)
        chunks = self._stagers.map(fill, starts) if len(starts) > 1 else map(fill, starts)
        for start, chunk in zip(starts, chunks, strict=True):
            self._copy(address + start, _address(chunk), chunk.nbytes, stream)
        self._keep(pinned, stream)

    def _pinned(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        nbytes = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
        return np.ndarray(shape, dtype, buffer=self._cupy.cuda.alloc_pinned_memory(nbytes))

    def _copy(self, target: int, source: int, nbytes: int, stream: Any) -> None:
        if nbytes:
            runtime = self._cupy.cuda.runtime
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)

    def _mark(self, stream: Any) -> Any:
        return stream.record(self._cupy.cuda.Event(disable_timing=True))

    def _keep(self, memory: object, stream: Any) -> Any:
        """Hold on to memory until the work now on `stream` is done, and return that event."""
        self._release()
        event = self._mark(stream)
        self._in_use.append((event, memory))
        return event

    def _wait(self, event: Any) -> None:
        event.synchronize()
        self._release()

    def _release(self) -> None:
        with self._releasing:
            while self._in_use and self._in_use[0][0].done:
                self._in_use.popleft()

    def _caller_streams(self) -> set[int]:
        """A PyTorch caller may overwrite an input next, on a stream that CuPy knows nothing of."""
        streams = {self._cupy.cuda.get_current_stream().ptr}
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            streams.add(torch.cuda.current_stream(self._gpu.index).cuda_stream)
        return streams


def _address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
