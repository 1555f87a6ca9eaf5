"""The commands that write a file: quantize, run and export."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import gq
from gq.cli.options import DATA_HELP, Device, Model, Threads, assignments, numbers
from gq.cli.terminal import megabytes, say, showing_progress
from gq.files import check_output

if TYPE_CHECKING:
    from gq.ir import IRModule

Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Normalize = Annotated[
    str | None,
    Option(metavar="NAME", help="For images: imagenet, clip, unit (0..1), signed (-1..1) or raw."),
]
Mean = Annotated[str | None, Option(metavar="R,G,B", help="For images: the mean, of 0..1 pixels.")]
Std = Annotated[str | None, Option(metavar="R,G,B", help="For images: the standard deviation.")]
Bgr = Annotated[bool, Option("--bgr", help="For images: the model takes blue first.")]
Crop = Annotated[
    float | None, Option(help="For images: the share of each side to keep, such as 0.875.")
]
ImageSize = Annotated[
    str | None, Option(metavar="H,W", help="For images: their size, if the model leaves it open.")
]


def quantize(
    model: Model,
    output: Output,
    calibration: Annotated[
        Path | None, Option("--calibration", "-c", metavar="DATA", help=DATA_HELP)
    ] = None,
    min_sqnr: Annotated[
        float | None,
        Option(metavar="DB", help="Leave the fewest layers in float that reach this accuracy."),
    ] = None,
    skip: Annotated[
        list[str] | None, Option(metavar="LAYER", help="Leave this layer in float. Repeatable.")
    ] = None,
    preset: Annotated[str | None, Option(help="'relay' for power-of-two scales.")] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Any option of gq.qconfig. Repeatable."),
    ] = None,
    normalize: Normalize = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    crop: Crop = None,
    image_size: ImageSize = None,
) -> None:
    """Quantize a float model to int8, check it and save it."""
    from gq.cli.tables import print_quantization

    check_output(output, ".gq", model, calibration)
    options = {name: _value(text) for name, text in assignments(settings, "--set").items()}
    named = {"min_sqnr": min_sqnr, "skip_layers": skip or None, "preset": preset}
    config = gq.qconfig(**options | {k: v for k, v in named.items() if v is not None})
    with showing_progress("Loading") as progress:
        original = _with_images(gq.load(model), normalize, mean, std, bgr, crop, image_size)
        int8 = gq.quantize(original, dataset=calibration, config=config, progress=progress)
        gq.save(int8, output)
    print_quantization(gq.inspect(int8))
    say(f"saved {output} ({megabytes(output.stat().st_size)})")


def run(
    model: Model,
    data: Annotated[Path, Argument(metavar="INPUT", help=DATA_HELP)],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The .npz to write. Without it, a summary is printed."),
    ] = None,
    device: Device = "auto",
    threads: Threads = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Samples in a forward pass. Default: by the model's size.")
    ] = None,
    ray_workers: Annotated[
        int, Option(min=0, help="Share the work among this many engines on Ray Data.")
    ] = 0,
    normalize: Normalize = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    crop: Crop = None,
    image_size: ImageSize = None,
) -> None:
    """Run a model over inputs of any number, a batch at a time."""
    import tempfile

    from gq.cli.tables import print_outputs

    with tempfile.TemporaryDirectory() as folder:
        target = output or Path(folder, "outputs.npz")
        check_output(target, ".npz", model)
        with showing_progress("Loading") as progress:
            samples = gq.run_dataset(
                _with_images(gq.load(model), normalize, mean, std, bgr, crop, image_size),
                data,
                target,
                device=device,
                threads=threads,
                batch_size=batch_size,
                ray_workers=ray_workers,
                progress=progress,
            )
        if output is None:
            print_outputs(target)
        else:
            say(f"saved the outputs for {samples:,} sample{'s' * (samples != 1)} to {output}")


def export(model: Model, output: Output) -> None:
    """Write a model as ONNX, with int8 layers in QDQ form."""
    gq.export(model, output)
    say(f"saved {output} ({megabytes(output.stat().st_size)})")


def _value(text: str) -> Any:
    """A number, truth value or list in JSON's spelling, or else the text itself."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _with_images(
    model: "IRModule",
    name: str | None,
    mean: str | None,
    std: str | None,
    bgr: bool,
    crop: float | None,
    size: str | None,
) -> "IRModule":
    if not (name or mean or std or bgr or size) and crop is None:
        return model
    sides = numbers(size, int, "--image-size") if size else None
    return gq.with_normalization(
        model,
        name,
        mean=numbers(mean, float, "--mean") if mean else None,
        std=numbers(std, float, "--std") if std else None,
        bgr=bgr or None,
        crop=crop,
        size=sides and (sides[0], sides[-1]),
    )
