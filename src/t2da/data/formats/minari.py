"""A Minari dataset, read from its files, because Minari builds the environment that the metadata names."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from t2da.data import limits
from t2da.data.columns import FEATURE_ROLES, find_column, is_image
from t2da.data.diagnostics import Diagnostics
from t2da.data.formats.arrays import build_episode_table, flatten_arrays, sort_entries
from t2da.data.formats.hdf5 import ClosedDataset
from t2da.data.formats.minari_images import LazyImages, decode_frame
from t2da.data.formats.written_dataset import (
    EPISODES_NAME,
    FIELD_TYPES,
    LABELS,
    METADATA_KEY,
    build_written_table,
)
from t2da.data.options import ReadOptions
from t2da.data.table import Arrays, Table, convert_to_text
from t2da.errors import UserError
from t2da.files import read_json

# Minari names its arrays, so options that name the columns of other files do not apply.
FIXED_PATTERNS: dict[str, tuple[str, ...]] = {
    "terminated": ("terminations",),
    "truncated": ("truncations",),
    "reward": ("rewards",),
    **{role: (role,) for role in ("episode", "task", "split")},
    **dict.fromkeys(("time", "step", "environment"), ()),
}
MAX_SMALL_ARRAY_SIZE = 4096
MAX_DECLARED_CATEGORIES = 2**16  # of a larger space, only the logged values are listed

# Each episode's arrays and metadata. Images are read later, so the readers leave files open in an ExitStack.
StoredEpisodes = Iterator[tuple[Arrays, Mapping[str, Any]]]


def read_tables(directory: Path, options: ReadOptions, diagnostics: Diagnostics) -> Iterator[Table]:
    metadata = read_json(directory / "metadata.json")
    if not isinstance(metadata, dict) or not isinstance(metadata.get("total_episodes"), int):
        raise UserError("Its metadata.json is not a Minari dataset's: it has no total_episodes.")
    patterns = FIXED_PATTERNS | {"instruction": ("instruction", *options.instruction)}
    with ExitStack() as stack:
        build_table = build_written_table if metadata.get(METADATA_KEY) else _build_table
        table = build_table(directory, metadata, options, stack)
        yield replace(table, has_exact_episodes=True, fixed_patterns=patterns)


def _build_table(directory: Path, metadata: dict, options: ReadOptions, stack: ExitStack) -> Table:
    spaces: dict[str, dict] = {}
    for role in FEATURE_ROLES:
        spaces |= _flatten_space(role, json.loads(metadata.get(f"{role[:-1]}_space", "{}")))
    read_episodes = (
        _read_hdf5_episodes if metadata.get("data_format", "hdf5") == "hdf5" else _read_arrow_episodes
    )
    episodes = _attach_labels(read_episodes(directory, metadata, spaces, stack), metadata, options)
    if not options.reward:
        episodes = ({name: a for name, a in episode.items() if name != "rewards"} for episode in episodes)
    return _apply_spaces(build_episode_table(episodes, options, metadata.get("total_steps", 0)), spaces)


def _attach_labels(episodes: StoredEpisodes, metadata: dict, options: ReadOptions) -> Iterator[Arrays]:
    """Each episode's arrays, with the labels in its metadata or else in the dataset's."""
    shared = {role: metadata[key] for role in LABELS if (key := find_column(role, metadata, options))}
    keys: dict[tuple[str, ...], dict[str, str]] = {}  # cached for each set of attribute names
    for index, (arrays, attributes) in enumerate(episodes):
        if (names := tuple(attributes)) not in keys:
            keys[names] = {role: key for role in LABELS if (key := find_column(role, names, options))}
        labels = shared | {role: attributes[key] for role, key in keys[names].items()}
        if invalid := [role for role, value in labels.items() if np.size(value) != 1]:
            raise UserError(f"The {invalid[0]} in the metadata of episode {index} must be one string.")
        yield arrays | {role: np.array(convert_to_text(np.ravel(value)[0])) for role, value in labels.items()}


def _read_hdf5_episodes(
    directory: Path, metadata: dict, spaces: dict[str, dict], stack: ExitStack
) -> StoredEpisodes:
    # For short episodes, h5py's low-level API is several times as fast as its high-level one.
    def read_node(group: h5py.h5g.GroupID, key: bytes, name: str) -> Any:
        is_numeric = name in numeric_arrays
        node = h5py.h5d.open(group, key) if is_numeric else h5py.h5o.open(group, key)
        if isinstance(node, h5py.h5g.GroupID):
            children = {_normalize_key(child.decode()): child for child in node}
            return {entry: read_node(node, child, f"{name}/{entry}") for entry, child in children.items()}
        if name in images:
            return _open_hdf5_images(ClosedDataset(h5py.Dataset(node)), name, tuple(spaces[name]["shape"]))
        limits.check_count(math.prod(shape := node.shape), limits.MAX_VALUES, "values")
        # Looking up the stored type takes longer than converting a small array.
        is_converted = is_numeric and math.prod(shape) <= MAX_SMALL_ARRAY_SIZE
        values = np.empty(shape, np.float64 if is_converted else node.dtype)
        node.read(h5py.h5s.ALL, h5py.h5s.ALL, values, h5py.h5t.NATIVE_DOUBLE if is_converted else None)
        return values

    images = {name for name, space in spaces.items() if _is_image_space(space)}
    numeric_arrays = {*FIELD_TYPES} - {*FEATURE_ROLES}
    numeric_arrays |= {name for name, space in spaces.items() if space.get("dtype", "").startswith("float")}
    file_id = stack.enter_context(h5py.File(directory / EPISODES_NAME, "r")).id
    for index in range(metadata["total_episodes"]):
        group = h5py.h5g.open(file_id, f"episode_{index}".encode())
        content = {name: read_node(group, name.encode(), name) for name in FIELD_TYPES}
        yield flatten_arrays(content), h5py.Group(group).attrs


def _open_hdf5_images(dataset: ClosedDataset, name: str, shape: tuple[int, ...]) -> Any:
    """Minari stores the bytes of a JPEG file in each row, unless it stores the pixels."""

    def read_rows(rows: range) -> Iterator[np.ndarray]:
        for row, content in zip(rows, dataset[rows.start : rows.stop], strict=True):
            yield decode_frame(content.tobytes(), name, row, shape)

    is_encoded = len(dataset.shape) <= 2
    return LazyImages((dataset.shape[0], *shape), np.dtype(np.uint8), read_rows) if is_encoded else dataset


def _read_arrow_episodes(
    directory: Path, metadata: dict, spaces: dict[str, dict], stack: ExitStack
) -> StoredEpisodes:
    import pyarrow.dataset

    from t2da.data.formats.arrow import convert_to_numbers, flatten_columns, is_text, read_image

    def read_columns(files: pyarrow.dataset.Dataset) -> dict[str, pyarrow.Array]:
        return flatten_columns(files.to_table(columns=list(FIELD_TYPES), use_threads=False))

    def read_rows(files: Any, name: str, shape: tuple[int, ...], rows: range) -> Iterator[np.ndarray]:
        column = read_columns(files)[name]
        for row in rows:
            if pyarrow.types.is_binary(column.type):
                yield decode_frame(column[row].as_py(), name, row, shape)
            else:
                yield read_image(column.slice(row, 1), name, shape, row)

    if (data_format := metadata["data_format"]) not in ("arrow", "parquet"):
        raise UserError(f"Minari's data_format {data_format!r} is not supported.")
    for index in range(metadata["total_episodes"]):
        path = directory / str(index)
        files = pyarrow.dataset.dataset(path, format=data_format, ignore_prefixes=["_", ".", "metadata.json"])
        arrays = {}
        values: Any
        for stored_name, column in read_columns(files).items():
            name, *keys = stored_name.split("/")
            for key in keys:  # a Tuple's parts are named by their indices
                is_part = key.isdigit() and not any(f"{n}/".startswith(f"{name}/{key}/") for n in spaces)
                name += f"/{_normalize_key(f'_index_{key}') if is_part else key}"
            space = spaces.get(name, {})
            if is_text(column.type):
                values = np.array(column.fill_null("").to_pylist())
            elif _is_image_space(space):
                shape = tuple(space["shape"])
                read_frames = partial(read_rows, files, stored_name, shape)
                values = LazyImages((len(column), *shape), np.dtype(space["dtype"]), read_frames)
            else:
                shape = np.shape(space["nvec"]) if "nvec" in space else np.shape(column[0].as_py())
                values = convert_to_numbers(column, name, tuple(space.get("shape", shape)))
            # All fields except the observations are padded to T + 1 rows.
            arrays[name] = values if name.startswith("observations") else values[:-1]
        yield sort_entries(arrays), read_json(path / "metadata.json")


def _normalize_key(key: str) -> str:
    """A Tuple's parts get names that sort in their order."""
    return f"part{int(key[7:]):02}" if key.startswith("_index_") else key


def _flatten_space(name: str, space: dict) -> dict[str, dict]:
    """The leaves of a serialized space, by column name."""
    if (parts := space.get("subspaces")) is None:
        return {name: space} if space else {}
    items = (
        parts.items() if isinstance(parts, dict) else ((f"part{i:02}", part) for i, part in enumerate(parts))
    )
    return {n: leaf for key, part in items for n, leaf in _flatten_space(f"{name}/{key}", part).items()}


def _is_image_space(space: dict) -> bool:
    return space.get("type") == "Box" and is_image(tuple(space["shape"]))


def _apply_spaces(table: Table, spaces: dict[str, dict]) -> Table:
    """Add the bounds and categories that the spaces declare."""
    bounds, categories = {}, {}
    for name, space in spaces.items():
        if space["type"] == "Box":
            bounds[name] = np.array([np.ravel(space["low"]), np.ravel(space["high"])], float)
        elif space["type"] == "MultiBinary":
            bounds[name] = np.repeat([[0.0], [1.0]], np.prod(space["n"]), axis=1)
        elif space["type"] in ("Discrete", "MultiDiscrete"):
            counts = np.ravel(space.get("nvec", space.get("n")))
            starts = np.broadcast_to(np.ravel(space.get("start", 0)), counts.shape)
            bounds[name] = np.array([starts, starts + counts - 1], float)
            categories[name] = [
                tuple(map(float, range(start, start + (count if count <= MAX_DECLARED_CATEGORIES else 1))))
                for start, count in zip(starts, counts, strict=True)
            ]
        elif name.startswith("actions"):
            raise UserError(
                f"The action space is {space['type']}, which is not supported. Code it as integers."
            )
        size = math.prod(table.shapes.get(name) or ())
        if name in bounds and name in table.shapes and bounds[name].shape[1] != size:
            raise UserError(f"The space of {name!r} has {bounds[name].shape[1]} values, and the data {size}.")
    return replace(table, bounds=bounds, categories=categories)
