"""Arguments that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Option

from gq.errors import ConfigError, FormatError
from gq.files import check_replaceable

Number = TypeVar("Number", int, float)

DATA_HELP = "An .npz, an .npy, an image, or a folder of those."
Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx or .gq file.")]
Device = Annotated[str, Option(help="auto, cuda, cuda:N, cpu, reference or emulator.")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads. Default: every available core.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]


def numbers(text: str, kind: Callable[[str], Number], option: str) -> list[Number]:
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        raise ConfigError(f"{option} takes numbers with commas between, not {text!r}") from None


def assignments(texts: list[str] | None, option: str) -> dict[str, str]:
    """Repeated NAME=VALUE options, as a dict."""
    if wrong := [text for text in texts or () if "=" not in text]:
        raise ConfigError(f"{option} takes NAME=VALUE, not {wrong[0]!r}")
    return dict(text.split("=", 1) for text in texts or ())


def check_output(path: Path | None, *inputs: Path | None) -> None:
    """Refuse a path that cannot or must not be written, before the long work and not after it."""
    if path is None:
        return
    folder = path.resolve().parent
    check_replaceable(path)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise FormatError(f"cannot write {path}: the folder {folder} is missing or read-only")
    if path.resolve() in [other.resolve() for other in inputs if other]:
        raise FormatError(f"{path} is also an input; name another file for the output")
