"""The conversion of logged images to uint8 RGB, whatever their layout, type and range."""

import io
import re
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, UnidentifiedImageError

from t2da.data import limits
from t2da.errors import UserError
from t2da.runtime.images import convert_to_rgb, move_channels_last

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")  # Pillow decodes some others with external programs
DEPTH_NAME = re.compile("depth|disparity", re.IGNORECASE)
MIN_PEAK = 32  # values that exceed 1, but never this, are distances or codes and not intensities
TOLERANCE = 1e-3  # of the range of float images

ReadImages = Callable[[], Iterator[np.ndarray]]  # each call starts at the first image


class NotACameraError(UserError):
    """A column that holds no RGB or greyscale images, such as a depth map."""


def decode_image(content: bytes | None, name: str, row: int, may_be_other_data: bool = False) -> np.ndarray:
    """An image file as uint8 RGB, or with its own type if it has more than 8 bits."""
    if not content:
        raise UserError(
            f"{name!r} has no image in row {row}. Embed one in every row, or leave out the camera."
        )
    try:
        with Image.open(io.BytesIO(content), formats=IMAGE_FORMATS) as image:
            limits.check_source_frame((image.height, image.width))
            return np.asarray(image if image.mode.startswith(("I", "F")) else image.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        if isinstance(error, UnidentifiedImageError) and not row and may_be_other_data:
            raise NotACameraError(
                f"{name!r} holds bytes that are no {'/'.join(IMAGE_FORMATS)} image."
            ) from None
        raise UserError(f"The image of {name!r} in row {row} cannot be decoded: {error}.") from error


def convert_images(name: str, read_images: ReadImages) -> Iterator[np.ndarray]:
    """uint8 (H, W, 3) frames. Other types are scaled by the range of all frames, which takes a first pass."""
    sample = next(read_images())
    if (first := move_channels_last(sample)) is None or sample.dtype.kind not in "biuf":
        raise NotACameraError(
            f"{name!r} holds {sample.dtype} {sample.shape} per step. A camera has one frame of 1, 3 or 4 "
            "channels per step: store stacked frames or views separately."
        )
    scale, offset = (1.0, 0.0) if first.dtype == np.uint8 else _find_scale(name, first.shape[2], read_images)
    for index, image in enumerate(read_images()):
        frame = move_channels_last(image)
        assert frame is not None
        if frame.dtype != np.uint8:
            frame = np.rint(frame * np.float32(scale) + np.float32(offset)).clip(0, 255).astype(np.uint8)
        if frame.shape[2] == 4 and not index and not _is_alpha(frame):
            raise NotACameraError(
                f"{name!r} has 4 channels, and the last is no alpha channel. It may hold stacked frames or "
                "depth: store one RGB or greyscale frame per step."
            )
        yield convert_to_rgb(frame)


def _is_alpha(frame: np.ndarray) -> bool:
    """Whether the last channel is mostly opaque, or a mask, and is unlike the channel before it."""
    alpha = frame[..., 3]
    is_stacked = np.mean(alpha == frame[..., 2]) > 0.9
    is_mask = np.mean((alpha == 0) | (alpha == 255)) > 0.9 and alpha.max() == 255
    return bool(alpha.min() == 255 or (is_mask and not is_stacked))


def _find_scale(name: str, channel_count: int, read_images: ReadImages) -> tuple[float, float]:
    """The factor and the offset that map the values to 0 to 255."""
    if DEPTH_NAME.search(name):
        raise NotACameraError(f"{name!r} is a depth map. To use it as a greyscale image, scale it to uint8.")
    low, high, is_integer = np.inf, -np.inf, True
    for image in read_images():
        low, high = np.minimum(low, float(image.min())), np.maximum(high, float(image.max()))  # keeps NaN
        is_integer = is_integer and (image.dtype.kind != "f" or np.array_equal(image, np.rint(image)))
    if low >= -TOLERANCE and high <= 1 + TOLERANCE:
        return 255.0, 0.0
    if channel_count > 1 and low >= -1 - TOLERANCE and high <= 1 + TOLERANCE:
        return 127.5, 127.5
    if (channel_count > 1 or is_integer) and low >= 0 and MIN_PEAK <= high <= 255:
        return 1.0, 0.0
    values = f"{name!r} holds {image.dtype} values from {low:g} to {high:g}"
    if is_integer and -MIN_PEAK < low <= high < MIN_PEAK:
        raise NotACameraError(f"{values}, which are no intensities. If they are codes, set data.categorical.")
    if channel_count != 3:
        raise NotACameraError(f"{values}, like a depth map. To use it as an image, scale it to uint8.")
    raise UserError(
        f"{values}. Pixels range from 0 to 255, from 0 to 1 or from -1 to 1: undo any normalization, or "
        "leave the camera out of data.observations."
    )
