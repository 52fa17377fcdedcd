"""The entry points that read a source into a dataset."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from t2da.data.builder import build_dataset
from t2da.data.csv_file import CsvFile
from t2da.data.dataset import Dataset
from t2da.data.diagnostics import DataError, Diagnostics, NotALogError
from t2da.data.discovery import DataFile, find_data_files, get_stem
from t2da.data.episode_parser import ParsedFile, parse_episodes
from t2da.data.formats.arrays import build_array_table, build_episode_table, flatten_arrays
from t2da.data.options import ReadOptions
from t2da.data.row_buffer import RowBuffer
from t2da.data.task_assignment import build_tasks, enforce_splits, match_episodes, select_ranges
from t2da.data.task_table import TABLE_NAME, DataEntry, is_task_table, parse_table
from t2da.data.tasks import Task
from t2da.errors import UserError


def read_dataset(path: Path | str, options: ReadOptions | None = None) -> Dataset:
    """Read any source. A `DataError`, which is a `UserError`, lists the problems of an invalid one."""
    path, reader = Path(path).expanduser(), _Reader(options or ReadOptions())
    path = path / TABLE_NAME if (path / TABLE_NAME).is_file() else path
    with reader.diagnostics.collect_errors(path):
        files = find_data_files(path, reader.diagnostics)
        if files == [DataFile("csv_log", path)]:
            csv_file = CsvFile(path, reader.options, reader.diagnostics)
            if is_task_table(csv_file):
                return reader.read_task_table(csv_file)
        return reader.build_labeled_dataset(reader.parse_files(files))
    raise DataError(reader.diagnostics.problems)


def from_arrays(
    episodes: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    /,
    *,
    options: ReadOptions | None = None,
    **arrays: Any,
) -> Dataset:
    """A dataset from a list of episodes, or from arrays of all steps, named like a step log's columns.

    from_arrays([{"observations": o, "actions": a, "rewards": r, "instruction": "Go left"}, ...])
    from_arrays(observations=o, actions=a, rewards=r, episode=ids, instruction=instructions)

    Observations may be a dict of arrays, in which each array of images is a camera.
    A label may be one value for all rows.
    """
    reader = _Reader(options or ReadOptions())
    with reader.diagnostics.collect_errors("arrays"):
        if episodes is None or isinstance(episodes, Mapping):
            table = build_array_table(flatten_arrays({**(episodes or {}), **arrays}), reader.options)
        elif all(isinstance(episode, Mapping) for episode in episodes):
            table = build_episode_table((flatten_arrays({**arrays, **e}) for e in episodes), reader.options)
        else:
            raise UserError("Each episode must be a dict of arrays: observations, actions and so on.")
        return reader.build_labeled_dataset(
            [parse_episodes(table, reader.buffer, reader.options, reader.diagnostics)]
        )
    raise DataError(reader.diagnostics.problems)


class _Reader:
    def __init__(self, options: ReadOptions) -> None:
        self.options, self.buffer, self.diagnostics = options, RowBuffer(), Diagnostics()

    def parse_files(self, files: list[DataFile], is_annotated: bool = False) -> list[ParsedFile]:
        by_stem: defaultdict[Path, list[ParsedFile]] = defaultdict(list)
        parsed_files: list[ParsedFile] = []
        error_count, skipped = len(self.diagnostics.problems), []
        for file in files:
            read_tables = import_module(f"t2da.data.formats.{file.format}").read_tables
            namesakes = by_stem[
                file.path.with_name(get_stem(file.path) or "_") if file.path.is_file() else file.path
            ]
            with (
                self.diagnostics.collect_errors(file.path),
                closing(read_tables(file.path, self.options, self.diagnostics)) as tables,
            ):
                try:
                    for table in tables:
                        parsed = parse_episodes(
                            table,
                            self.buffer,
                            self.options,
                            self.diagnostics,
                            file.path,
                            file.split,
                            is_annotated,
                        )
                        if original := next(
                            (other for other in namesakes if self._is_copy(parsed, other)), None
                        ):
                            self.diagnostics.add_warning(
                                f"The file repeats {original.file}, and is left out."
                            )
                        else:
                            namesakes.append(parsed)
                            parsed_files.append(parsed)
                except NotALogError as error:
                    if not file.is_optional:
                        raise
                    skipped.append((file.path, error))
        for path, cause in skipped:
            with self.diagnostics.collect_errors(path):
                if not parsed_files and len(self.diagnostics.problems) == error_count:
                    raise cause
                self.diagnostics.add_warning(f"{path.name} has no observations and actions, and is left out.")
        return parsed_files

    def build_labeled_dataset(self, files: list[ParsedFile]) -> Dataset:
        self.diagnostics.raise_errors()
        return self._build_dataset(*build_tasks(files, self.diagnostics), files)

    def read_task_table(self, csv_file: CsvFile) -> Dataset:
        task_list, entries = parse_table(csv_file)
        tasks = {task.name: task for task in task_list}
        if not entries:
            raise UserError("No task has a data file, so there are no episodes.")
        entries_by_path: defaultdict[Path, list[DataEntry]] = defaultdict(list)
        # Training files are first, because the first file determines the features' names and order.
        for entry in sorted(entries, key=lambda entry: tasks[entry.task].split != "train"):
            path = csv_file.path.parent / entry.path.replace("\\", "/")
            if path in entries_by_path or path.exists():
                entries_by_path[path].append(entry)
            else:
                self.diagnostics.add_error(f"There is no file or directory {path}.", entry.row, "data")
        files: list[ParsedFile] = []
        names: list[str] = []
        for path, path_entries in entries_by_path.items():
            with self.diagnostics.collect_errors(path):
                error_count, has_ranges = len(self.diagnostics.problems), path_entries[0].range is not None
                parsed = self.parse_files(find_data_files(path, self.diagnostics), has_ranges)
                if len(self.diagnostics.problems) > error_count:
                    continue
                path_tasks = {entry.task: tasks[entry.task] for entry in path_entries}
                if not has_ranges:
                    self._check_range_parameters(parsed, path_tasks)
                    matches = match_episodes(parsed, path_tasks, self.diagnostics)
                elif self._are_parameters(csv_file, parsed, path_tasks):
                    reader = _Reader(self.options.model_copy(update={"ranges": False}))
                    reader.diagnostics = self.diagnostics
                    return reader.read_task_table(CsvFile(csv_file.path, reader.options, self.diagnostics))
                elif len(parsed) > 1:
                    raise UserError(f"A range needs one file, but the path has {len(parsed)}.")
                else:
                    parsed[0], matches = select_ranges(
                        parsed[0], path_entries, self.buffer.values["observations"].get_view()
                    )
                names += enforce_splits(parsed, matches, path_tasks, self.diagnostics)
                files += parsed
        indices = {name: index for index, name in enumerate(tasks)}
        return self._build_dataset(task_list, np.array([indices.get(name, -1) for name in names]), files)

    def _are_parameters(self, csv_file: CsvFile, files: list[ParsedFile], tasks: dict[str, Task]) -> bool:
        """Whether plain `start` and `end` are parameters, because the data's labels name the tasks."""
        labels = {text for file in files for label in file.labels for text in (label.task, label.instruction)}
        is_labeled = all(labels.intersection((task.name, *task.captions)) for task in tasks.values())
        return is_labeled and bool({"start", "begin"} & set(csv_file.names)) and self.options.ranges is None

    def _check_range_parameters(self, files: list[ParsedFile], tasks: dict[str, Task]) -> None:
        """Refuse `start` and `end` parameters that may as well be a range of an unsegmented log."""
        if (
            self.options.ranges is not None
            or len(files) > 1
            or len(files[0].labels) > 1
            or files[0].stored_metadata
        ):
            return
        for task in tasks.values():
            start, end = task.params.get("start"), task.params.get("end")
            if type(start) is int and type(end) is int and 0 <= start < end <= len(files[0].segments.steps):
                raise UserError(
                    f"The start {start} and end {end} of task {task.name!r} may be a range of rows, or "
                    "parameters. Use --set data.ranges=true or false."
                )

    def _is_copy(self, first: ParsedFile, second: ParsedFile) -> bool:
        """Whether two files hold the same episodes, as a log and its compressed copy do."""
        views = [self.buffer.values[role].get_view() for role in ("observations", "actions")]
        steps = first.segments.steps, second.segments.steps
        if first.labels != second.labels or not all(np.array_equal(v[steps[0]], v[steps[1]]) for v in views):
            return False
        cameras = [self.buffer.frames.select_frames(rows) for rows in steps]
        return all(cameras[0][key].compute_digest() == cameras[1][key].compute_digest() for key in cameras[0])

    def _build_dataset(self, tasks: list[Task], task_indices: np.ndarray, files: list[ParsedFile]) -> Dataset:
        self.diagnostics.raise_errors()
        return build_dataset(tasks, task_indices, files, self.buffer, self.options, self.diagnostics)
