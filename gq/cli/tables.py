"""Reports as text."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gq.cli.terminal import figure, megabytes, print_table, say
from gq.formats.datasets.arrays import open_npz
from gq.reports import comparison_page
from gq.reports.comparison_page import decibels

if TYPE_CHECKING:
    from gq.reports.benchmark import Benchmark, LaunchTiming, Timing
    from gq.reports.comparison import Comparison
    from gq.reports.inspection import Inspection, Layer

_LAUNCH_COLUMNS = "layer", "kernel", "M ops", "kB", "ms", "floor ms", "x floor", "TOPS"
_SHOWN_ROWS = 10
_SHOWN_VALUES = 5


def print_inspection(model: Inspection) -> None:
    for role, tensors in ("input", model.inputs), ("output", model.outputs):
        for tensor in tensors:
            say(f"{role} {tensor.name}: {tensor.dtype} {_shape(tensor.shape)}")
    if model.images:
        say(f"images: {_settings(model.images)}")
    say()
    header = "layer", "operator", "operands", "shape", "MACs", "input scale", "weight scale"
    print_table(header, (_layer_row(layer, model) for layer in model.layers), text_columns=4)
    say()
    say("operators: " + ", ".join(f"{n} {name}" for name, n in model.operators.items()))
    say(f"constants: {megabytes(model.constant_bytes)}")
    print_quantization(model)


def print_quantization(model: Inspection) -> None:
    """How much is in int8, how accurate that is, what stayed float and what was applied."""
    layers = f"{sum(layer.int8 for layer in model.layers)} of {len(model.layers)} matrix layers"
    at = f" at {_settings(model.sizes)}" if model.sizes else ""
    say(f"int8: {layers}, {model.int8_mac_fraction:.1%} of {model.macs:,} multiply-accumulates{at}")
    record = model.quantization or {}
    for output, sqnr in record.get("sqnr_db", {}).items():
        kind = "held-out" if record["held_out"] else "calibration"
        checked = f"{record['checked_samples']} {kind} samples"
        say(f"SQNR of {output} against float: {decibels(sqnr)} on {checked}")
    if record and not record.get("sqnr_db"):
        say("accuracy: not checked, since there was no data")
    for layer, reason in record.get("float_layers", {}).items():
        say(f"left in float: {layer}: {reason}")
    for technique, count in record.get("applied", {}).items():
        say(f"applied: {technique} ({count} layer{'s' * (count != 1)})")
    for region in model.host_regions:
        say(f"on the host: {region.name or 'a region'}: {region.operator}")
    if model.identical_bits:
        say("bits: identical on every backend, batch size and thread count")
    else:
        say("bits: backends agree to rounding only, because of float matrix layers or host regions")


def print_comparison(comparison: Comparison) -> None:
    say(f"On {comparison.samples} samples:")
    print_table(comparison_page.OUTPUT_COLUMNS, comparison_page.output_rows(comparison))
    say()
    if comparison.layers:
        say(f"On {comparison.layer_samples} samples, the layer that adds the most error first:")
        rows = map(comparison_page.layer_row, comparison.layers)
        print_table(comparison_page.LAYER_COLUMNS, rows)
        say()
        say(comparison_page.EXPLANATION)
    else:
        say("No int8 layer has the name of a layer in the float model, so none is ranked.")
    for layer, reason in comparison.float_layers.items():
        say(f"left in float: {layer}: {reason}")


def print_benchmark(benchmark: Benchmark) -> None:
    for timing in benchmark.timings:
        if timing.launches:
            say(f"Launches at {_settings(timing.sizes or {'batch': timing.batch})}:")
            print_table(_LAUNCH_COLUMNS, map(_launch_row, timing.launches), text_columns=2)
            say()
    if roof := benchmark.roof:
        say(
            f"Floors: {figure(roof.tops)} int8 TOPS and {figure(roof.terabytes_per_second * 1e3)} "
            f"GB/s on {roof.hardware} ({roof.origin})."
        )
    if benchmark.device == "emulator":
        say("The emulator counts work and keeps no time: nothing here was measured on a GPU.")
        return
    say(f"On {benchmark.device}, with the inputs already there:")
    header = "batch", "median ms", "p99 ms", "samples/s", "TOPS", "launches", "runs"
    print_table(header, map(_timing_row, benchmark.timings), text_columns=0)


def print_outputs(path: Path) -> None:
    """A glance at an .npz: each shape and, for rows of scores, the highest ones."""
    with open_npz(path) as arrays:
        for name, array in arrays.items():
            say(f"{name}: {array.dtype} {_shape(array.shape)}")
            if len(array.shape) == 2 and array.dtype.kind == "f":
                for index, row in enumerate(next(array.blocks(array.shape, _SHOWN_ROWS))):
                    best = np.argsort(row)[::-1][:_SHOWN_VALUES]
                    say(f"  sample {index}: " + ", ".join(f"[{i}] {row[i]:.4g}" for i in best))
    say("Add -o OUT.npz to keep every value.")


def _shape(sizes: list[int | str] | tuple[int, ...]) -> str:
    return f"({', '.join(map(str, sizes))})"


def _settings(values: dict[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _scale(ends: list[float] | None, otherwise: str) -> str:
    return " to ".join(dict.fromkeys(f"{end:.3g}" for end in ends)) if ends else otherwise


def _layer_row(layer: Layer, model: Inspection) -> list[str]:
    return [
        layer.name,
        layer.operator,
        " x ".join(layer.operand_dtypes),
        _shape(layer.shape),
        f"{layer.macs:,}",
        _scale(layer.input_scale, "each row's" if layer.int8 and model.quantization else "-"),
        _scale(layer.weight_scale, "-"),
    ]


def _launch_row(launch: LaunchTiming) -> list[str]:
    taken = launch.median_ms
    figures = [
        launch.operations / 1e6,
        launch.bytes_moved / 1e3,
        taken,
        launch.floor_ms,
        taken and launch.floor_ms and taken / launch.floor_ms,
        taken and launch.operations / taken / 1e9,
    ]
    return [", ".join(launch.layers), launch.kernel, *map(figure, figures)]


def _timing_row(timing: Timing) -> list[str]:
    figures = timing.median_ms, timing.p99_ms, timing.samples_per_second, timing.tops
    return [str(timing.batch), *map(figure, figures), str(len(timing.launches)), str(timing.runs)]
