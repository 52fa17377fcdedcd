"""A LeRobot v2 or v3 dataset, read with pyarrow, because the lerobot package needs an older PyTorch."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from t2da.data.columns import is_image, match_names
from t2da.data.diagnostics import Diagnostics
from t2da.data.formats.lerobot_videos import DROP_HINT, VideoReader
from t2da.data.formats.parquet import build_parquet_table
from t2da.data.frame_loader import FrameLoader
from t2da.data.frames import Frames
from t2da.data.options import ReadOptions
from t2da.data.strings import SPLIT_NAMES, get_natural_sort_key
from t2da.data.table import Columns, RowChunk, Table, TextColumn, convert_to_text
from t2da.data.times import round_seconds
from t2da.errors import UserError
from t2da.files import read_json

DEFAULT_PATTERNS = {
    "reward": ("next.reward", "reward"),
    "terminated": ("next.terminated", "is_terminal"),
    "truncated": ("next.truncated",),
    "done": ("next.done", "done"),
    "episode": ("episode_index",),
    "instruction": ("task_index",),
    "task": (),
    "task_id": ("task_id",),
    "step": ("frame_index",),
}
# The first alternative that has a match is used. `action.*` beside `action` restates it.
ACTION_PATTERNS = (("action",), ("actions",), ("action.*",), ("action*",))
OBSERVATION_PATTERNS = (("observation.*",), ("obs*",), ("state", "state.*", "*_state", "*_position"))
IGNORED_COLUMNS = ("index", "next.success")


def read_tables(directory: Path, options: ReadOptions, diagnostics: Diagnostics) -> Iterator[Table]:
    info = read_json(directory / "meta" / "info.json")
    version = info.get("codebase_version") if isinstance(info, dict) else None
    if not str(version).startswith(("v2.", "v3.")):
        raise UserError(f"The LeRobot format is {version}, and only v2 and v3 are supported.")
    paths = sorted(
        (directory / "data").rglob("[!.]*.parquet"), key=lambda path: get_natural_sort_key(str(path))
    )
    parts = [build_parquet_table(path, diagnostics) for path in paths]
    step_count = sum(part.step_count for part in parts)
    if not step_count or step_count < info.get("total_frames", 0):
        raise UserError(
            f"The data files hold {step_count} frames, but meta/info.json says {info.get('total_frames')}."
        )
    for path, part in zip(paths, parts, strict=True):
        if part.shapes != parts[0].shapes:
            raise UserError(f"{path} has other columns than {paths[0]}.")
    features, instructions = info["features"], _read_instructions(directory)
    cameras = {name: None for name, feature in features.items() if feature["dtype"] in ("video", "image")}
    shapes = {name: shape for name, shape in parts[0].shapes.items() if name not in IGNORED_COLUMNS} | cameras
    task_column = "task_id" if "task_id" in shapes else "task_index"  # it separates tasks that share a text
    shapes["task_id"] = ()
    vectors = [name for name, shape in shapes.items() if not is_image(shape)]
    patterns = dict(DEFAULT_PATTERNS)
    for role, alternatives in (("actions", ACTION_PATTERNS), ("observations", OBSERVATION_PATTERNS)):
        matches = (tuple(p for p in alternative if match_names(p, vectors)) for alternative in alternatives)
        patterns[role] = next(filter(None, matches), alternatives[0])
    if other_cameras := [
        name for name in cameras if not any(match_names(p, [name]) for p in patterns["observations"])
    ]:
        patterns["observations"] += tuple(other_cameras)

    def read_chunks(columns: Columns) -> Iterator[RowChunk]:
        part_columns, start = replace(columns, labels=columns.labels | {"task_id": task_column}), 0
        for chunk in (chunk for part in parts for chunk in part.read_chunks(part_columns)):
            texts = chunk.texts | {"task_id": chunk.texts[task_column]}
            if columns.labels.get("instruction") == "task_index":
                indices = texts["task_index"]
                if unknown := set(indices.values) - instructions.keys():
                    raise UserError(f"task_index {min(unknown)} is not among the tasks in meta/.")
                texts["task_index"] = TextColumn(indices.codes, [instructions[i] for i in indices.values])
            yield replace(chunk, rows=start + np.arange(len(chunk.rows)), texts=texts)
            start += len(chunk.rows)

    videos = VideoReader(directory, info, paths)

    def load_frames(name: str, rows: np.ndarray | None, loader: FrameLoader) -> Frames:
        if features.get(name, {}).get("dtype") == "video":
            frames = videos.load_frames(name, loader)
        elif name in parts[0].shapes:
            frames = Frames.concatenate_frames(
                [
                    _load_part_frames(part, name, replace(loader, source=path))
                    for path, part in zip(paths, parts, strict=True)
                ]
            )
        else:
            raise UserError(f"{paths[0]} lacks the images {name!r}. {DROP_HINT}")
        return frames if rows is None else frames.select_rows(rows)

    yield Table(
        shapes,
        read_chunks,
        step_count,
        parts[0].text_columns,
        load_frames,
        parts[0].uint8_columns,
        has_exact_episodes=True,
        default_patterns=patterns,
        names={name: _flatten_names(feature.get("names")) for name, feature in features.items()},
        episode_splits=_parse_splits(info.get("splits") or {}, step_count) if options.split else {},
        period=round_seconds(1 / info["fps"]) if info.get("fps") else None,
    )


def _load_part_frames(part: Table, name: str, loader: FrameLoader) -> Frames:
    assert part.load_frames
    try:
        return part.load_frames(name, None, loader)
    except UserError as error:
        raise type(error)(f"{loader.source}: {error}") from error


def _read_instructions(directory: Path) -> dict[str, str]:
    """By task_index. In v3, the text is a pandas index, which may be unnamed."""
    if (path := directory / "meta" / "tasks.parquet").exists():
        records = pq.ParquetFile(path).read().to_pylist()
    else:
        lines = (directory / "meta" / "tasks.jsonl").read_bytes().splitlines()
        records = [json.loads(line) for line in lines if line.strip()]
    return {
        convert_to_text(record["task_index"]): convert_to_text(
            record["task" if "task" in record else "__index_level_0__"]
        )
        for record in records
    }


def _parse_splits(splits: dict[str, str], step_count: int) -> dict[str, str]:
    """The split of each held-out episode id. A held-out range overrides a train range that overlaps it."""
    result: dict[str, str] = {}
    for name, text in splits.items():
        words = [word for word in name.lower().replace("-", "_").split("_") if word in SPLIT_NAMES]
        if not words:
            raise UserError(
                f"meta/info.json has the unknown split {name!r}. To train on all, --set data.split="
            )
        if (split := SPLIT_NAMES[words[0]]) != "train":
            start, _, stop = str(text).partition(":")
            first = int(start or 0)
            result |= dict.fromkeys(
                map(str, range(first, min(int(stop or 2**62), first + step_count))), split
            )
    return result


def _flatten_names(names: Any) -> tuple[str, ...]:
    """A feature's names: nested lists or dicts, or a dict of indices. Keys prefix names that repeat."""
    if isinstance(names, dict) and all(isinstance(value, int) for value in names.values()):
        return tuple(sorted(names, key=names.__getitem__))
    if isinstance(names, dict):
        pairs = [(key, name) for key, value in names.items() for name in _flatten_names(value) or (key,)]
        is_distinct = len({name for _, name in pairs}) == len(pairs)
        return tuple(name if is_distinct else f"{key}_{name}" for key, name in pairs)
    if isinstance(names, list):
        return tuple(name for value in names for name in _flatten_names(value))
    return () if names is None else (str(names),)
