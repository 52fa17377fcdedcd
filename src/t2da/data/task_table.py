"""The task table: a CSV file of tasks, with their instructions, data and environment parameters."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from t2da.data import limits
from t2da.data.columns import FEATURE_ROLES, check_distinct, find_column
from t2da.data.csv_file import CsvFile
from t2da.data.diagnostics import Diagnostics
from t2da.data.number_format import WORDS, NumberParser, is_number
from t2da.data.options import ReadOptions
from t2da.data.strings import (
    BOOLEANS,
    MISSING_MARKERS,
    NUMBER,
    SPLIT_NAMES,
    escape_cell,
    find_label_error,
    unescape_cell,
)
from t2da.data.tasks import Params, Task
from t2da.data.times import parse_times, scale_to_seconds
from t2da.errors import UserError
from t2da.feature_names import clean_text

TABLE_NAME = "tasks.csv"
REQUIRED_COLUMNS = ("task", "split", "instruction")
RESERVED_COLUMNS = (*REQUIRED_COLUMNS, "data")
WRITTEN_DIRECTORY = re.compile(r"episodes-[0-9a-f]{12}")  # where `write_dataset` puts the episodes
RANGE_UNITS = {"row": "row", "index": "row", "idx": "row", "frame": "step", "step": "step", "time": "time"}
RANGE_WORDS = (("start", "end"), ("start", "stop"), ("begin", "end"))
RANGE_COLUMNS = [
    (form.format(start, name), form.format(end, name), unit)
    for form in ("{0}_{1}", "{1}_{0}", "{0}")
    for name, unit in RANGE_UNITS.items()
    for start, end in RANGE_WORDS
]

Cells = dict[int, dict[str, str]]  # by row number, then by column


@dataclass(frozen=True)
class DataEntry:
    """A row's reference to data."""

    row: int
    task: str
    path: str
    range: tuple[float, float] | None = None  # the end is exclusive
    unit: str = "row"  # of the range: row, step or time
    episode: str = ""  # the episode that holds the range


def read_tasks(path: Path | str, options: ReadOptions | None = None) -> tuple[Task, ...]:
    """The tasks of a table, or of a directory's tasks.csv, as listed. Their data is not read."""
    path = Path(path).expanduser()
    path = path / TABLE_NAME if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"There is no task table at {path}.")
    diagnostics = Diagnostics()
    with diagnostics.collect_errors(path):
        tasks, _ = parse_table(CsvFile(path, options or ReadOptions(), diagnostics))
    diagnostics.raise_errors()
    return tuple(tasks)


def is_task_table(csv_file: CsvFile) -> bool:
    """Whether a CSV file lists tasks, not steps. A parameter may be named `action_scale`."""
    names, options = csv_file.names, csv_file.options
    has_features = all(find_column(role, names, options) for role in FEATURE_ROLES)
    if find_column("episode", names, options) and (has_features or "data" not in names):
        return False
    if csv_file.path.name.lower() == TABLE_NAME or {"task", "data"} <= set(names):
        return True
    return set(REQUIRED_COLUMNS) <= set(names) and not has_features


def parse_table(csv_file: CsvFile) -> tuple[list[Task], list[DataEntry]]:
    """The tasks as listed, and the references to their data."""
    names, diagnostics = csv_file.names, csv_file.diagnostics
    check_distinct(names, "column")
    if missing := [name for name in REQUIRED_COLUMNS if name not in names]:
        raise UserError(f"A task table needs the column {missing[0]!r}. It has: {', '.join(names)}.")
    rows = {
        row: dict(zip(names, cells, strict=True)) for row, cells in csv_file.iterate_rows(allow_short=True)
    }
    if not rows:
        raise UserError("The table lists no tasks.")
    is_written = any(WRITTEN_DIRECTORY.fullmatch(cells.get("data", "")) for cells in rows.values())
    unit, range_columns = ("", ()) if is_written else _find_range_columns(csv_file, rows)
    value_columns = [name for name in names if name and name not in RESERVED_COLUMNS]
    cells_of_values = [(cells[name], row, name) for row, cells in rows.items() for name in value_columns]
    parser = NumberParser(csv_file.options.decimal, csv_file.separator, lambda: cells_of_values, diagnostics)
    params = _parse_parameters(csv_file, rows, [n for n in value_columns if n not in range_columns], parser)
    row_ranges = _parse_ranges(csv_file, rows, range_columns[:2], unit, parser)

    first_rows: dict[str, tuple[str, str]] = {}  # each task's split and first instruction
    instructions: defaultdict[str, dict[str, None]] = defaultdict(dict)
    task_params: defaultdict[str, dict[str, float | int | bool | str]] = defaultdict(dict)
    entries = []
    for row, cells in rows.items():
        name, split, instruction, data = (unescape_cell(cells.get(column, "")) for column in RESERVED_COLUMNS)
        if not is_written and clean_text(cells["instruction"]).lower() in MISSING_MARKERS:
            instruction = ""
        defaults = first_rows.get(name, ("", ""))  # a repeated task's row needs only what it adds
        labels = {"task": name, "split": split or defaults[0], "instruction": instruction or defaults[1]}
        errors = {
            column: error for column, text in labels.items() if (error := find_label_error(column, text))
        }
        if not errors:
            split = SPLIT_NAMES[labels["split"].lower()]
            previous = {**task_params[name], "split": first_rows.setdefault(name, (split, instruction))[0]}
            for column, value in {**params[row], "split": split}.items():
                if column in previous and previous[column] != value:
                    errors[column] = f"An earlier row of task {name!r} has {previous[column]!r}."
            instructions[name][labels["instruction"]] = None
            task_params[name] |= params[row]
            limits.check_task_count(len(first_rows))
            if data:
                episode = clean_text(cells[range_columns[2]]) if range_columns[2:] else ""
                entries.append(DataEntry(row, name, data, row_ranges.get(row), unit, episode))
        for column, error in errors.items():
            diagnostics.add_error(error, row, column)
    tasks = [
        Task(name, SPLIT_NAMES[split], tuple(instructions[name]), task_params[name])
        for name, (split, _) in first_rows.items()
    ]
    return tasks, entries


def format_table(tasks: Sequence[Task], data: Sequence[str]) -> bytes:
    """A table with each task's data path. The byte-order mark tells a spreadsheet that it is UTF-8."""
    keys = list(dict.fromkeys(key for task in tasks for key in task.params))
    check_distinct((name.lower() for name in (*RESERVED_COLUMNS, *keys)), "column or parameter")
    numeric = {key for task in tasks for key, value in task.params.items() if not isinstance(value, str)}

    def format_parameter(params: Params, key: str) -> str:
        value = params.get(key)
        if not isinstance(value, str):
            return "" if value is None else str(value)
        return f"'{value}" if key in numeric or value[:1] in ("", "'") else escape_cell(value)

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*RESERVED_COLUMNS, *map(escape_cell, keys)])
    for task, path in zip(tasks, data, strict=True):
        cells = [format_parameter(task.params, key) for key in keys]
        writer.writerows(
            [escape_cell(task.name), task.split, escape_cell(c), path, *cells] for c in task.captions
        )
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")


def _find_range_columns(csv_file: CsvFile, rows: Cells) -> tuple[str, tuple[str, ...]]:
    """The unit of the ranges; and the start and end columns, then the episode column if there is one."""
    ranges = csv_file.options.ranges
    with_data = [cells for cells in rows.values() if clean_text(cells.get("data", ""))]
    if ranges is False or not with_data:
        return "", ()
    episode = find_column("episode", csv_file.names, csv_file.options)
    for start, end, unit in RANGE_COLUMNS:
        if start not in csv_file.names or end not in csv_file.names:
            continue
        # Plain `start` and `end` may also be parameters, such as positions.
        references = {(cells["data"], cells[start], cells[end]) for cells in with_data}
        divides_data = len(references) > len({cells["data"] for cells in with_data})
        indices = [[re.sub(r"[.,]0*$|[\s.,]", "", text) for text in texts] for _, *texts in references]
        are_ranges = all(a.isdecimal() and b.isdecimal() and int(a) < int(b) for a, b in indices)
        if ranges or "_" in start or (divides_data and are_ranges):
            return unit, (start, end, episode) if episode else (start, end)
    return "", ()


def _parse_ranges(
    csv_file: CsvFile, rows: Cells, columns: tuple[str, ...], unit: str, parser: NumberParser
) -> dict[int, tuple[float, float]]:
    if not columns:
        return {}
    numbers = [row for row, cells in rows.items() if clean_text(cells["data"])]
    add_error, bounds = csv_file.diagnostics.add_error, []
    for column in columns:
        texts = [clean_text(rows[row][column]) for row in numbers]
        if unit == "time" and not all(map(NUMBER.fullmatch, texts)):
            import pyarrow as pa

            values = parse_times(
                pa.chunked_array([texts]),
                csv_file.options,
                csv_file.diagnostics,
                lambda i, m: add_error(m, numbers[i[0]]),
            )
        else:
            values = parser.parse_column(texts, numbers, column)
            values = scale_to_seconds(values, column, csv_file.options) if unit == "time" else values
        bounds.append(values)
    for index in np.flatnonzero(~(bounds[0] < bounds[1])):
        message = f"A range needs {columns[0]} < {columns[1]}. Otherwise, --set data.ranges=false."
        add_error(message, numbers[index], columns[1])
    return dict(zip(numbers, zip(bounds[0].tolist(), bounds[1].tolist(), strict=True), strict=True))


def _parse_parameters(
    csv_file: CsvFile, rows: Cells, columns: list[str], parser: NumberParser
) -> dict[int, dict[str, float | int | bool | str]]:
    """Each row's parameters. An empty cell gives none, and a leading apostrophe marks text."""
    # Keyword arguments keep their case, unless the case of the whole header was changed.
    is_recased = not set(REQUIRED_COLUMNS) <= set(map(clean_text, csv_file.header))
    params: dict[int, dict[str, float | int | bool | str]] = {row: {} for row in rows}
    for name in columns:
        heading = csv_file.header[csv_file.names.index(name)]
        key = name if is_recased or " " in clean_text(heading) else unescape_cell(heading)
        cells = {row: text for row in rows if (text := clean_text(rows[row][name]))}
        numeric = {row: text for row, text in cells.items() if NUMBER.fullmatch(text)}
        if numeric:  # other spellings, such as 1 200, are text in a column of text
            numeric |= {
                row: text for row, text in cells.items() if is_number(text) and text.lower() not in WORDS
            }
        values = dict(
            zip(numeric, parser.parse_column([*numeric.values()], [*numeric], name).tolist(), strict=True)
        )
        for row, text in cells.items():
            if text.startswith("'"):
                params[row][key] = text[1:]
            elif text.lower() in BOOLEANS:
                params[row][key] = BOOLEANS[text.lower()]
            elif re.fullmatch(r"[-+−]?\d+", text):
                params[row][key] = int(text.replace("−", "-"))
            elif (value := values.get(row)) is not None:
                params[row][key] = int(value) if value.is_integer() and abs(value) < 2**53 else value
                if not math.isfinite(value):
                    csv_file.diagnostics.add_error("The value is NaN or infinite.", row, name)
            elif numeric:
                csv_file.diagnostics.add_error(
                    f"{text[:40]!r} is text among numbers. Quote an instruction that has a comma; or, if "
                    "the value is text, start it with an apostrophe.",
                    row,
                    name,
                )
            else:
                params[row][key] = text
    return params
