"""A file of uncompressed frames: the pixels, then one record for each frame, then a footer."""

import hashlib
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from t2da.errors import UserError

THUMBNAIL_SIDE = 4
HASH_BYTES = 8
RECORD = np.dtype(
    [("hash", np.uint8, HASH_BYTES), ("time", "<f8"), ("thumbnail", np.uint8, 3 * THUMBNAIL_SIDE**2)]
)
FOOTER = struct.Struct("<8s5q")  # MAGIC, the frame count, the stored size and the source size
MAGIC = b"t2dafrm1"


class Frame(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) uint8, at the stored size
    source_size: tuple[int, int]  # (height, width) before resizing
    time: float = 0.0  # seconds from the start of its video


@dataclass(frozen=True)
class FrameFile:
    """Frames are read by offset. A memory map would add every page that it touches to resident memory."""

    path: Path
    frame_count: int
    size: tuple[int, int]  # (height, width)
    source_size: tuple[int, int]

    @property
    def frame_bytes(self) -> int:
        return 3 * math.prod(self.size)

    def read_pixels(self, indices: list[int], outputs: Iterable[np.ndarray]) -> None:
        """Read each frame into its contiguous (H, W, 3) array of `outputs`."""
        frame_bytes = self.frame_bytes
        with self._open_file() as file:
            for index, output in zip(indices, outputs, strict=True):
                file.seek(index * frame_bytes)
                if file.readinto(output.data) != frame_bytes:  # type: ignore[attr-defined]
                    raise self._make_changed_error()

    def read_records(self) -> np.ndarray:
        """(M,) of the type RECORD."""
        with self._open_file() as file:
            records = np.fromfile(file, RECORD, self.frame_count, offset=self.frame_count * self.frame_bytes)
        if len(records) != self.frame_count:
            raise self._make_changed_error()
        return records

    def _open_file(self) -> BinaryIO:
        try:
            return self.path.open("rb", buffering=0)
        except FileNotFoundError:
            raise self._make_changed_error() from None

    def _make_changed_error(self) -> UserError:
        return UserError(f"The cached frames {self.path} were deleted or truncated. Read the data again.")


def hash_frame(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:HASH_BYTES]


def write_frame_file(path: Path, frames: Iterable[Frame]) -> None:
    """`frames` has at least one frame, and all have one size."""
    records, first = bytearray(), None
    with path.open("wb") as file:
        for frame in frames:
            first, pixels = first or frame, np.ascontiguousarray(frame.pixels)
            if pixels.shape != first.pixels.shape:
                raise UserError(
                    f"Frame {len(records) // RECORD.itemsize} has the size {frame.source_size}, and frame 0 "
                    f"has {first.source_size}. All frames of a camera need one aspect ratio."
                )
            thumbnail = Image.fromarray(pixels).resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX)
            records += hash_frame(pixels) + struct.pack("<d", frame.time) + thumbnail.tobytes()
            file.write(pixels.data)
        if first is None:
            raise UserError("There are no frames.")
        file.write(records)
        frame_count = len(records) // RECORD.itemsize
        file.write(FOOTER.pack(MAGIC, frame_count, *first.pixels.shape[:2], *first.source_size))


def open_frame_file(path: Path) -> FrameFile | None:
    """None if the file is missing or incomplete."""
    if not path.is_file() or (byte_count := path.stat().st_size) < FOOTER.size:
        return None
    with path.open("rb") as file:
        file.seek(byte_count - FOOTER.size)
        magic, frame_count, height, width, source_height, source_width = FOOTER.unpack(file.read())
    if magic != MAGIC or byte_count != frame_count * (3 * height * width + RECORD.itemsize) + FOOTER.size:
        return None
    return FrameFile(path, frame_count, (height, width), (source_height, source_width))
