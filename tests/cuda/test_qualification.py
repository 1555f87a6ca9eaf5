"""A kernel that is wrong, crashes or hangs is found out in a child process, once."""

import sys
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from gq import ops
from gq.backends.cuda.selection import candidates, fusions, schedule
from gq.backends.cuda.tuning import qualification, samples, survey
from gq.backends.cuda.tuning.qualification import Qualifier
from gq.errors import ConfigError, DeviceError
from gq.runtime import interpreter
from tests.cuda import layers
from tests.cuda.candidates import program_of
from tests.cuda.faulty_card import DEVICE, FaultyCard, no_card
from tests.support import random_array, var


@pytest.fixture
def qualifier():
    """Each test has records of its own, and shares the compiled kernels."""
    compiler = uuid.uuid4()

    def make(habits, seconds=0.0, **options):
        card = no_card if habits is None else partial(FaultyCard, habits)
        return Qualifier(DEVICE, card, compiler, seconds, **options)

    return make


@pytest.fixture
def dense(rng):
    return program_of(layers.requantize(rng, layers.dense(rng, 40, 64, 32), 64))


def ranked(program):
    return [option.name for option in candidates(program.steps[0], DEVICE)]


def names(chosen):
    return [option.name for option in chosen]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("writes nothing", "values differ from the reference"),
        ("is refused", "too many resources"),
        ("faults", "an illegal address"),
        ("dies", "died with status 9"),
        pytest.param("hangs", "no answer within 5 s", marks=pytest.mark.slow),
    ],
)
def test_a_failure_falls_to_the_next_kernel(qualifier, dense, caplog, fault, reason):
    best, second, *_ = ranked(dense)
    limit = {"kernel_seconds": 5} if fault == "hangs" else {}
    assert names(qualifier({best: fault}, **limit).schedule(dense)) == [second]
    [record] = caplog.records
    assert best in record.message
    assert reason in record.message

    # The verdict is on disk, so a new engine needs no card to reach it.
    assert names(qualifier(None).schedule(dense)) == [second]
    assert len(caplog.records) == 1


@pytest.mark.slow
def test_a_family_that_keeps_crashing_is_left_alone(qualifier, rng, caplog):
    program = program_of(layers.requantize(rng, layers.dense(rng, 900, 256, 256), 256))
    assert sum(name.startswith("wgmma") for name in ranked(program)[:6]) > 3
    [chosen] = qualifier({"wgmma": "faults"}).schedule(program)
    assert chosen.name.startswith("gemm")
    assert len(caplog.records) == 3


def test_without_a_second_process_only_the_simplest_kernel_is_used(qualifier, dense, caplog):
    assert names(qualifier(None).schedule(dense)) == ranked(dense)[-1:]
    assert "exclusive use" in caplog.text


def test_a_step_with_no_working_kernel_is_an_error(qualifier):
    program = program_of(-var("x", (5, 7)))
    with pytest.raises(DeviceError, match=r"no kernel works.*device='cpu'"):
        qualifier({"": "writes nothing"}).schedule(program)


def test_tuning_takes_the_fastest_and_remembers_it(qualifier, dense, caplog):
    third = ranked(dense)[2]
    [chosen] = qualifier({third: 2e-6}, seconds=600).schedule(dense)
    assert (chosen.name, chosen.seconds) == (third, pytest.approx(2e-6))
    assert names(qualifier(None, seconds=600).schedule(dense)) == [third]
    assert not caplog.records


def test_the_child_ignores_modules_in_the_working_directory(
    qualifier, dense, tmp_path, monkeypatch
):
    (tmp_path / "json.py").write_text("raise SystemExit")
    monkeypatch.setattr(sys, "path", [str(Path(entry).absolute()) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    assert names(qualifier({}).schedule(dense)) == ranked(dense)[:1]


def test_a_new_batch_size_needs_no_new_verdict(qualifier, rng, dense, caplog):
    [first] = qualifier({}).schedule(dense)
    other = program_of(layers.requantize(rng, layers.dense(rng, 39, 64, 32), 64))
    assert names(qualifier(None).schedule(other)) == [first.name]
    assert not caplog.records


@pytest.mark.parametrize(("seconds", "is_fused"), [(1e-6, True), (1e-2, False)])
def test_a_fusion_is_used_only_if_it_measures_faster(qualifier, rng, seconds, is_fused):
    program = program_of(layers.stem(rng, (1, 3, 24, 24)))
    habits = {option.name: seconds for options in fusions(program, DEVICE) for option in options}
    assert habits
    chosen = qualifier(habits).schedule(program)
    assert any(len(option.steps) > 1 for option in chosen) == is_fused


def test_like_layers_share_a_contest(qualifier, rng):
    x = layers.image(1, 32, 8, 8)
    program = program_of(layers.conv(rng, layers.conv(rng, x, 32, 3), 32, 3) + x)
    twice = program_of(layers.conv(rng, layers.conv(rng, layers.conv(rng, x, 32, 3), 32, 3), 32, 3))
    for graph, most in ((program, 1), (twice, 3)):
        judge = survey.Survey(qualifier(None).records, hopeful=True)
        schedule(graph, DEVICE, judge)
        assert max(contest.count for contest in judge.contests) == most


SAMPLED = {
    "conv": lambda rng: layers.conv(rng, layers.image(5, 8, 6, 6), 8, 3),
    "dense": lambda rng: layers.dense(rng, 70, 8, 12),
    "matmul": lambda _: ops.BatchMatmul()(
        var("a", (2, 3, 40, 4), "int8"), var("b", (3, 5, 4), "int8")
    ),
    "map": lambda _: -var("x", (999,)),
    "rows": lambda _: ops.Softmax(axis=1)(var("x", (60, 9))),
}


@pytest.mark.parametrize("name", SAMPLED)
def test_samples_are_the_ends_of_a_step(monkeypatch, rng, name):
    monkeypatch.setattr(samples, "_ELEMENTS", 64)
    program = program_of(SAMPLED[name](rng))
    whole, partly = interpreter.Memory(), interpreter.Memory()
    for view in program.inputs:
        whole[view.buffer] = partly[view.buffer] = random_array(rng, view.size, view.dtype)
    step = program.steps[0]
    interpreter.run_step(step, whole)
    for sample in samples.samples(step):
        interpreter.run_step(sample, partly)
        [view] = sample.outputs
        assert view.size < step.outputs[0].size / 4
        np.testing.assert_array_equal(partly.array(view), whole.array(view))
    ends = [memory.array(step.outputs[0]).ravel()[[0, -1]] for memory in (whole, partly)]
    np.testing.assert_array_equal(*ends)


def test_a_bad_budget_is_named(monkeypatch):
    monkeypatch.setenv("GQ_TUNING_SECONDS", "long")
    with pytest.raises(ConfigError, match="GQ_TUNING_SECONDS"):
        qualification.tuning_budget()
