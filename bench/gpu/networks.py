"""Jobs on whole models, with input and output on the card."""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path

import numpy as np

import gq
from bench.gpu.checks import model_inputs
from bench.gpu.rivals import Timer, gather, in_turns
from bench.gpu.settings import TINY, Row, Rows, Settings
from bench.gpu.sharing import alone
from gq import demo

_CALIBRATION_SAMPLES = 32
_HOST_BATCHES = 8
_CALLS = 30


def prepare(name: str, settings: Settings) -> Rows:
    """Quantize a model with random weights, unless its folder has one already."""
    path = settings.model_path(name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        gq.save(_quantized_demo() if name == TINY else _quantized(name, path.parent), path)
    yield {"machine": {f"{name} int8_mac_fraction": gq.inspect(path).int8_mac_fraction}}


def _quantized_demo() -> gq.IRModule:
    calibration, *_ = demo.load_digits()
    return gq.quantize(gq.load(Path(demo.__file__).with_name("digits.onnx")), dataset=calibration)


def _quantized(name: str, folder: Path) -> gq.IRModule:
    from bench import models
    from bench.gpu.torch_models import random_model

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        models.export(name, random_model(name), Path(scratch) / "model.onnx")
        dataset = models.random_inputs(name, _CALIBRATION_SAMPLES)
        return gq.quantize(gq.load(Path(scratch) / "model.onnx"), dataset=dataset)


def build(name: str, settings: Settings) -> Rows:
    """From a loaded model to its first result, with an empty cache and then with a full one."""
    model = settings.load(name)
    inputs = model_inputs(model, 1)
    with tempfile.TemporaryDirectory() as folder, alone(settings.folder):
        os.environ["GQ_CACHE_DIR"] = folder
        for cache in ("cold", "warm"):
            start = time.perf_counter()
            gq.build(model, device=settings.device).run(inputs)
            yield {"build": f"{name}, {cache} cache", "wall": time.perf_counter() - start}


def beside_eager(name: str, batch: int, settings: Settings) -> Rows:
    """Also gives each launch's time, that of a call, and the rate with copies from the host."""
    engine, inputs = _engine(name, batch, settings)
    rivals = yield from _torch(name, inputs, "eager", settings)
    with alone(settings.folder):
        yield _race(name, batch, engine, inputs, rivals, settings)
        profile = engine.profile(inputs, 1 if settings.rehearsal else 7)
        launches = [
            [launch.kernel, launch.steps[0].name, launch.bytes_moved, seconds]
            for launch, seconds in profile
        ]
        yield {"profile": f"{name} x{batch}", "launches": launches}
        yield {"host": name, "batch": batch, "wall": _seconds_from_host(engine, inputs, settings)}
        if not settings.rehearsal:
            yield {"call": name, "batch": batch, **_seconds_of_a_call(engine, inputs)}


def beside_compiled(name: str, batch: int, settings: Settings) -> Rows:
    engine, inputs = _engine(name, batch, settings)
    rivals = yield from _torch(name, inputs, "compiled", settings)
    with alone(settings.folder):
        yield _race(name, batch, engine, inputs, rivals, settings)


def beside_tensorrt(name: str, batch: int, settings: Settings) -> Rows:
    """TensorRT runs gq's QDQ export, with fp16 for the rest. Its own tool times it."""
    program = shutil.which("trtexec")
    if program is None or settings.rehearsal:
        yield {"absent": "TensorRT"}
        return
    engine, inputs = _engine(name, batch, settings)
    shapes = ",".join(f"{key}:{'x'.join(map(str, x.shape))}" for key, x in inputs.items())
    with tempfile.TemporaryDirectory() as folder, alone(settings.folder):
        gq.export(engine.module, Path(folder) / "model.onnx")
        options = [f"--onnx={folder}/model.onnx", f"--shapes={shapes}", "--int8", "--fp16"]
        command = [program, *options, "--useCudaGraph", "--noDataTransfers"]
        answer = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
        row = _race(name, batch, engine, inputs, {}, settings)
    print(answer)
    median = re.search(r"GPU Compute Time:.* median = ([\d.]+) ms", answer)
    if median:
        row["seconds"]["TensorRT int8"] = float(median[1]) / 1e3
    yield row if median else {"absent": f"TensorRT on {name}, which it refused; see the log"}


def _engine(name: str, batch: int, settings: Settings) -> tuple[gq.Engine, dict[str, np.ndarray]]:
    """The engine has run once, and so is tuned."""
    model = settings.load(name)
    engine, inputs = gq.build(model, device=settings.device), model_inputs(model, batch)
    engine.run(inputs)
    return engine, inputs


def _torch(
    name: str, inputs: dict[str, np.ndarray], kind: str, settings: Settings
) -> Generator[Row, None, dict[str, Timer]]:
    if name == TINY:
        return {}
    makers: dict[str, Callable[[], Timer]] = {}
    with contextlib.suppress(ImportError):
        from bench.gpu import torch_models

        makers = torch_models.set_ups(name, inputs, kind, settings)
    return (yield from gather(makers, f"PyTorch for {name}"))


def _race(
    name: str,
    batch: int,
    engine: gq.Engine,
    inputs: dict[str, np.ndarray],
    rivals: dict[str, Timer],
    settings: Settings,
) -> Row:
    seconds = in_turns({"gq": partial(engine.time, inputs), **rivals}, settings)
    return {"network": name, "batch": batch, "seconds": seconds}


def _seconds_from_host(
    engine: gq.Engine, inputs: dict[str, np.ndarray], settings: Settings
) -> float:
    count = 3 if settings.rehearsal else _HOST_BATCHES
    moments = [time.perf_counter() for _ in engine.run_batches([inputs] * count)]
    return statistics.median(np.diff(moments[:-1]).tolist())


def _seconds_of_a_call(engine: gq.Engine, inputs: dict[str, np.ndarray]) -> dict[str, float]:
    """By the host's clock, with CuPy arrays: until the call returns, and until its result is in."""
    import cupy

    arrays = {key: cupy.asarray(array) for key, array in inputs.items()}
    queued, wall = [], []
    for _ in range(_CALLS):
        start = time.perf_counter()
        engine.run(arrays)
        queued.append(time.perf_counter() - start)
        cupy.cuda.get_current_stream().synchronize()
        wall.append(time.perf_counter() - start)
    return {"queued": statistics.median(queued), "wall": statistics.median(wall)}
