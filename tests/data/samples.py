"""One set of episodes, and a way to save it in each format with that format's own library."""

import csv
import json
import pickle
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from t2da.data import ReadOptions, read_dataset
from t2da.data.diagnostics import DataError

INSTRUCTIONS = ("Turn right, then stop", "Go to (0.5, -1)", "向左走")  # not in sorted order
UNBOUNDED = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)


def make_episodes(lengths=(3, 1, 2, 4) * 3, captions=INSTRUCTIONS, seed=0):
    """Episodes with T + 1 observations, listed task by task. Every other one is terminated."""
    rng = np.random.default_rng(seed)
    return [
        {
            "observations": rng.normal(size=(length + 1, 2)),
            "actions": rng.uniform(-1, 1, (length, 2)),
            "rewards": rng.normal(size=length),
            "terminated": index % 2 == 1,
            "instruction": captions[index * len(captions) // len(lengths)],
        }
        for index, length in enumerate(lengths)
    ]


def build_flat_arrays(episodes):
    """D4RL's arrays."""

    def mark_ends(terminated):
        return [
            np.arange(len(e["actions"]))[::-1] == (0 if e["terminated"] == terminated else -1)
            for e in episodes
        ]

    return {
        "observations": np.concatenate([e["observations"][:-1] for e in episodes]),
        "next_observations": np.concatenate([e["observations"][1:] for e in episodes]),
        "actions": np.concatenate([e["actions"] for e in episodes]),
        "rewards": np.concatenate([e["rewards"] for e in episodes]),
        "terminals": np.concatenate(mark_ends(True)),
        "timeouts": np.concatenate(mark_ends(False)),
    }


def build_log_rows(episodes, final="next"):
    """A step log's rows. The final observation is in "next" columns, in a "row" of its own, or absent."""
    rows = []
    for number, episode in enumerate(episodes):
        length = len(episode["actions"])
        for step in range(length + (final == "row")):
            acted = step < length
            row = {"episode": number} | {
                key: episode[key] for key in ("instruction", "task", "split") if key in episode
            }
            row |= {f"obs_{i}": float(value) for i, value in enumerate(episode["observations"][step])}
            row |= {f"action_{i}": float(episode["actions"][step, i]) if acted else None for i in range(2)}
            row["reward"] = float(episode["rewards"][step]) if acted else None
            row["terminated"] = episode["terminated"] and step == length - 1
            if final == "next":
                row |= {f"next_obs_{i}": float(v) for i, v in enumerate(episode["observations"][step + 1])}
            rows.append(row)
    return rows


def save_csv(path: Path, rows) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    return path


def save_text(path: Path, text: str) -> Path:
    path.write_bytes(text.encode())
    return path


def save_parquet(path: Path, rows) -> Path:
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=5)
    return path


def save_arrays(path: Path, arrays) -> Path:
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(arrays))
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def save_minari(path: Path, episodes, kind="hdf5", observations=UNBOUNDED, actions=UNBOUNDED) -> Path:
    path.mkdir()
    storage = MinariStorage.new(path / "data", observations, actions, data_format=kind)
    buffers = []
    for episode in episodes:
        last = np.arange(len(episode["rewards"]))[::-1] == 0
        flags = {
            "terminations": last & episode["terminated"],
            "truncations": last & (not episode["terminated"]),
        }
        buffers.append(
            EpisodeBuffer(**{k: episode[k] for k in ("observations", "actions", "rewards")}, **flags)
        )
    storage.update_episodes(buffers)
    storage.update_episode_metadata([{k: e[k] for k in ("instruction",) if k in e} for e in episodes])
    storage.update_metadata({"dataset_id": "sample-v0", "minari_version": minari.__version__})
    return path


def save_lerobot(path: Path, frames, captions, features=None, text_column="task") -> Path:
    """LeRobot's v3 layout. Its own package cannot be installed beside our PyTorch."""
    (path / "meta").mkdir(parents=True)
    (path / "data" / "chunk-000").mkdir(parents=True)
    half = len(frames) // 2
    for number, part in enumerate((frames[:half], frames[half:])):
        save_parquet(path / "data" / "chunk-000" / f"file-{number:03}.parquet", part)
    tasks = [{"task_index": index, text_column: text} for index, text in enumerate(captions)]
    save_parquet(path / "meta" / "tasks.parquet", tasks)
    info = {"codebase_version": "v3.0", "fps": 30, "total_frames": len(frames), "features": features or {}}
    (path / "meta" / "info.json").write_text(json.dumps(info))
    return path


def save_table(directory: Path, episodes, save) -> Path:
    """A task table, where `save(stem, episodes)` writes one task's data and returns its path."""
    rows = []
    for index, instruction in enumerate(dict.fromkeys(e["instruction"] for e in episodes)):
        data = save(directory / f"t{index}", [e for e in episodes if e["instruction"] == instruction])
        rows.append({"task": f"t{index}", "split": "train", "instruction": instruction, "data": data.name})
    return save_csv(directory / "tasks.csv", rows)


def get_problems(path, **options):
    with pytest.raises(DataError) as caught:
        read_dataset(path, ReadOptions(**options))
    return caught.value.problems


def get_error_text(path, **options) -> str:
    return "\n".join(map(str, get_problems(path, **options)))


def has_warning(dataset, words: str) -> bool:
    return any(words in warning for warning in dataset.warnings)


def make_key_filter(*names):
    return lambda content: {name: array for name, array in content.items() if name not in names}
