"""Machine code: taken from the disk cache, or compiled, and linked into this process."""

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from importlib import resources
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from gq import cache
from gq.backends.cpu.isa import Isa

ENTRY = "gq_kernel"

# Held while planning and linking, and across a fork, so that a child never inherits it locked.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


def address(name: str, isa: Isa, *parameters: Hashable) -> int:
    """Where the kernel is that `kernels.<name>(isa, *parameters)` defines.

    It stays loaded, so that engines share it.
    """
    with LOCK:
        return int(_library(name, isa, parameters)[ENTRY])


def as_function(entry: int, arguments: int) -> Callable[..., None]:
    """A kernel as a function of integers, which runs with the GIL released."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(entry)


@functools.cache
def _library(name: str, isa: Isa, parameters: tuple[Hashable, ...]) -> Any:
    def build() -> bytes:
        from gq.backends.cpu.kernels.compiler import machine_code

        return machine_code(name, isa, parameters)

    key = cache.key(name, isa, parameters, _toolchain())
    builder = llvm.JITLibraryBuilder().add_object_img(cache.fetch("cpu", key, build))
    return builder.add_current_process().export_symbol(ENTRY).link(_linker(), key)


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def _toolchain() -> tuple[str, ...]:
    """Everything but its parameters that a kernel's code depends on."""
    package = resources.files("gq.backends.cpu")
    sources = [file for file in (package / "kernels").iterdir() if file.name.endswith(".py")]
    sources += [package / "jobs.py", package / "isa.py"]
    text = b"".join(file.read_bytes() for file in sorted(sources, key=lambda file: file.name))
    return hashlib.sha256(text).hexdigest(), llvmlite.__version__, llvm.get_process_triple()
