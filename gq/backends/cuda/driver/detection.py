"""Tells a machine with no NVIDIA GPU from one whose GPU cannot be used, and says what to mend."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

from gq.errors import DeviceError

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_DRIVER_FILES = (
    "dev/nvidia[0-9]*",
    "usr/lib/wsl/lib/libcuda.so.1",
    "Windows/System32/nvcuda.dll",
)

# CUDA's status codes, and what to do about each.
_REMEDIES = {
    3: "CUDA cannot start in a process forked after CUDA was used; use the 'spawn' start method",
    46: "the GPU is in exclusive use by another process",
    100: "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES",
    803: "the NVIDIA driver's kernel module and libraries differ in version; reboot",
}
_INSUFFICIENT_DRIVER = 35


def gpu_present(root: Path = Path("/")) -> bool:
    """Whether there is an NVIDIA GPU that the user has not hidden, usable or not."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(any(root.glob(pattern)) for pattern in _DRIVER_FILES):
        return True
    return any(
        (card / "vendor").read_text().startswith(_NVIDIA_VENDOR)
        and (card / "class").read_text().startswith(_DISPLAY_CLASS)
        for card in root.glob("sys/bus/pci/devices/*")
    )


def usable_cupy(index: int) -> ModuleType:
    """CuPy, once it is known to see GPU number `index`."""
    try:
        import cupy
    except ImportError as error:
        raise _unusable(
            "CuPy is missing; install gq with its `cuda13` extra (`cuda12` for drivers before 580)"
        ) from error
    runtime = cupy.cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _INSUFFICIENT_DRIVER:
            raise _unusable(_driver_remedy(runtime.driverGetVersion())) from error
        raise _unusable(explain(error)) from error
    if not 0 <= index < count:
        raise DeviceError(f"there is no cuda:{index}; the GPUs are cuda:0 to cuda:{count - 1}")
    return cupy


def explain(error: Any) -> str:
    """One of CuPy's runtime errors, with what to do about it."""
    return _REMEDIES.get(error.status, f"{error}; check nvidia-smi and run `gq selftest`")


def _driver_remedy(version: int) -> str:
    if not version:
        return "the NVIDIA driver is missing; install it, or start the container with --gpus"
    return (
        f"the NVIDIA driver, for CUDA {version // 1000}.{version % 1000 // 10}, is too old for "
        "this CuPy; update it, or install gq with its `cuda12` extra instead"
    )


def _unusable(reason: str) -> DeviceError:
    if gpu_present():
        return DeviceError(f"the GPU cannot be used: {reason}")
    return DeviceError(f"no NVIDIA GPU was found (and {reason}); device='cpu' gives the same bits")
