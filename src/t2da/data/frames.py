"""One camera's frames, as indices into files, so that selecting or concatenating them copies no pixels."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from t2da.data.frame_file import RECORD, FrameFile
from t2da.errors import UserError


@dataclass(frozen=True, eq=False)
class Frames:
    """R frames. Pickling copies only the paths and the indices."""

    files: tuple[FrameFile, ...]
    file_indices: np.ndarray  # (R,) into `files`
    frame_indices: np.ndarray  # (R,) into each row's file

    @classmethod
    def from_file(cls, file: FrameFile) -> "Frames":
        return cls((file,), np.zeros(file.frame_count, np.int32), np.arange(file.frame_count, dtype=np.int32))

    @classmethod
    def concatenate_frames(cls, parts: Sequence["Frames"]) -> "Frames":
        if len(sizes := {part.size for part in parts}) > 1:
            raise UserError(f"The frames of one camera have different sizes: {sorted(sizes)}.")
        files: dict[FrameFile, int] = {}
        # Selections share the `files` of their parent, which are therefore renumbered only once.
        renumberings = {
            key: np.array([files.setdefault(file, len(files)) for file in group], np.int32)
            for key, group in {id(part.files): part.files for part in parts}.items()
        }
        return cls(
            tuple(files),
            np.concatenate([renumberings[id(part.files)][part.file_indices] for part in parts]),
            np.concatenate([part.frame_indices for part in parts]),
        )

    @property
    def size(self) -> tuple[int, int]:
        """The stored (height, width)."""
        return self.files[0].size

    def __len__(self) -> int:
        return len(self.frame_indices)

    def select_rows(self, rows: np.ndarray | slice) -> "Frames":
        return replace(self, file_indices=self.file_indices[rows], frame_indices=self.frame_indices[rows])

    def gather_frames(self, rows: np.ndarray | Sequence[int] | int | slice) -> np.ndarray:
        """(*rows.shape, H, W, 3) uint8, in a new array. It is safe to call from several threads."""
        file_indices, frame_indices = self.file_indices[rows], np.ravel(self.frame_indices[rows])
        pixels = np.empty((len(frame_indices), *self.size, 3), np.uint8)
        for file, positions in self._group_by_file(np.ravel(file_indices)):
            file.read_pixels(frame_indices[positions].tolist(), map(pixels.__getitem__, positions.tolist()))
        return pixels.reshape(*np.shape(file_indices), *self.size, 3)

    def gather_records(self, field: str) -> np.ndarray:
        """(R, ...) a field of `frame_file.RECORD`. No pixels are read."""
        values = np.empty(len(self), RECORD[field])
        for file, positions in self._group_by_file(self.file_indices):
            values[positions] = file.read_records()[field][self.frame_indices[positions]]
        return values

    def compute_digest(self) -> str:
        """A hash of the pixels of all rows, which does not depend on the files that hold them."""
        return hashlib.sha256(self.gather_records("hash").data).hexdigest()

    def _group_by_file(self, file_indices: np.ndarray) -> Iterator[tuple[FrameFile, np.ndarray]]:
        order = np.argsort(file_indices, kind="stable")
        used, starts = np.unique(file_indices[order], return_index=True)
        for index, (start, stop) in zip(used.tolist(), pairwise([*starts.tolist(), len(order)]), strict=True):
            yield self.files[index], order[start:stop]


def select_frames(frames: Mapping[str, Frames], rows: np.ndarray | slice) -> dict[str, Frames]:
    """The same rows of each camera."""
    return {key: camera.select_rows(rows) for key, camera in frames.items()}
