"""Rehearsals of `bench/gpu_suite.py`, which must not first be run in the rare hour with a GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench.gpu import report, runner, stages
from bench.gpu.settings import Settings

SUITE = Path(__file__).parents[2] / "bench/gpu_suite.py"


def rehearse(folder, *options):
    command = [sys.executable, SUITE, folder, "--rehearse", *options]
    environment = os.environ | {"PYTHONPATH": ""}
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return (folder / "summary.md").read_text()


def test_the_first_stages(tmp_path):
    summary = rehearse(tmp_path, "--stages", "machine", "candidates")
    assert "It measures no GPU" in summary
    assert "| name | emulated H100 |" in summary
    assert "| candidates-3x3 | True |" in summary


@pytest.mark.slow
def test_every_stage(tmp_path):
    summary = rehearse(tmp_path)
    assert all(f"| {stage}-" in summary for stage in stages.STAGES)
    assert "| False |" not in summary


def crashes(settings):
    yield {"check": "before the crash"}
    os._exit(3)


def hangs(settings):
    time.sleep(600)
    yield {}


def races(settings):
    yield {"network": "net", "batch": 8, "seconds": {"gq": 1e-3, "eager": 4e-3}}
    yield {"network": "net", "batch": 8, "seconds": {"gq": 1e-3, "compiled": 2.5e-3}}


@pytest.fixture
def settings(tmp_path):
    return Settings(tmp_path, tmp_path, [], [], rehearsal=False)


def test_a_stage_survives_a_crash_and_is_taken_up_again(settings):
    def run():
        return runner.run_stage("s", {"bad": crashes, "good": races}, settings, 600, False, 1)

    assert not run()
    summary = report.summary(settings)
    assert "| s-bad | False | 1 | 1 |" in summary
    assert "| net | 8 | 1 | 8,000 | compiled | 2.5 | 2.5 |" in summary

    good = settings.folder / "jobs/s-good.jsonl"
    written = good.stat().st_mtime_ns
    run()
    assert good.stat().st_mtime_ns == written


def test_a_job_that_hangs_is_stopped(settings):
    assert not runner.run_stage("s", {"stuck": hangs}, settings, 0.5, False, 1)
    assert "stopped after" in report.summary(settings)
