"""Normalization of feature names, and the names of observations that are dicts."""

import re
import unicodedata
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

# No-break spaces become spaces, and zero-width characters are removed.
INVISIBLE = str.maketrans("\xa0\u202f", "  ", "\0\u200b\ufeff")


def clean_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").translate(INVISIBLE)).strip()


@lru_cache(maxsize=2**14)
def normalize_name(name: str) -> str:
    """The form in which column names are compared: `Obs X` is `obs_x`."""
    return "_".join(clean_text(name).lower().split())


@lru_cache(maxsize=2**14)
def strip_key_prefixes(key: str) -> str:
    """`observation.images.top`, `observation/images/top`, `images_top` and `top` all become `top`."""
    return re.sub(r"^(obs(ervations?)?_)?(images_)?", "", re.sub(r"[./]", "_", normalize_name(key)))


def flatten_mapping(mapping: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys joined by underscores, in sorted order."""
    leaves: dict[str, Any] = {}
    for key in sorted(mapping, key=str):
        value, name = mapping[key], f"{prefix}{key}"
        leaves |= flatten_mapping(value, f"{name}_") if isinstance(value, Mapping) else {name: value}
    return leaves


def match_feature_name(key: str, names: Container[str]) -> str | None:
    """The name that `key` has in the data, if any. `Speed` may be the column `obs_speed`."""
    normalized = normalize_name(key)
    spellings = (key, normalized, f"obs_{normalized}", f"observation_{normalized}", f"action_{normalized}")
    return next((name for name in spellings if name in names or f"{name}_0" in names), None)


def flatten_observation(observation: Mapping[Any, Any]) -> dict[str, float]:
    """One observation's values: `key` for a single value, and `key_0`, `key_1`, ... for a vector."""
    features: dict[str, float] = {}
    for key, entry in flatten_mapping(observation).items():
        values = np.ravel(entry).tolist()
        features |= {key: values[0]} if len(values) == 1 else {f"{key}_{i}": v for i, v in enumerate(values)}
    return features
