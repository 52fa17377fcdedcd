"""Delimited text files and worksheets: the separator, the header and the data rows."""

import bz2
import csv
import gzip
import lzma
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from t2da.data.columns import is_known_column
from t2da.data.diagnostics import Diagnostics, NotALogError
from t2da.data.options import ReadOptions
from t2da.data.strings import NUMBER
from t2da.feature_names import normalize_name

SEPARATORS = ",;\t| "
SAMPLE_LINE_COUNT = 50  # the header is among these lines
DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def open_file(path: Path, mode: str, **options: Any) -> IO[Any]:
    """Open a file, which is decompressed according to its suffix."""
    return DECOMPRESSORS.get(path.suffix.lower(), open)(path, mode, **options)


class CsvFile:
    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        diagnostics: Diagnostics,
        worksheet: Sequence[list[str]] | None = None,  # the cells, if `path` is a workbook
    ) -> None:
        self.path, self.options, self.diagnostics, self.worksheet = path, options, diagnostics, worksheet
        max_known_count = 0
        for separator in SEPARATORS if worksheet is None else ",":
            sample: list[list[str]] = []
            with suppress(csv.Error):  # `iterate_rows` reports the errors under the selected separator
                sample.extend(islice(self._read_records(separator), SAMPLE_LINE_COUNT))
            for index, cells in enumerate(sample):
                names = {name for name in cells if len(cells) > 1 and not NUMBER.fullmatch(name)}
                known_count = sum(is_known_column(name, options) for name in names)
                next_rows = [row for row in sample[index + 1 :] if any(row)] if known_count else []
                if separator == " " and (
                    max_known_count > 1 or {len(row) for row in next_rows} != {len(cells)}
                ):
                    continue  # a line of prose
                if known_count > max_known_count:
                    max_known_count, self.sample_rows = known_count, next_rows
                    self.separator, self.header_row, self.header = separator, index + 1, cells
        if not max_known_count:
            raise NotALogError(
                "No header was found. A step log has the columns episode, instruction, reward, obs* and "
                "action*, or those named by --set data.observations=NAMES and similar options. A task table "
                "has task, split and instruction."
            )
        self.names = [normalize_name(name) for name in self.header]
        while not self.names[-1]:
            self.names.pop()
        # Some programs end every row with a separator. In only a few rows, an extra cell is an error.
        self.max_width = max(len(self.header), min(map(len, self.sample_rows), default=0))

    def iterate_rows(self, allow_short: bool = False, report: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Each row's number and cells, without empty rows, comments and repeated headers."""
        width, number = len(self.names), self.header_row
        try:
            for number, cells in enumerate(
                self._read_records(self.separator, self.header_row), self.header_row + 1
            ):
                if not any(map(str.strip, cells)) or cells == self.header:
                    continue
                if len(cells) == width:
                    yield number, cells
                elif cells[0].startswith(("#", "```")):
                    continue
                elif width < len(cells) <= self.max_width and not "".join(cells[width:]).strip():
                    yield number, cells[:width]
                elif len(cells) < width and allow_short:
                    yield number, cells + [""] * (width - len(cells))
                elif report:
                    hint = f" Put double quotes around text that contains {self.separator!r}." * (
                        len(cells) > width
                    )
                    self.diagnostics.add_error(
                        f"The row has {len(cells)} cells, and the header {width}.{hint}", number
                    )
        except csv.Error as error:
            if report:
                self.diagnostics.add_error(
                    f"A quotation mark is unclosed or misplaced ({error}).", number + 1
                )

    def _read_records(self, separator: str, skip_count: int = 0) -> Iterator[list[str]]:
        """The records after the first `skip_count`, in which quotes are not checked."""
        if self.worksheet is not None:
            yield from self.worksheet[skip_count:]
            return
        with open_file(self.path, "rt", encoding="utf-8-sig", newline="") as file:
            list(islice(csv.reader(file, delimiter=separator, skipinitialspace=True), skip_count))
            lines = file if skip_count else islice(file, SAMPLE_LINE_COUNT)
            yield from csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=bool(skip_count))
