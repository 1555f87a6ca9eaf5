"""Run a job on a Ray of its own, killing one worker halfway. `test_ray.py` starts this."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import gq
from gq import workloads


def worker_ids():
    children = psutil.Process().children(recursive=True)
    found = (p for p in psutil.process_iter(["cmdline"]) if p in children)  # a zombie's is None
    return {child.pid for child in found if "MapWorker" in "".join(child.info["cmdline"] or ())}


def main(folder):
    model = workloads.dense(m=64, n=32, k=256)
    inputs = workloads.random_inputs(gq.load(model).main, {"batch": 400})
    np.savez(folder / "in.npz", **inputs)
    np.savez(folder / "wrong.npz", y=inputs["x"])
    workers = set()

    def kill_a_worker(stage, done, total):
        if done % 10 == 1:
            alive = worker_ids()
            if not workers:
                os.kill(min(alive), signal.SIGKILL)
            workers.update(alive)

    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    try:
        options = {"device": "cpu", "batch_size": 1, "ray_workers": 2}
        gq.run_dataset(
            model, folder / "in.npz", folder / "out.npz", progress=kill_a_worker, **options
        )
        with pytest.raises(gq.InputError, match="input 'x' is missing"):
            gq.run_dataset(model, folder / "wrong.npz", folder / "out.npz", **options)
    finally:
        ray.shutdown()
    assert len(workers) == 3, "the job must have needed the restarted worker"
    expected = gq.build(model, "reference").run(inputs)["output"]
    np.testing.assert_array_equal(np.load(folder / "out.npz")["output"], expected, strict=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
