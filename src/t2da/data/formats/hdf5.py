"""HDF5 files: D4RL's flat arrays, robomimic's group per episode, and d3rlpy's numbered arrays."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from t2da.data.columns import find_column, is_image
from t2da.data.diagnostics import Diagnostics
from t2da.data.formats.arrays import build_array_table, build_episode_table, flatten_arrays, sort_entries
from t2da.data.options import ReadOptions
from t2da.data.strings import SPLIT_NAMES, get_natural_sort_key
from t2da.data.table import Arrays, Table, convert_to_text

# The attributes in which RoboCasa and LIBERO keep an instruction, and its key in their JSON.
JSON_INSTRUCTIONS = {"ep_meta": "lang", "problem_info": "language_instruction"}


class ClosedDataset:
    """A dataset that is opened for each read. An open one retains megabytes of cached chunks."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.file, self.name, self.shape, self.dtype = (
            dataset.file,
            dataset.name,
            dataset.shape,
            dataset.dtype,
        )

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.file[self.name][index]


def read_tables(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Iterator[Table]:
    with h5py.File(path, "r") as file:
        parent = file["data"] if isinstance(file.get("data"), h5py.Group) else file
        names = [
            name
            for name in sorted(parent, key=get_natural_sort_key)
            if isinstance(parent[name], h5py.Group) and find_column("actions", parent[name], options)
        ]
        if "num_episodes" in file and "columns" in file:
            yield replace(build_episode_table(_read_d3rlpy_episodes(file), options), has_exact_episodes=True)
        elif names and not find_column("actions", parent, options):
            episodes = (_close_images(_read_group(parent[name], options)) for name in names)
            table = build_episode_table(episodes, options)
            splits = _read_mask_splits(file) | {
                name: SPLIT_NAMES[name] for name in names if name in SPLIT_NAMES
            }
            yield replace(
                table,
                # Groups named after splits hold flat arrays of many episodes.
                has_exact_episodes=SPLIT_NAMES.keys().isdisjoint(names),
                default_patterns={"actions": ("actions",)} if "actions" in table.shapes else {},
                episode_splits={
                    str(index): splits[name] for index, name in enumerate(names) if name in splits
                },
            )
        else:
            yield build_array_table(
                _read_group(parent if find_column("actions", parent, options) else file, options), options
            )


def _read_group(group: h5py.Group, options: ReadOptions) -> Arrays:
    """A group's arrays, and the labels in its attributes or its parent's."""
    attributes = {**group.file.attrs, **group.parent.attrs, **group.attrs}
    for name, key in JSON_INSTRUCTIONS.items():
        if name in attributes and (text := json.loads(attributes[name]).get(key)):
            attributes.setdefault("instruction", "".join(text).strip('"'))
    keys = [find_column(role, attributes, options) for role in ("instruction", "task", "split")]
    return {key: np.array(attributes[key]) for key in keys if key} | flatten_arrays(group)


def _close_images(arrays: Arrays) -> Arrays:
    """An episode's images are retained until all episodes have been read."""
    return {
        name: ClosedDataset(a) if is_image((a.shape or ())[1:], True) else a for name, a in arrays.items()
    }


def _read_mask_splits(file: h5py.File) -> dict[str, str]:
    """The held-out split of each group that robomimic's filter keys list."""
    masks = {name: SPLIT_NAMES.get(name, "train") for name in file.get("mask", ())}
    return {
        convert_to_text(group): split
        for name, split in masks.items()
        if split != "train"
        for group in file["mask"][name][...]
    }


def _read_d3rlpy_episodes(file: h5py.File) -> Iterator[Arrays]:
    """`observations_3` is episode 3's array, and `observations_3_1` the second part of a tuple."""
    episodes: defaultdict[int, Arrays] = defaultdict(dict)
    for name in file:
        if match := re.fullmatch(r"(\D+)_(\d+)(?:_(\d+))?", name):
            episodes[int(match[2])][f"{match[1]}/part{int(match[3]):02}" if match[3] else match[1]] = name
    for index in sorted(episodes):
        yield _close_images(sort_entries({key: file[name] for key, name in episodes[index].items()}))
