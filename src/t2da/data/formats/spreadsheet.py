"""Step logs in the worksheets of an Excel or OpenDocument workbook."""

from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from t2da.data.columns import FEATURE_ROLES, find_column
from t2da.data.csv_file import CsvFile
from t2da.data.diagnostics import Diagnostics, NotALogError
from t2da.data.formats.csv_log import build_csv_table
from t2da.data.options import ReadOptions
from t2da.data.table import Table, convert_to_text
from t2da.errors import UserError


def read_tables(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Iterator[Table]:
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for name in workbook.sheet_names
            }
    except CalamineError as error:
        raise UserError(f"The workbook cannot be read, and may be damaged or cut short: {error}") from error
    logs, skipped = {}, []
    for name, rows in sheets.items():
        try:
            logs[name] = CsvFile(path, options, diagnostics, [[*map(convert_to_text, row)] for row in rows])
        except NotALogError:
            skipped += [name] * bool(rows)
    complete = [
        n for n, log in logs.items() if all(find_column(role, log.names, options) for role in FEATURE_ROLES)
    ]
    if not logs:
        raise NotALogError("No worksheet has a header with observation and action columns.")
    if complete and (skipped := skipped + [name for name in logs if name not in complete]):
        diagnostics.add_warning(
            f"Worksheets without observations and actions are left out: {', '.join(skipped)}."
        )
    for name in complete or list(logs)[:1]:  # an incomplete header gets the usual error
        diagnostics.file = f"{path}, sheet {name}" if len(sheets) > 1 else str(path)
        yield build_csv_table(logs[name])
