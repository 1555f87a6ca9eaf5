"""Machine code: taken from the disk cache, or compiled, and loaded into this process.

Most kernels are cached as a flat image, which runs wherever it is copied. So a warm start loads
neither Numba nor LLVM, which would take more memory than most models. The others are object files.
"""

import ctypes
import functools
import hashlib
import mmap
import os
import platform
import sys
import threading
from collections.abc import Callable, Hashable
from importlib import resources
from typing import Any

import llvmlite

from gq import cache
from gq.backends.cpu.isa import Isa
from gq.errors import DeviceError

ENTRY = "gq_kernel"
FLAT, OBJECT = b"F", b"O"  # the first byte of a cache entry

# Held while planning and loading, and across a fork, so that a child never inherits it locked.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


def address(name: str, isa: Isa, *parameters: Hashable) -> int:
    """Where the kernel is that `kernels.<name>(isa, *parameters)` defines.

    It stays loaded, so that engines share it.
    """
    with LOCK:
        return _load(name, isa, parameters)[0]


def library_address(name: str) -> int:
    """That of a function of the C library."""
    return ctypes.cast(_libc()[name], ctypes.c_void_p).value or 0


def call_library(name: str, *integers: int) -> None:
    as_function(library_address(name), len(integers))(*integers)


def as_function(entry: int, arguments: int) -> Callable[..., None]:
    """A kernel as a function of integers, which runs with the GIL released."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(entry)


@functools.cache
def _load(name: str, isa: Isa, parameters: tuple[Hashable, ...]) -> tuple[int, object]:
    """The kernel's address, and the owner of its memory."""

    def build() -> bytes:
        from gq.backends.cpu.kernels.compiler import machine_code

        return machine_code(name, isa, parameters)

    key = cache.key(name, isa, parameters, _toolchain())
    entry = cache.fetch("cpu", key, build)
    return _map(entry[1:]) if entry.startswith(FLAT) else _link(entry[1:], key)


def _map(image: bytes) -> tuple[int, object]:
    memory = mmap.mmap(-1, len(image), flags=mmap.MAP_PRIVATE)
    memory.write(image)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    span = ctypes.c_void_p(start), ctypes.c_size_t(len(image))
    if _libc().mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
        raise DeviceError("this system forbids generated code: allow it, or use device='reference'")
    return start, memory


def _link(object_file: bytes, name: str) -> tuple[int, object]:
    import llvmlite.binding as llvm

    builder = llvm.JITLibraryBuilder().add_object_img(object_file).add_current_process()
    library = builder.export_symbol(ENTRY).link(_linker(), name)
    return library[ENTRY], library


@functools.cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _toolchain() -> tuple[str, ...]:
    """Everything but its parameters that a kernel's code depends on."""
    package = resources.files("gq.backends.cpu")
    sources = [file for file in (package / "kernels").iterdir() if file.name.endswith(".py")]
    sources += [package / "jobs.py", package / "isa.py"]
    text = b"".join(file.read_bytes() for file in sorted(sources, key=lambda file: file.name))
    return hashlib.sha256(text).hexdigest(), llvmlite.__version__, platform.machine(), sys.platform
