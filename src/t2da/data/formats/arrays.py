"""Named arrays as a table: flat with one row per step, stacked, or a sequence of episodes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from t2da.data.columns import (
    FLAG_ROLES,
    find_column,
    has_camera_name,
    is_image,
    is_image_column,
    is_known_column,
)
from t2da.data.diagnostics import NotALogError
from t2da.data.formats.image_arrays import ImageView, load_view_frames
from t2da.data.formats.time_axis import infer_time_axis
from t2da.data.frame_loader import FrameLoader
from t2da.data.frames import Frames
from t2da.data.options import ReadOptions
from t2da.data.runs import compute_run_indices, compute_run_lengths, compute_run_positions, mark_run_ends
from t2da.data.table import CHUNK_VALUE_COUNT, Arrays, Columns, RowChunk, Table, TextColumn, convert_to_text
from t2da.errors import UserError

NUMERIC_KINDS = "biuf"


def flatten_arrays(content: Mapping, prefix: str = "") -> Arrays:
    """Nested mappings as "observations/key", with their entries in sorted order."""
    arrays: Arrays = {}
    for key in sorted(content, key=str) if prefix else content:
        value, name = content[key], f"{prefix}{key}"
        if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):  # one dict per step
            if any(not isinstance(step, Mapping) or step.keys() != value[0].keys() for step in value):
                raise UserError(f"The steps of {name!r} do not all have the same keys.")
            value = {entry: [step[entry] for step in value] for entry in value[0]}
        if isinstance(getattr(value, "dtype", None), np.dtype) and not isinstance(value, np.generic):
            arrays[name] = value
        elif isinstance(value, Mapping):
            arrays |= flatten_arrays(value, f"{name}/")
        elif value is not None:
            arrays[name] = _convert_to_array(name, value)
    return arrays


def sort_entries(arrays: Arrays) -> Arrays:
    """Arrays named "observations/key", in the order that `flatten_arrays` gives."""
    content: dict[str, Any] = {}
    for name, array in arrays.items():
        *parents, key = name.split("/")
        level = content
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                raise UserError(f"{parent!r} is both an array and a Dict.")
        level[key] = array
    return flatten_arrays(content)


def build_array_table(arrays: Arrays, options: ReadOptions) -> Table:
    """Arrays of (N, ...) steps, (E, T, ...) episodes or (T, E, ...) parallel environments."""
    names = [_find_array(role, arrays, options) for role in ("actions", "observations")]
    is_stacked = _is_stacked(arrays, arrays[names[0]].shape, arrays[names[1]].shape, options)
    arrays = arrays | {
        name: ImageView.from_array(array, 1 + is_stacked)
        for name, array in arrays.items()
        if is_image_column(name, array.shape[1 + is_stacked :], array.dtype == np.uint8, options)
    }
    actions, observations = (arrays[name] for name in names)
    if is_stacked:
        if infer_time_axis(arrays, actions.shape[:2], observations, options) == 0:
            step_count, count = actions.shape[:2]
            arrays = {
                name: (array if isinstance(array, ImageView) else np.asarray(array[...])).swapaxes(0, 1)
                if array.shape[:2] in ((step_count, count), (step_count + 1, count))
                else array
                for name, array in arrays.items()
            }
        else:
            count, step_count = actions.shape[:2]
        episodes = (
            {n: _select_sequence(a, i) if a.shape[:1] == (count,) else a for n, a in arrays.items()}
            for i in range(count)
        )
        return build_episode_table(episodes, options, count * step_count)
    step_count = actions.shape[0]
    if observations.shape[0] > step_count:
        slices = _slice_episodes(arrays, step_count, observations.shape[0], options)
        return build_episode_table(slices, options, step_count)
    shapes = {name: array.shape[1:] for name, array in arrays.items()}

    def read_chunks(columns: Columns) -> Iterator[RowChunk]:
        for name in (*columns.numeric, *columns.labels.values(), *columns.image_columns):
            _check_array(name, arrays[name], step_count, columns)
        size = max(CHUNK_VALUE_COUNT // sum(math.prod(shapes[name]) for name in columns.numeric), 1)
        for start in range(0, step_count, size):
            rows = np.arange(start, min(start + size, step_count))
            numbers = {name: _convert_text(arrays[name][start : start + size]) for name in columns.numeric}
            labels = {
                name: [arrays[name][start : start + size] if _has_rows(arrays[name]) else arrays[name][...]]
                for name in columns.labels.values()
            }
            yield RowChunk(
                rows, numbers, {n: _encode_texts(parts, [len(rows)]) for n, parts in labels.items()}
            )

    def load_frames(name: str, rows: np.ndarray | None, loader: FrameLoader) -> Frames:
        return load_view_frames(name, [arrays[name]], rows, loader, options.actions)

    return Table(
        shapes, read_chunks, step_count, _find_text_columns(arrays), load_frames, _find_uint8_columns(arrays)
    )


def build_episode_table(episodes: Iterable[Arrays], options: ReadOptions, step_count: int = 0) -> Table:
    """Episodes with T actions, and T or T + 1 observations each."""
    remaining = iter(episodes)
    if (first := next(remaining, None)) is None:
        raise UserError("There are no episodes.")
    shapes = {name: array.shape[1:] for name, array in first.items()} | {"episode": ()}
    views: defaultdict[str, list[ImageView]] = defaultdict(list)
    final_views: defaultdict[str, list[ImageView]] = defaultdict(list)

    def read_chunks(columns: Columns) -> Iterator[RowChunk]:
        names = list(dict.fromkeys([*columns.numeric, *columns.labels.values()]))
        image_columns = columns.image_columns
        checked_names = names + image_columns
        flags = {columns.scalars[role] for role in FLAG_ROLES if role in columns.scalars}
        observed = columns.observations.columns
        width = sum(math.prod(shapes[name]) for name in columns.numeric)
        parts: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        finals: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        lengths: list[int] = []
        final_rows: list[int] = []
        row_count = 0
        for index, arrays in enumerate(chain([first], remaining)):
            try:
                _check_episode(
                    arrays := arrays | {"episode": np.array(index)}, checked_names, shapes, options
                )
                images = {name: ImageView.from_array(arrays[name]) for name in image_columns}
                arrays = {name: np.asarray(arrays[name][...]) for name in names}
                if not (length := len(np.atleast_1d(arrays[columns.actions.columns[0]]))):
                    raise UserError("It has no steps.")
                has_final = not observed or arrays[observed[0]].shape[:1] == (length + 1,)
                keeps_final = has_final and all(
                    len(images[name].indices) == length + 1 for name in columns.cameras.values()
                )
                for name, view in images.items():
                    if len(view.indices) not in (length, length + 1):
                        raise UserError(f"{name!r} has {len(view.indices)} frames for {length} actions.")
                    views[name].append(view[:length])
                    final_views[name] += [view[length:]] * keeps_final
                for name, array in arrays.items():
                    if name in flags and not array.shape:  # one flag for the whole episode
                        array = (np.arange(length) == length - 1) & bool(array)
                    elif has_final and array.shape[:1] == (length + 1,) and name not in flags:
                        if name in observed and keeps_final:
                            finals[name].append(array[-1])
                        if name in observed or name not in columns.numeric or name in columns.clocks:
                            array = array[:-1]
                    elif has_final and name in observed:
                        raise UserError(f"{name!r} has {len(array)} rows, and {observed[0]!r} {length + 1}.")
                    if array.shape[:1] != (length,) or array.dtype.kind not in NUMERIC_KINDS:
                        _check_array(name, array, length, columns)
                    parts[name].append(array)
            except UserError as error:
                raise UserError(f"Episode {index}: {error}") from error
            lengths.append(length)
            row_count += length
            final_rows += [row_count - 1] * keeps_final
            if row_count * width >= CHUNK_VALUE_COUNT:
                yield _concatenate_episodes(parts, finals, lengths, final_rows, columns)
                parts, finals, lengths, final_rows, row_count = (
                    defaultdict(list),
                    defaultdict(list),
                    [],
                    [],
                    0,
                )
        if lengths:
            yield _concatenate_episodes(parts, finals, lengths, final_rows, columns)

    def load_frames(name: str, rows: np.ndarray | None, loader: FrameLoader) -> Frames:
        # `options.actions` determines which groups of an HDF5 file are episodes.
        return load_view_frames(name, views[name] + final_views[name], rows, loader, options.actions)

    return Table(
        shapes,
        read_chunks,
        step_count,
        _find_text_columns(first),
        load_frames,
        _find_uint8_columns(first),
        fixed_patterns={"episode": ("episode",)},
    )


def _select_sequence(array: Any, index: int) -> Any:
    """`array[index]`, for an array that may only support slices."""
    return array[index] if isinstance(array, ImageView) else array[index : index + 1].reshape(array.shape[1:])


def _check_episode(arrays: Arrays, names: list[str], shapes: Mapping, options: ReadOptions) -> None:
    """The named arrays must agree with episode 0's `shapes`."""
    for name in arrays.keys() - shapes.keys():
        if is_known_column(name, options):
            raise UserError(f"It has {name!r}, which episode 0 lacks. Give it for all episodes or none.")
    for name in names:
        if name not in arrays or arrays[name].shape[1:] != shapes[name]:
            raise UserError(
                f"{name!r} is missing, or ragged: episode 0 has the shape {shapes[name]} per step."
            )


def _concatenate_episodes(
    parts: Mapping[str, list],
    finals: Mapping[str, list],
    lengths: list[int],
    final_rows: list[int],
    columns: Columns,
) -> RowChunk:
    sizes = np.array(lengths)
    return RowChunk(
        rows=np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes),
        numbers={name: _convert_text(np.concatenate(parts[name])) for name in columns.numeric},
        texts={name: _encode_texts(parts[name], lengths) for name in columns.labels.values()},
        final_rows=np.array(final_rows) if final_rows else None,
        finals={name: np.array(values) for name, values in finals.items()},
    )


def _convert_to_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        sizes = [len(row) if hasattr(row, "__len__") else 1 for row in value]
        location = next((f", first in row {i}" for i, size in enumerate(sizes) if size != sizes[0]), "")
        raise UserError(f"{name!r} is ragged: its rows differ in size{location}.") from error


def _find_array(role: str, arrays: Arrays, options: ReadOptions) -> str:
    """The name of the observation or action array that determines the number of rows."""
    names = [name for name, array in arrays.items() if array.shape and array.dtype.kind not in "SU"]
    images = [
        name for name in names if len(arrays[name].shape) > 3 and is_image(arrays[name].shape[-3:], True)
    ]
    vectors = [name for name in names if name not in images]
    # An option may name a Dict key or a single feature, which `select_columns` resolves.
    for candidates in (vectors, names, [name for name, array in arrays.items() if array.shape]):
        if name := find_column(role, candidates, options) or find_column(role, candidates, ReadOptions()):
            return name
    cameras = (name for name in names if len(arrays[name].shape) > 2 and has_camera_name(name))
    if role == "observations" and (name := next(cameras, None)):
        return name
    raise NotALogError(
        f"There is no array of {role} among {', '.join(arrays)}. Name it with --set data.{role}=NAME."
    )


def _find_text_columns(arrays: Arrays) -> list[str]:
    def is_text(array: Any) -> bool:
        if array.dtype.kind == "O" and (array.dtype.metadata or isinstance(array, np.ndarray)):
            return isinstance(next(iter(np.ravel(array[:1] if array.shape else array[...])), 0), str | bytes)
        return array.dtype.kind in "SUT"

    return [name for name, array in arrays.items() if is_text(array)]


def _find_uint8_columns(arrays: Arrays) -> list[str]:
    return [name for name, array in arrays.items() if array.dtype == np.uint8]


def _is_stacked(
    arrays: Arrays, actions: tuple[int, ...], observations: tuple[int, ...], options: ReadOptions
) -> bool:
    """Whether arrays with these action and observation shapes have two leading axes."""
    names = (find_column(role, arrays, options) for role in ("reward", *FLAG_ROLES))
    scalars = next((arrays[name].shape for name in names if name and arrays[name].shape), None)
    reward = find_column("reward", arrays, options)
    if len(actions) == 3 and len(observations) > 2:
        return not (reward and arrays[reward].shape[1:] in ((), (1,)))
    has_two_axes = len(actions) > 1 and len(observations) > 1 and actions[1] > 1
    return has_two_axes and (scalars or ())[:2] == actions[:2] and 0 <= observations[1] - actions[1] <= 1


def _slice_episodes(
    arrays: Arrays, step_count: int, observation_count: int, options: ReadOptions
) -> Iterator[Arrays]:
    """The episodes of flat arrays in which each episode has one more observation than actions."""
    ends = np.arange(step_count) == step_count - 1
    for role in ("terminated", "truncated", "done", "episode"):
        if (name := find_column(role, arrays, options)) and arrays[name].shape in (
            (step_count,),
            (step_count, 1),
        ):
            values = np.asarray(arrays[name][...]).reshape(-1)
            ends |= mark_run_ends(values) if role == "episode" else values == 1
    if options.episode_length:
        ends |= (compute_run_positions(ends) + 1) % options.episode_length == 0
    id_column = find_column("episode", arrays, options)
    # Without ids, one additional observation is the last one of a stream of episodes.
    is_stream = observation_count == step_count + 1 and not id_column
    lengths = np.array([step_count]) if is_stream else compute_run_lengths(ends)
    if observation_count != step_count + len(lengths):
        raise UserError(
            f"There are {observation_count} observations for {step_count} actions in {len(lengths)} "
            "episodes. Give one per action, or one more per episode. For unflagged ends, set "
            "data.episode_length."
        )
    for index, (stop, length) in enumerate(zip(np.cumsum(lengths), lengths, strict=True)):
        slices = {
            (step_count,): slice(stop - length, stop),
            (observation_count,): slice(stop - length + index, stop + index + 1),
        }
        yield {
            n: a[slices[a.shape[:1]]] if a.shape[:1] in slices else a
            for n, a in arrays.items()
            if n != id_column
        }


def _check_array(name: str, array: Any, step_count: int, columns: Columns) -> None:
    is_numeric = name not in columns.labels.values() or name in columns.numeric
    if is_numeric and array.dtype.kind not in NUMERIC_KINDS + "Mm" + "SUT" * (name in columns.clocks):
        cause = "ragged rows or missing values" if array.dtype.kind == "O" else f"{array.dtype} values"
        raise UserError(f"{name!r} holds {cause}. It must hold numbers: code categories as integers.")
    if array.shape[:1] != (step_count,) and (is_numeric or _has_rows(array)):
        raise UserError(f"{name!r} has the shape {array.shape}, but there are {step_count} actions.")


def _has_rows(label: Any) -> bool:
    """Whether a label has a value for each row, as opposed to one for all."""
    return math.prod(label.shape) != 1


def _convert_text(values: np.ndarray) -> Any:
    """Times that are strings become an Arrow array."""
    if values.dtype.kind not in "SUT":
        return values
    import pyarrow as pa

    return pa.array(values.reshape(-1).astype(str).tolist())


def _encode_texts(labels: list[Any], lengths: list[int]) -> TextColumn:
    """The labels of consecutive groups of rows. Each has one value, or one for each of its rows."""
    if all(np.size(label) == 1 for label in labels):
        return TextColumn(
            np.repeat(np.arange(len(labels)), lengths), [convert_to_text(np.asarray(v)) for v in labels]
        )
    values = np.concatenate([np.broadcast_to(np.ravel(v), n) for v, n in zip(labels, lengths, strict=True)])
    ends = mark_run_ends(values)
    return TextColumn(compute_run_indices(ends), [convert_to_text(value) for value in values[ends]])
