import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gq
from gq import workloads

pytestmark = pytest.mark.slow
# Namespaces of its own give Ray nothing but loopback, and end its processes with the test.
CONFINED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]


def run_confined(*arguments):
    pytest.importorskip("ray.data")
    if subprocess.run([*CONFINED, "true"]).returncode:
        pytest.skip("this machine cannot make a network namespace")
    root = str(Path(__file__).parents[2])
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local", "PYTHONPATH": root}
    subprocess.run([*CONFINED, sys.executable, *arguments], env=env, check=True, timeout=900)


def test_a_job_survives_a_killed_worker_with_the_same_bits(tmp_path):
    run_confined(Path(__file__).with_name("ray_job.py"), tmp_path)


def test_the_command_starts_and_stops_its_own_ray(tmp_path):
    model = gq.load(workloads.dense(n=8, k=32))
    gq.save(model, tmp_path / "model.gq")
    samples = workloads.random_inputs(model.main, {"batch": 1100})["x"]
    (tmp_path / "data").mkdir()
    for index, sample in enumerate(samples):
        np.save(tmp_path / "data" / f"{index:04}.npy", sample)
    paths = tmp_path / "model.gq", tmp_path / "data", "-o", tmp_path / "out.npz"
    run_confined("-m", "gq", "run", *paths, "--ray-workers", "1")
    expected = gq.build(model, "reference")(samples)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["output"], expected)
