"""The suite's jobs, stage by stage: what is right first, then what is fast."""

from collections.abc import Callable
from functools import partial

from bench.gpu import checks, layers, networks
from bench.gpu.runner import Job
from bench.gpu.settings import TRANSFORMERS, Settings

Jobs = dict[str, Job]

_LARGE_BATCHES = (256, 512, 1024)


def _each_model(job: Callable[..., object], settings: Settings) -> Jobs:
    return {name: partial(job, name) for name in settings.models}


def _each_batch(job: Callable[..., object], settings: Settings) -> Jobs:
    return {
        f"{name}-{batch}": partial(job, name, batch)
        for name in settings.models
        for batch in settings.batches
    }


def _candidates(settings: Settings) -> Jobs:
    cases = checks.SMALL_LAYERS if settings.rehearsal else checks.LAYERS
    return {name: partial(checks.every_candidate, *case) for name, case in cases.items()}


def _networks(settings: Settings) -> Jobs:
    large = _LARGE_BATCHES if "resnet50" in settings.models and not settings.rehearsal else ()
    best_batch = {f"resnet50-{n}": partial(networks.beside_eager, "resnet50", n) for n in large}
    return _each_batch(networks.beside_eager, settings) | best_batch


def _convolutions(settings: Settings) -> Jobs:
    jobs = _each_batch(layers.convolutions, settings)
    return {name: job for name, job in jobs.items() if name.split("-")[0] not in TRANSFORMERS}


STAGES: dict[str, Callable[[Settings], Jobs]] = {
    "machine": lambda _: {"card": checks.machine},
    "instructions": lambda _: {"probes": checks.instructions},
    "kernels": lambda _: {"selftest": checks.selftest},
    "candidates": _candidates,
    "prepare": partial(_each_model, networks.prepare),
    "bits": partial(_each_model, checks.same_bits),
    "transfers": lambda _: {"arrays": checks.transfers},
    "sanitizer": lambda _: {tool: partial(checks.sanitizer, tool) for tool in checks.TOOLS},
    "build": lambda settings: {settings.models[0]: partial(networks.build, settings.models[0])},
    "networks": _networks,
    "convolutions": _convolutions,
    "products": lambda settings: {"cube": layers.cube} | _each_batch(layers.products, settings),
    "compiled": partial(_each_batch, networks.beside_compiled),
    "tensorrt": partial(_each_batch, networks.beside_tensorrt),
}
