"""The rows of all files of a dataset, which are appended and reordered in place."""

import math

import numpy as np

from t2da.data.cameras import FrameBuffer
from t2da.data.diagnostics import Diagnostics
from t2da.data.strings import format_names
from t2da.errors import UserError
from t2da.feature_names import normalize_name

BLOCK_ROW_COUNT = 4096
REORDER_PASSES = 4  # each pass copies this fraction of the columns


class GrowableArray:
    """(R, width) float32. A bytearray grows by remapping, whereas concatenation doubles the peak memory."""

    def __init__(self, width: int) -> None:
        self.width, self._row_count, self._bytes = width, 0, bytearray()

    def __len__(self) -> int:
        return self._row_count

    def append_rows(self, rows: np.ndarray) -> None:
        self._bytes += np.ascontiguousarray(rows, np.float32).data
        self._row_count += len(rows)

    def get_view(self) -> np.ndarray:
        """Rows cannot be appended while a view exists."""
        return np.frombuffer(self._bytes, np.float32).reshape(self._row_count, self.width)

    def reorder_rows(self, rows: np.ndarray) -> np.ndarray:
        """`get_view()[rows]`, written in place."""
        self.append_rows(np.zeros((max(len(rows) - len(self), 0), self.width), np.float32))
        values, width = self.get_view(), max(math.ceil(self.width / REORDER_PASSES), 1)
        shifts = np.arange(len(rows)) - rows
        if shifts.min() >= 0 and shifts.any():  # no row moves to a lower index, so copy from the end
            for start in reversed(range(0, len(rows), BLOCK_ROW_COUNT)):
                block = rows[start : start + BLOCK_ROW_COUNT]
                values[start : start + len(block)] = values.take(block, axis=0)
        elif shifts.any():
            for start in range(0, self.width, width):
                values[: len(rows), start : start + width] = values[rows, start : start + width]
        return values[: len(rows)]


class RowBuffer:
    """The first file determines the features and their order. Later files are matched to it by name."""

    def __init__(self) -> None:
        self.names: dict[str, tuple[str, ...]] = {}  # of "observations" and "actions"
        self.values = {"reward": GrowableArray(1)}  # of those roles too
        self.frames = FrameBuffer()
        self._first_file = ""

    def __len__(self) -> int:
        return len(self.values["reward"])

    def align_features(self, role: str, names: tuple[str, ...], diagnostics: Diagnostics) -> list[int]:
        """For each column of the buffer, the index of its feature in a file's `names`."""
        if role not in self.names:
            self.names[role], self.values[role] = names, GrowableArray(len(names))
            self._first_file = diagnostics.file
        expected, actual = ([normalize_name(name) for name in group] for group in (self.names[role], names))
        if set(expected) == set(actual):
            indices = {name: index for index, name in enumerate(actual)}
            return [indices[name] for name in expected]
        numbered = [f"{'obs' if role == 'observations' else 'action'}_{i}" for i in range(len(expected))]
        if (
            len(expected) == len(actual)
            and numbered in (expected, actual)
            and set(expected).isdisjoint(actual)
        ):
            diagnostics.add_warning(f"The {role} are matched by position to those of {self._first_file}.")
            return list(range(len(expected)))
        raise UserError(
            f"There are {len(actual)} {role} here and {len(expected)} in {self._first_file}. "
            f"Only one of the files has: {format_names(sorted(set(expected) ^ set(actual)), 10)}."
        )
