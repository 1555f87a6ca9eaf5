"""Reads what the compiler made of a kernel."""

import importlib.metadata
import math
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gq.backends.cuda.driver.arguments import Parameters, check_limits
from gq.backends.cuda.driver.nvrtc import Cubin
from gq.backends.cuda.driver.protocol import Device, KernelError, Launch
from gq.backends.cuda.driver.tensor_map import TENSOR_MAP_BYTES
from gq.errors import DeviceError

_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^\n\[]*(?:\[(\d+)\])?")
_REGISTERS_PER_QUARTER = 16_384


@dataclass(frozen=True)
class Resources:
    """What each thread of a kernel uses."""

    registers: int
    spill_bytes: int
    stack_bytes: int


def resources(cubin: Cubin) -> Resources:
    """The figures that ptxas reported."""

    def most(pattern: str) -> int:
        return max(map(int, re.findall(pattern, cubin.log)))

    return Resources(
        most(r"Used (\d+) registers"), most(r"(\d+) bytes spill"), most(r"(\d+) bytes stack frame")
    )


def parameters(cubin: Cubin) -> list[int]:
    """The size in bytes of each of the kernel's parameters."""
    return [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(cubin.heading)]


def max_threads(cubin: Cubin) -> int:
    """The largest block that the kernel's launch bounds and registers allow."""
    # Each quarter of a multiprocessor grants its registers to warps, 8 a thread at a time.
    per_warp = math.ceil(resources(cubin).registers / 8) * 8 * 32
    bound = re.search(r"\.maxntid (\d+)", cubin.heading)
    return min(int(bound[1]) if bound else 1024, _REGISTERS_PER_QUARTER // per_warp * 4 * 32)


def check_launch(cubin: Cubin, launch: Launch, device: Device) -> None:
    """Raise `KernelError` unless a card would accept this launch of this cubin."""
    check_limits(launch, device)
    Parameters(launch, parameters(cubin), lambda _: bytes(TENSOR_MAP_BYTES))
    if math.prod(launch.block) > max_threads(cubin):
        raise KernelError(
            f"{launch.source.entry} allows {max_threads(cubin)} threads a block, not {launch.block}"
        )


def sass(cubin: Cubin) -> str:
    """The disassembly."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin.image)
        command = [_disassembler(), "--print-code", str(path)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _disassembler() -> str:
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvdisasm"):
        return next(str(file.locate()) for file in package.files or () if file.stem == "nvdisasm")
    if path := shutil.which("nvdisasm"):
        return path
    raise DeviceError("reading SASS needs nvdisasm; install the package nvidia-cuda-nvdisasm")
