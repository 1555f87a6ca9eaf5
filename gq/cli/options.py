"""Arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gq.errors import ConfigError

DATA_HELP = "An .npz, an .npy, an image, or a folder of those."
Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx or .gq file.")]
Device = Annotated[str, Option(help="auto, cuda, cuda:N, cpu, reference or emulator.")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads. Default: every available core.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]


def numbers[Number: (int, float)](
    text: str, kind: Callable[[str], Number], option: str
) -> list[Number]:
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        raise ConfigError(f"{option} takes numbers with commas between, not {text!r}") from None


def assignments(texts: list[str] | None, option: str) -> dict[str, str]:
    """Repeated NAME=VALUE options, as a dict."""
    if wrong := [text for text in texts or () if "=" not in text]:
        raise ConfigError(f"{option} takes NAME=VALUE, not {wrong[0]!r}")
    return dict(text.split("=", 1) for text in texts or ())
