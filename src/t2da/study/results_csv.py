"""A study's results as three CSV files, which are the only input of its tables and curves."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from t2da.data.strings import escape_cell, unescape_cell
from t2da.errors import UserError
from t2da.files import write_bytes
from t2da.study.job import CurvePoint, EpisodeReturn, JobResult, RunMetadata
from t2da.study.spec import Cell, CellSeed

RUNS_FILE = "runs.csv"
KEY_COLUMNS = (*Cell._fields, "seed", "run")
METADATA_COLUMNS = (*RunMetadata.model_fields, "error")
LIST_FILES: dict[str, tuple[str, type[EpisodeReturn | CurvePoint]]] = {
    "returns.csv": ("returns", EpisodeReturn),
    "curves.csv": ("curve", CurvePoint),
}


class RunKey(NamedTuple):
    cell: Cell
    seed: int
    run: str  # the job's name

    @property
    def cell_seed(self) -> CellSeed:
        return self.cell, self.seed


type ResultsTable = dict[RunKey, JobResult]


def read_results(directory: Path) -> ResultsTable:
    """Any of the files may be missing. Returns and curves of runs that runs.csv lacks are ignored."""
    table: ResultsTable = {}
    for key, row, location in _read_rows(directory / RUNS_FILE, METADATA_COLUMNS):
        with _report_errors(location):
            if key in table:
                raise ValueError("an earlier row has the same run")
            metadata = RunMetadata(
                **{name: unescape_cell(row.pop(name)) for name in RunMetadata.model_fields}
            )
            error = unescape_cell(row.pop("error"))
            metrics: Any = {name: value for name, value in row.items() if value}
            table[key] = JobResult(error=error, metadata=metadata, metrics=metrics)
    for file_name, (field, model) in LIST_FILES.items():
        for key, row, location in _read_rows(directory / file_name, _get_columns(model)):
            with _report_errors(location):
                values = (unescape_cell(row[column]) for column in _get_columns(model))
                entry = model.model_validate(dict(zip(model.model_fields, values, strict=True)))
            if key in table:
                getattr(table[key], field).append(entry)
    return table


def write_results(directory: Path, table: ResultsTable) -> None:
    """runs.csv is written last, so that after a kill it lists no run whose returns are missing."""
    for file_name, (field, model) in LIST_FILES.items():
        rows = (
            (key, item.model_dump().values()) for key, run in table.items() for item in getattr(run, field)
        )
        _write_rows(directory / file_name, _get_columns(model), rows)
    metrics = list(dict.fromkeys(name for run in table.values() for name in run.metrics))
    run_rows = (
        (key, [*map(run.metrics.get, metrics), *run.metadata.model_dump().values(), run.error])
        for key, run in table.items()
    )
    _write_rows(directory / RUNS_FILE, [*metrics, *METADATA_COLUMNS], run_rows)


def _get_columns(model: type[EpisodeReturn | CurvePoint]) -> list[str]:
    return ["return" if name == "value" else name for name in model.model_fields]


def _write_rows(path: Path, columns: list[str], rows: Iterable[tuple[RunKey, Iterable[Any]]]) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow([*KEY_COLUMNS, *columns])
    for key, values in rows:
        cells = (*key.cell, key.seed, key.run, *values)
        writer.writerow(escape_cell(cell) if isinstance(cell, str) else cell for cell in cells)
    text = buffer.getvalue()
    write_bytes(path, text.encode("utf-8" if text.isascii() else "utf-8-sig", "replace"))


def _read_rows(path: Path, required: Iterable[str]) -> Iterator[tuple[RunKey, dict[str, str], str]]:
    if not path.exists():
        return
    with _report_errors(str(path)), path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, strict=True)
        if missing := [name for name in (*KEY_COLUMNS, *required) if name not in (reader.fieldnames or ())]:
            raise ValueError(f"it has no column {missing[0]!r}")
        rows = [(f"{path}, line {reader.line_num},", row) for row in reader if any(row.values())]
    for location, row in rows:
        with _report_errors(location):
            if None in row or None in row.values():
                raise ValueError("it has more or fewer cells than the header")
            cell = Cell(*(unescape_cell(row.pop(name)) for name in Cell._fields))
            key = RunKey(cell, int(row.pop("seed")), unescape_cell(row.pop("run")))
        yield key, row, location


@contextmanager
def _report_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, csv.Error) as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            cause = f"{error.errors()[0]['input']!r} is not a finite number of the column's type"
        raise UserError(f"{location} is invalid: {cause}. Restore the file, or use another --out.") from None
