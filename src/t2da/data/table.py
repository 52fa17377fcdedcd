"""The interface of every format: named columns with one row per step, read in chunks."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from t2da.data.frame_loader import FrameLoader
from t2da.data.frames import Frames
from t2da.feature_names import clean_text

CHUNK_VALUE_COUNT = 2**21  # the approximate number of values in a chunk

# The shape of each column in one row; None for encoded images. Dict entries are named "observations/key".
Shapes = Mapping[str, tuple[int, ...] | None]
# Objects with a shape, a dtype and row slices, so that a file is read in chunks.
Arrays = dict[str, Any]
# Loads the frames of a column, after all chunks are read. Without rows: those of all rows, and then a final
# frame for each of the chunks' `final_rows`.
LoadFrames = Callable[[str, np.ndarray | None, FrameLoader], Frames]


@dataclass(frozen=True)
class Features:
    """The observation or action features of a table."""

    columns: list[str]
    names: tuple[str, ...]
    sources: list[tuple[str, int]]  # each feature's column, and its index in the flattened column
    categorical: dict[str, tuple[float, ...]]  # by name: the declared values, or () if they are not declared
    shapes: dict[str, tuple[int, ...]]  # of the entries with two or more axes


@dataclass(frozen=True)
class Columns:
    """The role of each column that is read."""

    observations: Features
    actions: Features
    next_observations: list[str]  # one for each observation column, or none
    scalars: dict[str, str]  # by role
    labels: dict[str, str]  # by role
    cameras: dict[str, str]  # by key
    next_cameras: dict[str, str]  # by key, for the cameras that have a next column

    @cached_property
    def numeric(self) -> list[str]:
        features = [*self.observations.columns, *self.next_observations, *self.actions.columns]
        return list(dict.fromkeys([*features, *self.scalars.values()]))

    @property
    def image_columns(self) -> list[str]:
        return [*self.cameras.values(), *self.next_cameras.values()]

    @property
    def clocks(self) -> set[str]:
        """The time and step columns, which may hold text unless they are also features."""
        names = {name for role, name in self.scalars.items() if role in ("time", "step")}
        return names - {*self.observations.columns, *self.actions.columns}


@dataclass(frozen=True)
class TextColumn:
    """Dictionary-encoded strings."""

    codes: np.ndarray  # (B,) indices into `values`
    values: list[str]


@dataclass(frozen=True)
class RowChunk:
    rows: np.ndarray  # (B,) the row numbers that messages use
    # (B, ...) by column, with NaN for a missing value. Clocks may be datetimes or Arrow strings.
    numbers: dict[str, Any]
    texts: dict[str, TextColumn]
    # The last rows of the episodes that have T + 1 observations, and their final observations.
    final_rows: np.ndarray | None = None
    finals: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    shapes: Shapes
    read_chunks: Callable[[Columns], Iterator[RowChunk]]
    step_count: int = 0  # if known in advance, so that oversized data is refused before it is read
    text_columns: Collection[str] = ()
    load_frames: LoadFrames | None = None  # if the format can hold images
    uint8_columns: Collection[str] = ()
    allows_final_rows: bool = False  # whether a row without an action may hold a final observation
    has_exact_episodes: bool = False  # whether the format, and no flag, determines where episodes end
    # Column patterns by role: those that replace a default option, and those that override any option.
    default_patterns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    fixed_patterns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # What the source declares, for each value of a column:
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    categories: dict[str, list[tuple[float, ...]]] = field(default_factory=dict)
    bounds: dict[str, np.ndarray] = field(default_factory=dict)  # (2, size)
    # What the source declares otherwise:
    episode_splits: Mapping[str, str] = field(default_factory=dict)  # by episode id
    period: float | None = None
    stored_metadata: dict[str, Any] | None = None  # of `write_dataset`


def convert_to_text(value: Any) -> str:
    """A label of any type, spelled as in a CSV file. A missing label is empty."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, float):
        return "" if np.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else clean_text(value.decode() if isinstance(value, bytes) else str(value))
