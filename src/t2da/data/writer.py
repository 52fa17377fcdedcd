"""Write a dataset as a task table and one Minari (HDF5) dataset."""

import hashlib
import json
import math
import shutil
import zlib
from itertools import groupby
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import minari
import numpy as np
from joblib import Parallel, delayed
from minari.dataset.minari_storage import MinariStorage

from t2da.data.dataset import Dataset
from t2da.data.episodes import Episode
from t2da.data.formats.written_dataset import (
    EPISODES_NAME,
    FORMAT_VERSION,
    FRAMES_NAME,
    INDEX_NAME,
    METADATA_KEY,
)
from t2da.data.frames import Frames
from t2da.data.task_table import TABLE_NAME, WRITTEN_DIRECTORY, format_table
from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.files import write_atomically, write_bytes

FRAME_CHUNK_BYTES = 2**20


def write_dataset(dataset: Dataset, directory: Path | str, overwrite: bool = False) -> None:
    """Replaces a dataset that was written to `directory` before, once the new one is complete.

    Any other tasks.csv there, or an edited one, is replaced only with `overwrite`. Other files are kept.
    """
    directory = Path(directory).expanduser().absolute()  # Minari needs an absolute path
    metadata = _build_metadata(dataset)
    # The name depends on the content, so that replacing tasks.csv switches datasets atomically.
    identity = json.dumps([dataset.compute_digest(), metadata])
    name = f"episodes-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    with_episodes = set(dataset.episodes.tasks.tolist())
    table = format_table(
        dataset.tasks, [name * (index in with_episodes) for index in range(len(dataset.tasks))]
    )
    table_path = directory / TABLE_NAME
    old_table = table_path.read_bytes() if table_path.exists() else table
    old_names = [old for old in _find_written_names(old_table) if _is_source_of(directory / old, old_table)]
    if old_table != table and not old_names and not overwrite:
        raise UserError(
            f"{table_path} exists, and is not an unchanged table of write_dataset. Use another directory, or "
            "pass overwrite=True to replace it."
        )
    with write_atomically(directory / name) as partial:
        partial.mkdir()
        storage = MinariStorage.new(partial / "data", *_build_spaces(dataset), data_format="hdf5")
        _write_episodes(dataset, partial / "data" / EPISODES_NAME)
        if dataset.signals.images:
            _write_frames(dataset, partial / "data" / FRAMES_NAME)
        storage.update_metadata(
            {
                "dataset_id": f"t2da/{name}-v0",
                "minari_version": minari.__version__,
                "total_episodes": len(dataset.episodes),
                "total_steps": len(dataset.episodes.actions),
                "dataset_size": storage.get_size(),
                METADATA_KEY: metadata | {"table_hash": hashlib.sha256(table).hexdigest()},
            }
        )
        shutil.rmtree(directory / name, ignore_errors=True)  # the same content, which may be corrupt
    write_bytes(table_path, table)
    # Another table, such as a renamed copy, may still list the old episodes.
    listed = {name for path in directory.glob("*.csv") for name in _find_written_names(path.read_bytes())}
    for old_name in set(old_names) - listed:
        shutil.rmtree(directory / old_name)


def _find_written_names(table: bytes) -> set[str]:
    return set(WRITTEN_DIRECTORY.findall(table.decode("latin1")))


def _is_source_of(episodes_directory: Path, table: bytes) -> bool:
    """Whether `table` is exactly the one that was written with these episodes."""
    path = episodes_directory / "data" / "metadata.json"
    return path.is_file() and hashlib.sha256(table).hexdigest().encode() in path.read_bytes()


def _write_episodes(dataset: Dataset, path: Path) -> None:
    """In Minari's layout, but without its resizable arrays, which make short episodes slow and large."""
    index_rows = []
    with h5py.File(path, "w", libver="v108") as file:
        for index, episode in enumerate(dataset.episodes):
            group = h5py.h5g.create(file.id, f"episode_{index}".encode())
            h5py.h5g.create(group, b"infos")  # Minari cannot print an episode that has none
            index_rows.append([len(episode.actions)])
            for name, values in _get_episode_arrays(episode).items():
                array = h5py.h5d.create(group, name.encode(), *_create_layout(values))
                array.write(h5py.h5s.ALL, h5py.h5s.ALL, values)
                index_rows[-1].append(array.get_offset() or 0)  # an empty state has no offset
            labels = {
                "id": index,
                "total_steps": len(episode.actions),
                **_get_task_labels(dataset.tasks[episode.task]),
            }
            for name, label in labels.items():
                values = np.array(label, h5py.string_dtype() if isinstance(label, str) else np.int64)
                h5py.h5a.create(group, name.encode(), *_create_layout(values)).write(values)
    np.savez(path.with_name(INDEX_NAME), episodes=index_rows, file_size=path.stat().st_size)


def _write_frames(dataset: Dataset, path: Path) -> None:
    """Compressed without loss, unlike Minari's JPEG images, so that the digest is preserved."""
    with h5py.File(path, "w", libver="v108") as file:
        for index, (key, _) in enumerate(dataset.signals.images):
            frames = dataset.episodes.frames[key]
            shape = (*frames.size, 3)
            length = min(math.ceil(FRAME_CHUNK_BYTES / math.prod(shape)), len(frames))
            array = file.create_dataset(
                str(index), (len(frames), *shape), np.uint8, chunks=(length, *shape), compression=1
            )
            starts = range(0, len(frames), length)
            chunks = Parallel(-1, backend="threading", return_as="generator")(
                delayed(_compress_chunk)(frames, start, length) for start in starts
            )
            for start, chunk in zip(starts, chunks, strict=True):
                array.id.write_direct_chunk((start, 0, 0, 0), chunk)


def _compress_chunk(frames: Frames, start: int, length: int) -> bytes:
    """As HDF5's gzip filter would, but without the GIL. The last chunk is padded to the full size."""
    pixels = frames.gather_frames(slice(start, start + length))
    return zlib.compress(pixels.tobytes().ljust(length * pixels[0].nbytes, b"\0"), 1)


def _create_layout(values: np.ndarray) -> tuple[h5py.h5t.TypeID, h5py.h5s.SpaceID]:
    return h5py.h5t.py_create(values.dtype, logical=True), h5py.h5s.create_simple(values.shape)


def _get_episode_arrays(episode: Episode) -> dict[str, np.ndarray]:
    steps = len(episode.actions)
    last = np.arange(steps) == steps - 1
    rewards = np.zeros(steps) if episode.rewards is None else episode.rewards
    values = {"observations": episode.observations, "actions": episode.actions, "rewards": rewards}
    flags = {"terminations": last & episode.terminated, "truncations": last & (not episode.terminated)}
    return {name: np.ascontiguousarray(array, np.float32) for name, array in values.items()} | flags


def _get_task_labels(task: Task) -> dict[str, str]:
    return {"task": task.name, "split": task.split, "instruction": task.instruction}


def _build_metadata(dataset: Dataset) -> dict[str, Any]:
    """What Minari has no field for."""
    checksum = 0
    for episode in dataset.episodes:
        for array in _get_episode_arrays(episode).values():
            checksum = zlib.crc32(array.data, checksum)
    runs = groupby(dataset.episodes.tasks)
    observed = dataset.episodes.final_observed
    return {
        "format": FORMAT_VERSION if dataset.signals.images else 1,
        **dataset.signals.to_dict(),
        "origin": dataset.origin,
        "gaps": dataset.gaps,
        "longest_gap": dataset.longest_gap,
        "has_rewards": dataset.episodes.rewards is not None,
        "unobserved_finals": [] if observed is None else np.flatnonzero(~observed).tolist(),
        "labels": [(_get_task_labels(dataset.tasks[task]), len(list(run))) for task, run in runs],
        "checksum": checksum,
    }


def _build_spaces(dataset: Dataset) -> tuple[gym.Space, gym.Space]:
    metadata = dataset.signals
    unbounded = (np.inf,) * len(metadata.actions)
    low = np.array(metadata.action_low or np.negative(unbounded), np.float32)
    high = np.array(metadata.action_high or unbounded, np.float32)
    return gym.spaces.Box(-np.inf, np.inf, (len(metadata.observations),)), gym.spaces.Box(low, high)
