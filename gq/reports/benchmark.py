"""How fast a model or a single layer runs, as a whole and launch by launch."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq import workloads
from gq.engine import Engine, build
from gq.errors import ConfigError, check_count
from gq.formats.datasets.samples import batch_axis
from gq.formats.models import load
from gq.ir import IRModule, dims
from gq.progress import Progress, silent
from gq.reports.inspection import typical_sizes
from gq.reports.roof import Roof, find_roof
from gq.runtime.backend import Launch

_MIN_RUNS, _MAX_RUNS = 5, 2000
_WARM_UP_SHARE = 0.1
_MAX_PROFILED_RUNS = 30


@dataclass(frozen=True)
class LaunchTiming:
    """The floor is the longer of operations over peak and bytes over bandwidth, plus a launch."""

    layers: list[str]
    kernel: str
    operations: int  # two for each multiply-accumulate of the direct method
    bytes_moved: int
    floor_ms: float
    median_ms: float | None


@dataclass(frozen=True)
class Timing:
    """One batch size. On the emulator, which counts work but keeps no time, times are None."""

    batch: int
    sizes: dict[str, int]
    runs: int
    median_ms: float | None
    p99_ms: float | None
    samples_per_second: float | None
    tops: float | None
    launches: list[LaunchTiming]


@dataclass(frozen=True)
class Benchmark:
    """`dataclasses.asdict` of this is the JSON of `gq bench`."""

    device: str
    threads: int | None
    roof: Roof | None
    timings: list[Timing]


def bench(
    model: Any,
    batches: Sequence[int] | int | None = None,
    *,
    device: str = "auto",
    threads: int | None = None,
    sizes: Mapping[str, int] | None = None,
    seconds: float = 1.0,
    progress: Progress = silent,
) -> Benchmark:
    """Time a model, a path, or a layer such as "dense:m=128,n=3072,k=768", after a warm-up.

    Inputs are random and already on the device. `sizes` sets named dimensions other than the
    batch, and each batch size is timed for about `seconds`.
    """
    is_layer = isinstance(model, str) and model.partition(":")[0] in workloads.LAYERS
    module = workloads.parse_layer(model) if is_layer else load(model)
    cases = _cases(module, [batches] if isinstance(batches, int) else batches, sizes or {})
    engine = build(module, device, threads)
    progress("Timing", 0, len(cases))
    roof = find_roof(engine.device if device == "auto" else device, threads)
    timings = []
    for batch, case in cases.items():
        timings.append(_time(engine, batch, case, seconds, roof))
        progress("Timing", len(timings), len(cases))
    return Benchmark(engine.device, threads, roof, timings)


def _cases(
    module: IRModule, batches: Sequence[int] | None, chosen: Mapping[str, int]
) -> dict[int, dict[str, int]]:
    """The size of each named dimension, for each batch size."""
    sizes, types = typical_sizes(module), module.main.input_types
    if unknown := chosen.keys() - sizes.keys():
        raise ConfigError(f"the model has no dimension {min(unknown)!r}; it has {list(sizes)}")
    for size in (*(batches or ()), *chosen.values()):
        check_count("a size", size)
    axis = batch_axis(types) or 1
    if isinstance(axis, int):
        if set(batches or ()) - {axis}:
            raise ConfigError(
                f"the model's batch size is fixed at {axis}; time that, or export the model with "
                "a dynamic batch"
            )
        return {axis: {**sizes, **chosen}}
    names = {name for type in types.values() for name in dims.names_in(type.shape[0])}
    return {n: {**sizes, **chosen, **dict.fromkeys(names, n)} for n in batches or [1]}


def _time(
    engine: Engine, batch: int, sizes: dict[str, int], seconds: float, roof: Roof | None
) -> Timing:
    inputs = workloads.random_inputs(engine.module.main, sizes)
    if engine.device == "emulator":
        counted = [_launch_timing(launch, None, roof) for launch in engine.launches(inputs)]
        return Timing(batch, sizes, 0, None, None, None, None, counted)
    estimate = min(engine.time(inputs, 2))
    runs = int(min(max(_MIN_RUNS, seconds / max(estimate, 1e-9)), _MAX_RUNS))
    warm_up = int(runs * _WARM_UP_SHARE)
    times = engine.time(inputs, warm_up + runs)[warm_up:]
    profile = engine.profile(inputs, min(max(runs // 4, 3), _MAX_PROFILED_RUNS))
    launches = [_launch_timing(launch, taken * 1e3, roof) for launch, taken in profile]
    median = max(statistics.median(times), 1e-9)
    tops = sum(launch.operations for launch in launches) / median / 1e12 if launches else None
    p99 = float(np.percentile(times, 99))
    return Timing(batch, sizes, runs, median * 1e3, p99 * 1e3, batch / median, tops, launches)


def _launch_timing(launch: Launch, median_ms: float | None, roof: Roof | None) -> LaunchTiming:
    assert roof is not None, "only the reference has no roof, and it has no launches"
    layers = list(dict.fromkeys(step.name for step in launch.steps if step.name))
    operations = 2 * sum(step.macs for step in launch.steps)
    floor_ms = 1e3 * roof.floor(operations, launch.bytes_moved)
    return LaunchTiming(layers, launch.kernel, operations, launch.bytes_moved, floor_ms, median_ms)
