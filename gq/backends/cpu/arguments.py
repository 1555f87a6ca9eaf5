"""Handing a run's inputs and outputs to kernels."""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from gq.backends.cpu.heap import Heap, address_of
from gq.backends.cpu.jobs import SLACK
from gq.runtime.program import Program
from gq.runtime.views import View

_COPIED_BYTES = 16 << 10  # copying less is quicker than asking NumPy for an address
_first_byte = ctypes.c_char.from_buffer


class Arguments:
    """An array of the address of each input, then each output. Large ones are used in place."""

    def __init__(self, program: Program, heap: Heap) -> None:
        views = program.inputs + program.outputs
        self._count, self._outputs = len(program.inputs), program.outputs
        self._fixed = [
            heap.zeros(view.shape, view.dtype) if view.buffer.nbytes <= _COPIED_BYTES else None
            for view in views
        ]
        self._addresses = heap.zeros([len(views)], np.int64)
        self._addresses[:] = [0 if array is None else address_of(array) for array in self._fixed]
        self.address = address_of(self._addresses)

    def bind(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The arrays that kernels will use, which must be held until they have run."""
        arrays = []
        for index, array in enumerate(self._fixed):
            if array is None:
                if index < self._count:
                    array, self._addresses[index] = _readable_past_end(inputs[index])
                else:
                    array, self._addresses[index] = _with_slack(self._outputs[index - self._count])
            elif index < self._count:
                array[...] = inputs[index]
            arrays.append(array)
        return arrays

    def results(self, bound: list[np.ndarray]) -> list[np.ndarray]:
        outputs = bound[self._count :]
        return [array.copy() if array.nbytes <= _COPIED_BYTES else array for array in outputs]


def _with_slack(like: View | np.ndarray) -> tuple[np.ndarray, int]:
    """A new array and its address."""
    flat = np.empty(like.size + SLACK, like.dtype)
    return np.ndarray(like.shape, flat.dtype, flat), ctypes.addressof(_first_byte(flat.data))


def _readable_past_end(array: np.ndarray) -> tuple[np.ndarray, int]:
    """Kernels load whole vectors, which is harmless unless one reaches into the next page."""
    address = address_of(array)
    if -(address + array.nbytes) % mmap.PAGESIZE >= SLACK:
        return array, address
    copy, address = _with_slack(array)
    copy[...] = array
    return copy, address
