"""Memory that kernels know by address."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from gq.backends.cpu.jobs import SLACK
from gq.errors import DeviceError
from gq.runtime.views import Buffer

LINE = 64
_HUGE_PAGE = 2 << 20


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def address_of(array: np.ndarray) -> int:
    return int(array.ctypes.data)


def pages(nbytes: int) -> np.ndarray:
    """Zeroed bytes, in huge pages where the system has them: they fault and miss far less."""
    extra = _HUGE_PAGE if nbytes >= _HUGE_PAGE else 0
    try:
        mapping = mmap.mmap(-1, nbytes + extra + SLACK, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise DeviceError(
            f"there is no room for {nbytes / 2**30:.1f} GiB more in memory: use a smaller batch"
        ) from error
    whole = np.frombuffer(mapping, np.uint8)
    start = -address_of(whole) % _HUGE_PAGE if extra else 0
    if extra and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return whole[start : start + nbytes]


class Relative(int):
    """An offset into an input or output, which becomes an address anew for each run."""

    buffer: Buffer

    def __new__(cls, offset: int, buffer: Buffer) -> Self:
        relative = super().__new__(cls, offset)
        relative.buffer = buffer
        return relative


class Heap:
    """Aligned arrays that live as long as the heap, each with readable bytes after it.

    They lie in the order of their making, so prefetching past one layer's weights finds the next's.
    """

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._chunks: list[np.ndarray] = []
        self._free = np.empty(0, np.uint8)
        self.nbytes = 0
        self.relatives: list[tuple[int, Relative]] = []  # each with the address of its word

    def zeros(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        taken = round_up(max(nbytes, 1), LINE)
        if taken > self._free.size:
            self._free = pages(max(taken, self._chunk_bytes, min(self.nbytes, 32 << 20)))
            self._chunks.append(self._free)
        array, self._free = self._free[:nbytes], self._free[taken:]
        self.nbytes += taken
        return array.view(dtype).reshape(shape)

    def put(self, array: np.ndarray) -> int:
        """The address of a copy."""
        copy = self.zeros(array.shape, array.dtype)
        copy[...] = array
        return address_of(copy)

    def records(self, *records: Sequence[int]) -> int:
        """The address of an array of the records of `jobs`."""
        words = [word for record in records for word in record]
        start = self.put(np.array(words, np.int64))
        self.relatives += [(start + 8 * n, w) for n, w in enumerate(words) if type(w) is Relative]
        return start
