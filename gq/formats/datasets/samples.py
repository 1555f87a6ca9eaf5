"""Matching what the user gave to the model's inputs, and cutting it into samples."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.errors import InputError
from gq.formats.datasets.arrays import StoredArray, split
from gq.formats.datasets.images import normalized, pixel_layout, takes_pixels
from gq.formats.datasets.sources import Item
from gq.ir import Dim, IRModule, Shape, TensorType, dims
from gq.ir.sizes import match_sizes
from gq.runtime.inputs import conform

type Array = np.ndarray | StoredArray
type Types = Mapping[str, TensorType]
_BLOCK_BYTES = 1 << 21


@dataclass(frozen=True)
class Block:
    """Consecutive samples, on axis 0 of each array.

    Where inputs share no batch axis, a sample `is_call`: it holds the whole of every input.
    """

    arrays: dict[str, np.ndarray]
    is_call: bool

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, rows: Any) -> "Block":
        return Block({name: array[rows] for name, array in self.arrays.items()}, self.is_call)

    @property
    def form(self) -> tuple[bool, list[tuple[int, ...]], list[np.dtype]]:
        """Equal for blocks that can be joined."""
        arrays = self.arrays.values()
        return self.is_call, [a.shape[1:] for a in arrays], [a.dtype for a in arrays]


def batch_axis(types: Types) -> Dim | None:
    """The size of axis 0, if it can count samples in every input."""
    if not types or not all(type.rank for type in types.values()):
        return None
    first, *others = (type.shape[0] for type in types.values())
    if isinstance(first, int):
        return first if first and all(size == first for size in others) else None
    return first if all(map(dims.name_of, (first, *others))) else None


def read_blocks(
    items: Iterable[Item], model: IRModule, *, to_run: bool, whole: bool = False
) -> Iterator[Block]:
    """Checked blocks of a few megabytes. With `whole`, an item that fits the model is one call.

    Blocks `to_run` may hold NaN, and keep pixels as uint8, which an engine normalises itself.
    """
    types = model.main.input_types
    if not types:
        raise InputError("the model has no inputs, so it takes no data")
    start = 0
    for origin, value in items:
        try:
            for block in _read(_by_name(value, types), model, whole, to_run):
                if not to_run and (fault := _first_nonfinite(block)):
                    start += fault[0]
                    raise InputError(f"input {fault[1]!r} holds NaN or infinity; remove the sample")
                yield block
                start += len(block)
        except InputError as error:
            raise InputError(f"sample {start}{f' ({origin})' * bool(origin)}: {error}") from None


def count_in(item: Item, types: Types) -> int:
    """The samples in `item`, from its shapes alone."""
    shapes, _ = _sample_shapes(_by_name(item.value, types), types, whole=False)
    return max((shape[0] for shape in shapes.values()), default=0)


def _by_name(value: Any, types: Types) -> dict[str, Array]:
    """The model's inputs out of one item, which may hold labels too."""
    if isinstance(value, tuple | list) and value and isinstance(value[0], Mapping):
        value = value[0]
    if isinstance(value, Mapping) and "arr_0" in value and "arr_0" not in types:
        value = [value[key] for key in map("arr_{}".format, range(len(value))) if key in value]
    if not isinstance(value, Mapping):
        in_order = isinstance(value, tuple | list) and value and hasattr(value[0], "shape")
        arrays = value if in_order else [value]
        if len(arrays) < len(types):
            raise InputError(f"the model takes {list(types)}; give a dict with an array for each")
        value = dict(zip(types, arrays, strict=False))
    if missing := [name for name in types if name not in value]:
        raise InputError(
            f"input {missing[0]!r} is missing: the model takes {list(types)}, "
            f"and the data has {list(value)}; store each array under its input's name"
        )
    return {name: _as_array(name, value[name]) for name in types}


def _as_array(name: str, value: Any) -> Array:
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
        array = value if isinstance(value, StoredArray) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"input {name!r} holds {array.dtype}, not numbers. "
            "Samples of differing sizes go in a list, or in a file each"
        )
    return array


def _read(arrays: dict[str, Array], model: IRModule, whole: bool, to_run: bool) -> Iterator[Block]:
    types = model.main.input_types
    (name, first), *_ = arrays.items()
    if first.dtype != np.uint8 or not takes_pixels(model):
        yield from (_converted(block, types) for block in _cut(arrays, types, whole))
        return
    axes = pixel_layout(model, (1, *first.shape[-3:]))
    stored = TensorType(types[name].shape[axes.index(axis)] for axis in range(4))
    for block in _cut(arrays, {name: stored}, whole):
        pixels = np.moveaxis(block.arrays[name], [axis - 4 for axis in axes], range(-4, 0))
        if to_run:
            yield Block({name: pixels}, block.is_call)
        else:
            yield _converted(Block({name: normalized(pixels, model)}, block.is_call), types)


def _cut(arrays: dict[str, Array], types: Types, whole: bool) -> Iterator[Block]:
    shapes, is_call = _sample_shapes(arrays, types, whole)
    sample_bytes = sum(math.prod(shapes[n][1:]) * arrays[n].dtype.itemsize for n in arrays)
    rows = max(_BLOCK_BYTES // max(sample_bytes, 1), 1)
    streams = [
        array.blocks(shapes[name], rows)
        if isinstance(array, StoredArray)
        else split(array.reshape(shapes[name]), rows)
        for name, array in arrays.items()
    ]
    for parts in zip(*streams, strict=True):
        yield Block(dict(zip(arrays, parts, strict=True)), is_call)


def _sample_shapes(
    arrays: dict[str, Array], types: Types, whole: bool
) -> tuple[dict[str, tuple[int, ...]], bool]:
    """Each array's shape with the samples on axis 0, and whether a sample is a whole call."""
    given = {name: array.shape for name, array in arrays.items()}
    batch = batch_axis(types)
    if batch is not None and not (whole and _fit(given, types)):
        shapes = {name: _with_batch_axis(given[name], types[name].shape) for name in given}
        if len({shape[:1] for shape in shapes.values()}) == 1:
            free = {n: TensorType(("samples", *t.shape[1:]), t.dtype) for n, t in types.items()}
            match_sizes(free if isinstance(batch, int) else types, list(shapes.values()))
            return shapes, False
        if not _fit(given, types):
            raise InputError(f"the inputs differ in their number of samples: {given}")
    stacked = all(len(given[name]) == type.rank + 1 for name, type in types.items())
    if not stacked or len({shape[0] for shape in given.values()}) > 1:
        given = {name: (1, *shape) for name, shape in given.items()}
    match_sizes(types, [shape[1:] for shape in given.values()])
    return given, True


def _fit(shapes: dict[str, tuple[int, ...]], types: Types) -> bool:
    try:
        match_sizes(types, list(shapes.values()))
    except InputError:
        return False
    return True


def _with_batch_axis(shape: tuple[int, ...], declared: Shape) -> tuple[int, ...]:
    """A lone sample gains the batch axis, and a stack of batches loses its outer one."""
    sample = declared[1:]
    outer = len(shape) - len(sample)
    if 0 <= outer <= 2 and all(map(dims.may_equal, shape[outer:], sample)):
        return (math.prod(shape[:outer]), *shape[outer:])
    return shape


def _converted(block: Block, types: Types) -> Block:
    arrays = {
        name: conform(name, a, np.dtype(types[name].dtype)) for name, a in block.arrays.items()
    }
    return Block(arrays, block.is_call)


def _first_nonfinite(block: Block) -> tuple[int, str] | None:
    """The row and the input of the first NaN or infinity."""
    faults = [
        (int(np.argwhere(~np.isfinite(array))[0, 0]), name)
        for name, array in block.arrays.items()
        if not np.isfinite(array).all()
    ]
    return min(faults, default=None)
