"""Split an actor's observation into its vector and its camera frames."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from t2da.errors import UserError
from t2da.feature_names import flatten_mapping, strip_key_prefixes
from t2da.runtime.backend import BackendSpec
from t2da.runtime.images import CHANNEL_COUNTS, convert_to_rgb, move_channels_last, resize_frame
from t2da.runtime.validation import format_names, parse_rows


def parse_observation(
    observation: Any, spec: BackendSpec, batch_size: int | None
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The (B, O) float32 vector, and (B, H, W, 3) uint8 frames for each camera in `spec.image_shapes`."""
    names, cameras, frames = spec.observation_names, spec.image_shapes, []
    if cameras:
        if not isinstance(observation, Mapping):
            if names or len(cameras) > 1:
                raise UserError(
                    f"The observation must be a dict with {format_names([*cameras, *names])}, "
                    f"not {type(observation).__name__}."
                )
            observation = dict.fromkeys(cameras, observation)
        entries = flatten_mapping(observation)
        keys = [find_camera_key(camera, entries, cameras) for camera in cameras]
        frames = [
            _parse_frames(entries[key], key, shape, batch_size)
            for key, shape in zip(keys, cameras.values(), strict=True)
        ]
        if not names:
            return np.zeros((len(frames[0]), 0), np.float32), frames
        observation = {key: value for key, value in entries.items() if key not in keys}
    vector = parse_rows(observation, names, batch_size, "observation", spec.observation_shapes, is_state=True)
    return vector, frames


def find_camera_key(camera: str, entries: Mapping[str, Any], cameras: Mapping[str, Any]) -> str:
    """`camera` itself, or the one key that differs from it only in prefixes and separators."""
    if camera in entries:
        return camera
    stem = strip_key_prefixes(camera)
    is_distinct = sum(strip_key_prefixes(other) == stem for other in cameras) == 1
    matches = [key for key in entries if is_distinct and strip_key_prefixes(key) == stem]
    if not matches:
        raise UserError(f"The observation lacks the camera {camera!r}. It has {format_names(list(entries))}.")
    if len(matches) > 1:
        raise UserError(f"The observation's keys {format_names(matches)} all match the camera {camera!r}.")
    return matches[0]


def _parse_frames(value: Any, key: str, shape: tuple[int, int], batch_size: int | None) -> np.ndarray:
    """A batch is an array, or a list of frames whose sizes may differ."""
    if batch_size is None:
        value = [value]
    else:
        value = value if isinstance(value, list | tuple) else np.asarray(value)
        if getattr(value, "ndim", 4) != 4 or len(value) != batch_size:
            given = f"shape {value.shape}" if isinstance(value, np.ndarray) else f"{len(value)} entries"
            raise UserError(f"The camera {key!r} has {given}; expected a batch of {batch_size} frames.")
    return np.stack([resize_frame(_parse_frame(frame, key, shape), shape) for frame in value])


def _parse_frame(value: Any, key: str, shape: tuple[int, int]) -> np.ndarray:
    """A uint8 (H, W, 3) array of any size. Greyscale and RGBA are converted as the readers convert them."""
    try:
        frame = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise UserError(f"The camera {key!r} is not an array: {error}.") from None
    channels_last = move_channels_last(frame)
    if channels_last is None or not frame.size:
        raise UserError(
            f"The camera {key!r} has shape {frame.shape}; expected RGB as (height, width, 3) or "
            "(3, height, width)."
        )
    if (
        frame.ndim == 3
        and {frame.shape[0], frame.shape[2]} <= set(CHANNEL_COUNTS)
        and frame.shape[:2] != tuple(shape)
    ):
        raise UserError(f"The camera {key!r} has shape {frame.shape}, whose channel axis is ambiguous.")
    # Nested lists, as from JSON, become int64. A float's range may be 0 to 1 or 0 to 255.
    if frame.dtype != np.uint8:
        if frame.dtype not in (np.int32, np.int64):
            raise UserError(
                f"The camera {key!r} has dtype {frame.dtype}, whose range is ambiguous; expected uint8. "
                "Convert values from 0 to 1 with `(frame * 255).round().astype('uint8')`."
            )
        if frame.min() < 0 or frame.max() > 255:
            raise UserError(
                f"The camera {key!r} has values from {frame.min()} to {frame.max()}; expected 0 to 255."
            )
    return convert_to_rgb(channels_last.astype(np.uint8, copy=False))
