"""Arrays of images, which are sliced into episodes without being read, and then read in blocks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from t2da.data import limits
from t2da.data.frame_loader import FrameLoader
from t2da.data.frames import Frames

BLOCK_BYTES = 2**25


@dataclass(frozen=True)
class ImageView:
    """A selection of the images of `base`, whose leading one or two axes index them."""

    base: Any  # has a shape, a dtype and slices of its last leading axis
    frame_shape: tuple[int, ...]
    indices: np.ndarray  # into the flattened leading axes

    @classmethod
    def from_array(cls, array: Any, axis_count: int = 1) -> "ImageView":
        if isinstance(array, ImageView):
            return array
        leading, frame_shape = array.shape[:axis_count], array.shape[axis_count:]
        limits.check_frames(math.prod(leading), frame_shape)
        return cls(array, frame_shape, np.arange(math.prod(leading)).reshape(leading))

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.indices.shape, *self.frame_shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def base_shape(self) -> tuple[int, ...]:
        """The leading axes of `base`."""
        return self.base.shape[: -len(self.frame_shape)]

    def __getitem__(self, index: Any) -> "ImageView":
        return replace(self, indices=self.indices[index])

    def swapaxes(self, first: int, second: int) -> "ImageView":
        return replace(self, indices=self.indices.swapaxes(first, second))

    def read_images(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """The images of `base` at sorted `indices`. Consecutive ones are read together."""
        length = self.base_shape[-1]
        block_length = max(BLOCK_BYTES // (math.prod(self.frame_shape) * self.dtype.itemsize), 1)
        is_start = (np.diff(indices) != 1) | (indices[1:] % length % block_length == 0)
        for run in np.split(indices, np.flatnonzero(is_start) + 1) if len(indices) else ():
            outer, start = divmod(int(run[0]), length)
            rows = slice(start, start + len(run))
            yield from np.asarray(self.base[(outer, rows) if len(self.base_shape) > 1 else rows])


def load_view_frames(
    name: str, views: Sequence[ImageView], rows: np.ndarray | None, loader: FrameLoader, key: object
) -> Frames:
    """The `rows` of the concatenated `views`, or all. Each base is read in its own order, and once."""
    distinct = {id(view.base): view for view in views}
    counts = [math.prod(view.base_shape) for view in distinct.values()]
    offsets = dict(zip(distinct, np.cumsum([0, *counts]).tolist(), strict=False))
    indices = np.concatenate([offsets[id(view.base)] + view.indices for view in views])
    used, positions = np.unique(indices if rows is None else indices[rows], return_inverse=True)

    def read_images() -> Iterator[np.ndarray]:
        parts = np.split(used, np.searchsorted(used, list(offsets.values())[1:]))
        for (base, view), part in zip(distinct.items(), parts, strict=True):
            yield from view.read_images(part - offsets[base])

    return loader.load_images(name, used, read_images, (counts, key)).select_rows(positions)
