"""The structs of `cuda_kernels/emulator/runtime/request.h` and its neighbours, for ctypes."""

import ctypes
import dataclasses
from ctypes import c_char, c_int32, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

from gq.backends.cuda.driver.tensor_map import TENSOR_MAP_BYTES, TensorMap, Tiles


@dataclasses.dataclass(frozen=True)
class Counters:
    """What one launch asked of the hardware. A conflict is a wavefront more than the least."""

    multiply_adds: int
    ldmatrix_wavefronts: int
    ldmatrix_conflicts: int
    copy_wavefronts: int  # cp.async, on its way into shared memory
    copy_conflicts: int
    shared_wavefronts: int  # plain loads and stores
    shared_conflicts: int
    bytes_read: int  # global memory, whether or not a cache would serve it
    sectors_read: int
    bytes_written: int
    sectors_written: int


class Kernel(ctypes.Structure):
    """What a kernel's library says of itself."""

    _fields_ = (
        ("call", c_void_p),
        ("image_begin", c_void_p),
        ("image_end", c_void_p),
        ("parameter_count", c_uint32),
        ("parameter_sizes", ctypes.POINTER(c_uint32)),
    )


class Region(ctypes.Structure):
    """A buffer, with the stamps of the last accesses to each of its bytes."""

    _fields_ = (
        ("begin", c_void_p),
        ("bytes", c_uint64),
        ("last_write", c_void_p),
        ("last_read", c_void_p),
        ("other_read", c_void_p),
        ("written", c_void_p),
    )


class Request(ctypes.Structure):
    """A launch and its outcome."""

    _fields_ = (
        ("kernel", c_void_p),
        ("arguments", c_void_p),
        ("regions", ctypes.POINTER(Region)),
        ("region_count", c_uint32),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("overlaps", c_uint32),
        ("count_traffic", c_uint32),
        ("next_stamp", c_uint32),
        ("counters", c_uint64 * len(dataclasses.fields(Counters))),
        ("fault", c_char * 512),
        ("frames", c_uint64 * 8),
    )


class _TensorMap(ctypes.Structure):
    _fields_ = (
        ("base", c_void_p),
        ("strides", c_uint64 * 4),
        ("shape", c_uint32 * 4),
        ("lower", c_int32 * 2),
        ("upper", c_int32 * 2),
        ("steps", c_int32 * 2),
        ("box", c_uint16 * 4),
        ("swizzle", c_uint8),
        ("im2col", c_uint8),
    )


def encode_tensor_map(tensor: TensorMap) -> bytes:
    """The emulator's own form of a tensor map; a GPU's is opaque."""
    encoded = _TensorMap(tensor.buffer.address, (1, *tensor.strides), tensor.shape)
    encoded.swizzle = tensor.swizzle
    transfer = tensor.transfer
    if isinstance(transfer, Tiles):
        encoded.box = transfer.box
    else:
        encoded.im2col = True
        encoded.box = (transfer.channels, transfer.pixels)
        encoded.lower, encoded.upper, encoded.steps = transfer.lower, transfer.upper, transfer.steps
    return bytes(encoded).ljust(TENSOR_MAP_BYTES, b"\0")
