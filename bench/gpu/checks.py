"""Jobs that find out whether the card does what the emulator and the reference do."""

import contextlib
import dataclasses
import shutil
import subprocess
import sys
from importlib import metadata

import numpy as np

import gq
from bench.gpu.probes import probes
from bench.gpu.settings import Rows, Settings
from bench.gpu.sharing import alone
from gq import workloads
from gq.backends.cuda.driver import KernelError, nvrtc
from gq.backends.cuda.driver.emulator import EmulatorDriver
from gq.backends.cuda.selection import candidates
from gq.backends.cuda.tuning.qualification import tuning_budget
from gq.backends.cuda.tuning.sketch import sketch
from gq.backends.cuda.tuning.trial import Trial
from gq.reports.inspection import typical_sizes
from gq.runtime.lowering import lower
from gq.selftest.checks import run_selftest

TOOLS = ("memcheck", "synccheck", "racecheck")
# Large enough for many tiles a block and for split depths, with the batch of each.
LAYERS = {
    "3x3": ("conv2d:c=64,h=56,k=64,r=3", 33),
    "deep-3x3": ("conv2d:c=256,h=14,k=256,r=3", 128),
    "strided": ("conv2d:c=128,h=56,k=128,r=3,stride=2", 8),
    "1x1": ("conv2d:c=64,h=56,k=256,r=1", 128),
    "late": ("conv2d:c=512,h=7,k=512,r=3", 1),
    "depthwise": ("conv2d:c=144,h=56,k=144,r=3,groups=144", 32),
    "dense": ("dense:m=197,n=3072,k=768", 33),
    "matmul": ("batch_matmul:b=12,m=197,n=200,k=64", 8),
}
SMALL_LAYERS = {"3x3": ("conv2d:c=32,h=7,k=32,r=3", 2)}

_TOKENS = 64  # the only named size of the reference models, but for the batch
_PACKAGES = ("numpy", "cupy-cuda13x", "cupy-cuda12x", "cuda-bindings", "torch", "triton", "timm")
_PEER_PACKAGES = ("transformers", "nvidia-cudnn-cu13", "nvidia-cudnn-frontend", "tensorrt")


def machine(settings: Settings) -> Rows:
    found = (p for name in _PACKAGES + _PEER_PACKAGES for p in metadata.distributions(name=name))
    versions = {package.name: package.version for package in found}
    yield {"machine": {"gq": gq.__version__, "python": sys.version.split()[0], **versions}}
    yield {"machine": {**dataclasses.asdict(settings.driver().device), "nvrtc": nvrtc.version()}}
    yield {"machine": {"tuning seconds": tuning_budget(), "max-autotune": settings.autotune}}
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,power.limit,clocks.max.sm,memory.total"
        answer = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader"], text=True)
        yield {"machine": {"nvidia-smi": answer.strip()}}


def instructions(settings: Settings) -> Rows:
    card = settings.driver()
    twin, chosen = EmulatorDriver(card.device), probes(card.device.arch)
    for driver in (card, twin):
        driver.compile(probe.source for probe in chosen)
    for probe in chosen:
        print(probe.name, flush=True)  # the log then names one that hangs
        actual, expected = probe.run(card), probe.run(twin)
        words = np.unique(np.nonzero(actual != expected)[1]).tolist()
        yield {"check": probe.name, "failure": words and f"{probe.name}: words {words} differ"}


def selftest(settings: Settings) -> Rows:
    for check in run_selftest(settings.device):
        name = f"{check.name} ({', '.join(check.kernels)})"
        yield {"check": name, "failure": check.failure and f"{name}: {check.failure}"}


def every_candidate(layer: str, batch: int, settings: Settings) -> Rows:
    """Each kernel's verdict, and its time beside the cost model's estimate."""
    driver, unwatched = settings.driver(), contextlib.nullcontext()
    [step] = lower(workloads.parse_layer(layer).main, {"batch": batch}).steps
    options, trial = candidates(step, driver.device), Trial(driver, [step])
    yield {"check": f"{layer} oracle", "failure": trial.establish(options[-1], unwatched)}
    driver.compile(sketch(option, driver.device).source for option in options)
    with alone(settings.folder):
        for option in options:
            print(option.name, flush=True)
            try:
                failure, seconds = trial.examine(option, unwatched)
            except KernelError as error:
                failure, seconds = str(error), None
            yield {
                "check": option.name,
                "failure": failure and f"{option.name}: {failure}",
                "candidate": {
                    "layer": f"{layer} x{batch}",
                    "estimate": option.seconds,
                    "time": seconds,
                },
            }


def same_bits(name: str, settings: Settings) -> Rows:
    """The reference is slow, so it checks one sample, and the CPU backend an odd batch."""
    model = settings.load(name)
    engine = gq.build(model, device=settings.device)
    for oracle, batch in (("reference", 1), ("cpu", 3 if settings.rehearsal else 19)):
        inputs = model_inputs(model, batch)
        expected = gq.build(model, device=oracle).run(inputs)
        runs = (engine.run(inputs) for _ in range(1 if settings.rehearsal else 20))
        wrong = sum(not np.array_equal(run[key], expected[key]) for run in runs for key in run)
        check = f"{name} at batch {batch} against {oracle}"
        yield {"check": check, "failure": wrong and f"{check}: {wrong} outputs differ"}


def model_inputs(model: gq.IRModule, batch: int) -> dict[str, np.ndarray]:
    """Token numbers vary, since constant data runs faster than real data does."""
    sizes = dict.fromkeys(typical_sizes(model), _TOKENS)
    [batch_name] = {str(type.shape[0]) for type in model.main.input_types.values()}
    inputs = workloads.random_inputs(model.main, {**sizes, batch_name: batch})
    if "input_ids" in inputs:
        inputs["input_ids"][...] = np.random.default_rng(0).integers(
            1000, 30000, inputs["input_ids"].shape
        )
    return inputs


def transfers(settings: Settings) -> Rows:
    size = 5 if settings.rehearsal else 56
    model = workloads.parse_layer(f"conv2d:c=64,h={size},k=64,r=3")
    x = model_inputs(model, 2 if settings.rehearsal else 64)["x"]
    engine, expected = gq.build(model, device=settings.device), gq.build(model, device="cpu")(x)
    batches = engine.run_batches({"x": x[::step]} for step in (1, -1, 1, -1, 1))
    results = {
        f"batch {i}": next(iter(out.values()))[:: (-1) ** i] for i, out in enumerate(batches)
    }
    results["host"] = engine(x)
    if not settings.rehearsal:
        results |= _on_side_streams(engine, x)
    for name, result in results.items():
        is_right = np.array_equal(result, expected)
        yield {"check": f"transfer: {name}", "failure": not is_right and f"{name} differs"}


def _on_side_streams(engine: gq.Engine, x: np.ndarray) -> dict[str, np.ndarray]:
    """Each input is written late, and spoilt as soon as the call returns."""
    import cupy
    import torch

    with cupy.cuda.Stream(non_blocking=True):
        given = cupy.asarray(x)
        result = engine(given)
        given.fill(0)
        from_cupy = result.get()
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.from_numpy(x).cuda()
        tensor = torch.zeros_like(source)
        torch.cuda._sleep(100_000_000)
        result = engine(tensor.copy_(source))
        tensor.zero_()
        return {"CuPy": from_cupy, "PyTorch": torch.from_dlpack(result).cpu().numpy()}


def sanitizer(tool: str, settings: Settings) -> Rows:
    program = shutil.which("compute-sanitizer")
    if program is None or settings.rehearsal:
        yield {"absent": "compute-sanitizer"}
        return
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command = [program, *options, sys.executable, "-m", "gq", "selftest", "--device", "cuda"]
    status = subprocess.run(command).returncode
    yield {"check": f"compute-sanitizer {tool}", "failure": status and f"{tool}: see its log"}
