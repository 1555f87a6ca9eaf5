"""Writing an .npz whose arrays arrive a few rows at a time."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

_CHUNK_BYTES = 1 << 22


class GrowingArray:
    """Rows that wait in a temporary file in `folder` until their number is known."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.SpooledTemporaryFile(_CHUNK_BYTES, dir=str(folder))  # noqa: SIM115
        self._runs: list[list[int]] = []  # the shape of each run of rows that are alike
        self._dtype = np.dtype(np.float32)

    def append(self, rows: np.ndarray) -> None:
        if self._runs and self._runs[-1][1:] == list(rows.shape[1:]):
            self._runs[-1][0] += len(rows)
        else:
            self._runs.append(list(rows.shape))
        self._dtype = rows.dtype
        self._file.write(rows.tobytes())

    def write_to(self, archive: zipfile.ZipFile, key: str, unwrap_lone_row: bool) -> None:
        """Store the rows under `key` or, if their shapes differ, each under `key/INDEX`."""
        self._file.seek(0)
        if len(self._runs) == 1:
            [shape] = self._runs
            shape = shape[1:] if unwrap_lone_row and shape[0] == 1 else shape
            with self._member(archive, key, shape) as member:
                shutil.copyfileobj(self._file, member, _CHUNK_BYTES)
            return
        for index, shape in enumerate(self._row_shapes()):
            with self._member(archive, f"{key}/{index}", shape) as member:
                member.write(self._file.read(math.prod(shape) * self._dtype.itemsize))

    def close(self) -> None:
        self._file.close()

    def _row_shapes(self) -> Iterator[list[int]]:
        return (shape for count, *shape in self._runs for _ in range(count))

    def _member(self, archive: zipfile.ZipFile, key: str, shape: list[int]) -> IO[bytes]:
        # Not np.savez, which takes keys such as "file" for its own arguments.
        member = archive.open(f"{key}.npy", "w", force_zip64=True)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": tuple(shape)}
        npy.write_array_header_1_0(member, header)
        return member
