"""Time every command and public call on a small input and on one ten times larger.

    python -m bench.interfaces [--only run,inspect]

The input grows in two ways, one at a time: ten times the layers, and ten times the samples. The
script fails if any time grows more than `MAX_GROWTH` times. Kernels come from a warm cache.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import gq
from gq import ops
from gq.ir import Constant, Expr, TensorType, Var

LAYERS, SAMPLES, CHANNELS, SIDE = 5, 32, 32, 16
SCALES = {"small": (1, 1), "10x layers": (10, 1), "10x samples": (1, 10)}
MAX_GROWTH = 15
LEAST_SECONDS = 0.05
COMMANDS = [
    "--help",
    "quantize model.onnx --calibration data.npz -o out.gq",
    "run model.gq data.npz -o out.npz",
    "inspect model.gq",
    "compare model.onnx model.gq data.npz --html out.html",
    "export model.gq -o out.onnx",
    "bench model.gq --seconds 0",
    "selftest",
    "demo",
]


def network(layers: int) -> Expr:
    rng = np.random.default_rng(0)
    x: Expr = Var("input", TensorType(("batch", CHANNELS, SIDE, SIDE)))
    for index in range(layers):
        weights = rng.standard_normal((CHANNELS, CHANNELS, 3, 3), np.float32) / 100
        conv = ops.Conv(padding=(1, 1, 1, 1))(x, Constant(weights)).named(f"conv{index}")
        x = ops.Relu()(x + conv)
    return ops.Mean((2, 3))(x)


def prepare(folder: Path, layers: int, samples: int) -> dict[str, Callable[[], object]]:
    """Write the files, and return each job that is to be timed."""
    data = np.random.default_rng(1).standard_normal((samples, CHANNELS, SIDE, SIDE), np.float32)
    np.savez(folder / "data.npz", input=data)
    gq.export(network(layers), folder / "model.onnx")
    model = gq.load(folder / "model.onnx")
    int8 = gq.quantize(model, dataset=data)
    gq.save(int8, folder / "model.gq")
    engine = gq.build(int8)
    calls = {
        "gq.load (ONNX)": partial(gq.load, folder / "model.onnx"),
        "gq.load (.gq)": partial(gq.load, folder / "model.gq"),
        "gq.quantize": partial(gq.quantize, model, dataset=data),
        "gq.save": partial(gq.save, int8, folder / "out.gq"),
        "gq.build + first run": lambda: gq.build(int8)(data[:1]),
        "engine call": partial(engine, data),
        "engine pickle": lambda: pickle.loads(pickle.dumps(engine)),
        "gq.run_dataset": partial(gq.run_dataset, int8, folder / "data.npz", folder / "out.npz"),
        "gq.inspect": partial(gq.inspect, int8),
        "gq.compare": partial(gq.compare, model, int8, data),
        "gq.export": partial(gq.export, int8, folder / "out.onnx"),
        "gq.bench": partial(gq.bench, int8, seconds=0),
        "gq.optimize": partial(gq.optimize, model),
        "astext": int8.astext,
    }
    return calls | {f"gq {line.split()[0]}": partial(command, line, folder) for line in COMMANDS}


def command(line: str, folder: Path) -> None:
    program = [sys.executable, "-m", "gq", *line.split()]
    result = subprocess.run(program, cwd=folder, text=True, capture_output=True)
    if result.returncode:
        sys.exit(f"gq {line} failed:\n{result.stderr}")


def seconds(job: Callable[[], object]) -> float:
    """The best of two runs or more, of which the first may have to compile."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < LEAST_SECONDS:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="parts of names, with commas between")
    wanted = parser.parse_args().only.split(",")
    with tempfile.TemporaryDirectory() as root:
        jobs = [
            prepare(Path(tempfile.mkdtemp(dir=root)), LAYERS * depth, SAMPLES * count)
            for depth, count in SCALES.values()
        ]
        print(f"{'ms':22}" + "".join(f"{scale:>13}" for scale in SCALES) + f"{'growth':>9}")
        too_slow = []
        for name in (name for name in jobs[0] if any(part in name for part in wanted)):
            takes_input = name not in ("gq --help", "gq selftest", "gq demo")
            times = [seconds(scale[name]) for scale in (jobs if takes_input else jobs[:1])]
            growth = max(times) / times[0]
            cells = "".join(f"{1e3 * taken:>13.1f}" for taken in times)
            print(f"{name:22}{cells:39}{growth:>8.1f}x", flush=True)
            too_slow += [name] * (growth > MAX_GROWTH)
    sys.exit(f"grows faster than its input: {', '.join(too_slow)}" if too_slow else 0)


if __name__ == "__main__":
    main()
