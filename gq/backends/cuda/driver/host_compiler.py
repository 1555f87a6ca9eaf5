"""Builds the emulator's runtime, and kernels against it, with g++."""

import contextlib
import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cuda_kernels
from gq import cache
from gq.backends.cuda.driver import host_abi
from gq.backends.cuda.driver.headers import fingerprint
from gq.backends.cuda.driver.protocol import KernelError, Source
from gq.errors import DeviceError

_FLAGS = ("-std=c++17", "-march=native", "-fPIC", "-shared", "-pipe", "-fno-strict-aliasing")
_RUNTIME_FLAGS = ("-O2", "-ftree-vectorize", "-fno-semantic-interposition", "-fno-exceptions")
_KERNEL_FLAGS = (
    *("-O1", "-g1", "-nostdlib", "-fno-exceptions", "-fno-plt", "-fwrapv", "-DGQ_EMULATOR"),
    *("-ffp-contract=off", "-fno-math-errno"),
    # Kernels reuse the names of generated structs, so libraries must not share their symbols.
    "-fno-gnu-unique",
    # Every load and store calls the runtime, and a 16-byte vector stays one access.
    *("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-fno-tree-sra"),
    "-fsanitize=bounds,integer-divide-by-zero,shift-exponent,float-cast-overflow",
    "-fno-sanitize-recover=all",
    *("-Werror=return-type", "-Wno-builtin-declaration-mismatch", "-Wno-psabi"),
)
_LOADING = threading.Lock()


class HostKernel:
    """A kernel's library, loaded into this process."""

    def __init__(self, image: bytes) -> None:
        self._image = image
        with _as_file(image) as path:
            self._library = ctypes.CDLL(str(path))
        kernel = host_abi.Kernel.in_dll(self._library, "gq_kernel")
        self.address = ctypes.addressof(kernel)
        self.parameter_sizes = kernel.parameter_sizes[: kernel.parameter_count]

    def locate(self, offsets: Iterable[int]) -> list[str]:
        """The `file:line` of each call that led to these code offsets, innermost first."""
        with _as_file(self._image) as path, contextlib.suppress(OSError):
            command = ["addr2line", "--inlines", "-e", str(path), *map(hex, offsets)]
            lines = subprocess.run(command, input="", capture_output=True, text=True).stdout
            places = [Path(line.split(" (")[0]) for line in lines.splitlines()]
            return [place.name for place in places if place.parent.name != "emulator"]
        return []


def runtime() -> ctypes.CDLL:
    """The fiber runtime. Kernels link to its symbols, so a process must have just one."""
    with _LOADING:
        return _load_runtime()


@functools.cache
def _load_runtime() -> ctypes.CDLL:
    image = _build('#include "emulator/runtime/launch.cpp"\n', _RUNTIME_FLAGS, "the emulator")
    with _as_file(image) as path:
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.gq_emulator_launch.argtypes = [ctypes.POINTER(host_abi.Request)]
    library.gq_emulator_launch.restype = None
    return library


def kernel_image(source: Source, arch: int) -> bytes:
    """A kernel's library for a simulated architecture, built if need be."""
    text = (
        '#include "emulator/builtins.h"\n'
        f'#line 1 "{source.entry}.cu"\n{source.text}\n'
        f'#define GQ_ENTRY ::{source.entry}\n#include "emulator/entry.h"\n'
    )
    return _build(text, (*_KERNEL_FLAGS, f"-D__CUDA_ARCH__={arch}0"), source.entry)


@functools.cache
def load_kernel(image: bytes) -> HostKernel:
    """Libraries are never unloaded, so each is loaded only once."""
    runtime()
    return HostKernel(image)


def _build(text: str, flags: Sequence[str], name: str) -> bytes:
    def make() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "library.so"
            options = [*_FLAGS, *flags, f"-I{cuda_kernels.DIRECTORY}", "-o", str(library)]
            result = _compiler(options, text)
            if result.returncode:
                raise KernelError(f"{name} does not compile for the host:\n{result.stderr[:4000]}")
            return library.read_bytes()

    key = cache.key(_compiler_identity(), _FLAGS, flags, fingerprint(text))
    return cache.fetch("emulator", key, make)


@functools.cache
def _compiler_identity() -> str:
    """The predefined macros, which give the version and this CPU's instruction sets."""
    return cache.key(sorted(_compiler(["-march=native", "-dM", "-E"], "").stdout.splitlines()))


def _compiler(options: Sequence[str], text: str) -> subprocess.CompletedProcess[str]:
    program = shlex.split(os.environ.get("GQ_CXX", "g++"))
    try:
        command = [*program, *options, "-x", "c++", "-"]
        return subprocess.run(command, input=text, capture_output=True, text=True)
    except OSError as error:
        raise DeviceError(
            f"the emulator needs g++ 11 or later, and '{program[0]}' cannot be run; install it "
            "(for example `apt install g++`), set GQ_CXX to it, or use device='cpu'"
        ) from error


@contextlib.contextmanager
def _as_file(image: bytes) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(prefix="gq-", suffix=".so") as file:
        file.write(image)
        file.flush()
        yield Path(file.name)
