"""The frames of all files of a dataset, aligned with the rows of the row buffer."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from t2da.data import limits
from t2da.data.columns import match_names
from t2da.data.diagnostics import Diagnostics
from t2da.data.frame_loader import FrameLoader
from t2da.data.frames import Frames
from t2da.data.options import ReadOptions
from t2da.data.pixels import NotACameraError
from t2da.data.strings import format_names
from t2da.data.table import Columns, Table
from t2da.errors import UserError


class FrameBuffer:
    """A frame for each row of the row buffer. Index `~j` is the j-th frame that only ends an episode."""

    def __init__(self) -> None:
        self.sizes: dict[str, tuple[int, int]] = {}  # of the first file's cameras
        self._first_file: str | None = None
        self._parts: defaultdict[str, list[Frames]] = defaultdict(list)
        self._final_parts: defaultdict[str, list[Frames]] = defaultdict(list)
        self._final_count = 0

    def append_rows(self, cameras: dict[str, Frames], diagnostics: Diagnostics) -> None:
        if self._first_file is None:
            self._first_file = diagnostics.file
            self.sizes = {key: cameras[key].size for key in sorted(cameras)}
        if unshared := sorted(cameras.keys() ^ self.sizes.keys()):
            raise UserError(
                f"Only one of this file and {self._first_file} has the cameras {format_names(unshared)}. "
                "Select the shared observations with data.observations, or --set data.image_size=0."
            )
        for key, frames in cameras.items():
            if frames.size != self.sizes[key]:
                raise UserError(
                    f"The frames of {key!r} have the size {frames.size} here and {self.sizes[key]} in "
                    f"{self._first_file}. Use one aspect ratio, and a data.image_size that all reach."
                )
            self._parts[key].append(frames)

    def append_finals(self, cameras: dict[str, Frames], count: int) -> np.ndarray:
        """Returns the (count,) indices of the frames."""
        for key, frames in cameras.items():
            self._final_parts[key].append(frames)
        self._final_count += count
        return ~np.arange(self._final_count - count, self._final_count)

    def select_frames(self, indices: np.ndarray) -> dict[str, Frames]:
        selected = {}
        for key in self.sizes:
            finals = [part.select_rows(slice(None, None, -1)) for part in reversed(self._final_parts[key])]
            selected[key] = Frames.concatenate_frames([*self._parts[key], *finals]).select_rows(indices)
        return selected


class CameraReader:
    """Reads the cameras of one table, after its chunks."""

    def __init__(self, table: Table, columns: Columns, source: Path | None, options: ReadOptions) -> None:
        limits.check_count(len(columns.cameras), limits.MAX_CAMERAS, "cameras")
        self.table, self.columns, self.source, self.options = table, columns, source, options
        self.frames: dict[str, Frames] = {}  # by key: the table's rows, then its final frames

    def load_cameras(self, diagnostics: Diagnostics) -> None:
        """A matrix that is no image is left out, unless an option names it or nothing else is observed."""
        causes = []
        names = [pattern for pattern in self.options.observations if "*" not in pattern]
        for key, column in self.columns.cameras.items():
            try:
                self.frames[key] = self._load_column(column, None)
            except NotACameraError as error:
                if any(match_names(name, [key]) or name == column for name in names):
                    raise
                causes.append(str(error))
        if causes and not (self.frames or self.columns.observations.names):
            raise UserError(f"No observation can be used. {' '.join(causes)}")
        for cause in causes:
            diagnostics.add_warning(f"An observation is left out. {cause}")

    @property
    def has_next_frames(self) -> bool:
        return bool(self.frames) and self.frames.keys() <= self.columns.next_cameras.keys()

    def load_next_frames(self, rows: np.ndarray) -> dict[str, Frames]:
        """The logged next frames of some rows. Those of the other rows are never decoded."""
        return {key: self._load_column(self.columns.next_cameras[key], rows) for key in self.frames}

    def gather_thumbnails(self, row_count: int) -> np.ndarray:
        """(R, features) float32. They replace a missing state in the search for resets."""
        thumbnails = [frames.gather_records("thumbnail")[:row_count] for frames in self.frames.values()]
        return np.hstack(thumbnails, dtype=np.float32)

    def _load_column(self, column: str, rows: np.ndarray | None) -> Frames:
        assert self.table.load_frames
        return self.table.load_frames(column, rows, FrameLoader(self.options.image_size, self.source))
