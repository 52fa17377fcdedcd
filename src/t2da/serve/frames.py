"""Camera frames as clients send them: compressed, or padded to another aspect ratio."""

import math
from base64 import b64decode
from io import BytesIO

import numpy as np
from PIL import Image

from t2da.errors import UserError
from t2da.runtime.images import move_channels_last

FORMATS = ("PNG", "JPEG")
EIGHT_BIT_MODES = ("RGB", "RGBA", "L", "LA", "P")


def decode_frame(content: str | bytes, key: str, max_pixels: int) -> np.ndarray:
    """A uint8 (H, W, 3) frame from a PNG or JPEG file: its bytes, base64 or a base64 data URL."""
    try:
        if isinstance(content, str):
            content = b64decode(content.partition(",")[2] if content.startswith("data:") else content)
        with Image.open(BytesIO(content), formats=FORMATS) as image:  # reads only the header
            if image.width * image.height > max_pixels:
                raise UserError(
                    f"The camera {key!r} is {image.width} x {image.height} pixels; frame_pixels is "
                    f"{max_pixels:,}."
                )
            if image.mode not in EIGHT_BIT_MODES:
                raise UserError(f"The camera {key!r} has the pixel format {image.mode}; expected 8-bit RGB.")
            return np.asarray(image.convert("RGB"))
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(f"The camera {key!r} has too many pixels; frame_pixels is {max_pixels:,}.") from None
    except (OSError, ValueError, SyntaxError):
        raise UserError(f"The camera {key!r} is not a complete PNG or JPEG file (base64 in JSON).") from None


def remove_padding(frame: np.ndarray, trained_size: tuple[int, int]) -> np.ndarray:
    """Undo openpi's `resize_with_pad`: crop to the aspect ratio of `trained_size`, if the rest is zeros."""
    image = move_channels_last(frame)
    if image is None or not image.size:
        return frame  # the actor reports it
    scales = [size / trained for size, trained in zip(image.shape, trained_size, strict=False)]
    axis, scale = int(scales[1] > scales[0]), min(scales)
    lines = image.swapaxes(0, axis)
    length = max(round(trained_size[axis] * scale), 1)
    start = (len(lines) - length) // 2
    # Both sizes are rounded, so the true edges may be a few lines further out.
    border = start - math.ceil(scale / 4) - 1
    if border <= 0 or lines[:border].any() or lines[-border:].any():
        return frame
    return lines[start : start + length].swapaxes(0, axis)
