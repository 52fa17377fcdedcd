"""Convert an actor's inputs to validated float32 arrays."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import count, takewhile
from typing import Any

import numpy as np

from t2da.errors import UserError
from t2da.feature_names import flatten_mapping, match_feature_name, strip_key_prefixes

FLOAT32_MAX = float(np.finfo(np.float32).max)

type Shapes = Mapping[str, tuple[int, ...]]  # of the entries with two or more axes, by key


def parse_rows(
    value: Any,
    names: Sequence[str],
    batch_size: int | None,
    label: str,
    shapes: Shapes | None = None,
    *,
    is_state: bool = False,
) -> np.ndarray:
    """A (B, len(names)) float32 copy. If `batch_size` is None, `value` is a single row.

    With `is_state`, a dict may have the keys that robot clients use; see `_match_keys`.
    """
    batch_shape = () if batch_size is None else (batch_size,)
    shapes = shapes or {}
    if isinstance(value, Mapping):
        value = _stack_features(value, names, batch_shape, label, shapes, is_state)
    rows, expected = _parse_array(value, label), (*batch_shape, len(names))
    if rows.shape != expected and not any(  # a row of one value, or of one entry, may have its shape
        rows.shape == batch_shape + shape and math.prod(shape) == len(names)
        for shape in ((), *shapes.values())
    ):
        raise UserError(f"The {label} has shape {rows.shape}; expected {expected}: {format_names(names)}.")
    rows = rows.reshape(-1, len(names))
    finite = abs(rows) <= FLOAT32_MAX
    if np.count_nonzero(finite) < finite.size:  # faster than `all`
        row, column = np.argwhere(~finite)[0].tolist()
        raise UserError(f"The {label} is not a finite float32: {names[column]} is {rows[row, column]}.")
    return rows.astype(np.float32)


def _stack_features(
    features: Mapping[Any, Any],
    names: Sequence[str],
    batch_shape: tuple[int, ...],
    label: str,
    shapes: Shapes,
    is_state: bool,
) -> np.ndarray:
    """A vector under `key` supplies the features key_0, key_1 and so on. Unknown keys are ignored."""
    columns: dict[str, np.ndarray] = {}
    entries = flatten_mapping(features)
    for raw_key, key, column_names in _match_keys(tuple(entries), tuple(names), is_state):
        value = entries[raw_key]
        if isinstance(value, str):
            raise UserError(f"The {label} {key!r} must be numeric, not the text {value[:40]!r}.")
        values = _parse_array(value, f"{label} {key!r}")
        if values.shape[: len(batch_shape)] != batch_shape:
            raise UserError(f"The {label} {key!r} has shape {values.shape}; expected {batch_shape[0]} rows.")
        shape = values.shape[len(batch_shape) :]
        if len(shape) > 1 and shape != shapes.get(key, shape):
            raise UserError(f"The {label} {key!r} has shape {shape}; expected {shapes[key]}.")
        values = values.reshape(*batch_shape, -1)
        size = values.shape[-1]
        if len(column_names) != size:
            raise UserError(
                f"The {label} {key!r} has {size} values, unlike in training: {format_names(names)}."
            )
        columns |= dict(zip(column_names, np.moveaxis(values, -1, 0), strict=True))
    if missing := [name for name in names if name not in columns]:
        keys = format_names([str(key) for key in features])
        raise UserError(f"The {label} lacks {format_names(missing)}. It has {keys}.")
    return np.stack([columns[name] for name in names], -1)


@lru_cache(maxsize=256)
def _match_keys(
    keys: tuple[str, ...], names: tuple[str, ...], is_state: bool
) -> list[tuple[str, str, list[str]]]:
    """For each key that supplies features: the key, its name in the data, and those features.

    With `is_state`, features that no key names exactly may come under another prefix or separator, as in
    `observation/velocity`. `observation.state` or `state` supplies the rest, except other LeRobot vectors.
    """
    name_set = frozenset(names)

    def list_features(name: str) -> list[str]:
        indexed = takewhile(name_set.__contains__, (f"{name}_{index}" for index in count()))
        return [name] if name in name_set else list(indexed)

    exact = {key: match_feature_name(key, name_set) for key in keys}
    matches = [(key, name, list_features(name)) for key, name in exact.items() if name is not None]

    def list_missing() -> list[str]:
        supplied = {feature for *_, features in matches for feature in features}
        return [name for name in names if name not in supplied]

    stems = {key: strip_key_prefixes(key) for key in keys if is_state and exact[key] is None}
    for key, stem in stems.items():
        candidates = {name.removesuffix("_0") for name in list_missing()}
        if len(found := [name for name in candidates if strip_key_prefixes(name) == stem]) == 1:
            matches.append((key, found[0], list_features(found[0])))
    state_keys = [
        key for key, stem in stems.items() if stem == "state" and key not in {m[0] for m in matches}
    ]
    remaining = [name for name in list_missing() if not name.startswith("observation.")]
    # A scalar named `state` beside features by name is more likely a status code than a missing feature.
    if len(state_keys) == 1 and (len(remaining) > 1 or remaining == list(names)):
        matches.append((state_keys[0], state_keys[0], remaining))
    return matches


def _parse_array(value: Any, label: str) -> np.ndarray:
    try:
        return np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"The {label} is not an array of numbers: {error}.") from None


def format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
