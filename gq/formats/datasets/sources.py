"""Finding the items of a dataset: the groups of arrays that the user gave together."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gq.errors import FormatError, InputError
from gq.formats.datasets.arrays import open_npy, open_npz
from gq.formats.datasets.images import IMAGE_SUFFIXES, read_image
from gq.ir import IRModule

_ARRAY_SUFFIXES = frozenset({".npy", ".npz"})


class Item(NamedTuple):
    origin: str  # the file, if there is one
    value: Any  # arrays by name or in order, or one array


def is_stable(source: Any) -> bool:
    """True if every pass gives the same samples, which a generator or a shuffler does not."""
    return _is_one_item(source) or isinstance(source, str | os.PathLike | list | tuple)


def read_items(source: Any, model: IRModule) -> Iterator[Item]:
    """Each item in turn. Its arrays can be read until the next one is asked for."""
    if _is_one_item(source) or isinstance(source, str | os.PathLike):
        source = [source]
    try:
        entries = iter(source)
    except TypeError:
        raise InputError(
            f"a dataset is a dict of arrays, an iterable of those, an array or a path, "
            f"not {type(source).__name__}"
        ) from None
    for entry in entries:
        if isinstance(entry, str | os.PathLike):
            yield from _read_path(Path(entry), model)
        else:
            yield Item("", entry)


def list_files(folder: Path, model: IRModule) -> list[Path]:
    """The samples under `folder`, sorted by path, without hidden and stray files.

    A file stands for itself, and so does a folder with an .npy named after each input.
    """
    if not folder.exists():
        raise FormatError(f"there is no file or folder {folder}")
    if not folder.is_dir() or _is_one_file_per_input(folder, model):
        return [folder]
    files = sorted(
        path
        for path in folder.rglob("*")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
    )
    arrays = [path for path in files if path.suffix.lower() in _ARRAY_SUFFIXES]
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    found = (images or arrays) if "images" in model.attrs else (arrays or images)
    if not found:
        raise InputError(f"the folder {folder} is empty of .npz, .npy and image files")
    return found


def _is_one_item(source: Any) -> bool:
    return isinstance(source, Mapping) or hasattr(source, "__array__")


def _is_one_file_per_input(path: Path, model: IRModule) -> bool:
    names = model.main.input_types
    return len(names) > 1 and {f"{name}.npy" for name in names} <= {f.name for f in path.iterdir()}


def _read_path(path: Path, model: IRModule) -> Iterator[Item]:
    for part in list_files(path, model):
        if part.is_dir():
            names = model.main.input_types
            yield Item(str(part), {name: open_npy(part / f"{name}.npy") for name in names})
        else:
            yield from _read_file(part, model)


def _read_file(path: Path, model: IRModule) -> Iterator[Item]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        with open_npz(path) as arrays:
            yield Item(str(path), arrays)
    elif suffix == ".npy":
        yield Item(str(path), open_npy(path))
    elif suffix in IMAGE_SUFFIXES:
        yield Item(str(path), read_image(path, model))
    else:
        raise FormatError(f"{path} is not an .npz, .npy or image file, or a folder of those")
