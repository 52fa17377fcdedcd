"""The cache of resized frames. Each entry is one file, named by a hash of its source's content."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from t2da.data.frame_file import Frame, hash_frame, open_frame_file, write_frame_file
from t2da.data.frames import Frames
from t2da.errors import UserError
from t2da.files import get_cache_directory, lock_directory, remove_partial_writes, write_atomically
from t2da.runtime.images import compute_frame_size, resize_frame

CACHE_VERSION = 1  # increase it when a source's frames are converted differently


class FrameCache:
    def __init__(self) -> None:
        self.directory = get_cache_directory().absolute() / "frames"

    def find_frames(self, key: object) -> Frames | None:
        """`repr(key)` identifies the entry."""
        file = open_frame_file(self._get_path(key))
        return Frames.from_file(file) if file else None

    def load_or_write_frames(self, key: object, read_frames: Callable[[], Iterable[Frame]]) -> Frames:
        """Of several processes that miss the same entry, one writes it and the others wait."""
        if frames := self.find_frames(key):
            return frames
        path = self._get_path(key)
        with lock_directory(path.parent, wait=True):
            if not open_frame_file(path):
                remove_partial_writes(path.parent, ".*")
                with write_atomically(path) as partial:
                    write_frame_file(partial, read_frames())
        frames = self.find_frames(key)
        assert frames
        return frames

    def _get_path(self, key: object) -> Path:
        name = hashlib.sha256(repr((CACHE_VERSION, key)).encode()).hexdigest()[:32]
        return self.directory / name[:2] / f"{name[2:]}.frames"


def store_frames(frames: Iterable[np.ndarray], image_size: int | None = None) -> Frames:
    """Cache one episode's T + 1 uint8 (H, W, 3) frames, for `Episode.frames`.

    They are resized as they are consumed, so that no side is longer than `image_size`.
    """
    resized = []
    for pixels in frames:
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise UserError(f"A frame must be uint8 (H, W, 3), not {pixels.dtype} {pixels.shape}.")
        # A renderer may reuse its buffer.
        resized.append(shrink_frame(pixels.copy(), image_size or max(pixels.shape)))
    digest = hashlib.sha256(b"".join(hash_frame(frame.pixels) for frame in resized)).hexdigest()
    size = resized[0].pixels.shape[:2] if resized else ()
    return FrameCache().load_or_write_frames((digest, size), lambda: resized)


def shrink_frame(pixels: np.ndarray, image_size: int, time: float = 0.0) -> Frame:
    """A uint8 (H, W, 3) frame at its stored size."""
    return Frame(resize_frame(pixels, compute_frame_size(pixels.shape, image_size)), pixels.shape[:2], time)
