"""Validation of a table's rows, and their division into episodes. Every format uses this path."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from t2da.data import limits
from t2da.data.boundaries import BoundaryFinder
from t2da.data.cameras import CameraReader
from t2da.data.columns import FEATURE_ROLES, FLAG_ROLES, is_default, select_columns
from t2da.data.diagnostics import Diagnostics
from t2da.data.environments import discard_false_environments, infer_environments
from t2da.data.frames import select_frames
from t2da.data.labels import LabelEncoder, fill_instructions
from t2da.data.options import ReadOptions
from t2da.data.row_buffer import RowBuffer
from t2da.data.row_order import EpisodeLabel, Rows, convert_durations
from t2da.data.runs import compute_run_lengths
from t2da.data.segments import Segments
from t2da.data.strings import get_natural_sort_key
from t2da.data.table import Columns, Table
from t2da.data.times import parse_times, scale_to_seconds
from t2da.errors import UserError

RELATIVE_TOLERANCE = 1e-5  # of equal observations

Sources = list[tuple[str, int]]  # as in `Features`


@dataclass(frozen=True)
class ParsedFile:
    """The E episodes of a file, whose R rows are in the buffer from `first_row`."""

    file: str
    labels: list[EpisodeLabel]  # (E,)
    segments: Segments
    first_row: int
    intervals: np.ndarray | None  # (R,) seconds to the next step; NaN at an episode's end
    clocks: dict[str, np.ndarray]  # (R,) the time and step columns, if requested
    gaps: np.ndarray  # the duration of each gap in seconds, or 0 if it is unknown
    has_rewards: bool
    has_split_column: bool
    # What the source declares, for the buffer's features:
    categorical: dict[str, tuple[float, ...]]
    shapes: dict[str, tuple[int, ...]]
    action_bounds: np.ndarray | None  # (2, A)
    period: float | None
    stored_metadata: dict[str, Any] | None

    @cached_property
    def episode_order(self) -> list[int]:
        """The episodes' indices, sorted by id and then by time."""
        return sorted(range(len(self.labels)), key=lambda i: get_natural_sort_key(self.labels[i].episode))


@dataclass(frozen=True)
class LoggedNext:
    """The logged next observations that the following row does not repeat."""

    rows: np.ndarray  # (J,) sorted
    values: np.ndarray  # (J, O)
    is_complete: bool  # whether all other rows have one too

    def get_values(self, rows: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """(B, O), with NaN where none is logged."""
        indices = np.minimum(np.searchsorted(self.rows, rows), len(self.rows) - 1)
        others = observations.take(rows + 1, axis=0, mode="clip") if self.is_complete else np.float32("nan")
        return np.where((self.rows[indices] == rows)[:, None], self.values[indices], others)

    def find_breaks(self, order: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """(P,) bool: whether each row's next observation differs from the following row in `order`."""
        is_listed = np.zeros(len(observations), bool)
        is_listed[self.rows] = True
        positions = np.flatnonzero(is_listed[order[:-1]] | (np.diff(order) != 1))
        logged, following = (
            self.get_values(order[positions], observations),
            observations[order[positions + 1]],
        )
        breaks = np.arange(len(order)) == len(order) - 1
        breaks[positions] = ~np.isclose(logged, following, RELATIVE_TOLERANCE, 0, equal_nan=True).all(axis=1)
        return breaks


def parse_episodes(
    table: Table,
    buffer: RowBuffer,
    options: ReadOptions,
    diagnostics: Diagnostics,
    source: Path | None = None,  # the file or directory of the table
    path_split: str = "",  # the split that the file's path implies
    is_annotated: bool = False,  # whether a task table selects ranges of rows, so that no ends are required
) -> ParsedFile:
    columns = select_columns(table, options, diagnostics)
    features = {role: getattr(columns, role) for role in FEATURE_ROLES}
    first_row = len(buffer)
    limits.check_size(first_row + table.step_count, sum(len(part.names) for part in features.values()))
    sources: dict[str, Sources] = {}
    categorical: dict[str, tuple[float, ...]] = {}
    for role, part in features.items():
        indices = buffer.align_features(role, part.names, diagnostics)
        sources[role] = [part.sources[index] for index in indices]
        for name, index in zip(buffer.names[role], indices, strict=True):
            if part.names[index] in part.categorical:
                categorical[name] = categorical.get(name, ()) + part.categorical[part.names[index]]
    cameras = CameraReader(table, columns, source, options)
    rows, logged = _load_rows(table, columns, sources, cameras, buffer, options, diagnostics)
    observations = buffer.values["observations"].get_view()[first_row:]

    has_rewards = "reward" in columns.scalars and not (
        table.allows_final_rows and np.isnan(rows.rewards).all()
    )
    is_final = np.zeros(len(observations), bool)
    if table.allows_final_rows:
        blank = np.flatnonzero(np.isnan(rows.actions[:, 0]))
        is_final[blank] = np.isnan(rows.actions[blank]).all(axis=1) & (
            np.nan_to_num(rows.rewards[blank]) == 0
        )
    has_ids = any(label.episode for label in rows.labels)
    is_one_episode = not options.episode or (is_annotated and not has_ids)
    finder = BoundaryFinder(rows, options, table.has_exact_episodes, is_one_episode)
    breaks = logged.find_breaks(finder.order, observations) if logged and logged.is_complete else None
    found = finder.find_boundaries(is_final[finder.order], breaks)

    order, lasts, lengths = found.order, np.flatnonzero(found.ends), compute_run_lengths(found.ends)
    has_final_row = found.is_final[lasts] & (lengths > 1)
    is_step = np.ones(len(observations), bool)
    is_step[order[lasts[has_final_row]]] = False
    allow_nan = "nan" in (options.missing_values or ())
    _check_finite(observations, buffer.names["observations"], rows, allow_nan)
    _check_finite(rows.actions, buffer.names["actions"], rows, allow_nan, is_step)
    if has_rewards:
        _check_finite(rows.rewards[:, None], (columns.scalars["reward"],), rows, allow_nan, is_step)

    finals = observations[order[lasts]]
    final_frames = first_row + order[lasts]
    # A final observation is logged only if the state and every camera have one.
    is_logged = ~has_final_row & ~found.is_next_invalid[lasts]
    has_next_column = logged.is_complete if logged else not observations.shape[1]
    if has_next_column and cameras.frames:
        is_logged &= cameras.has_next_frames
    elif not has_next_column:
        is_logged &= np.isin(order[lasts], logged.rows if logged else ())
    if logged and observations.shape[1]:
        values = logged.get_values(order[lasts], observations)
        is_logged &= ~np.isnan(values).all(axis=1)
        finals[is_logged] = values[is_logged]
        is_invalid = np.isinf(values) if allow_nan else ~np.isfinite(values)
        rows.report_rows(
            order[lasts[is_logged & is_invalid.any(axis=1)]], "The next observation is not finite."
        )
    if cameras.frames and len(last_rows := order[lasts[is_logged]]):
        if logged and not has_next_column:
            frames = select_frames(
                cameras.frames, len(observations) + np.searchsorted(logged.rows, last_rows)
            )
        else:
            frames = cameras.load_next_frames(last_rows)
        final_frames[is_logged] = buffer.frames.append_finals(frames, len(last_rows))
    intervals = None
    if found.intervals is not None:
        intervals = np.full(len(observations), np.nan, np.float32)
        intervals[order] = found.intervals

    labels = [rows.labels[key] for key in rows.keys[order[lasts - has_final_row]].tolist()]
    if options.split and (path_split or table.episode_splits):
        labels = [
            _assign_split(label, table.episode_splits.get(label.episode, path_split)) for label in labels
        ]
    steps = first_row + order[is_step[order]]
    bounds = None
    if all(column in table.bounds for column in columns.actions.columns):
        bounds = np.stack([table.bounds[column][:, index] for column, index in sources["actions"]], axis=1)
    return ParsedFile(
        file=diagnostics.file,
        labels=labels,
        segments=Segments(
            steps,
            lengths - has_final_row,
            finals,
            final_frames,
            has_final_row | is_logged,
            found.terminated[lasts],
            found.done_lengths[lasts],
        ),
        first_row=first_row,
        intervals=intervals,
        clocks={
            role: rows.scalars[role] for role in ("time", "step") if is_annotated and role in rows.scalars
        },
        gaps=np.zeros(found.gaps.sum()) if found.intervals is None else found.intervals[found.gaps],
        has_rewards=has_rewards,
        has_split_column="split" in columns.labels,
        categorical=categorical,
        shapes=columns.observations.shapes,
        action_bounds=bounds,
        period=table.period,
        stored_metadata=table.stored_metadata,
    )


def _assign_split(label: EpisodeLabel, split: str) -> EpisodeLabel:
    if split and label.split == "train" != split:
        raise UserError(
            f"The path puts this file in the {split} split, but its split column says train. Move the file."
        )
    return label._replace(split=label.split or split)


def _load_rows(
    table: Table,
    columns: Columns,
    sources: dict[str, Sources],
    cameras: CameraReader,
    buffer: RowBuffer,
    options: ReadOptions,
    diagnostics: Diagnostics,
) -> tuple[Rows, LoggedNext | None]:
    """Append the table's features, frames and rewards to the buffer."""
    encoder = LabelEncoder(columns.labels, table.stored_metadata is not None, diagnostics)
    parts: defaultdict[str, list[Any]] = defaultdict(list)
    first_row = len(buffer)
    next_columns = dict(zip(columns.observations.columns, columns.next_observations, strict=False))
    next_sources = [
        (next_columns[column], index) for column, index in sources["observations"] if next_columns
    ]
    reward = columns.scalars.get("reward")
    for chunk in table.read_chunks(columns):
        if not (size := len(chunk.rows)):
            continue
        limits.check_size(len(buffer) + size, sum(map(len, sources.values())))
        values = {role: _stack_columns(chunk.numbers, sources[role], size) for role in FEATURE_ROLES}
        values["reward"] = (
            _stack_columns(chunk.numbers, [(reward, 0)], size) if reward else np.full((size, 1), np.nan)
        )
        for role, name in columns.scalars.items():
            if role in FLAG_ROLES:
                parts[role].append(_convert_flags(chunk.numbers[name], name, chunk.rows, diagnostics))
            elif role != "reward":
                parts[role].append(chunk.numbers[name])
        if next_sources:
            following = _stack_columns(chunk.numbers, next_sources, size)
            differs = np.append((following[:-1] != values["observations"][1:]).any(axis=1), True)
            parts["next_rows"].append(np.flatnonzero(differs) + len(buffer) - first_row)
            parts["next_values"].append(following[differs])
        elif chunk.final_rows is not None:
            parts["next_rows"].append(chunk.final_rows + len(buffer) - first_row)
            parts["next_values"].append(
                _stack_columns(chunk.finals, sources["observations"], len(chunk.final_rows))
            )
        parts["numbers"].append(chunk.rows)
        parts["keys"].append(encoder.encode_chunk(chunk))
        for role, block in values.items():
            buffer.values[role].append_rows(block)
    if not parts:
        raise UserError("There are no steps.")

    observations, actions, rewards = (
        buffer.values[r].get_view()[first_row:] for r in (*FEATURE_ROLES, "reward")
    )
    cameras.load_cameras(diagnostics)
    buffer.frames.append_rows(select_frames(cameras.frames, slice(len(actions))), diagnostics)
    if not observations.shape[1]:
        observations = cameras.gather_thumbnails(len(actions))
    flags = {role: np.concatenate(parts.pop(role)) for role in FLAG_ROLES if role in parts}
    numbers, keys = np.concatenate(parts.pop("numbers")), np.concatenate(parts.pop("keys"))
    rows = Rows(numbers, keys, list(encoder.keys), flags, observations, actions, rewards[:, 0], diagnostics)
    for role in ("time", "step"):
        if role in parts:
            _add_clock(rows, role, columns.scalars[role], parts.pop(role), options)
    if is_default("environment", options):
        if "environment" in columns.labels:
            discard_false_environments(rows)
        elif "episode" not in columns.labels and options.episode:
            infer_environments(rows)
    if "instruction" in columns.labels:
        fill_instructions(rows, columns.labels["instruction"])
    convert_durations(rows)
    if "next_rows" not in parts:
        return rows, None
    next_rows, next_values = np.concatenate(parts["next_rows"]), np.concatenate(parts["next_values"])
    return rows, LoggedNext(next_rows, next_values, bool(next_sources))


def _add_clock(rows: Rows, role: str, column: str, chunks: list[Any], options: ReadOptions) -> None:
    """Add a time or step column to `rows.scalars`. A step column of dates or durations is a time column."""
    if not isinstance(chunks[0], np.ndarray):
        import pyarrow as pa

        texts = pa.chunked_array(chunks)
        role, values = (
            "time",
            parse_times(texts, options, rows.diagnostics, lambda i, m: rows.report_rows(i, m, column)),
        )
    elif chunks[0].dtype.kind in "Mm":
        role, values = "time", _convert_temporal(np.concatenate(chunks)).reshape(-1)
    else:
        values = np.concatenate(chunks, dtype=np.float64).reshape(-1)
        values = scale_to_seconds(values, column, options) if role == "time" else values
    _check_finite(values[:, None], (column,), rows)
    rows.scalars.setdefault(role, np.nan_to_num(values, posinf=0, neginf=0))


def _convert_temporal(values: np.ndarray) -> np.ndarray:
    """Datetimes and timedeltas as seconds. Other values are unchanged."""
    if values.dtype.kind == "M":
        values = values - np.datetime64(0, "s")
    return values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values


def _stack_columns(arrays: dict[str, np.ndarray], sources: Sources, row_count: int) -> np.ndarray:
    """(row_count, len(sources)) float32."""
    if not sources:
        return np.empty((row_count, 0), np.float32)
    blocks = {name: _convert_temporal(arrays[name]) for name in dict.fromkeys(name for name, _ in sources)}
    blocks = {name: block.reshape(len(block), -1) for name, block in blocks.items()}
    offsets = dict(
        zip(blocks, np.cumsum([0, *(block.shape[1] for block in blocks.values())]).tolist(), strict=False)
    )
    indices = [offsets[name] + index for name, index in sources]
    with np.errstate(over="ignore"):  # reported later as infinite
        first, *others = blocks.values()
        values = np.hstack([first, *others], dtype=np.float32) if others else np.asarray(first, np.float32)
    return values if indices == list(range(values.shape[1])) else values[:, indices]


def _convert_flags(values: np.ndarray, column: str, rows: np.ndarray, diagnostics: Diagnostics) -> np.ndarray:
    values = values.reshape(-1)
    for index in np.flatnonzero((values != 0) & (values != 1) & ~np.isnan(values)):
        diagnostics.add_error(
            f"A flag is true, false, 1 or 0, not {values[index]:g}.", int(rows[index]), column
        )
    return values == 1


def _check_finite(
    values: np.ndarray,
    names: tuple[str, ...],
    rows: Rows,
    allow_nan: bool = False,
    mask: np.ndarray | bool = True,
) -> None:
    """Report the non-finite values of the rows in `mask`."""
    if not values.size or (np.isfinite(values.min()) and np.isfinite(values.max())):
        return
    with np.errstate(invalid="ignore", over="ignore"):  # a sum avoids an (R, width) mask
        indices = np.flatnonzero(~np.isfinite(values.sum(axis=1)) & mask)
    for column, name in enumerate(names if len(indices) else ()):
        candidates = values[indices, column]
        if not allow_nan:
            hint = "" if values.dtype == np.float64 else " To omit such steps, --set data.missing_values=nan."
            rows.report_rows(indices[np.isnan(candidates)], f"The value is missing or NaN.{hint}", name)
        rows.report_rows(
            indices[np.isinf(candidates)], "The value is infinite, or too large for float32.", name
        )
