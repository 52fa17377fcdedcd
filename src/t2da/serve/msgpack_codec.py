"""openpi's wire format: msgpack, in which a NumPy array is a map of its bytes, dtype and shape."""

import math
import re
from typing import Any

import msgpack
import numpy as np

from t2da.errors import UserError

SUPPORTED_DTYPE = re.compile(r"[<>|=]?[biufSU]\d{1,6}")  # booleans, numbers and text; never objects
MAX_DIMENSIONS = 8
MAX_CONTAINER_LENGTH = 2**16  # msgpack allocates a list at its declared length


def encode_message(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_encode_array)


def decode_message(payload: bytes) -> dict[Any, Any]:
    """Arrays are read-only views of their bytes, so a declared shape allocates nothing."""
    try:
        message = msgpack.unpackb(
            payload,
            object_hook=_decode_map,
            max_array_len=MAX_CONTAINER_LENGTH,
            max_map_len=MAX_CONTAINER_LENGTH,
        )
    except UserError:
        raise
    except (ValueError, OverflowError) as error:
        raise UserError(f"The message is not valid msgpack: {str(error) or type(error).__name__}.") from None
    if not isinstance(message, dict):
        raise UserError(f"The message must be a map of observations, not {type(message).__name__}.")
    return message


def _encode_array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _decode_map(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        return _decode_array(fields.get(b"data"), _parse_dtype(fields.get(b"dtype")), fields.get(b"shape"))
    if b"__npgeneric__" in fields:
        _parse_dtype(fields.get(b"dtype"))
        return fields.get(b"data")
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in fields.items()}


def _parse_dtype(name: Any) -> np.dtype:
    try:
        if isinstance(name, str) and SUPPORTED_DTYPE.fullmatch(name):
            return np.dtype(name)
    except TypeError:  # a size that does not exist, such as "<f3"
        pass
    text = name[:40] if isinstance(name, str) else type(name).__name__
    raise UserError(f"An array has the dtype {text!r}; expected booleans, integers, floats or text.")


def _decode_array(data: Any, dtype: np.dtype, shape: Any) -> Any:
    """Text becomes a str or bytes if it has one element, and None otherwise, since no feature is text."""
    if not (
        isinstance(data, bytes)
        and isinstance(shape, list)
        and len(shape) <= MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in shape)
    ):
        raise UserError(f"An array needs `data` as bytes, and a `shape` of at most {MAX_DIMENSIONS} sizes.")
    if (expected := math.prod(shape) * dtype.itemsize) != len(data):
        raise UserError(
            f"An array of shape {tuple(shape)} and dtype {dtype} needs {expected:,} bytes, "
            f"but has {len(data):,}."
        )
    if dtype.kind not in "SU":
        return np.frombuffer(data, dtype).reshape(shape)
    if math.prod(shape) != 1:
        return None
    if dtype.kind == "S":
        return data.rstrip(b"\0")
    return data.decode("utf-32-be" if dtype.str.startswith(">") else "utf-32-le").rstrip("\0")
