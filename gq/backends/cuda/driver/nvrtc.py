"""Compiles kernels to cubins with NVRTC, which needs no GPU."""

import functools
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import cuda_kernels
from gq import cache
from gq.backends.cuda.driver.headers import fingerprint
from gq.backends.cuda.driver.protocol import KernelError, Source, compile_workers
from gq.errors import DeviceError

ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)

_OPTIONS = (
    # Beside a driver NVRTC keeps a cache of its own, whose answers lack the report of ptxas.
    *("--std=c++17", "--ptxas-options=-v", "--no-cache"),
    # Floats round as IEEE says, one operation at a time, as they do on the CPU.
    *("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"),
)
# ptxas reports serialised wgmma and an ignored setmaxnreg only by these notes.
_LOST_PERFORMANCE = re.compile(r"^.*\bC75\d\d\b.*$", re.MULTILINE)
_SPILL = re.compile(r"\b[1-9]\d* bytes spill")
_RESIDENT_BLOCKS = re.compile(r"(__launch_bounds__\(\d+), [2-9]\)")


@dataclass(frozen=True)
class Cubin:
    """Machine code for one architecture, what the compiler said, and the kernel's PTX heading."""

    image: bytes = field(repr=False)
    log: str
    heading: str


def target(arch: int) -> str:
    """The compiler's name for an architecture. Only sm_90a has wgmma."""
    return "sm_90a" if arch == 90 else f"sm_{arch}"


def version() -> tuple[int, int]:
    """NVRTC's major and minor version."""
    major, minor = _checked(_nvrtc().nvrtcVersion())
    return major, minor


def compile_cubins(sources: Iterable[Source], arch: int) -> list[Cubin]:
    """Compile several kernels at a time."""
    with ThreadPoolExecutor(compile_workers()) as pool:
        return list(pool.map(functools.partial(compile_cubin, arch=arch), sources))


def compile_cubin(source: Source, arch: int) -> Cubin:
    """Compile one kernel, or fetch it from the cache.

    Whether a cap on registers causes spills varies with the compiler; one that does is lifted.
    """
    key = cache.key(version(), _OPTIONS, target(arch), source.entry, fingerprint(source.text))
    stored = cache.fetch("cubins", key, lambda: _compile(source, arch))
    log, heading, image = stored.split(b"\0", 2)
    if _SPILL.search(log.decode()) and _RESIDENT_BLOCKS.search(source.text):
        uncapped = _RESIDENT_BLOCKS.sub(r"\1, 1)", source.text)
        return compile_cubin(replace(source, text=uncapped), arch)
    return Cubin(image, log.decode(), heading.decode())


def _compile(source: Source, arch: int) -> bytes:
    """The log, the heading and the machine code, with zero bytes between."""
    nvrtc = _nvrtc()
    options = [*_OPTIONS, f"--gpu-architecture={target(arch)}", f"-I{cuda_kernels.DIRECTORY}"]
    name = f"{source.entry}.cu".encode()
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.text.encode(), name, 0, [], []))
    try:
        encoded = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise KernelError(f"{source.entry} does not compile for {target(arch)}:\n{text[:4000]}")
        if note := _LOST_PERFORMANCE.search(text):
            raise KernelError(f"{source.entry} compiles badly for {target(arch)}: {note[0]}")
        ptx = _read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        image = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return b"\0".join([text.encode(), _heading(ptx, source.entry), image])
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _heading(ptx: bytes, entry: str) -> bytes:
    match = re.search(rb"\.entry " + re.escape(entry.encode()) + rb"\([^{]*", ptx)
    if match is None:
        raise KernelError(f'the source defines no extern "C" kernel named {entry}')
    return match[0]


def _read(program: Any, get_size: Any, get_content: Any) -> bytes:
    (size,) = _checked(get_size(program))
    content = bytearray(size)
    _checked(get_content(program, content))
    return bytes(content)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise DeviceError(f"NVRTC failed with {result[0].name}")
    return result[1:]


@functools.cache
def _nvrtc() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            "NVRTC, the CUDA compiler, is missing; install gq with its `cuda13` extra "
            "(`cuda12` for drivers older than 580)"
        ) from error
    return nvrtc
