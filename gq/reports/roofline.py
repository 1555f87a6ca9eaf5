"""A benchmark as a roofline plot: each launch's speed against what its bytes allow."""

import itertools
import os
from pathlib import Path
from xml.etree.ElementTree import tostring

from gq.errors import ConfigError
from gq.files import replacing
from gq.reports.benchmark import Benchmark
from gq.reports.page import BLUE, GREY, ORANGE, Axis, Plot, page, tag

_COLOURS = BLUE, ORANGE, "#15803d", "#9333ea", "#0f172a"


def save_roofline(benchmark: Benchmark, path: str | os.PathLike[str]) -> None:
    """Write an .svg, or an .html page that holds it."""
    plot = _plot(benchmark)
    if Path(path).suffix.lower() == ".svg":
        text = tostring(plot.svg, "unicode")
    else:
        note = (
            "Each dot is a launch; a larger one takes longer. Rest the pointer on it for its name."
        )
        text = page("Roofline", [tag("p", note), plot.svg])
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8")


def _plot(benchmark: Benchmark) -> Plot:
    colours = dict(zip((t.batch for t in benchmark.timings), itertools.cycle(_COLOURS)))
    dots = [
        (
            launch.operations / launch.bytes_moved,
            launch.operations / launch.median_ms / 1e9,
            colours[timing.batch],
            f"{', '.join(launch.layers)} ({launch.kernel}): {launch.median_ms:.3g} ms",
            3 + 6 * (launch.median_ms / max(x.median_ms or 0 for x in timing.launches)) ** 0.5,
        )
        for timing in benchmark.timings
        for launch in timing.launches
        if launch.operations and launch.median_ms
    ]
    roof = benchmark.roof
    if not dots or roof is None:
        raise ConfigError("a roofline plot needs a model with matrix layers, timed on cuda or cpu")
    ridge = roof.tops / roof.terabytes_per_second
    intensities, speeds = [ridge, *(d[0] for d in dots)], [roof.tops, *(d[1] for d in dots)]
    x = Axis("operations per byte", min(intensities) / 4, max(intensities) * 4, log=True)
    start = x.low * roof.terabytes_per_second
    y = Axis("TOPS", min(start, *speeds) / 3, max(speeds) * 3, log=True)
    legend = [(f"batch {batch}", colour) for batch, colour in colours.items()]
    plot = Plot(x, y, [*legend, (f"{roof.hardware}: {roof.origin}", GREY)], height=520)
    plot.line([(x.low, start), (ridge, roof.tops), (x.high, roof.tops)], GREY)
    for dot in dots:
        plot.dot(*dot)
    return plot
