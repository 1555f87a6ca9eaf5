"""Arrays in .npy and .npz files, read and written a few rows at a time."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from gq.errors import FormatError

# What NumPy's header parser and zipfile raise on a damaged file.
_DAMAGE = (ValueError, EOFError, SyntaxError, TokenError, RuntimeError, zipfile.error, zlib.error)


class StoredArray:
    """An array whose header has been read, and whose data is still in its file."""

    def __init__(self, path: Path, opener: Callable[[], IO[bytes]]) -> None:
        self._path, self._opener = path, opener
        with reading(path), opener() as file:
            self.shape, self._is_fortran, self.dtype = _read_header(file)

    def blocks(self, shape: tuple[int, ...], rows: int) -> Iterator[np.ndarray]:
        """The data, reshaped to `shape`, `rows` rows at a time."""
        with reading(self._path), self._opener() as file:
            _read_header(file)
            outer = self.shape[: len(self.shape) - len(shape) + 1]  # the axes that count rows
            if not self._is_fortran:
                for start in range(0, max(shape[0], 1), rows):
                    yield self._read(file, (min(rows, shape[0] - start), *shape[1:]))
            elif not outer or not math.prod(shape):
                yield from split(self._read(file, self.shape[::-1]).T.reshape(shape), rows)
            else:
                stored = self._mapped(file)
                for start in range(0, shape[0], rows):
                    chosen = np.unravel_index(range(start, min(start + rows, shape[0])), outer)
                    yield np.ascontiguousarray(stored[chosen])

    def _mapped(self, file: IO[bytes]) -> np.ndarray:
        """In Fortran order a row is spread over the whole file, so the system pages it in."""
        if not isinstance(file, zipfile.ZipExtFile):
            return np.memmap(self._path, self.dtype, "r", file.tell(), self.shape, "F")
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(file, unpacked)
            unpacked.flush()
            return np.memmap(unpacked, self.dtype, "r", 0, self.shape, "F")

    def _read(self, file: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        wanted = math.prod(shape) * self.dtype.itemsize
        data = file.read(wanted)
        if len(data) < wanted:
            raise EOFError("it is cut short")
        return np.frombuffer(data, self.dtype).reshape(shape)


def split(array: np.ndarray, rows: int) -> Iterator[np.ndarray]:
    """Copies of `rows` rows at a time, at least one: a generator may reuse its array."""
    return (array[start : start + rows].copy() for start in range(0, max(len(array), 1), rows))


def is_npy(path: Path) -> bool:
    """By its content, as `np.load` decides."""
    with reading(path), path.open("rb") as file:
        return file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX


def open_npy(path: Path) -> StoredArray:
    return StoredArray(path, lambda: path.open("rb"))


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, StoredArray]]:
    """The archive's arrays by name, readable until the block ends."""
    with reading(path):
        archive = zipfile.ZipFile(path)
    with archive:
        members = (name for name in archive.namelist() if name.endswith(".npy"))
        yield {name[:-4]: StoredArray(path, partial(archive.open, name)) for name in members}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from None
    except (*_DAMAGE, MemoryError) as error:
        raise FormatError(
            f"{path} is damaged or not a NumPy file ({error}); write it with np.save or np.savez"
        ) from None


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = npy.read_magic(file)
    return npy.read_array_header_1_0(file) if major == 1 else npy.read_array_header_2_0(file)
