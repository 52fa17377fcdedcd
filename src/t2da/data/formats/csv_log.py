"""A step log in delimited text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np

from t2da.data.columns import check_distinct
from t2da.data.csv_file import DECOMPRESSORS, SAMPLE_LINE_COUNT, CsvFile, open_file
from t2da.data.diagnostics import Diagnostics
from t2da.data.number_format import MARKS, Cell, NumberParser, is_number
from t2da.data.options import ReadOptions
from t2da.data.strings import BOOLEANS, unescape_cell
from t2da.data.table import Columns, RowChunk, Table, TextColumn
from t2da.data.task_table import TABLE_NAME, is_task_table
from t2da.errors import UserError

CHUNK_CELL_COUNT = 2**15  # few enough to stay in the CPU cache while they are transposed
MIN_ARROW_BYTES = 2**22  # a smaller file is parsed in less time than importing pyarrow takes
ARROW_BLOCK_BYTES = 2**20


def read_tables(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Iterator[Table]:
    yield build_csv_table(CsvFile(path, options, diagnostics))


def build_csv_table(csv_file: CsvFile) -> Table:
    check_distinct(csv_file.names, "column")
    if is_task_table(csv_file):
        raise UserError(f"This is a task table. Give it as the source, or save it as {TABLE_NAME}.")
    first_row = csv_file.sample_rows[0] if csv_file.sample_rows else []
    shapes: dict[str, tuple[int, ...]] = {name: () for name in csv_file.names if name}
    for name, cell in zip(csv_file.names, first_row, strict=False):
        if name and (values := _parse_vector(cell)):
            shapes[name] = (len(values),)
    return Table(
        shapes, lambda columns: _ChunkReader(csv_file, columns, shapes).read_chunks(), allows_final_rows=True
    )


class _ChunkReader:
    def __init__(self, csv_file: CsvFile, columns: Columns, shapes: dict[str, tuple[int, ...]]) -> None:
        self.csv_file, self.columns = csv_file, columns
        self.vector_sizes = {name: shapes[name][0] for name in columns.numeric if shapes[name]}
        self.indices = {name: index for index, name in enumerate(csv_file.names)}
        self.sample = list(islice(csv_file.iterate_rows(report=False), SAMPLE_LINE_COUNT))
        features = [
            self._get_sample(name)[:2] for name in columns.observations.columns + columns.actions.columns
        ]
        if len(self.sample) > 1 and all(
            _is_unit(first) and not _is_unit(second) for first, second in features
        ):
            csv_file.header_row = self.sample.pop(0)[0]
        self.text_clocks = [
            name for name in columns.clocks if not all(is_number(cell) for cell in self._get_sample(name))
        ]
        self.numeric = [
            name for name in columns.numeric if name not in (*self.text_clocks, *self.vector_sizes)
        ]
        self.parser = NumberParser(
            csv_file.options.decimal,
            csv_file.separator,
            lambda: self._iterate_cells(csv_file.iterate_rows(report=False)),
            csv_file.diagnostics,
        )

    def read_chunks(self) -> Iterator[RowChunk]:
        """Arrow reads a large file up to its first irregular block, and the `csv` module reads the rest."""
        last_row = 0
        if self.csv_file.worksheet is None and self.csv_file.path.stat().st_size >= MIN_ARROW_BYTES:
            for chunk in self._read_regular_chunks():
                if chunk is None:
                    return
                last_row = chunk.rows.max(initial=last_row)
                yield chunk
        remaining = dropwhile(lambda row: row[0] <= last_row, self.csv_file.iterate_rows())
        while block := list(islice(remaining, max(CHUNK_CELL_COUNT // len(self.indices), 1))):
            rows, records = zip(*block, strict=True)
            cells = dict(zip(self.csv_file.names, zip(*records, strict=True), strict=True))
            numbers: dict[str, Any] = {
                name: self.parser.parse_column(cells[name], rows, name) for name in self.numeric
            }
            numbers |= {name: self._parse_vectors(cells[name], rows, name) for name in self.vector_sizes}
            for name in self.text_clocks:
                import pyarrow as pa

                numbers[name] = pa.array(cells[name], pa.string())
            texts = {name: _encode_texts(cells[name]) for name in self.columns.labels.values()}
            yield RowChunk(np.array(rows), numbers, texts)

    def _read_regular_chunks(self) -> Iterator[RowChunk | None]:
        """Chunks in which every row has the header's width and plain numbers, then None if that is all."""
        import pyarrow as pa
        import pyarrow.compute as pc
        import pyarrow.csv

        csv_file, labels = self.csv_file, self.columns.labels.values()
        if csv_file.separator == " " or self.vector_sizes or not set(labels).isdisjoint(self.numeric):
            return
        types = [pa.string()] * csv_file.max_width
        for name in self.numeric:
            is_boolean = any(cell.lower() in BOOLEANS for cell in self._get_sample(name))
            types[self.indices[name]] = pa.bool_() if is_boolean else pa.float64()
        names = [str(index) for index in range(len(types))]
        # Without evidence for either decimal mark, a block that has one is irregular.
        mark = MARKS.get(csv_file.options.decimal or "") or self.parser.infer_mark(
            self._iterate_cells(self.sample)
        )
        first_row = csv_file.header_row + 1
        with open_file(csv_file.path, "rb") as file, suppress(pa.ArrowInvalid):
            reader = pyarrow.csv.open_csv(
                file if csv_file.path.suffix.lower() in DECOMPRESSORS else csv_file.path,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=ARROW_BLOCK_BYTES,
                    skip_rows=csv_file.header_row,
                    column_names=names,
                ),
                pyarrow.csv.ParseOptions(delimiter=csv_file.separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types=dict(zip(names, types, strict=True)),
                    null_values=["", "NA"],
                    decimal_point=mark or "\x01",
                ),
            )
            for batch in reader:
                arrays, rows = batch.columns, np.arange(first_row, first_row + len(batch))
                first_row += len(batch)
                strings = [array for array in arrays if array.type == pa.string()]
                if any(array.null_count for array in arrays):  # omit empty rows
                    masks = [pc.not_equal(a, "") if a.type == pa.string() else a.is_valid() for a in arrays]
                    keep = np.any([mask.to_numpy(zero_copy_only=False) for mask in masks], axis=0)
                    arrays, rows = batch.filter(keep).columns, rows[keep]
                # Arrow accepts misplaced quotes, which may hide rows.
                distinct = [array.unique() for array in strings]
                if any(pc.any(pc.match_substring_regex(a, '[\r\n]|^ +"')).as_py() for a in distinct):
                    return
                if any(array.unique().to_pylist() != [""] for array in arrays[len(csv_file.names) :]):
                    return
                numbers = {name: arrays[self.indices[name]] for name in self.text_clocks}
                for name in self.numeric:
                    array = arrays[self.indices[name]]
                    array = array.cast(pa.float64()) if array.type == pa.bool_() else array
                    numbers[name] = array.to_numpy(zero_copy_only=False)
                encoded = {name: arrays[self.indices[name]].dictionary_encode() for name in labels}
                texts = {
                    name: TextColumn(
                        array.indices.to_numpy(), [*map(unescape_cell, array.dictionary.to_pylist())]
                    )
                    for name, array in encoded.items()
                }
                yield RowChunk(rows, numbers, texts)
            yield None

    def _parse_vectors(self, cells: Sequence[str], rows: Sequence[int], name: str) -> np.ndarray:
        """(B, size), with NaN for an empty cell."""
        size = self.vector_sizes[name]
        values = np.zeros((len(cells), size))
        for index, cell in enumerate(cells):
            if len(vector := _parse_vector(cell) if cell.strip() else [np.nan] * size) == size:
                values[index] = vector
            else:
                message = f"{cell[:40]!r} is not a list of {size} numbers, as in the first row."
                self.csv_file.diagnostics.add_error(message, rows[index], name)
        return values

    def _get_sample(self, name: str) -> list[str]:
        return [cells[self.indices[name]].strip() for _, cells in self.sample]

    def _iterate_cells(self, rows: Any) -> Iterator[Cell]:
        return ((cells[self.indices[name]], row, name) for row, cells in rows for name in self.numeric)


def _parse_vector(cell: str) -> list[float]:
    """The numbers of a list or an array as Python prints it: [1.5, 2.0] or [1.5 2. ]. Otherwise empty."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError):
            return [float(value) for value in cell[1:-1].replace(",", " ").split()]
    return []


def _is_unit(cell: str) -> bool:
    """Whether a cell may belong to a row of units below the header."""
    return not (is_number(cell) or _parse_vector(cell)) or cell == "-"


def _encode_texts(cells: Sequence[str]) -> TextColumn:
    codes = {cell: code for code, cell in enumerate(dict.fromkeys(cells))}
    return TextColumn(np.array([codes[cell] for cell in cells]), [unescape_cell(cell) for cell in codes])
