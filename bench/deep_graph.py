"""Time each stage of the compiler on ever deeper graphs: `python -m bench.deep_graph`.

Where the time for each node stays level, a stage is linear.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import gq
from gq.ir import IRModule
from gq.runtime.lowering import lower

SHAPE = (1, 4, 3, 3)
SAMPLES = np.random.default_rng(0).normal(size=(2, *SHAPE[1:])).astype(np.float32)


def deep_graph(depth: int) -> IRModule:
    """A chain of `depth` calls: residual blocks of a convolution and nine elementwise calls."""
    rng = np.random.default_rng(0)
    x = gq.var("data", shape=SHAPE)
    for _ in range(depth // 10):
        y = gq.nn.conv2d(x, gq.const(rng.uniform(-0.5, 0.5, (4, 4, 1, 1))))
        y = gq.nn.relu(gq.nn.bias_add(y, gq.const(rng.uniform(-1, 1, 4))))
        x = gq.clip(gq.maximum(-abs(y - 0.5) * 0.25, -1) + x, -2, 2)
    return IRModule.from_expr(x)


def _printed(module: IRModule) -> IRModule:
    module.astext()
    return module


def _optimized(module: IRModule) -> IRModule:
    with gq.transform.PassContext(opt_level=4):
        gq.optimize(module)
    return module


def _visited(module: IRModule) -> IRModule:
    assert gq.structural_equal(gq.ExprMutator().visit(module.main), module.main)
    return module


def _quantized(module: IRModule) -> IRModule:
    return gq.quantize(module, config=gq.qconfig(preset="relay"))


def _reloaded(module: IRModule) -> IRModule:
    with tempfile.TemporaryDirectory() as folder:
        gq.save(module, Path(folder) / "deep.gq")
        return gq.load(Path(folder) / "deep.gq")


def _built(module: IRModule) -> IRModule:
    """Everything up to the kernels, of which so regular a graph needs only a few."""
    engine = gq.build(module, "reference")
    engine(SAMPLES[:1])
    lower(engine.module.main, {})
    return module


def _calibrated(module: IRModule) -> IRModule:
    gq.quantize(module, dataset=SAMPLES)
    return module


STAGES: dict[str, Callable[[IRModule], IRModule]] = {
    "print": _printed,
    "visit": _visited,
    "optimize": _optimized,
    "quantize, relay": _quantized,
    "save, load": _reloaded,
    "build, run": _built,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("depths", type=int, nargs="*", default=[2500, 5000, 10000])
    stages = {"quantize, default": _calibrated, **STAGES}
    print("CPU microseconds for each node\n" + " | ".join(["depth", "construct", *stages]))
    for depth in parser.parse_args().depths:
        times = [time.process_time()]
        module = deep_graph(depth)
        times.append(time.process_time())
        for stage in stages.values():
            module = stage(module)
            times.append(time.process_time())
        print(" | ".join(f"{n:.0f}" for n in [depth, *np.diff(times) / depth * 1e6]), flush=True)


if __name__ == "__main__":
    main()
