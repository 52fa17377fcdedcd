"""Convert a request's observation to what `Actor.act` takes. HTTP and WebSocket requests share this."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from t2da.errors import UserError
from t2da.feature_names import strip_key_prefixes
from t2da.runtime.observations import find_camera_key
from t2da.serve.frames import decode_frame, remove_padding

MAX_DEPTH, MAX_ENTRIES, MAX_KEY_LENGTH = 8, 10_000, 500
INVALID_LIST = "[not an array of numbers]"  # as text, it is valid only under a key that the agent ignores
GENERIC_CAMERA_KEY = "image"  # as in `observation/image`


@dataclass(frozen=True)
class ObservationDecoder:
    image_shapes: Mapping[str, tuple[int, int]]  # the agent's cameras
    renames: Mapping[str, str]  # a client's key, without its prefixes, to the agent's
    max_pixels: int

    def decode_observation(self, observation: Any) -> Any:
        """A dict becomes flat, with the agent's keys and with decoded, unpadded frames."""
        if not isinstance(observation, dict):
            return observation
        entries = self._rename_entries(flatten_entries(observation))
        for camera, size in self.image_shapes.items():
            try:
                key = find_camera_key(camera, entries, self.image_shapes)
            except UserError as error:
                raise UserError(f"{error} To map a key, pass --rename KEY={camera}.") from None
            if isinstance(entries[key], str | bytes) and entries[key] is not INVALID_LIST:
                entries[key] = decode_frame(entries[key], key, self.max_pixels)
            if not isinstance(entries[key], np.ndarray):
                raise UserError(f"The camera {key!r} must be an array of numbers, or a PNG or JPEG file.")
            entries[key] = remove_padding(entries[key], size)
        return entries

    def _rename_entries(self, entries: dict[str, Any]) -> dict[str, Any]:
        renamed = {
            key: self.renames[stem] for key in entries if (stem := strip_key_prefixes(key)) in self.renames
        }
        entries = {key: value for key, value in entries.items() if key not in renamed} | {
            new_key: entries[key] for key, new_key in renamed.items()
        }
        if len(self.image_shapes) == 1:  # a frame with no name of its own can only be that camera's
            frame_keys = [key for key, value in entries.items() if _may_be_frame(value)]
            (camera,) = self.image_shapes
            if [strip_key_prefixes(key) for key in frame_keys] == [GENERIC_CAMERA_KEY]:
                entries.setdefault(camera, entries.pop(frame_keys[0]))
        return entries


def flatten_entries(mapping: dict[str, Any]) -> dict[str, Any]:
    """Like `flatten_mapping`, with limits for untrusted input. Lists of numbers become arrays."""
    entries: dict[str, Any] = {}

    def add_entries(nested: dict[str, Any], prefix: str, depth: int) -> None:
        for key, value in nested.items():
            if depth > MAX_DEPTH or len(entries) >= MAX_ENTRIES or len(prefix + key) > MAX_KEY_LENGTH:
                raise UserError(
                    f"The observation may have at most {MAX_ENTRIES:,} entries, {MAX_DEPTH} levels of "
                    f"nesting, and {MAX_KEY_LENGTH} characters in a key."
                )
            if isinstance(value, dict):
                add_entries(value, f"{prefix}{key}_", depth + 1)
            else:
                entries[prefix + key] = _convert_list(value) if isinstance(value, list) else value

    add_entries(mapping, "", 1)
    return entries


def _convert_list(values: list[Any]) -> Any:
    """An int64 or float64 array, or INVALID_LIST."""
    with suppress(ValueError, OverflowError):
        array = np.array(values, object)  # an inferred text dtype could be far larger than the request
        types = set(map(type, array.ravel()))
        if types <= {int, float, bool}:
            return array.astype(np.float64 if float in types else np.int64)
    return INVALID_LIST


def _may_be_frame(value: Any) -> bool:
    return isinstance(value, str | bytes) or getattr(value, "ndim", 0) >= 2
