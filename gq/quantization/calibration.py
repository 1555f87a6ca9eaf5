"""Calibrate: stream samples through the float model, and fill the table of scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq import ops
from gq.errors import QuantizationError
from gq.formats.datasets import Dataset
from gq.ir import Call, Constant, Expr, Function, IRModule
from gq.progress import Progress, silent
from gq.quantization.config import QConfig, resolve_config
from gq.quantization.grids import data_grid, factor_grids, symmetric_grid
from gq.quantization.moments import Blocking, Moments
from gq.quantization.noise import LARGEST_VALUE
from gq.quantization.observers import Statistics
from gq.quantization.points import annotation_of, channel_axis, unmarked
from gq.quantization.running import Runner, one_blas_thread
from gq.quantization.samples import Samples, usable_samples
from gq.quantization.table import Grid, ScaleTable
from gq.quantization.tensors import Tensor, find_tensors, operand_keys
from gq.quantization.thresholds import Divergence, Extent, Percentile
from gq.quantization.weights import fit_weights

_NO_RANGE = "its input holds infinite, undefined or mask-sized values"


@dataclass(frozen=True)
class _Probe:
    """A tensor to show to an observer, with `axes` moved to the end."""

    source: Expr
    axes: tuple[int, ...]
    update: Callable[[np.ndarray], None]


def calibrate(
    mod: IRModule, dataset: Any = None, config: QConfig | None = None, progress: Progress = silent
) -> ScaleTable:
    """The scales for a model that `annotate` returned."""
    config = resolve_config(config)
    if dataset is None:
        return fit_table(mod, None, config, progress)
    with Dataset(dataset, mod) as data, one_blas_thread():
        return fit_table(mod, usable_samples(data, config), config, progress)


def fit_table(
    mod: IRModule, samples: Samples | None, config: QConfig, progress: Progress
) -> ScaleTable:
    table = ScaleTable(float_layers=dict(annotation_of(mod)["float_layers"]))
    tensors, layers = find_tensors(mod.main.body)
    if samples is None and config.needs_data and tensors:
        raise QuantizationError(
            f"calibrate_mode={config.calibrate_mode!r} needs a dataset: pass some 100 samples of "
            'real input, or use gq.qconfig(preset="relay"), whose scales are fixed'
        )
    stream = _Stream(mod.main, samples, progress)
    table.sizes = dict(stream.sizes)
    moments = _plan_moments(layers, stream, config)
    probes = [
        _Probe(unmarked(layer.args[0]), (channel_axis(layer),), observer.update)
        for observer, layer in {observer: layer for layer, observer in moments.items()}.items()
    ]
    choose = _minimise_error if config.calibrate_mode == "mse" else _find_thresholds
    table.tensors = choose(tensors, layers, stream, probes, config)
    for key in (key for key in tensors if key not in table.tensors):
        if not tensors[key].owners:
            raise QuantizationError(f"tensor {key!r} is not finite on the calibration samples")
        table.float_layers.update(dict.fromkeys(tensors[key].owners, _NO_RANGE))
    with np.errstate(all="ignore"):
        usable = [layer for layer, observer in moments.items() if observer.is_finite]
    fitted = [layer for layer in usable if layer.name not in table.float_layers]
    for done, layer in enumerate(fitted, 1):
        grid = table.tensors[operand_keys(layer)[0]]
        table.weights[layer.name] = fit_weights(layer, grid, moments.pop(layer), config)
        progress("Rounding weights", done, len(fitted))
    return table


class _Stream:
    """Shows the float model's tensors to observers."""

    def __init__(self, function: Function, samples: Samples | None, progress: Progress) -> None:
        self._function, self._samples, self._progress = function, samples, progress
        self.sample_count = len(samples.chosen) if samples else 0
        self.count, self.sizes = samples.survey() if samples else (0, {})

    def observe(self, probes: Sequence[_Probe], chunk: int) -> None:
        """One pass over the samples for each `chunk` probes, or for all of them if that is -1."""
        size = chunk if chunk > 0 else max(len(probes), 1)
        for start in range(0, len(probes), size):
            self._pass(probes[start : start + size])

    def _pass(self, probes: Sequence[_Probe]) -> None:
        watchers: dict[tuple[Expr, tuple[int, ...]], list[_Probe]] = {}
        for probe in probes:
            others = [axis for axis in range(probe.source.type.rank) if axis not in probe.axes]
            watchers.setdefault((probe.source, (*others, *probe.axes)), []).append(probe)
        tensors = [ops.transpose(source, order) for source, order in watchers]
        run = Runner(self._function.params, tensors, self.sizes, self.count)
        for done, batch in enumerate(self._samples or (), 1):
            self.sizes.update(batch.sizes)
            for values, group in zip(run(batch.arrays), watchers.values(), strict=True):
                with np.errstate(all="ignore"):  # a tensor that is not finite stays float
                    for probe in group if values.size else ():
                        probe.update(values)
            self._progress("Calibrating", done, self.count)


def _plan_moments(layers: list[Call], stream: _Stream, config: QConfig) -> dict[Call, Moments]:
    """An observer for each layer with weights; layers that see the same patches share one."""
    if not stream.count or not (config.compensate_rounding or config.bias_correction):
        return {}
    shared: dict[tuple[Expr, Blocking], Moments] = {}
    planned = {}
    for layer in layers:
        if not isinstance(layer.op, ops.BatchMatmul):
            key = unmarked(layer.args[0]), Blocking.of(layer)
            fresh = Moments(key[1], stream.count, stream.sizes, config.compensate_rounding)
            planned[layer] = shared.setdefault(key, fresh)
    return planned


def _minimise_error(
    tensors: dict[str, Tensor],
    layers: list[Call],
    stream: _Stream,
    probes: list[_Probe],
    config: QConfig,
) -> dict[str, Grid]:
    seen = {
        key: Statistics(tensor, stream.sample_count, stream.count, config)
        for key, tensor in tensors.items()
    }
    own = [_Probe(t.source, t.point.axes, seen[key].update) for key, t in tensors.items()]
    stream.observe(own + probes, config.calibrate_chunk_by)
    grids = {
        key: data_grid(tensor, seen[key], config)
        for key, tensor in tensors.items()
        if seen[key].is_finite and not tensor.is_factor
    }
    for keys in (operand_keys(layer) for layer in layers if isinstance(layer.op, ops.BatchMatmul)):
        if all(seen[key].is_finite for key in keys):
            pair = factor_grids([tensors[key] for key in keys], [seen[key] for key in keys], config)
            grids.update(zip(keys, pair, strict=True))
    return {key: grids[key] for key in tensors if key in grids}


def _find_thresholds(
    tensors: dict[str, Tensor],
    layers: list[Call],
    stream: _Stream,
    probes: list[_Probe],
    config: QConfig,
) -> dict[str, Grid]:
    thresholds = dict.fromkeys(tensors, config.global_scale)
    variable = {key: t.source for key, t in tensors.items() if not isinstance(t.source, Constant)}
    if config.needs_data:
        extents = {key: Extent() for key in variable}
        first = [_Probe(variable[key], (), extent.update) for key, extent in extents.items()]
        stream.observe(first, config.calibrate_chunk_by)
        kind = Percentile if config.calibrate_mode == "percentile" else Divergence
        observers = {
            key: kind(extent, config.nbit_input)
            for key, extent in extents.items()
            if extent.count and extent.largest < LARGEST_VALUE
        }
        own = [_Probe(variable[key], (), observer.update) for key, observer in observers.items()]
        stream.observe(own + probes, config.calibrate_chunk_by)
        thresholds = {key: observer.threshold() for key, observer in observers.items()}
    else:
        stream.observe(probes, config.calibrate_chunk_by)
    for key, tensor in tensors.items():
        if isinstance(tensor.source, Constant):
            thresholds[key] = _constant_threshold(tensor.source.data, config)
    return {key: symmetric_grid(thresholds[key], config) for key in tensors if key in thresholds}


def _constant_threshold(values: np.ndarray, config: QConfig) -> float:
    largest = float(np.abs(values).max())
    is_power2 = config.weight_scale == "power2" and largest > 0
    return 2.0 ** np.ceil(np.log2(largest)) if is_power2 else largest
