"""`gq.quantize`: annotate, calibrate, realize, and check the result."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gq import ops
from gq.errors import ConfigError, QuantizationError
from gq.formats.datasets import Dataset
from gq.ir import Expr, Function, IRModule, calls
from gq.passes import pipelines
from gq.progress import Progress, silent
from gq.quantization.annotation import annotate
from gq.quantization.calibration import fit_table
from gq.quantization.checking import Checker, mend
from gq.quantization.config import QConfig, resolve_config
from gq.quantization.noise import BEST_DB
from gq.quantization.points import is_marked
from gq.quantization.realization import realize
from gq.quantization.running import one_blas_thread
from gq.quantization.samples import usable_samples
from gq.quantization.table import ScaleTable
from gq.quantization.tensors import find_tensors

log = logging.getLogger("gq.quantization")

# An 8-bit model under the first figure has collapsed, and is mended up to the second.
COLLAPSED_DB, MENDED_DB = 12.0, 20.0
_DB_A_BIT = 6.0
# Row scales cost speed, so only a noisy model tries more of them, and must gain by it.
_NOISY_DB, _GENEROUS_DB, _LEAST_GAIN_DB = 26.0, 40.0, 1.5
_MANY_LAYERS = 0.1


def quantize(
    mod: IRModule | Function | Expr,
    params: Mapping[str, Any] | None = None,
    dataset: Any = None,
    config: QConfig | None = None,
    progress: Progress = silent,
) -> IRModule:
    """The model in int8, with the same inputs and outputs.

    `params` binds inputs to constant values, `dataset` holds samples of real input, and `config`
    defaults to the innermost `qconfig` scope. The result is checked against float; what was found
    and done is in its `attrs["quantization"]`.
    """
    config = resolve_config(config)
    module = IRModule.from_expr(mod)
    annotated = annotate(module, params, config)
    if _is_quantized_already(annotated):
        log.info("the model is quantized already")
        return pipelines.prepare(module, params)
    if dataset is None:
        if config.min_sqnr is not None:
            raise ConfigError("min_sqnr needs a dataset to measure on")
        result = realize(annotated, fit_table(annotated, None, config, progress), config)
    else:
        with Dataset(dataset, annotated) as data, one_blas_thread():
            result = _quantize_and_check(annotated, data, config, progress)
    _log_record(result.attrs["quantization"])
    return result


def _is_quantized_already(annotated: IRModule) -> bool:
    layers = [node for node in calls(annotated.main.body) if isinstance(node.op, ops.MatrixOp)]
    return any(layer.type.is_integer for layer in layers) and not any(map(is_marked, layers))


def _quantize_and_check(
    annotated: IRModule, data: Dataset, config: QConfig, progress: Progress
) -> IRModule:
    samples = usable_samples(data, config)
    # Relay's modes are defined over all samples.
    fitted, checked = samples.split(may_hold_out=config.calibrate_mode == "mse")
    table = fit_table(annotated, fitted, config, progress)
    progress("Checking against float", 0, None)
    checker = Checker(annotated, checked, config)
    sqnr = checker.measure(table)
    if _worst(sqnr) < (config.min_sqnr or _NOISY_DB) and _lacks_row_scales(
        annotated, table, config
    ):
        generous = replace(config, row_scales_below=_GENEROUS_DB)
        finer = fit_table(annotated, fitted, generous, progress)
        if _worst(gained := checker.measure(finer)) >= _worst(sqnr) + _LEAST_GAIN_DB:
            table, sqnr = finer, gained
    table, sqnr = _mended(checker, table, sqnr, config, progress)
    result = realize(annotated, table, config)
    found = {"sqnr_db": sqnr, "checked_samples": len(checked.chosen), "held_out": fitted != samples}
    return result.with_attrs(quantization={**result.attrs["quantization"], **found})


def _worst(sqnr: Mapping[str, float]) -> float:
    return min(sqnr.values(), default=BEST_DB)


def _lacks_row_scales(annotated: IRModule, table: ScaleTable, config: QConfig) -> bool:
    """True if many layers read tokens at fixed scales. Small convolutions would slow too much."""
    is_automatic = config.row_scales and config.row_scales_below is None
    if not (is_automatic and config.has_zero_points and config.calibrate_mode == "mse"):
        return False
    tensors, layers = find_tensors(annotated.main.body)
    fixed = [
        layer
        for key, grid in table.tensors.items()
        if tensors[key].takes_row_scales and not grid.is_per_row
        for layer in tensors[key].readers
        if isinstance(layer.op, ops.Dense) and layer.type.rank > 2
    ]
    return len(fixed) > _MANY_LAYERS * len(layers)


def _mended(
    checker: Checker, table: ScaleTable, sqnr: dict[str, float], config: QConfig, progress: Progress
) -> tuple[ScaleTable, dict[str, float]]:
    """The table, mended if need be, and the SQNR that it gives each output."""
    worst = _worst(sqnr)
    allowance = _DB_A_BIT * max(8 - min(config.nbit_input, config.nbit_weight), 0)
    floor, goal = COLLAPSED_DB - allowance, MENDED_DB - allowance
    if config.min_sqnr is not None:
        floor = goal = config.min_sqnr
    if worst >= floor:
        return table, sqnr
    if not config.mend and config.min_sqnr is None:
        log.warning("the model has collapsed to %.1f dB; set mend=True to mend it", worst)
        return table, sqnr
    mended = mend(checker, table, goal, progress)
    sqnr = checker.measure(mended)
    if min(sqnr.values()) < goal:
        raise QuantizationError(
            f"even with its layers in float the model reaches only {min(sqnr.values()):.1f} dB of "
            f"the {goal:g} dB wanted; lower min_sqnr"
        )
    guilty = ", ".join(name for name in mended.float_layers if name not in table.float_layers)
    log.warning("all in int8, the model reaches %.1f dB, so these stay float: %s", worst, guilty)
    return mended, sqnr


def _log_record(record: Mapping[str, Any]) -> None:
    for output, sqnr in record["sqnr_db"].items():
        log.info("SQNR of %s against float: %.1f dB", output, sqnr)
    for layer, reason in record["float_layers"].items():
        log.info("left in float: %s: %s", layer, reason)
    for technique, count in record["applied"].items():
        log.info("applied to %d layers: %s", count, technique)
