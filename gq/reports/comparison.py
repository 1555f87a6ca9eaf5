"""An int8 model against its float original: at the outputs, and layer by layer."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.engine import build
from gq.errors import InputError, check_count
from gq.files import replacing
from gq.formats.datasets import Dataset
from gq.formats.models import load
from gq.ir import IRModule
from gq.ir.types import compatible
from gq.jobs.splitting import leads_with_samples
from gq.progress import Progress, silent
from gq.quantization import layer_errors
from gq.quantization.noise import Tally
from gq.quantization.running import one_blas_thread

LAYER_SAMPLES = 16
_LAYER_BATCH = 2  # every layer's operands are held at once


@dataclass(frozen=True)
class OutputError:
    name: str
    sqnr_db: float
    max_error: float
    top1_agreement: float | None  # for an output with one score for each class


@dataclass(frozen=True)
class LayerReport:
    name: str
    position: int  # from 1, in the order of the graph
    own_sqnr_db: float  # with exact operands: lower means that the layer adds more error
    sqnr_db: float  # in the int8 model, with the error of the layers before it
    seen_range: tuple[float, float]  # of its input in the float model
    kept_range: tuple[float, float] | None  # what int8 can hold; None if it is set for each row
    clipped: float  # the share of input values outside `kept_range`


@dataclass(frozen=True)
class Comparison:
    """`layers` has the one that adds the most error first."""

    samples: int
    layer_samples: int
    outputs: list[OutputError]
    layers: list[LayerReport]
    float_layers: dict[str, str]  # with the reason for each

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one file that needs no network and holds no script."""
        from gq.reports.comparison_page import comparison_page

        with replacing(path) as scratch:
            scratch.write_text(comparison_page(self), "utf-8")


def compare(
    original: Any,
    quantized: Any,
    dataset: Any,
    *,
    device: str = "auto",
    layer_samples: int = LAYER_SAMPLES,
    progress: Progress = silent,
) -> Comparison:
    """Measure the outputs on all of `dataset`, and each layer on `layer_samples` spread over it."""
    check_count("layer_samples", layer_samples)
    exact, int8 = load(original), load(quantized)
    _check_pair(exact, int8)
    with Dataset(dataset, int8) as data:
        outputs = _output_errors(exact, int8, data, device, progress)
        chosen = range(0, len(data), max(len(data) // layer_samples, 1))[:layer_samples]
        with one_blas_thread():
            errors = layer_errors(exact, int8, _layer_batches(data, chosen, progress))
    record = int8.attrs.get("quantization", {})
    ranges = {name: layer["input_range"] for name, layer in record.get("layers", {}).items()}
    layers = [
        LayerReport(
            e.name,
            position,
            e.own_sqnr_db,
            e.sqnr_db,
            (e.low, e.high),
            ranges.get(e.name),
            e.clipped,
        )
        for position, e in enumerate(errors, 1)
    ]
    layers.sort(key=lambda layer: layer.own_sqnr_db)
    return Comparison(len(data), len(chosen), outputs, layers, record.get("float_layers", {}))


def _check_pair(exact: IRModule, int8: IRModule) -> None:
    if "quantization" in exact.attrs and "quantization" not in int8.attrs:
        raise InputError("the float model comes first, and the quantized one second")
    first, second = ((list(m.main.input_types), m.main.output_names) for m in (exact, int8))
    if first != second or not compatible(exact.main.ret_type, int8.main.ret_type):
        raise InputError(
            f"these are not two forms of one model: one is {exact.main!r} and the other "
            f"{int8.main!r}; give the float model that was quantized"
        )


def _layer_batches(
    data: Dataset, chosen: range, progress: Progress
) -> Iterator[dict[str, np.ndarray]]:
    done = 0
    for batch in data.batches(_LAYER_BATCH, chosen):
        progress("Comparing layers", done, len(chosen))
        yield batch.arrays
        done += batch.count


def _output_errors(
    exact: IRModule, int8: IRModule, data: Dataset, device: str, progress: Progress
) -> list[OutputError]:
    engines = build(exact, device), build(int8, device)
    tallies = {name: _OutputTally() for name in exact.main.output_names}
    done = 0
    for batch in data.batches():
        progress("Comparing outputs", done, len(data))
        wanted, actual = (engine.run(batch.arrays) for engine in engines)
        for name, has_samples in zip(tallies, leads_with_samples(exact.main), strict=True):
            real = slice(batch.count) if has_samples and batch.filler else ...
            tallies[name].add(wanted[name][real], actual[name][real])
        done += batch.count
    return [tally.result(name) for name, tally in tallies.items()]


class _OutputTally(Tally):
    def __init__(self) -> None:
        super().__init__()
        self.largest = 0.0
        self.rows = self.agreeing = 0

    def add(self, exact: np.ndarray, actual: np.ndarray) -> None:
        if exact.shape != actual.shape:  # such as another number of detections
            actual = np.zeros_like(exact)
        super().add(exact, actual)
        finite = np.isfinite(exact)
        error = np.subtract(actual[finite], exact[finite], dtype=np.float64)
        self.largest = float(np.abs(error).max(initial=self.largest))
        if exact.dtype.kind == "f" and exact.ndim == 2 and exact.shape[1] > 1:
            self.rows += len(exact)
            self.agreeing += int((exact.argmax(1) == actual.argmax(1)).sum())

    def result(self, name: str) -> OutputError:
        agreement = self.agreeing / self.rows if self.rows else None
        return OutputError(name, self.sqnr_db, self.largest, agreement)
