"""Batches whose boundaries do not depend on how the user grouped the samples."""

import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from gq.errors import Error, FormatError, InputError
from gq.formats.datasets.images import IMAGE_SUFFIXES
from gq.formats.datasets.samples import Block, Types, batch_axis, count_in, read_blocks
from gq.formats.datasets.sources import is_stable, list_files, read_items
from gq.ir import IRModule
from gq.ir.sizes import match_sizes

# The batch size for samples of the given shapes.
type Sizer = Callable[[Sequence[tuple[int, ...]]], int]


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass, in the model's order and dtypes."""

    arrays: dict[str, np.ndarray]
    count: int  # samples; a fixed-size batch is filled up by repeating them
    sizes: dict[str, int]  # of the named dimensions
    filler: int = 0  # how many rows at the end are such repeats


class Dataset:
    """Finite samples for `model` that can be read many times, in flat memory.

    `source` is a dict of arrays, an array, an iterable of those (labels are ignored), or the path
    of an .npz, an .npy, an image or a folder of them.
    """

    def __init__(self, source: Any, model: IRModule) -> None:
        self._source, self._model = source, model
        self._types = model.main.input_types
        self._spill: _Spill | None = None
        if not isinstance(source, Dataset) and not is_stable(source):
            self._spill = _Spill(self._blocks(), list(self._types))

    def __len__(self) -> int:
        return self._length

    def batches(self, size: int = 8, samples: Container[int] | None = None) -> Iterator[Batch]:
        """Up to `size` samples of one shape at a time, of all or only those numbered `samples`."""
        blocks = self._blocks() if samples is None else _chosen(self._blocks(), samples)
        return _batches(blocks, self._types, lambda _: size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._spill:
            self._spill.close()

    @cached_property
    def _length(self) -> int:
        return sum(map(len, self._blocks()))

    def _blocks(self) -> Iterator[Block]:
        if self._spill:
            return iter(self._spill)
        if isinstance(self._source, Dataset):
            return self._source._blocks()
        items = read_items(self._source, self._model)
        return _never_empty(read_blocks(items, self._model, to_run=False))


def stream_batches(
    source: Any, model: IRModule, size: Sizer, whole: bool = False
) -> Iterator[Batch]:
    """One pass over inputs to run, which may be empty, hold NaN, or be uint8 pixels.

    With `whole`, arrays that fit the model as they are make one batch.
    """
    blocks = read_blocks(read_items(source, model), model, to_run=True, whole=whole)
    return _batches(blocks, model.main.input_types, size)


def count_samples(source: Any, model: IRModule) -> int | None:
    """How many samples lie at a path, without reading them; None if that cannot be told."""
    if not isinstance(source, str | os.PathLike):
        return None
    try:
        files = list_files(Path(source), model)
        if files[0].suffix.lower() in IMAGE_SUFFIXES:
            return len(files)
        return sum(count_in(item, model.main.input_types) for item in read_items(files, model))
    except Error:
        return None  # reading the samples reports it, and says at which one


class _Spill:
    """Blocks in a temporary file, for a source that gives them only once."""

    def __init__(self, blocks: Iterable[Block], names: list[str]) -> None:
        self._names = names
        self._is_call: list[bool] = []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        for block in blocks:
            self._append(block)

    def _append(self, block: Block) -> None:
        self._is_call.append(block.is_call)
        try:
            for array in block.arrays.values():
                np.save(self._file, array)
            self._file.flush()
        except OSError as error:
            raise FormatError(
                f"cannot keep the samples in {tempfile.gettempdir()} ({error}); "
                "set TMPDIR to a folder with room"
            ) from None

    def __iter__(self) -> Iterator[Block]:
        position = 0
        for is_call in self._is_call:
            self._file.seek(position)  # another pass may be under way
            arrays = {name: np.load(self._file) for name in self._names}
            position = self._file.tell()
            yield Block(arrays, is_call)


def _never_empty(blocks: Iterable[Block]) -> Iterator[Block]:
    filled = filter(len, blocks)
    first = next(filled, None)
    if first is None:
        raise InputError("the dataset is empty; give it at least one sample of real input")
    yield first
    yield from filled


def _chosen(blocks: Iterable[Block], samples: Container[int]) -> Iterator[Block]:
    start = 0
    for block in blocks:
        if rows := [row for row in range(len(block)) if start + row in samples]:
            yield block[rows]
        start += len(block)


def _batches(blocks: Iterable[Block], types: Types, size: Sizer) -> Iterator[Batch]:
    declared = batch_axis(types)
    fixed = declared if isinstance(declared, int) else 0
    for (is_call, shapes, _), alike in itertools.groupby(blocks, lambda block: block.form):
        for block in _regrouped(alike, 1 if is_call else fixed or size(shapes)):
            count = len(block)
            filler = fixed - count if fixed and not is_call else 0
            if not count and (is_call or fixed):
                continue
            if is_call or filler:
                block = block[(0, ...) if is_call else np.arange(fixed) % count]
            sizes = match_sizes(types, [array.shape for array in block.arrays.values()])
            yield Batch(block.arrays, count, sizes, filler)


def _regrouped(blocks: Iterable[Block], size: int) -> Iterator[Block]:
    """Fresh contiguous blocks of `size` samples, and then the rest."""
    parts: list[Block] = []
    room = size
    for block in blocks:
        if not len(block):
            parts.append(block)
        while len(block):
            part, block = block[:room], block[room:]
            parts.append(part)
            room -= len(part)
            if not room:
                yield _joined(parts)
                parts, room = [], size
    if parts:
        yield _joined(parts)


def _joined(parts: list[Block]) -> Block:
    arrays = {
        name: np.concatenate([part.arrays[name] for part in parts]) for name in parts[0].arrays
    }
    return Block(arrays, parts[0].is_call)
