"""A Minari episode's images, as arrays that are read and decoded only when they are sliced."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from t2da.data.pixels import decode_image
from t2da.errors import UserError


@dataclass(frozen=True)
class LazyImages:
    shape: tuple[int, ...]
    dtype: np.dtype
    read_rows: Callable[[range], Iterable[np.ndarray]]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.array(list(self.read_rows(range(self.shape[0])[slice(None) if rows is ... else rows])))


def decode_frame(content: bytes, name: str, row: int, shape: tuple[int, ...]) -> np.ndarray:
    """A JPEG file as an array with the `shape` of its space, which is (H, W) or (H, W, 3)."""
    frame = decode_image(content, name, row)
    if frame.shape != (*shape[:2], 3):
        raise UserError(f"The space of {name!r} has the shape {shape}, and its image {frame.shape}.")
    return frame if len(shape) == 3 else frame[..., 0]
