"""Runs the one-instruction kernels of probes.cuh on a driver."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gq.backends.cuda.driver import Driver, Launch, Source
from gq.backends.cuda.driver.tensor_map import TensorMap, Tiles, Windows

THREADS = WORDS = 128
SHARED_BYTES = 48 << 10
TENSOR_SHAPE = (80, 11, 9, 3)  # innermost first
SIGNS = [f"{a}, {b}" for a, b in itertools.product(("i8", "u8"), repeat=2)]
ROW_BYTES = (32, 64, 128)


@dataclass(frozen=True)
class Probe:
    """`name` is a member of the struct in probes.cuh, which may take a tensor map."""

    name: str
    swizzle: int = 0
    transfer: Tiles | Windows | None = None

    @property
    def source(self) -> Source:
        parameter = ", const __grid_constant__ ptx::TensorMap map" if self.transfer else ""
        call = f"probe.{self.name}({'map' if self.transfer else ''})"
        entry = (
            'extern "C" __global__ void __launch_bounds__(THREADS)\n'
            f"probe(const Probe probe{parameter}) {{ {call}; }}"
        )
        return Source(Path(__file__).with_suffix(".cuh").read_text() + entry, "probe")

    def run(self, driver: Driver) -> np.ndarray:
        """The words that each thread wrote; the rest are zero."""
        words = input_words()
        given, result = driver.allocate(words.nbytes), driver.allocate(words.nbytes)
        driver.upload(given, words)
        driver.fill(result, 0)
        strides = tuple(np.cumprod(TENSOR_SHAPE[:3]).tolist())
        maps = [
            TensorMap(given, TENSOR_SHAPE, strides, self.swizzle, t) for t in [self.transfer] if t
        ]
        driver.run([Launch(self.source, (1,), (THREADS,), ((given, result), *maps), SHARED_BYTES)])
        driver.download(result, words)
        return words


def input_words() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2**32, (THREADS, WORDS), np.uint32)


def tiled(row_bytes: int) -> Probe:
    """The box sticks out of the tensor on every axis but H."""
    return Probe(f"tma<{row_bytes}, false>", row_bytes, Tiles((row_bytes, 12, 2, 4)))


def im2col(row_bytes: int) -> Probe:
    """W and H differ in every setting, and the windows run on past the last image."""
    windows = Windows(row_bytes, 96, lower=(-2, -1), upper=(-1, 0), steps=(2, 1))
    return Probe(f"tma<{row_bytes}, true>", row_bytes, windows)


def probes(arch: int) -> list[Probe]:
    names = [
        *(f"products<{signs}>" for signs in SIGNS),
        *(f"cp_async<{size}>" for size in ("4", "8", "16", "16, true")),
        *("ldmatrix", "integers", "floats", "shuffles", "barriers", "global_memory"),
    ]
    if arch != 90:
        return list(map(Probe, names))
    names += [f"wgmma<32, 128, 0, {signs}>" for signs in SIGNS]
    names += [f"wgmma<{columns}, 128, 0, u8, i8>" for columns in range(64, 257, 32)]
    names += [f"wgmma<64, {width}, {shift}, u8, i8>" for width in ROW_BYTES for shift in (8, 1, 59)]
    return [*map(Probe, names), *map(tiled, ROW_BYTES), *map(im2col, ROW_BYTES)]
