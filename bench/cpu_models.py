"""The reference models on the CPU, against onnxruntime and OpenVINO.

    python -m bench.cpu_models MODELS_DIR [--tables int8 float startup]

MODELS_DIR comes from `bench.models`. What is missing of gq's and the peers' int8 models is made
first. Times are whole calls, from float inputs to logits; each peer stands with its fastest recipe.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import gq
from bench import peers
from bench.turns import median_seconds, print_header, print_row
from gq.backends.cpu import isa

TARGETS = dict(zip(peers.NAMES, (2.0, 1.35, 1.5, 2.0, 1.2, 1.2), strict=True))
FLOAT_TARGET = 1 / 1.5

# Each prints its peak memory, after one result from the model and the input that it is given.
_FIRST_RESULT = {
    "gq": "import gq; gq.build(gq.load(model), device='cpu').run(batch)",
    "onnxruntime": "import onnxruntime as ort; ort.disable_telemetry_events(); "
    "ort.InferenceSession(model).run(None, batch)",
}
_STARTUP = """
import sys, numpy
model, batch = sys.argv[1], dict(numpy.load(sys.argv[2]))
{}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def int8_model(folder: Path) -> Path:
    path = folder / "model.gq"
    if not path.exists():
        model = gq.load(folder / "model.onnx")
        gq.save(gq.quantize(model, dataset=folder / "calibration.npz"), path)
    return path


def first_samples(folder: Path, count: int) -> peers.Batch:
    batch = next(peers.batches(folder / "evaluation.npz", count))
    return {name: array.copy() for name, array in batch.items()}


def sqnr_db(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(10 * np.log10(np.sum(expected**2) / max(np.sum((expected - actual) ** 2), 1e-30)))


def peer_calls(folder: Path, threads: int, batch: peers.Batch) -> dict[str, Callable]:
    """Each recipe, whatever its accuracy, which `bench.peers` reports."""
    rivals = {}
    for recipe in sorted(set(peers.results(folder)) - {"ort_percentile"}):  # as fast as min-max
        run = peers.open_model(folder / peers.FILES[recipe], threads, like=batch)
        assert np.isfinite(run(batch)).all(), f"{recipe} is broken"
        rivals[recipe] = functools.partial(run, batch)
    return rivals


def int8_table(folders: Sequence[Path], options: argparse.Namespace) -> None:
    titles = "gq ms", "onnxruntime ms", "OpenVINO ms", "Speed-up", "Target"
    print_header("Model", "Threads", "Batch", *titles)
    for folder in folders:
        model = gq.load(int8_model(folder))
        [exact] = gq.build(model, device="reference").run(first_samples(folder, 1)).values()
        for threads in options.threads:
            engine = gq.build(model, device="cpu", threads=threads)
            for size in options.batches:
                batch = first_samples(folder, size)
                [logits] = engine.run(batch).values()
                np.testing.assert_array_equal(logits[:1], exact)
                rivals = {"gq": functools.partial(engine.run, batch)}
                rivals |= peer_calls(folder, threads, batch)
                seconds = median_seconds(rivals, options.rounds, options.turn)
                ours, *theirs = (
                    min(value for name, value in seconds.items() if name.startswith(prefix))
                    for prefix in ("gq", "ort", "nncf")
                )
                times = (f"{value * 1e3:.2f}" for value in (ours, *theirs))
                ratios = f"{min(theirs) / ours:.2f}x", f"{TARGETS[folder.name]}x"
                print_row(folder.name, threads, size, *times, *ratios)


def float_table(folders: Sequence[Path], options: argparse.Namespace) -> None:
    print_header("Float model", "Threads", "gq ms", "onnxruntime ms", "Speed-up", "Target")
    threads = max(options.threads)
    for folder in folders:
        batch = first_samples(folder, 1)
        engine = gq.build(gq.load(folder / "model.onnx"), device="cpu", threads=threads)
        peer = peers.open_model(folder / "model.onnx", threads)
        [logits] = engine.run(batch).values()
        assert sqnr_db(logits, peer(batch)) > 80, "the float results differ"
        rivals = {"gq": functools.partial(engine.run, batch), "ort": functools.partial(peer, batch)}
        ours, theirs = median_seconds(rivals, options.rounds, options.turn).values()
        times = (f"{value * 1e3:.2f}" for value in (ours, theirs))
        print_row(folder.name, threads, *times, f"{theirs / ours:.2f}x", f"{FLOAT_TARGET:.2f}x")


def first_result(runtime: str, model: Path, scratch: Path) -> tuple[str, str]:
    """The seconds from the start of a process to its end, and its peak megabytes."""
    script = _STARTUP.format(_FIRST_RESULT[runtime])
    command = [sys.executable, "-c", script, str(model), str(scratch / "input.npz")]
    environment = os.environ | {"GQ_CACHE_DIR": str(scratch / "cache")}
    start = time.perf_counter()
    peak_kb = json.loads(subprocess.check_output(command, env=environment))
    return f"{time.perf_counter() - start:.2f}", f"{peak_kb / 1024:.0f}"


def startup_table(folders: Sequence[Path], _: argparse.Namespace) -> None:
    titles = "gq cold s", "gq cold MB", "gq warm s", "gq warm MB", "onnxruntime s", "onnxruntime MB"
    print_header("First result", *titles)
    for folder in folders:
        recipe = "ort_dynamic" if folder.name in peers.TRANSFORMERS else "ort_minmax"
        peers.results(folder)
        runs = [("gq", int8_model(folder))] * 2 + [("onnxruntime", folder / peers.FILES[recipe])]
        with tempfile.TemporaryDirectory() as scratch:
            np.savez(Path(scratch, "input.npz"), **first_samples(folder, 1))
            figures = [figure for run in runs for figure in first_result(*run, Path(scratch))]
        print_row(folder.name, *figures)


TABLES = {"int8": int8_table, "float": float_table, "startup": startup_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=peers.NAMES, default=peers.NAMES)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turn", type=float, default=0.15, help="seconds")
    options = parser.parse_args()
    print(f"Instruction set: {isa.choose().name}")
    for table in options.tables:
        TABLES[table]([options.folder / name for name in options.models], options)


if __name__ == "__main__":
    main()
