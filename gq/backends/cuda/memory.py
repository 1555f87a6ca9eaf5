"""Where a plan's tensors, weights and scratch space lie on the device."""

import weakref
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from gq.backends.cuda.driver import Argument, Buffer, Driver
from gq.ir import Constant
from gq.runtime import views

_PREFETCH_LINE_BYTES = 128


class Constants:
    """Uploads that every plan of one backend shares."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._packed: dict[Hashable, Buffer] = {}
        # Constants that depend on a plan's sizes must go when their last plan does.
        self._plain: weakref.WeakValueDictionary[Hashable, Buffer] = weakref.WeakValueDictionary()

    def packed(self, weights: Constant, key: Hashable, pack: Callable[[], np.ndarray]) -> Buffer:
        """`pack()`, which is called once for each `weights` and `key`."""
        if (weights, key) not in self._packed:
            self._packed[weights, key] = self._upload(pack())
        return self._packed[weights, key]

    def plain(self, key: Hashable, array: np.ndarray) -> Buffer:
        """`array`, uploaded unless someone still holds the buffer of an equal `key`."""
        buffer = self._plain.get(key)
        if buffer is None:
            buffer = self._plain[key] = self._upload(array)
        return buffer

    def _upload(self, array: np.ndarray) -> Buffer:
        buffer = self.driver.allocate(array.nbytes)
        self.driver.upload(buffer, array)
        return buffer


class Memory:
    """What a candidate needs to turn views into a launch's arguments.

    Launches are built last to first, so that each can prefetch the weights of the next.
    """

    def __init__(self, constants: Constants, tensors: Mapping[views.Buffer, Buffer]) -> None:
        self._constants = constants
        self._driver = constants.driver
        self.device = constants.driver.device
        self._buffers = dict(tensors)
        self._scratch: list[Buffer] = []
        self._weights: list[Buffer] = []
        self._backwards = False
        self.upcoming: Argument = (None, np.uint32(0), np.uint32(0))

    @property
    def scratch_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._scratch)

    def buffer(self, buffer: views.Buffer) -> Buffer | None:
        """A whole tensor or constant; None for a tensor that a fused kernel never stores."""
        if buffer not in self._buffers and buffer.data is not None:
            self._buffers[buffer] = self._constants.plain(buffer.source or buffer, buffer.data)
        return self._buffers.get(buffer)

    def start(self, view: views.View) -> Buffer | None:
        """The memory of a dense view."""
        whole, size = self.buffer(view.buffer), view.buffer.itemsize
        return whole and whole.view(view.offset * size, view.size * size)

    def small(self, array: np.ndarray) -> Buffer:
        """A few constant values, such as a padding's fill."""
        return self._constants.plain(array.tobytes(), array)

    def packed(self, weights: Constant, key: Hashable, pack: Callable[[], np.ndarray]) -> Buffer:
        """Weights in a kernel's own layout, which `key` names."""
        self._weights.append(self._constants.packed(weights, key, pack))
        return self._weights[-1]

    def scratch(self, nbytes: int) -> Buffer:
        """Memory that is the launch's own while it runs."""
        if not self._scratch or self._scratch[-1].nbytes < nbytes:
            self._scratch.append(self._driver.allocate(nbytes))
        return self._scratch[-1].view(0, nbytes)

    def counters(self, count: int) -> Buffer:
        """int32 zeros, which the launch must leave as it found them."""
        buffer = self._driver.allocate(4 * count)
        self._driver.fill(buffer, 0)
        return buffer

    def end_launch(self) -> None:
        """Go on to the launch before: it prefetches these weights, and walks the other way."""
        weights = max(self._weights, key=lambda buffer: buffer.nbytes, default=None)
        nbytes = min(weights.nbytes, self.device.l2_bytes // 8) if weights else 0
        self._backwards = not self._backwards
        lines = nbytes // _PREFETCH_LINE_BYTES
        self.upcoming = (weights, np.uint32(lines), np.uint32(self._backwards))
        self._weights = []
