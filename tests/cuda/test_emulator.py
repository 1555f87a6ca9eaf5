"""The emulator runs right kernels, and names the fault and its line in wrong ones."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gq.backends.cuda.driver import (
    H100,
    T4,
    KernelError,
    Launch,
    Source,
    cubin,
    emulator,
    host_compiler,
    nvrtc,
)
from gq.backends.cuda.driver.emulator import EmulatorDriver
from gq.backends.cuda.driver.tensor_map import TensorMap, Tiles
from gq.errors import DeviceError
from tests.support import random_array

FOLDER = Path(__file__).parent
GEMM = Source((FOLDER / "pipeline_gemm.cuh").read_text(), "gemm")
NO_SWIZZLE = 7


def gemm(driver, fault=0, m=200, n=130, k=320):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (m, k), "uint8"), random_array(rng, (n, k), "int8")
    c = np.empty((m, n), np.int32)
    buffers = [driver.allocate(array.nbytes) for array in (a, b, c)]
    driver.upload(buffers[0], a)
    driver.upload(buffers[1], b)
    arguments = (*buffers, *np.int32([m, n, k, fault]))
    launch = Launch(GEMM, (-(-m // 128), -(-n // 128)), (128,), arguments, 48 << 10)
    driver.run([launch])
    driver.download(buffers[2], c)
    np.testing.assert_array_equal(c, a.astype(np.int32) @ b.T.astype(np.int32))
    return launch


@pytest.mark.parametrize("device", [H100, T4])
def test_one_source_serves_both_compilers(device):
    launch = gemm(EmulatorDriver(device))
    compiled = nvrtc.compile_cubin(GEMM, device.arch)
    cubin.check_launch(compiled, launch, device)
    assert cubin.parameters(compiled) == [8, 8, 8, 4, 4, 4, 4]
    assert cubin.max_threads(compiled) == 128
    assert cubin.resources(compiled).spill_bytes == 0
    assert "IMMA" in cubin.sass(compiled)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(1, "read of unwritten shared memory", id="no barrier"),
        pytest.param(2, "in flight: a wait is missing", id="no wait"),
        pytest.param(3, "in flight: a wait is missing", id="shallow wait"),
        pytest.param(4, "in flight: a wait is missing", id="wait after the barrier"),
        pytest.param(5, "race: write of shared .* after a read", id="early refill"),
        pytest.param(6, "out of bounds: 16 bytes at .* in buffer 0", id="rows past the end"),
    ],
)
def test_faults_of_a_pipeline(fault, message):
    driver = EmulatorDriver()
    with pytest.raises(KernelError, match=rf"{message}.*\(at gemm.cu:\d+"):
        gemm(driver, fault)
    gemm(driver)


def test_allocations_lie_too_far_apart_for_an_overrun_to_reach_another():
    driver = EmulatorDriver()
    buffers = [driver.allocate(1000) for _ in range(50)]
    assert np.diff(sorted(buffer.address for buffer in buffers)).min() > 64 << 10


def test_counters():
    driver = EmulatorDriver(count_traffic=True)
    gemm(driver, m=128, n=128, k=64)
    [swizzled] = driver.counters
    gemm(driver, NO_SWIZZLE, m=128, n=128, k=64)
    [plain] = driver.counters
    assert swizzled.multiply_adds == 128 * 128 * 64
    assert (swizzled.ldmatrix_conflicts, swizzled.copy_conflicts) == (0, 0)
    assert plain.ldmatrix_wavefronts == 4 * swizzled.ldmatrix_wavefronts
    assert (swizzled.bytes_read, swizzled.sectors_read) == (2 * 128 * 64, 2 * 128 * 2)
    # Each store fills every other word of its sectors.
    assert swizzled.sectors_written * 32 == 2 * swizzled.bytes_written == 2 * 128 * 128 * 4


def run_case(file, case, threads, blocks=1, overlaps=False):
    driver = EmulatorDriver()
    data = driver.allocate(8192).view(256, 4096)
    driver.fill(data, 0)
    tensor = TensorMap(
        driver.allocate(2048), (32, 64, 1, 1), (32, 2048, 2048), 32, Tiles((32, 64, 1, 1))
    )
    text = (FOLDER / file).read_text()
    cases = text.split("enum Case {")[1].split("}")[0].replace(",", " ").split()
    arguments = (data, np.int32(cases.index(case)), tensor)
    launch = Launch(Source(text, "kernel"), (blocks,), (threads,), arguments, 8192, overlaps)
    driver.run([launch])
    result = np.empty(1024, np.int32)
    driver.download(data, result)
    return result


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("READ_BEFORE_BUFFER", "out of bounds: 4 bytes at -4"),
        ("READ_PAST_SHARED", "out of bounds: 4 bytes at 8192 in shared"),
        ("ARRAY_OVERRUN", "out of bounds: index 4"),
        ("MISALIGNED_VECTOR", "misaligned load"),
        ("SAME_BYTE", "race: write of shared byte 0 after a write"),
        ("SHUFFLE_AS_BARRIER", "race: read of shared"),
        ("EARLY_READER_FORGOTTEN", "race: write of shared byte 0 after a read by thread"),
        ("DIVERGENT_WARP", "divergent warp"),
        ("LANES_MISSING", "deadlock: thread 0 waits for a shuffle"),
        ("BLOCKS_COLLIDE", "after a write by another block"),
        ("HANDOVER_UNFENCED", "after a write by another block"),
        ("HANDOVER_UNACQUIRED", "after a write by another block"),
        ("WIDE_SHIFT", "shift by"),
        ("ZERO_DIVISOR", "division by zero"),
        ("WRITTEN_CONSTANT", "load_constant of memory that kernels write"),
    ],
)
def test_small_faults(case, message):
    with pytest.raises(KernelError, match=message):
        run_case("small_faults.cuh", case, threads=64, blocks=2)


def test_neighbouring_bytes_do_not_race():
    assert run_case("small_faults.cuh", "OWN_BYTES", 64)[0] == 0x03020100


def test_the_last_block_may_read_what_the_others_handed_over():
    assert run_case("small_faults.cuh", "HANDOVER", 64, blocks=3)[1] == 1 + 2 + 3


def test_an_overlapping_launch_must_wait_before_it_writes():
    assert run_case("small_faults.cuh", "WAITS_FOR_PREVIOUS", 64, overlaps=True)[63] == 1
    with pytest.raises(KernelError, match="before waiting for the previous"):
        run_case("small_faults.cuh", "BLOCKS_COLLIDE", 64, overlaps=True)


def test_a_right_hopper_pipeline():
    assert set(run_case("hopper_faults.cuh", "NONE", 256)[:128]) == {3 * 32 * 127 * 127}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("UNFENCED_BARRIERS", "no proxy fence"),
        ("NO_LOAD_WAIT", "unwritten shared memory|write is in flight"),
        ("STALE_PARITY", "is in flight"),
        ("TOO_MANY_BYTES", "deadlock: thread .* waits for a phase of an mbarrier"),
        ("EARLY_RELEASE", "asynchronous read is in flight"),
        ("UNFENCED_STORE", "no proxy fence"),
        ("NO_WGMMA_FENCE", "a wgmma fence is missing"),
        ("SUMS_IN_FLIGHT", "use of registers while a wgmma"),
        ("MISALIGNED_TILE", "misaligned TMA tile"),
    ],
)
def test_faults_of_a_hopper_pipeline(case, message):
    with pytest.raises(KernelError, match=message):
        run_case("hopper_faults.cuh", case, 256)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arguments": (None,) * 7}, r"takes parameters of \[8, 8, 8, 4, 4, 4, 4\]"),
        ({"grid": (1, 65_536)}, "not within"),
        ({"shared_bytes": 65 << 10}, "more than the 65536"),
    ],
)
def test_a_launch_that_a_card_would_refuse(change, message):
    settings = {"grid": (1,), "block": (128,), "arguments": ()} | change
    with pytest.raises(KernelError, match=message):
        EmulatorDriver(T4).run([Launch(GEMM, **settings)])


def test_stamps_start_afresh_before_they_wrap(monkeypatch):
    monkeypatch.setattr(emulator, "_LAST_STAMP", 0)
    driver = EmulatorDriver()
    driver.run([gemm(driver)] * 2)


def test_drivers_may_run_in_several_threads():
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(gemm, [EmulatorDriver() for _ in range(3)]))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("GQ_CXX", "no-such-compiler")
    with pytest.raises(DeviceError, match=r"needs g\+\+.*'no-such-compiler'"):
        host_compiler.kernel_image(Source("// never built", "kernel"), 90)


@pytest.mark.slow
def test_portable_fibers():
    test = f"{__file__}::test_faults_of_a_pipeline"
    environment = os.environ | {"GQ_CXX": "g++ -DGQ_PORTABLE_FIBERS"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=environment, check=True)
