"""Threads, plans and the cache of machine code."""

import ctypes
import gc
import mmap
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import gq
from gq import ops, workloads
from gq.backends.cpu import native
from gq.backends.cpu.isa import ISAS
from gq.backends.cpu.kernels.compiler import assembly
from gq.backends.cpu.splitting import split
from gq.backends.cpu.threads import cgroup_quotas, usable_cores
from gq.runtime.lowering import lower
from tests.support import var


def network():
    x = workloads.convolve(workloads.image(32, 24, 23), 64, (3, 3))
    x = workloads.convolve(workloads.convolve(x, 64, (3, 3), groups=64), 128, stride=2)
    pooled = ops.reshape(ops.Reduce("max", (2, 3))(x), (x.shape[0], 128))
    return gq.IRModule.from_expr(ops.Dense()(pooled, np.eye(10, 128, dtype=np.int8) * 3))


def images(batch):
    return workloads.random_inputs(network().main, {"batch": batch})["x"]


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("gq-cpu")}


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_bits_do_not_depend_on_threads_or_batch(threads):
    engine, x = gq.build(network(), device="cpu", threads=threads), images(12)
    expected = gq.build(network(), device="reference")(x)
    for batch in (1, 2, 5, 12):
        for _ in range(10):
            np.testing.assert_array_equal(engine(x[:batch]), expected[:batch])


def test_a_batch_runs_in_parts_unless_its_samples_mix():
    model = network().main
    assert split(lower(model, {"batch": 6}), threads=3)[0] == 3
    assert split(lower(model, {"batch": 1}), threads=3)[0] == 1
    for mixed in (
        model.body - ops.Reduce("max", (0,))(model.body),
        ops.transpose(model.body, (1, 0)),
    ):
        assert split(lower(gq.IRModule.from_expr(mixed).main, {"batch": 6}), threads=3)[0] == 1


def test_a_new_batch_size_compiles_nothing():
    engine = gq.build(network(), device="cpu", threads=2)
    engine(images(1))
    loaded = native._load.cache_info().currsize
    for batch in (2, 3, 8, 33):
        engine(images(batch))
    assert native._load.cache_info().currsize == loaded


def test_results_are_never_overwritten():
    x = var("x", ("n",), "int32")
    engine = gq.build(x + 1, device="cpu")
    for size in (3, 50_000):
        first, _ = engine(np.zeros(size, np.int32)), engine(np.ones(size, np.int32))
        assert (first == 1).all()


def test_no_read_passes_the_page_of_an_input(isa):
    size, page = 16 * mmap.PAGESIZE, mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + page), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(page), 0) == 0
    engine = gq.build(workloads.conv2d(c=3, h=99, k=3, r=3, groups=3), device="cpu")
    for spare in (0, 1, 255, 256):
        x = memory[size - spare - 99 * 99 * 3 : size - spare].reshape(1, 99, 99, 3)
        np.testing.assert_array_equal(engine(x), engine(np.zeros_like(x)))


def test_workers_sleep_when_idle_and_end_with_the_engine():
    others = workers()
    engine = gq.build(network(), device="cpu", threads=3)
    engine(images(1))
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in workers() - others]
    assert len(clocks) == 2

    def is_idle():
        before = sum(map(time.clock_gettime, clocks))
        time.sleep(0.2)
        return sum(map(time.clock_gettime, clocks)) == before

    assert any(is_idle() for _ in range(50))
    del engine
    gc.collect()
    assert workers() <= others


def test_a_sleeping_worker_wakes_for_each_call_without_running_python():
    others, calls = workers(), []
    engine, x = gq.build(network(), device="cpu", threads=2), images(8)
    threading.setprofile(lambda *event: calls.append(event))
    engine(x)
    threading.setprofile(None)
    [clock] = (time.pthread_getcpuclockid(thread.ident) for thread in workers() - others)

    def settled():
        before = None
        while before != (before := time.clock_gettime(clock)):
            time.sleep(0.05)
        return before

    spent, started = settled(), len(calls)
    for _ in range(3):
        engine(x)
        assert spent < (spent := settled())
    assert len(calls) == started


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_engine_keeps_its_threads_after_a_fork():
    engine, x = gq.build(network(), device="cpu", threads=2), images(1)
    expected = engine(x)

    def in_child():
        sys.exit(not (np.array_equal(engine(x), expected) and len(workers()) == 1))

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_the_default_thread_count_follows_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    assert usable_cores() == 1


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, [8, 3]),
        ("3:cpu:/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, [1]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas(tmp_path, membership, files, quotas):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_quotas(tmp_path / "membership", tmp_path) == quotas


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("GQ_CPU_ISA", "mmx")
    with pytest.raises(gq.Error, match=r"GQ_CPU_ISA.*portable"):
        gq.build(network(), device="cpu")


def test_a_warm_start_needs_no_compiler_and_damage_costs_only_a_rebuild(tmp_path):
    script = (
        "import sys, numpy, gq; x = gq.var('x', shape=(3,), dtype='int32');"
        "y = gq.build(x * 7, device='cpu')(numpy.int32([1, 2, 3]));"
        "print(y, 'numba' in sys.modules)"
    )

    def start():
        environment = os.environ | {"GQ_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    assert start() == "[ 7 14 21] True\n"
    assert start() == "[ 7 14 21] False\n"
    entry = max((tmp_path / "cpu").iterdir(), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:-9] + b"truncated")
    assert start() == "[ 7 14 21] True\n"


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("avx512vnni", "vpdpbusd\t%zmm"),
        ("avx512", "vpmaddubsw\t%zmm"),
        ("avxvnni", "vpdpbusd\t%ymm"),
        ("avx2", "vpmaddubsw\t%ymm"),
        ("neondot", "sdot\tv"),
    ],
)
def test_the_inner_loop_is_a_whole_tile_of_the_product_without_spills(name, instruction):
    isa = ISAS[name]
    text = assembly("products.multiply", isa, isa.byte_product, isa.tile_vectors)
    loop = max(text.split("\n.LBB"), key=lambda block: block.count(instruction))
    loop = loop[: loop.index(".LBB", loop.rindex(instruction))]
    assert loop.count(instruction) == isa.tile_rows * isa.tile_vectors
    assert "(%rsp)" not in loop and "[sp" not in loop
    assert isa.has_masks or "zmm" not in text


def test_every_kernel_of_a_network_compiles_for_arm(monkeypatch):
    wanted = set()
    monkeypatch.setattr(gq.backends.cpu.isa, "choose", lambda _: ISAS["neondot"])
    monkeypatch.setattr(native, "address", lambda *kernel: wanted.add(kernel) or 1)
    monkeypatch.setattr(gq.backends.cpu.winograd, "_direct_cost", lambda *_: np.inf)
    gq.build(network(), device="cpu").launches()
    vector_kernels = [kernel for kernel in wanted if kernel[1].name == "neondot"]
    texts = {kernel[0]: assembly(*kernel) for kernel in vector_kernels}
    assert "sdot" in texts["depthwise.sliding"] and "smull" in texts["winograd.multiply"]
