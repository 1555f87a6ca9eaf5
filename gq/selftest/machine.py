"""What this machine offers gq, and what to install for more."""

import platform
from importlib import metadata

import gq
from gq import cache
from gq.backends.cuda.driver.detection import gpu_present
from gq.errors import DeviceError

_CPU_FEATURES = ("avx2", "avxvnni", "avx512bw", "avx512vnni", "neon", "dotprod")
_CUPY_NAMES = ("cupy-cuda13x", "cupy-cuda12x", "cupy")
_INSTALL_CUDA = "install gq with its `cuda13` extra (`cuda12` for drivers before 580)"


def describe_machine() -> dict[str, str]:
    """A line for each part."""
    libraries = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", "numba", "onnx"))
    return {
        "gq": f"{gq.__version__} on Python {platform.python_version()}, {libraries}",
        "CPU": _cpu(),
        "GPU": _gpu(),
        "CuPy": _installed(*_CUPY_NAMES) or f"not installed; for a GPU, {_INSTALL_CUDA}",
        "cache": str(cache.directory()),
    }


def _cpu() -> str:
    from llvmlite import binding

    from gq.backends.cpu import isa
    from gq.backends.cpu.threads import usable_cores

    features = binding.get_host_cpu_features()
    found = ", ".join(name for name in _CPU_FEATURES if features.get(name))
    return (
        f"{binding.get_host_cpu_name()} ({platform.machine()}), {usable_cores()} cores, "
        f"with {found or 'plain vectors'}; kernels use {isa.choose().name}"
    )


def _gpu() -> str:
    if not gpu_present():
        return "no NVIDIA card or driver was found; the CPU gives the same bits"
    from gq.backends.cuda.driver.gpu import GpuDriver

    try:
        card = GpuDriver().device
    except DeviceError as error:
        return str(error)
    driver = f"{card.driver_version // 1000}.{card.driver_version % 1000 // 10}"
    return f"{card.name} (sm_{card.arch}), with a driver for CUDA {driver}"


def _installed(*names: str) -> str:
    found = (package for name in names for package in metadata.distributions(name=name))
    return ", ".join(f"{package.name} {package.version}" for package in found)
