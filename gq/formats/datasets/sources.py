"""Finding the items of a dataset: the groups of arrays that the user gave together."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from gq.errors import FormatError, InputError
from gq.formats.datasets.arrays import is_npy, open_npy, open_npz, reading
from gq.formats.datasets.images import IMAGE_SUFFIXES, read_image
from gq.ir import IRModule

log = logging.getLogger("gq")
_ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
_IMAGES_AT_ONCE = 16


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
    for are_images, group in itertools.groupby(_without_folders(entries, model), _is_image):
        if are_images:
            yield from _read_images(group, model)
        else:
            yield from (item for entry in group for item in _read_entry(entry, model))


def list_files(folder: Path, model: IRModule) -> list[Path]:
    """The samples under `folder`, sorted by path, without hidden and stray files.

    A file stands for itself, and so does a folder with an .npy named after each input.
    """
    with reading(folder):
        try:
            folder.stat()  # `exists` would hide every other cause, such as a denied permission
        except FileNotFoundError:
            raise FormatError(f"there is no file or folder {folder}") from None
        if not folder.is_dir() or _is_one_file_per_input(folder, model):
            return [folder]
    files = list(_files_under(folder, []))
    arrays = [path for path in files if path.suffix.lower() in _ARRAY_SUFFIXES]
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    found = (images or arrays) if "images" in model.attrs else (arrays or images)
    if not found:
        raise InputError(f"the folder {folder} is empty of .npz, .npy and image files")
    if strays := set(files).difference(found):
        log.info("ignoring %d of the files in %s, such as %s", len(strays), folder, min(strays))
    return found


def _files_under(folder: Path, above: list[Path]) -> Iterator[Path]:
    """Follows links, but for those that lead back up. `Path.rglob` would skip every linked or
    unreadable folder in silence.
    """
    if (place := folder.resolve()) in above:
        return
    with reading(folder):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if not entry.name.startswith("."):
                path = folder / entry.name
                yield from _files_under(path, [*above, place]) if entry.is_dir() else [path]


def _is_one_item(source: Any) -> bool:
    return isinstance(source, Mapping) or hasattr(source, "__array__")


def _is_one_file_per_input(path: Path, model: IRModule) -> bool:
    names = model.main.input_types
    return len(names) > 1 and {f"{name}.npy" for name in names} <= {f.name for f in path.iterdir()}


def _without_folders(entries: Iterator[Any], model: IRModule) -> Iterator[Any]:
    for entry in entries:
        is_path = isinstance(entry, str | os.PathLike)
        yield from list_files(Path(entry), model) if is_path else [entry]


def _is_image(entry: Any) -> bool:
    return isinstance(entry, Path) and entry.suffix.lower() in IMAGE_SUFFIXES


def _read_images(paths: Iterator[Path], model: IRModule) -> Iterator[Item]:
    """On several threads, since decoding a photograph takes longer than running a model on it."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _IMAGES_AT_ONCE)) as pool:
        while some := list(itertools.islice(paths, _IMAGES_AT_ONCE)):
            yield from list(pool.map(lambda path: Item(str(path), read_image(path, model)), some))


def _read_entry(entry: Any, model: IRModule) -> Iterator[Item]:
    if not isinstance(entry, Path):
        yield Item("", entry)
    elif entry.is_dir():
        names = model.main.input_types
        yield Item(str(entry), {name: open_npy(entry / f"{name}.npy") for name in names})
    elif entry.suffix.lower() not in _ARRAY_SUFFIXES:
        raise FormatError(f"{entry} is not an .npz, .npy or image file, or a folder of those")
    elif is_npy(entry):
        yield Item(str(entry), open_npy(entry))
    else:
        with open_npz(entry) as arrays:
            yield Item(str(entry), arrays)
