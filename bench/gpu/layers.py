"""Jobs on single layers, each with a requantize, at the shapes that the models have."""

import contextlib
import math
from collections.abc import Callable, Iterable
from functools import partial

import gq
from bench.gpu.checks import model_inputs
from bench.gpu.rivals import Timer, gather, in_turns
from bench.gpu.settings import Rows, Settings
from bench.gpu.sharing import alone
from gq import ops, workloads
from gq.backends.cuda.backend import CudaBackend
from gq.backends.cuda.plan import CudaPlan
from gq.ir import IRModule, TensorType, Var
from gq.ir.sizes import match_sizes
from gq.passes.pipelines import prepare
from gq.runtime.lowering import lower
from gq.runtime.program import ConvStep, MatmulStep, Program, Step

Sizes = tuple[tuple[str, int], ...]
Layer = tuple[str, Sizes]  # a function of `gq.workloads`, and its arguments

_CUBE = 8192


def convolutions(name: str, batch: int, settings: Settings) -> Rows:
    found = _layers_of(name, settings)
    yield from _race([layer for layer in found if layer[0] == "conv2d"], batch, settings)


def products(name: str, batch: int, settings: Settings) -> Rows:
    found = _layers_of(name, settings)
    yield from _race([layer for layer in found if layer[0] != "conv2d"], batch, settings)


def cube(settings: Settings) -> Rows:
    """A bare product, with int32 out."""
    side = 64 if settings.rehearsal else _CUBE
    a, b = (Var(name, TensorType((side, side), "int8")) for name in "ab")
    engine = gq.build(ops.BatchMatmul()(a, b), device=settings.device)
    ours = partial(engine.time, workloads.random_inputs(engine.module.main, {}))
    ours(1)
    rivals = yield from gather(_peers("cube", {"side": side}, 1, settings), "PyTorch")
    with alone(settings.folder):
        seconds = in_turns({"gq": ours, **rivals}, settings)
    yield {"layer": f"cube:{side}", "batch": 1, "macs": side**3, "seconds": seconds}


def _layers_of(name: str, settings: Settings) -> list[Layer]:
    model = settings.load(name)
    shapes = [array.shape for array in model_inputs(model, 1).values()]
    program = lower(prepare(model, None).main, match_sizes(model.main.input_types, shapes))
    return list(dict.fromkeys(_layer(step) for step in program.steps if step.macs))


def _layer(step: Step) -> Layer:
    if isinstance(step, MatmulStep):
        *batches, m, n = step.shape
        sizes = {"b": math.prod(batches), "m": m, "n": n, "k": step.a.shape[-1]}
        return "batch_matmul", tuple(sizes.items())
    assert isinstance(step, ConvStep)
    _, h, w, c = step.image.shape
    if step.weights.data.ndim == 2:
        return "dense", (("m", w), ("n", step.shape[-1]), ("k", c))
    g = step.geometry
    sizes = {"c": c, "h": h, "w": w, "k": step.shape[-1], "r": g.size[0], "stride": g.strides[0]}
    return "conv2d", (*sizes.items(), ("pad", g.before[0]), ("groups", step.groups))


def _race(layers: list[Layer], batch: int, settings: Settings) -> Rows:
    mains = [
        IRModule.from_expr(workloads.LAYERS[kind](**dict(sizes))).main for kind, sizes in layers
    ]
    programs = [lower(main, {"batch": batch}) for main in mains]
    backend = CudaBackend(settings.driver())
    backend.plan(_side_by_side(programs))  # one child process tunes them all
    races = []
    for (kind, sizes), main, program in zip(layers, mains, programs, strict=True):
        plan = backend.plan(program)
        inputs = list(workloads.random_inputs(main, {"batch": batch}).values())
        if not settings.rehearsal:
            inputs = [backend.driver.cupy.asarray(array) for array in inputs]
        text = f"{kind}:{','.join(f'{key}={size}' for key, size in sizes)}"
        rivals = yield from gather(_peers(kind, dict(sizes), batch, settings), f"peers of {kind}")
        row = {
            "layer": text,
            "batch": batch,
            "macs": sum(step.macs for step in program.steps),
            "kernels": [launch.kernel for launch in plan.launches],
        }
        races.append((row, {"gq": partial(_profiled, plan, inputs), **rivals}))
    with alone(settings.folder):
        for row, timers in races:
            yield {**row, "seconds": in_turns(timers, settings)}


def _profiled(plan: CudaPlan, inputs: list[object], runs: int) -> list[float]:
    return [sum(plan.profile(inputs, runs))]


def _side_by_side(programs: Iterable[Program]) -> Program:
    parts = [(program.inputs, program.steps, program.outputs) for program in programs]
    return Program(*(sum((part[i] for part in parts), ()) for i in range(3)))


def _peers(
    kind: str, sizes: dict[str, int], batch: int, settings: Settings
) -> dict[str, Callable[[], Timer]]:
    with contextlib.suppress(ImportError):
        from bench.gpu import torch_layers

        return torch_layers.PEERS[kind](batch, settings, **sizes)
    return {}
