"""Loading of a source's frames through the cache, so that each is decoded and resized once."""

import hashlib
import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from t2da.data import limits
from t2da.data.frame_cache import FrameCache, shrink_frame
from t2da.data.frame_file import Frame
from t2da.data.frames import Frames
from t2da.data.pixels import ReadImages, convert_images
from t2da.errors import UserError
from t2da.files import CACHE_VARIABLE, write_bytes
from t2da.runtime.images import compute_frame_size

SETTLED_NANOSECONDS = 2 * 10**9  # a file that changed more recently may change again with equal timestamps


@dataclass(frozen=True)
class FrameLoader:
    image_size: int
    source: Path | None  # the file or directory that holds the images; None if they are in memory
    cache: FrameCache = field(default_factory=FrameCache)

    def load_images(self, name: str, rows: np.ndarray, read_images: ReadImages, key: object = ()) -> Frames:
        """The `rows` of a column, which `read_images` yields. `key` is whatever else identifies them."""

        def read_frames() -> Iterator[Frame]:
            for index, pixels in enumerate(convert_images(name, read_images)):
                if not index:
                    self.check_capacity(len(rows), pixels.shape)
                yield shrink_frame(pixels, self.image_size)

        digest = hashlib.sha256(np.ascontiguousarray(rows, np.int64).data)
        for index, image in enumerate(() if self.source else read_images()):
            if not index:
                limits.check_frames(len(rows), image.shape)
                digest.update(repr((image.shape, image.dtype)).encode())
            digest.update(np.ascontiguousarray(image).data)
        return self.load_frames((name, digest.hexdigest(), key), read_frames)

    def load_frames(self, key: object, read_frames: Callable[[], Iterable[Frame]]) -> Frames:
        """`read_frames` is called only if the source's content has no cache entry for `key`."""
        statuses = self._get_statuses()

        def read_unchanged_frames() -> Iterator[Frame]:
            yield from read_frames()
            if self._get_statuses() != statuses:
                raise UserError(f"{self.source} changed while its frames were read. Read it again.")

        return self.cache.load_or_write_frames(self._build_key(key, statuses), read_unchanged_frames)

    def find_frames(self, key: object) -> Frames | None:
        return self.cache.find_frames(self._build_key(key, self._get_statuses()))

    def check_capacity(self, frame_count: int, source_size: tuple[int, ...]) -> None:
        """Refuse frames that exceed a limit, or the free space of the cache, before they are written."""
        limits.check_frames(frame_count, source_size[:2])
        byte_count = frame_count * 3 * math.prod(compute_frame_size(source_size, self.image_size))
        if byte_count > (free_bytes := shutil.disk_usage(self.cache.directory.parent).free):
            raise UserError(
                f"{frame_count:,} frames take {byte_count / 1e9:,.1f} GB at data.image_size={self.image_size}"
                f", and the cache {self.cache.directory} has {free_bytes / 1e9:,.1f} GB free. Lower "
                f"data.image_size, select fewer cameras, or set {CACHE_VARIABLE} to a larger disk."
            )

    def _get_statuses(self) -> dict[Path, tuple[int, ...]]:
        """The size, inode and timestamps of each of the source's files. The last is the change time."""
        paths = (self.source, *sorted(self.source.rglob("*"))) if self.source else ()
        statuses = {path.absolute(): path.stat() for path in paths if path.is_file()}
        return {path: (s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses.items()}

    def _build_key(self, key: object, statuses: dict[Path, tuple[int, ...]]) -> object:
        return key, self.image_size, [self._hash_file(path, status) for path, status in statuses.items()]

    def _hash_file(self, path: Path, status: tuple[int, ...]) -> str:
        """The hash of the content, which is stored so that an unchanged file is not read again."""
        name = hashlib.sha256(repr((path, status)).encode()).hexdigest()[:32]
        if (stored := self.cache.directory / "hashes" / name).is_file():
            return stored.read_text()
        is_settled = time.time_ns() - status[-1] > SETTLED_NANOSECONDS
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if is_settled:
            write_bytes(stored, digest.encode())
        return digest
