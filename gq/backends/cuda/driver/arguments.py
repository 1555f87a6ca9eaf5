"""Checks a launch and turns its arguments into bytes, alike for every driver."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gq.backends.cuda.driver.protocol import Argument, Buffer, Device, KernelError, Launch
from gq.backends.cuda.driver.tensor_map import TENSOR_MAP_BYTES, TensorMap

Encoder = Callable[[TensorMap], bytes]

MAX_GRID = (2**31 - 1, 65_535, 65_535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_PARAMETER_BYTES = 4096


def three(extents: tuple[int, ...]) -> tuple[int, ...]:
    """A grid's or block's extents along x, y and z."""
    return (*map(int, extents), *(1,) * (3 - len(extents)))


def aligned_bytes(nbytes: int, alignment: int) -> np.ndarray:
    """Uninitialised host memory that starts at a multiple of `alignment`."""
    memory = np.empty(nbytes + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + nbytes]


def check_limits(launch: Launch, device: Device) -> None:
    """Raise unless the device can start this launch."""
    name = launch.source.entry
    for extents, limits in ((launch.grid, MAX_GRID), (launch.block, MAX_BLOCK)):
        if not all(0 < size <= most for size, most in zip(three(extents), limits, strict=True)):
            raise KernelError(f"{name}: extents {extents} are not within 1 and {limits}")
    if math.prod(launch.block) > MAX_THREADS:
        raise KernelError(f"{name}: a block of {launch.block} has over {MAX_THREADS} threads")
    if launch.shared_bytes > device.shared_bytes_per_block:
        raise KernelError(
            f"{name}: {launch.shared_bytes} bytes of shared memory are more than the "
            f"{device.shared_bytes_per_block} of a block on {device.name}"
        )


def buffers(arguments: tuple[Argument, ...]) -> Iterator[Buffer]:
    """Every buffer among the arguments, in order."""
    for argument in arguments:
        if isinstance(argument, Buffer):
            yield argument
        elif isinstance(argument, TensorMap):
            yield argument.buffer
        elif isinstance(argument, tuple):
            yield from buffers(argument)


class Parameters:
    """A launch's arguments as the array of pointers that CUDA takes."""

    def __init__(self, launch: Launch, expected_sizes: Sequence[int], encode: Encoder) -> None:
        values = [_pack(argument, encode)[0] for argument in launch.arguments]
        sizes = [len(value) for value in values]
        if sizes != list(expected_sizes) or sum(sizes) > MAX_PARAMETER_BYTES:
            raise KernelError(
                f"{launch.source.entry} takes parameters of {list(expected_sizes)} bytes "
                f"({MAX_PARAMETER_BYTES} at most), but got {sizes}"
            )
        slots = [value + bytes(-len(value) % TENSOR_MAP_BYTES) for value in values]
        self._storage = aligned_bytes(sum(map(len, slots)), TENSOR_MAP_BYTES)
        self._storage[:] = np.frombuffer(b"".join(slots), np.uint8)
        starts = np.cumsum([self._storage.ctypes.data, *map(len, slots)])[:-1]
        self._pointers = (ctypes.c_void_p * len(slots))(*starts.tolist())
        self.address = ctypes.addressof(self._pointers)


def _pack(argument: Argument, encode: Encoder) -> tuple[bytes, int]:
    """An argument's bytes, and their alignment as a member of a struct."""
    match argument:
        case None:
            return bytes(8), 8
        case Buffer(address):
            return np.uint64(address).tobytes(), 8
        case np.generic():
            return argument.tobytes(), argument.dtype.alignment
        case TensorMap():
            if rule := argument.violation():
                raise KernelError(f"a tensor map breaks the rule that {rule}: {argument}")
            return encode(argument), TENSOR_MAP_BYTES
        case tuple():
            return _pack_struct(argument, encode)
    raise TypeError(f"a kernel cannot take a {type(argument).__name__}; give a NumPy scalar")


def _pack_struct(members: tuple[Argument, ...], encode: Encoder) -> tuple[bytes, int]:
    packed, widest = b"", 1
    for member in members:
        value, alignment = _pack(member, encode)
        packed += bytes(-len(packed) % alignment) + value
        widest = max(widest, alignment)
    # An empty struct has one byte in C++.
    return packed + bytes(-len(packed) % widest) or bytes(1), widest
