"""Find each column's dataset, or the task table to collect it for, in `--data`."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, get_args

from t2da.collect.settings import Quality
from t2da.data import ReadOptions
from t2da.data.csv_file import CsvFile
from t2da.data.diagnostics import Diagnostics
from t2da.data.task_table import TABLE_NAME, is_task_table, parse_table
from t2da.errors import UserError
from t2da.study.spec import Column
from t2da.suites import SUITES


class SourcePaths(NamedTuple):
    dataset: Path | None = None
    tasks: Path | None = None  # with no dataset: the tasks to collect for, by default the suite's


def find_sources(data: Path | None, columns: Collection[Column]) -> dict[Column, SourcePaths]:
    """`data` is one dataset or task table, or a directory with entries named SUITE or SUITE-DATASET."""
    if data is None:
        return {column: _require_collectable(column, None) for column in columns}
    if not (data := data.expanduser().resolve()).exists():
        raise UserError(f"--data {data} does not exist.")
    if _is_data_root(data, columns):
        return {column: _find_source(data, column) for column in columns}
    has_episodes = _has_episodes(data)
    if len(columns if has_episodes else {suite for suite, _ in columns}) > 1:
        raise UserError(
            f"--data {data} is one {'dataset' if has_episodes else 'task table'}, but the study has the "
            f"columns {', '.join(map('/'.join, columns))}. Select one with --only, or pass a directory "
            "with an entry named SUITE-DATASET for each."
        )
    return {key: SourcePaths(data) if has_episodes else _require_collectable(key, data) for key in columns}


def _is_data_root(path: Path, columns: Collection[Column]) -> bool:
    if not path.is_dir() or (path / TABLE_NAME).exists():
        return False
    return (
        not any(path.iterdir())
        or any(entry.is_dir() for suite in SUITES for entry in path.glob(f"{suite}*"))
        or any(_find_entry(path, name) for column in columns for name in (column[0], "-".join(column)))
    )


def _find_source(root: Path, column: Column) -> SourcePaths:
    if dataset := _find_entry(root, "-".join(column)):
        return SourcePaths(dataset)
    entry = _find_entry(root, column[0])
    if entry and column[1] == "mixed" and _has_episodes(entry):
        return SourcePaths(entry)
    return _require_collectable(column, entry)


def _find_entry(root: Path, name: str) -> Path | None:
    """The directory `name`, or else the file `name` with any extension."""
    if (root / name).exists():
        return root / name
    pattern = re.compile(re.escape(name) + r"(\.[A-Za-z]\w*)+")
    files = sorted(file for file in root.iterdir() if file.is_file() and pattern.fullmatch(file.name))
    if len(files) > 1:
        raise UserError(f"--data {root} has both {files[0].name} and {files[1].name}. Keep only one.")
    return files[0] if files else None


def _require_collectable(column: Column, tasks: Path | None) -> SourcePaths:
    if column[1] not in get_args(Quality):
        raise UserError(
            f"There is no dataset {column[1]!r} of {column[0]}. Add {'-'.join(column)} to --data, "
            f"or name a dataset that can be collected: {', '.join(get_args(Quality))}."
        )
    return SourcePaths(tasks=tasks)


def _has_episodes(path: Path) -> bool:
    """False only for a task table with no data paths. `read_dataset` reports any error in the source."""
    path, diagnostics = path / TABLE_NAME if path.is_dir() else path, Diagnostics()
    if path.suffix.lower() == ".csv":
        with diagnostics.collect_errors(path):
            file = CsvFile(path, ReadOptions(), diagnostics)
            return not is_task_table(file) or bool(parse_table(file)[1])
    return True
