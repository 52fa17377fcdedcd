"""NumPy's archive of arrays, read in chunks. A Dict's entries are named "observations/key"."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from types import EllipsisType
from typing import IO

import numpy as np
from numpy.lib import format as npy

from t2da.data.diagnostics import Diagnostics
from t2da.data.formats.arrays import build_array_table, sort_entries
from t2da.data.options import ReadOptions
from t2da.data.table import Table
from t2da.errors import UserError


class _ArchivedArray:
    """An array that is read in slices, because `np.load` would hold all of it beside the row buffer."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        self.shape, self.is_fortran, self.dtype = read_header(file)
        self.name, self.file, self.start = name, file, file.tell()

    def __getitem__(self, rows: slice | tuple[int, slice] | EllipsisType) -> np.ndarray:
        if self.dtype.hasobject:
            raise UserError(f"{self.name!r} holds pickled objects. Save numbers, or text with dtype=str.")
        if rows is ... or self.is_fortran:
            return self._values[rows]
        outer, rows, shape = (*rows, self.shape[1:]) if isinstance(rows, tuple) else (0, rows, self.shape)
        first, stop, _ = rows.indices(shape[0])
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self.file.seek(self.start + (outer * shape[0] + first) * row_bytes)
        content = self.file.read((stop - first) * row_bytes)
        return np.frombuffer(content, self.dtype).reshape(stop - first, *shape[1:])

    @cached_property
    def _values(self) -> np.ndarray:
        self.file.seek(0)
        return npy.read_array(self.file, allow_pickle=False)


def read_tables(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Iterator[Table]:
    with zipfile.ZipFile(path) as archive, ExitStack() as stack:
        arrays = {
            name.removesuffix(".npy"): _ArchivedArray(name, stack.enter_context(archive.open(name)))
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        yield build_array_table(sort_entries(arrays), options)
