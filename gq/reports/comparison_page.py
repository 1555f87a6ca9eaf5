"""The tables and plots of a comparison."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from gq.reports.page import BLUE, GREY, ORANGE, PALE, Axis, Plot, page, table, tag

if TYPE_CHECKING:
    from gq.reports.comparison import Comparison, LayerReport

OUTPUT_COLUMNS = "output", "SQNR", "largest error", "top-1 agreement"
LAYER_COLUMNS = "layer", "#", "own SQNR", "SQNR so far", "input range", "int8 range", "clipped"
EXPLANATION = (
    "Own SQNR is the layer in int8 on exact operands, so the lowest adds the most error. "
    "SQNR so far includes the layers before it. Each 6 dB halves the error."
)
_MARKED = 3
_MAX_DB = 80


def output_rows(comparison: Comparison) -> list[list[str]]:
    return [
        [
            output.name,
            decibels(output.sqnr_db),
            f"{output.max_error:.3g}",
            "" if output.top1_agreement is None else f"{output.top1_agreement:.1%}",
        ]
        for output in comparison.outputs
    ]


def layer_row(layer: LayerReport) -> list[str]:
    return [
        layer.name,
        str(layer.position),
        decibels(layer.own_sqnr_db),
        decibels(layer.sqnr_db),
        _span(layer.seen_range),
        _span(layer.kept_range) if layer.kept_range else "each row's",
        f"{layer.clipped:.3%}",
    ]


def decibels(value: float) -> str:
    return f"{value:.1f} dB"


def comparison_page(comparison: Comparison) -> str:
    parts = [
        tag("h2", "Outputs"),
        tag("p", f"Signal-to-noise ratio against float, on {comparison.samples} samples."),
        table(OUTPUT_COLUMNS, output_rows(comparison)),
    ]
    if layers := comparison.layers:
        parts += [
            tag("h2", "Error by layer"),
            tag("p", f"On {comparison.layer_samples} samples. {EXPLANATION}"),
            _error_plot(layers),
            tag("h2", "Ranges and clipping"),
            tag("p", "Each layer's input. Rest the pointer on a mark for the layer's name."),
            _range_plot(layers),
            _clipping_plot(layers),
            tag("h2", "Layers, by the error that each adds"),
            table(LAYER_COLUMNS, map(layer_row, layers)),
        ]
    if comparison.float_layers:
        reasons = comparison.float_layers.items()
        parts += [tag("h2", "Left in float"), table(("layer", "reason"), reasons)]
    return page("int8 against float", parts)


def _span(ends: tuple[float, float]) -> str:
    return "{:.3g} to {:.3g}".format(*ends)


def _layer_axis(layers: list[LayerReport]) -> Axis:
    return Axis("layer (#)", 0.4, len(layers) + 0.6, whole=True)


def _note(layer: LayerReport) -> str:
    name, *cells = layer_row(layer)
    return f"{name}: " + ", ".join(map(" ".join, zip(LAYER_COLUMNS[1:], cells, strict=True)))


def _error_plot(ranked: list[LayerReport]) -> Element:
    figures = [db for layer in ranked for db in (layer.own_sqnr_db, layer.sqnr_db)]
    highest = max([10, *filter(math.isfinite, figures)])
    y = Axis("SQNR (dB; higher is better)", 0, min(highest * 1.05, _MAX_DB))
    legend = ("own SQNR", PALE), ("adds the most error", ORANGE), ("SQNR so far", BLUE)
    plot = Plot(_layer_axis(ranked), y, legend)
    for rank, layer in enumerate(ranked):
        colour = ORANGE if rank < min(_MARKED, len(ranked) / 4) else PALE
        plot.bar(layer.position, 0.8, 0, layer.own_sqnr_db, colour, _note(layer))
    plot.line(sorted((layer.position, layer.sqnr_db) for layer in ranked), BLUE)
    for layer in ranked:
        plot.dot(layer.position, layer.sqnr_db, BLUE, _note(layer))
    return plot.svg


def _range_plot(layers: list[LayerReport]) -> Element:
    ends = [end for layer in layers for end in (*layer.seen_range, *(layer.kept_range or ()))]
    ends = [0, *filter(math.isfinite, ends)]
    y = Axis("input value", min(ends) * 1.05, max(ends) * 1.05 or 1)
    legend = ("seen in float", PALE), ("held in int8", BLUE), ("scaled for each row", GREY)
    plot = Plot(_layer_axis(layers), y, legend)
    for layer in layers:
        plot.bar(layer.position, 0.8, *layer.seen_range, PALE, _note(layer))
        low, high = layer.kept_range or layer.seen_range
        plot.bar(layer.position, 0.36, low, high, BLUE if layer.kept_range else GREY, _note(layer))
    return plot.svg


def _clipping_plot(layers: list[LayerReport]) -> Element:
    y = Axis("% of values", 0, max(0.001, *(105 * layer.clipped for layer in layers)))
    plot = Plot(_layer_axis(layers), y, [("clipped", ORANGE)], height=200)
    for layer in layers:
        plot.bar(layer.position, 0.8, 0, 100 * layer.clipped, ORANGE, _note(layer))
    return plot.svg
