"""The instruction sets that kernels are generated for, and the products that each one offers."""

import functools
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from gq.errors import ConfigError

WORD = 4  # the bytes in one lane of an accumulator, and in what one step multiplies into it


@dataclass(frozen=True)
class Product:
    """The inner step of every matrix kernel: each lane adds the dot product of two words."""

    name: str
    activations: str
    weights: str
    depth: int  # the elements in a word
    cost: float  # the time of a step, in multiplies of a vector
    saturates: bool = False  # each pair of products must sum to an int16

    @property
    def sums(self) -> str:
        return "float32" if self.weights == "float32" else "int32"


FLOATS = Product("fma", "float32", "float32", 1, 1.0)
VPDPBUSD = Product("vpdpbusd", "uint8", "int8", 4, 1.0)
VPDPWSSD = Product("vpdpwssd", "int16", "int16", 2, 1.0)
PMADDUBSW = Product("pmaddubsw", "uint8", "int8", 4, 2.0, saturates=True)
PMADDWD = Product("pmaddwd", "int16", "int16", 2, 1.27)
SDOT = Product("sdot", "int8", "int8", 4, 1.0)
WIDENING = Product("widening", "int16", "int16", 2, 4.0)


@dataclass(frozen=True)
class Isa:
    """`features` are LLVM's names. A register tile is `tile_rows` by `tile_vectors`."""

    name: str
    architecture: str
    features: tuple[str, ...]
    vector_bytes: int
    tile_rows: int
    tile_vectors: int
    short_product: Product
    byte_product: Product | None
    has_spare_adders: bool = False  # two pipes stay idle while the others multiply

    @property
    def lanes(self) -> int:
        return self.vector_bytes // WORD

    @property
    def has_masks(self) -> bool:
        return "avx512bw" in self.features

    @property
    def has_fma(self) -> bool:
        return self.is_x86 or (self.architecture or platform.machine()) in ("aarch64", "arm64")

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"


_AVX2 = ("avx2", "fma", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_ZEN = (*_AVX512, "avx512vnni", "sse4a")  # only AMD has SSE4a

# The fastest comes first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512vnni-zen", "x86_64", _ZEN, 64, 6, 4, VPDPWSSD, VPDPBUSD, has_spare_adders=True),
        Isa("avx512vnni", "x86_64", (*_AVX512, "avx512vnni"), 64, 6, 4, VPDPWSSD, VPDPBUSD),
        Isa("avx512", "x86_64", _AVX512, 64, 5, 4, PMADDWD, PMADDUBSW),
        Isa("avxvnni", "x86_64", (*_AVX2, "avxvnni"), 32, 6, 2, VPDPWSSD, VPDPBUSD),
        Isa("avx2", "x86_64", _AVX2, 32, 5, 2, PMADDWD, PMADDUBSW),
        Isa("neondot", "aarch64", ("dotprod",), 16, 6, 4, WIDENING, SDOT),
        Isa("portable", "", (), 16, 4, 2, WIDENING, None),
    )
}
PORTABLE = ISAS["portable"]


def supported() -> list[Isa]:
    """What this processor can run, fastest first."""
    present = _host_features()
    return [isa for isa in ISAS.values() if present.issuperset(isa.features)]


@functools.cache
def _host_features() -> frozenset[str]:
    """Linux lists them, which spares loading LLVM."""
    if sys.platform == "linux":
        with Path("/proc/cpuinfo").open() as lines:
            flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
        return frozenset(flags.replace("_", "").replace("asimddp", "dotprod").split())
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return frozenset({"dotprod"})
    import llvmlite.binding as llvm

    return frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)


def choose(name: str | None = None) -> Isa:
    """The instruction set called `name` or `$GQ_CPU_ISA`, or else the fastest one here."""
    usable = {isa.name: isa for isa in supported()}
    name = name or os.environ.get("GQ_CPU_ISA") or next(iter(usable))
    if name not in usable:
        raise ConfigError(
            f"this processor has no instruction set {name!r}: "
            f"set GQ_CPU_ISA to one of {', '.join(usable)}, or unset it"
        )
    return usable[name]
