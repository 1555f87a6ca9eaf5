"""Loads cubins and launches them through the CUDA driver.

CuPy has no launch attributes and no tensor maps, so this part goes to the driver directly. Every
call needs the card's context to be current.
"""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from gq.backends.cuda.driver import cubin as cubins
from gq.backends.cuda.driver.arguments import Parameters, aligned_bytes, three
from gq.backends.cuda.driver.nvrtc import Cubin
from gq.backends.cuda.driver.protocol import Device, KernelError, Launch, OutOfMemoryError
from gq.backends.cuda.driver.tensor_map import TENSOR_MAP_BYTES, TensorMap, Tiles

_SWIZZLES = {
    32: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}


class GpuKernel:
    """A cubin, loaded into the current context for good."""

    def __init__(self, cubin: Cubin, entry: str, device: Device) -> None:
        self._cubin, self._device = cubin, device
        (module,) = _checked(entry, driver.cuModuleLoadData(cubin.image))
        (self._function,) = _checked(entry, driver.cuModuleGetFunction(module, entry.encode()))
        names = driver.CUfunction_attribute
        static = driver.cuFuncGetAttribute(
            names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function
        )
        most = device.shared_bytes_per_block - _checked(entry, static)[0]
        limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(entry, driver.cuFuncSetAttribute(self._function, limit, most))

    def prepare(self, launch: Launch) -> Parameters:
        """Check a launch and encode its arguments."""
        cubins.check_launch(self._cubin, launch, self._device)
        return Parameters(launch, cubins.parameters(self._cubin), self._encode)

    def launch(self, launch: Launch, parameters: Parameters, stream: int, overlap: bool) -> None:
        """Queue a launch. CUDA copies its parameters before this returns."""
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = three(launch.grid)
        config.blockDimX, config.blockDimY, config.blockDimZ = three(launch.block)
        config.sharedMemBytes = int(launch.shared_bytes)
        config.hStream = driver.CUstream(stream)
        if overlap:
            attribute = driver.CUlaunchAttribute()
            names = driver.CUlaunchAttributeID
            attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        result = driver.cuLaunchKernelEx(config, self._function, parameters.address, 0)
        _checked(launch.source.entry, result)

    def _encode(self, tensor: TensorMap) -> bytes:
        return encode_tensor_map(tensor, self._device.driver_version)


def encode_tensor_map(tensor: TensorMap, driver_version: int) -> bytes:
    """Encode through ctypes, since the bindings do not align the result as the driver asks."""
    library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    transfer, rank = tensor.transfer, len(tensor.shape)
    geometry: list[object]
    if isinstance(transfer, Tiles):
        encoder = library.cuTensorMapEncodeTiled
        geometry = [_array(ctypes.c_uint32, transfer.box), _array(ctypes.c_uint32, [1] * rank)]
    else:
        encoder = library.cuTensorMapEncodeIm2col
        geometry = [
            *(_array(ctypes.c_int, transfer.lower), _array(ctypes.c_int, transfer.upper)),
            *(ctypes.c_uint32(transfer.channels), ctypes.c_uint32(transfer.pixels)),
            _array(ctypes.c_uint32, [1, *transfer.steps, 1]),
        ]
    encoded = aligned_bytes(TENSOR_MAP_BYTES, TENSOR_MAP_BYTES)
    encoded.fill(0)
    status = encoder(
        ctypes.c_void_p(encoded.ctypes.data),
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8.value,
        rank,
        ctypes.c_void_p(tensor.buffer.address),
        _array(ctypes.c_uint64, tensor.shape),
        _array(ctypes.c_uint64, tensor.strides),
        *geometry,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
        _SWIZZLES[tensor.swizzle].value,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B.value,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
    )
    _checked("a tensor map", (driver.CUresult(status),))
    # Drivers up to CUDA 13.1 may wrongly set bit 85 for a small tensor. Triton clears it too.
    if driver_version <= 13_010 and tensor.span < 128 << 10:
        encoded[85 // 8] &= 0xFF ^ 1 << 85 % 8
    return encoded.tobytes()


def _array(element: Any, values: Sequence[int]) -> ctypes.Array[Any]:
    return (element * len(values))(*values)


def _checked(subject: str, result: tuple[Any, ...]) -> tuple[Any, ...]:
    status = result[0]
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(f"the GPU is out of memory for {subject}; free some of it")
    if status:
        raise KernelError(f"the CUDA driver refused {subject}: {status.name}")
    return result[1:]
