"""What `test_gpu_driver.py` runs on the fake GPU, in a process of their own."""

import sys
import uuid
from types import SimpleNamespace

import numpy as np
import pytest

import gq
from gq import workloads
from gq.backends.cuda import backend, transfer
from gq.backends.cuda.backend import CudaBackend
from gq.backends.cuda.driver.gpu import GpuDriver
from gq.errors import DeviceError, InputError
from gq.ir import IRModule
from tests.cuda import fake_gpu, layers
from tests.cuda.fake_gpu import Array, Stream, machine

SHAPE = (2, 9, 7, 32)


@pytest.fixture(scope="module", autouse=True)
def gpu():
    """Qualification is left out; a test of its own brings it in."""
    fake_gpu.install()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.Qualifier, "schedule", estimated)
        yield


QUALIFIED = backend.Qualifier.schedule


def estimated(qualifier, program):
    return backend.schedule(program, qualifier.records.device, prefer_wgmma)


def prefer_wgmma(options):
    if len(options[0].steps) > 1:
        return None
    return next((option for option in options if option.name.startswith("wgmma")), options[0])


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    x = layers.image(SHAPE[0], SHAPE[3], *SHAPE[1:3])
    return gq.ops.transpose(layers.conv(rng, layers.conv(rng, x, 32, 3, 2), 48), (0, 2, 3, 1))


@pytest.fixture(scope="module")
def engine(model):
    return gq.build(model, device="cuda")


@pytest.fixture(scope="module")
def reference(model):
    return gq.build(model, device="reference")


def pixels(rng):
    return rng.integers(0, 256, SHAPE, np.uint8)


def test_host_arrays_cross_in_chunks(model, reference, rng, monkeypatch):
    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 1000)
    machine.launches.clear()
    engine, x, y = gq.build(model, device="cuda"), pixels(rng), pixels(rng)
    first, second = engine(x), engine(y)
    np.testing.assert_array_equal(first, reference(x))
    np.testing.assert_array_equal(second, reference(y))
    assert engine.device == "cuda"
    # One capture serves both runs, and only what follows a kernel of gq's may overlap it.
    assert [launch.overlaps for launch in machine.launches] == [False, True]
    assert all(launch.source.entry.startswith("wgmma") for launch in machine.launches)


def test_card_arrays_are_ordered_on_the_callers_stream(engine, reference, rng):
    x, y, given = pixels(rng), pixels(rng), Array(SHAPE, np.uint8)
    with Stream(non_blocking=True) as stream:
        given.set(x)
        first = engine(given)
        given.set(y)
        second = engine(given)
        assert stream.finished == 0, "the host waited for the card"
        np.testing.assert_array_equal(second.get(), reference(y))
        np.testing.assert_array_equal(first.get(), reference(x))


def test_a_torch_stream_waits_before_it_overwrites_an_input(engine, reference, rng, monkeypatch):
    side, x, given = Stream(non_blocking=True), pixels(rng), Array(SHAPE, np.uint8)
    cuda = SimpleNamespace(
        is_initialized=lambda: True, current_stream=lambda _: SimpleNamespace(cuda_stream=side.ptr)
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    given.set(x)
    result = engine(SimpleNamespace(array=given, __dlpack__=None, __dlpack_device__=lambda: (2, 0)))
    with side:
        given.set(pixels(rng))
    side.synchronize()
    np.testing.assert_array_equal(result.get(), reference(x))


def test_a_batch_is_sent_before_the_last_is_awaited(engine, reference, rng):
    batches, taken = [pixels(rng) for _ in range(4)], []
    reused = np.empty_like(batches[0])

    def feed():
        for batch in batches:
            taken.append(batch)
            reused[...] = batch
            yield {"x": reused}

    for index, outputs in enumerate(engine.run_batches(feed())):
        assert len(taken) == min(index + 2, len(batches))
        np.testing.assert_array_equal(*outputs.values(), reference(batches[index]), strict=True)
    assert index == len(batches) - 1


def test_a_second_card(model, reference, rng):
    engine, x = gq.build(model, device="cuda:1"), pixels(rng)
    np.testing.assert_array_equal(engine(x), reference(x))
    assert machine.index == 0
    with pytest.raises(InputError, match="on cuda:0, but the engine on cuda:1"):
        engine(Array(SHAPE, np.uint8))
    with pytest.raises(DeviceError, match="there is no cuda:2"):
        gq.build(model, device="cuda:2")


def test_running_out_of_memory():
    with pytest.raises(DeviceError, match=r"out of memory.*smaller batch"):
        GpuDriver().allocate(fake_gpu.CAPACITY + 1)


def test_timing_brackets_each_replay(engine, rng):
    # The fake's clock ticks a millisecond for each launch.
    assert engine.time({"x": pixels(rng)}, 3) == [2e-3] * 3
    assert [seconds for _, seconds in engine.profile({"x": pixels(rng)}, 1)] == [1e-3] * 2


def test_an_empty_batch():
    engine = gq.build(workloads.dense(n=16, k=16), device="cuda")
    assert engine(np.empty((0, 1, 16), np.uint8)).shape == (0, 1, 16)


def test_the_examiner_opens_the_card_for_itself(monkeypatch, caplog):
    monkeypatch.setattr(backend.Qualifier, "schedule", QUALIFIED)
    monkeypatch.setenv("GQ_TUNING_SECONDS", "0")
    monkeypatch.setattr(backend, "nvrtc", SimpleNamespace(version=uuid.uuid4))  # no old verdicts
    main = IRModule.from_expr(workloads.dense(n=16, k=64)).main
    plan = CudaBackend(fake_gpu.FakeGpuDriver()).plan(gq.runtime.lowering.lower(main, {"batch": 2}))
    assert not caplog.records
    assert plan.launches[0].kernel.startswith("gemm")
