"""A step log in Parquet."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from t2da.data.diagnostics import Diagnostics
from t2da.data.formats.arrow import build_batch_table
from t2da.data.options import ReadOptions
from t2da.data.table import Table

BUFFER_BYTES = 2**20  # without a buffer, a whole row group is read at once


def read_tables(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Iterator[Table]:
    yield build_parquet_table(path, diagnostics)


def build_parquet_table(path: Path, diagnostics: Diagnostics) -> Table:
    def read_batches(size: int, names: list[str] | None) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(
            path, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file:
            paths = dict(_list_column_paths(file.schema_arrow))
            columns = names and [paths[name] for name in dict.fromkeys(names)]
            yield from file.iter_batches(size, columns=columns, use_threads=False)

    return build_batch_table(read_batches, pq.read_metadata(path).num_rows, diagnostics)


def _list_column_paths(fields: Iterable[pa.Field]) -> Iterator[tuple[str, str]]:
    """The name and Parquet's path of each column and struct entry, so that a state is read without images."""
    for field in fields:
        yield field.name, field.name
        for name, path in _list_column_paths(field.type) if isinstance(field.type, pa.StructType) else ():
            yield f"{field.name}/{name}", f"{field.name}.{path}"
