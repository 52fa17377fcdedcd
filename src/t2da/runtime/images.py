"""The conversion of camera frames that readers, collectors and the actor share."""

import numpy as np
from PIL import Image

CHANNEL_COUNTS = (1, 3, 4)  # greyscale, RGB and RGBA
REDUCING_GAP = 2.0  # Pillow first averages integer blocks, down to this multiple of the final size


def resize_frame(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A uint8 (H, W, 3) frame at `size`, which is (height, width), with antialiasing."""
    height, width = size
    if frame.shape[:2] == (height, width):
        return frame
    image = Image.fromarray(frame)
    return np.array(image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=REDUCING_GAP))


def compute_frame_size(source_size: tuple[int, ...], image_size: int) -> tuple[int, int]:
    """The (height, width) with the aspect ratio of `source_size`, and no side longer than `image_size`."""
    height, width = source_size[:2]
    scale = min(image_size / max(height, width), 1)
    return max(round(height * scale), 1), max(round(width * scale), 1)


def move_channels_last(frame: np.ndarray) -> np.ndarray | None:
    """An (H, W), (H, W, C) or (C, H, W) frame as an (H, W, C) view. None unless C is in CHANNEL_COUNTS."""
    if frame.ndim == 2:
        return frame[..., None]
    if frame.ndim == 3 and frame.shape[2] in CHANNEL_COUNTS:
        return frame
    return frame.transpose(1, 2, 0) if frame.ndim == 3 and frame.shape[0] in CHANNEL_COUNTS else None


def convert_to_rgb(frame: np.ndarray) -> np.ndarray:
    """An (H, W, C) frame with three channels: greyscale is repeated, and alpha is dropped."""
    return frame.repeat(3, axis=2) if frame.shape[2] == 1 else frame[..., :3]
