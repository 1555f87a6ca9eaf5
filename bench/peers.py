"""Quantize the reference models with onnxruntime and NNCF, and run the results.

    python -m bench.peers MODELS_DIR

writes each recipe's model beside `model.onnx`, and `peers.json` with its logit SQNR, time and peak
memory. Each recipe runs in a process of its own, so that its memory is its own.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

# OpenVINO and NNCF send no telemetry when they see these.
os.environ.update(CI="true", NNCF_CI="1")

Batch = dict[str, np.ndarray]
Runner = Callable[[Batch], np.ndarray]

NAMES = ["resnet18", "resnet50", "mobilenetv2", "efficientnet_b0", "distilbert", "vit"]
TRANSFORMERS = {"distilbert", "vit"}
FILES = {
    "ort_minmax": "ort_minmax.onnx",
    "ort_percentile": "ort_percentile.onnx",
    "ort_dynamic": "ort_dynamic.onnx",
    "nncf": "nncf.xml",
    "nncf_transformer": "nncf_transformer.xml",
}


def recipes(name: str) -> list[str]:
    if name in TRANSFORMERS:
        return ["ort_minmax", "ort_dynamic", "nncf", "nncf_transformer"]
    return ["ort_minmax", "ort_percentile", "nncf"]


def batches(path: Path, size: int, limit: int | None = None) -> Iterator[Batch]:
    arrays = {key: array[:limit] for key, array in np.load(path).items()}
    for start in range(0, len(next(iter(arrays.values()))), size):
        yield {key: array[start : start + size] for key, array in arrays.items()}


def open_model(path: Path, threads: int, like: Batch | None = None) -> Runner:
    """A peer's model on the CPU. OpenVINO is fastest when it is given fixed shapes, from `like`."""
    if path.suffix == ".xml":
        import openvino

        model = openvino.Core().read_model(path)
        if like:
            model.reshape({key: array.shape for key, array in like.items()})
        # Without the precision hint, OpenVINO computes float layers in bfloat16 where it can.
        config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        request = openvino.compile_model(model, "CPU", config).create_infer_request()
        return lambda batch: request.infer(batch, share_inputs=True)[0]
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, batch)[0]


def logits(run: Runner, folder: Path) -> np.ndarray:
    return np.concatenate([run(batch) for batch in batches(folder / "evaluation.npz", 8)])


def float_logits(folder: Path) -> np.ndarray:
    """The float model's logits on the evaluation set, by onnxruntime; kept beside the model."""
    path = folder / "float_logits.npy"
    if not path.exists():
        np.save(path, logits(open_model(folder / "model.onnx", os.cpu_count() or 1), folder))
    return np.load(path)


def score(actual: np.ndarray, folder: Path) -> dict[str, float]:
    expected = float_logits(folder).astype(np.float64)
    return {
        "sqnr_db": 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2)),
        "top1_agreement": np.mean(expected.argmax(1) == actual.argmax(1)),
    }


def measured(work: Callable[..., object], *args: object) -> dict[str, float]:
    """The CPU seconds and peak memory of `work(*args)` in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, work, *args).result()


def _measure(work: Callable[..., object], *args: object) -> dict[str, float]:
    work(*args)
    # The peak in `getrusage` is inherited from the parent; this one starts afresh.
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    peak_kb = int(status["VmHWM"].split()[0])
    return {"cpu_seconds": time.process_time(), "peak_mb": peak_kb / 1024}


def quantize(folder: Path, recipe: str) -> None:
    samples = list(batches(folder / "calibration.npz", 1))
    with_tool = _with_nncf if recipe.startswith("nncf") else _with_onnxruntime
    with_tool(folder / "model.onnx", folder / FILES[recipe], samples, recipe)


def _with_nncf(source: Path, target: Path, samples: list[Batch], recipe: str) -> None:
    import nncf
    import openvino

    kind = nncf.ModelType.TRANSFORMER if recipe == "nncf_transformer" else None
    model = nncf.quantize(openvino.convert_model(source), nncf.Dataset(samples), model_type=kind)
    openvino.save_model(model, target, compress_to_fp16=False)


def _with_onnxruntime(source: Path, target: Path, samples: list[Batch], recipe: str) -> None:
    import onnx
    import onnxruntime
    from onnxruntime import quantization as ort

    onnxruntime.disable_telemetry_events()
    model = onnx.load(source)
    del model.graph.value_info[:]  # stale once the quantizer has transposed weights
    # Without VNNI, onnxruntime's sums saturate unless weights keep to 7 bits.
    narrow = "vnni" not in Path("/proc/cpuinfo").read_text()
    common = {"per_channel": True, "reduce_range": narrow, "weight_type": ort.QuantType.QInt8}
    if recipe == "ort_dynamic":
        ort.quantize_dynamic(model, target, op_types_to_quantize=["MatMul"], **common)
        return

    class Reader(ort.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self) -> Batch | None:
            return next(self.remaining, None)

    method = {"ort_minmax": "MinMax", "ort_percentile": "Percentile"}[recipe]
    ort.quantize_static(
        model,
        target,
        Reader(),
        activation_type=ort.QuantType.QUInt8,
        calibrate_method=ort.CalibrationMethod[method],
        **common,
    )


def results(folder: Path) -> dict[str, dict[str, float]]:
    """Each recipe's figures for the model in `folder`; what is missing is measured now."""
    path = folder / "peers.json"
    figures = json.loads(path.read_text()) if path.exists() else {}
    for recipe in recipes(folder.name):
        if recipe not in figures:
            cost = measured(quantize, folder, recipe)
            run = open_model(folder / FILES[recipe], os.cpu_count() or 1)
            figures[recipe] = score(logits(run, folder), folder) | cost
            path.write_text(json.dumps(figures, indent=2))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    options = parser.parse_args()
    for name in options.models:
        for recipe, figures in results(options.folder / name).items():
            print(name, recipe, {key: round(float(value), 3) for key, value in figures.items()})


if __name__ == "__main__":
    main()
