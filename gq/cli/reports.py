"""The commands that describe a model: inspect, compare and bench."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gq
from gq.cli.options import (
    DATA_HELP,
    Device,
    Json,
    Model,
    Threads,
    assignments,
    numbers,
)
from gq.cli.terminal import print_json, say, showing_progress
from gq.errors import ConfigError
from gq.files import check_output


def inspect(
    model: Model,
    as_json: Json = False,
    graph: Annotated[bool, Option("--graph", help="Print the whole graph as text.")] = False,
) -> None:
    """Show a model's layers, types and scales."""
    from gq.cli.tables import print_inspection

    if graph:
        for line in gq.load(model).astext().split("\n"):
            say(line)
    else:
        (print_json if as_json else print_inspection)(gq.inspect(model))


def compare(
    original: Annotated[Path, Argument(metavar="FLOAT", help="The float model.")],
    model: Annotated[Path, Argument(metavar="MODEL", help="The model quantized from it.")],
    data: Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)],
    html: Annotated[Path | None, Option(help="Also write a report with plots.")] = None,
    layer_samples: Annotated[int, Option(min=1, help="Samples to measure each layer on.")] = 16,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Rank an int8 model's layers by the error that each adds."""
    from gq.cli.tables import print_comparison

    if html:
        check_output(html, ".html", original, model, data)
    with showing_progress("Loading") as progress:
        comparison = gq.compare(
            original, model, data, device=device, layer_samples=layer_samples, progress=progress
        )
    if html:
        comparison.save_html(html)
    (print_json if as_json else print_comparison)(comparison)


def bench(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="An .onnx or .gq file, or one layer: conv2d:c=64,h=56,k=64,r=3 or "
            "dense:m=128,n=3072,k=768 or batch_matmul:b=12,m=128,n=128,k=64.",
        ),
    ],
    batch: Annotated[str | None, Option(metavar="1,8,128", help="Batch sizes. Default: 1.")] = None,
    size: Annotated[
        list[str] | None,
        Option(metavar="NAME=N", help="Set a named dimension, such as sequence=128. Repeatable."),
    ] = None,
    device: Device = "auto",
    threads: Threads = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each batch size.")] = 1.0,
    as_json: Json = False,
    plot: Annotated[Path | None, Option(help="Write a roofline plot, as .svg or .html.")] = None,
) -> None:
    """Time a model or one layer, and each launch against its floor."""
    from gq.cli.tables import print_benchmark
    from gq.reports.roofline import save_roofline

    if plot:
        if plot.suffix.lower() not in (".svg", ".html"):
            raise ConfigError(f"the plot is written as .svg or .html, not as {plot.name}")
        check_output(plot, plot.suffix.lower(), model)
    batches = numbers(batch, int, "--batch") if batch else None
    sizes = {name: numbers(n, int, "--size")[0] for name, n in assignments(size, "--size").items()}
    with showing_progress("Loading") as progress:
        benchmark = gq.bench(
            model,
            batches,
            device=device,
            threads=threads,
            sizes=sizes,
            seconds=seconds,
            progress=progress,
        )
    if plot:
        save_roofline(benchmark, plot)
    (print_json if as_json else print_benchmark)(benchmark)
