"""The twins against outside accounts of the hardware, so that kernels cannot share a misreading."""

import importlib.util
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from bench.gpu import probes
from bench.gpu.probes import Probe, input_words
from gq.backends.cuda.driver import H100, T4, Launch, Source, nvrtc
from gq.backends.cuda.driver.emulator import EmulatorDriver

slow = pytest.mark.slow
DTYPES = {"i8": np.int8, "u8": np.uint8}


def package_folder(name):
    spec = importlib.util.find_spec(name)
    if spec is None:
        pytest.skip(f"{name} is not installed")
    return Path(spec.origin).parent


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    """Needs the headers of nvidia-cutlass, and those of CUDA that Triton and CuPy bundle."""
    includes = [
        package_folder("cutlass_library") / "source/include",
        package_folder("triton") / "backends/nvidia/include",
        package_folder("cupy") / "_core/include/cupy/_cccl/libcudacxx",
    ]
    program = tmp_path_factory.mktemp("cute") / "layouts"
    source = Path(__file__).with_name("cute_layouts.cpp")
    command = [
        "g++",
        "-std=c++17",
        "-w",
        *(f"-I{path}" for path in includes),
        source,
        "-o",
        program,
    ]
    subprocess.run(command, check=True)
    lines = subprocess.run([program], capture_output=True, text=True, check=True).stdout
    # Off the GPU, CuTe complains of shared-memory addresses in the middle of its output.
    rows = map(str.split, re.sub(r"ERROR.*\n", "", lines).splitlines())
    return {name: np.array(values, np.int64) for name, *values in filter(None, rows)}


def matrix(fragments, layout, rows):
    flat = np.empty(layout.size, np.int64)
    flat[layout] = fragments.ravel()
    return flat.reshape(-1, rows).T


@slow
@pytest.mark.parametrize("device", [H100, T4])
@pytest.mark.parametrize("signs", probes.SIGNS)
def test_mma_fragments(cute, signs, device):
    a_type, b_type = (DTYPES[sign] for sign in signs.split(", "))
    given = input_words()[:32]
    result = Probe(f"products<{signs}>").run(EmulatorDriver(device))[:32].view(np.int32)
    added = result[:, :6] - (given[:, 6:12].view(np.int32) >> 8)
    for rows, a, b, c in [(16, [0, 1, 2, 3], [4, 5], [0, 1, 2, 3]), (8, [0], [4], [4, 5])]:
        left = matrix(given.take(a, 1).view(a_type), cute[f"a{rows}"], rows)
        right = matrix(given.take(b, 1).view(b_type), cute[f"b{rows}"], 8)
        np.testing.assert_array_equal(matrix(added[:, c], cute[f"c{rows}"], rows), left @ right.T)


@slow
@pytest.mark.parametrize(("name", "first"), [("ldmatrix", 0), ("transposed", 7)])
def test_ldmatrix_fragments(cute, name, first):
    result = Probe("ldmatrix").run(EmulatorDriver())[:32, first : first + 4]
    source_halves = cute[name][::16] // 16  # CuTe counts bits
    expected = input_words().ravel().view(np.uint16)[source_halves]
    np.testing.assert_array_equal(result.ravel().view(np.uint16), expected)


@slow
@pytest.mark.parametrize("shift", [8, 59])
@pytest.mark.parametrize("width", probes.ROW_BYTES)
def test_wgmma_reads_cutes_layouts(cute, width, shift):
    places = cute[f"swizzle{width}"].reshape(128, width)
    memory = input_words().ravel().view(np.uint8)
    left = memory[places[shift : shift + 64]].astype(np.int64)
    right = memory[128 * width + places[:64]].view(np.int8)
    result = Probe(f"wgmma<64, {width}, {shift}, u8, i8>").run(EmulatorDriver())[:, :32]
    np.testing.assert_array_equal(matrix(result.view(np.int32), cute["wgmma"], 64), left @ right.T)


def loaded_rows(probe, places):
    return probe.run(EmulatorDriver()).ravel().view(np.uint8)[places.reshape(128, -1)[:96]]


def padded_tensor(before):
    shape = probes.TENSOR_SHAPE[::-1]
    tensor = input_words().ravel().view(np.uint8)[: np.prod(shape)].reshape(shape)
    return np.pad(tensor, [(0, 8), (before[0], 8), (before[1], 8), (0, 128)])


@slow
@pytest.mark.parametrize("width", probes.ROW_BYTES)
def test_tma_writes_cutes_layouts(cute, width):
    places = cute[f"swizzle{width}"]
    box = padded_tensor((0, 0))[1:5, 1:3, 3:15, 16 : 16 + width]
    np.testing.assert_array_equal(loaded_rows(probes.tiled(width), places), box.reshape(96, width))

    # By CuTe's formula there are (size + upper - lower - 1) // step + 1 windows: 10 down, 6 across.
    taps = padded_tensor((1, 2))[:, 1:11, 2:14:2, 16 : 16 + width].reshape(-1, width)
    first = 60 + 2 * 6 + 1
    np.testing.assert_array_equal(loaded_rows(probes.im2col(width), places), taps[first:][:96])


def descriptor(width):
    text = f"""#include "ptx_hopper.cuh"
    extern "C" __global__ void kernel(u64* out) {{
      *out = ptx::tile_descriptor<{width}>(ptx::shared_memory());
    }}"""
    driver, result = EmulatorDriver(), np.empty(1, np.uint64)
    buffer = driver.allocate(8)
    driver.run([Launch(Source(text, "kernel"), (1,), (1,), (buffer,), 1024)])
    driver.download(buffer, result)
    return int(result[0])


@slow
@pytest.mark.parametrize("width", probes.ROW_BYTES)
def test_descriptors_are_cutes(cute, width):
    assert descriptor(width) >> 16 == cute[f"descriptor{width}"][0]


@slow
@pytest.mark.parametrize("width", probes.ROW_BYTES)
def test_descriptors_are_tritons(width):
    pytest.importorskip("triton")
    from tests.cuda.triton_product import ptx_of_product

    ptx = ptx_of_product(width)
    assert "wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8" in ptx
    constants = (int(text) % 2**64 for text in re.findall(r"[ ,](-?\d{18,20})\b", ptx))
    assert {constant >> 32 for constant in constants} == {descriptor(width) >> 32}


def test_half_conversions_are_numpys():
    result = Probe("floats").run(EmulatorDriver())[8:, :120].reshape(120, 10, 12).view(np.float32)
    given = input_words()[8:]
    np.testing.assert_array_equal(result[..., 8], given[:, :10].astype(np.uint16).view(np.float16))
    wild, modest = given[:, 0:30:3].view(np.float32), (given[:, 2:30:3].view(np.int32) >> 12) / 4
    with np.errstate(over="ignore", invalid="ignore"):
        expected = np.where(np.arange(10) % 2, wild, modest).astype(np.float16)
    np.testing.assert_array_equal(result[..., 9], expected)
    # A multiply and an add round twice: they are not contracted.
    twice = modest.astype(np.float32) * np.float32(1.1) + np.float32(0.3)
    np.testing.assert_array_equal(result[..., 3], twice)


@slow
@pytest.mark.parametrize("arch", nvrtc.ARCHITECTURES)
def test_every_wrapper_assembles(arch):
    compiled = nvrtc.compile_cubins([probe.source for probe in probes.probes(arch)], arch)
    assert all(cubin.image.startswith(b"\x7fELF") for cubin in compiled)
