"""Arrow record batches as a table. A list column is a vector, and a struct is a Dict."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2da.data.columns import check_distinct
from t2da.data.diagnostics import Diagnostics
from t2da.data.frame_loader import FrameLoader
from t2da.data.frames import Frames
from t2da.data.pixels import decode_image
from t2da.data.table import CHUNK_VALUE_COUNT, Columns, RowChunk, Table, TextColumn, convert_to_text
from t2da.errors import UserError
from t2da.feature_names import normalize_name

SAMPLE_ROW_COUNT = 16  # list types have no length, so it is inferred from the first rows
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)

ReadBatches = Callable[
    [int, list[str] | None], Iterator[pa.RecordBatch]
]  # of a size, with at least the named columns


def build_arrow_table(table: pa.Table, diagnostics: Diagnostics) -> Table:
    return build_batch_table(lambda size, _: iter(table.to_batches(size)), len(table), diagnostics)


def build_batch_table(read_batches: ReadBatches, row_count: int, diagnostics: Diagnostics) -> Table:
    if not row_count:
        raise UserError("There are no steps.")
    first = next(read_batches(SAMPLE_ROW_COUNT, None))
    check_distinct(map(normalize_name, first.schema.names), "column")
    sample = {name: c for name, c in flatten_columns(first).items() if not name.startswith("__index_level_")}
    shapes = {name: _infer_shape(column) for name, column in sample.items()}
    text_columns = [name for name, column in sample.items() if is_text(column.type)]

    def read_chunks(columns: Columns) -> Iterator[RowChunk]:
        used = [*columns.numeric, *columns.labels.values()]
        size = max(CHUNK_VALUE_COUNT // sum(math.prod(shapes[name] or ()) for name in used), 1)
        start = 0
        for batch in read_batches(size, used):
            arrays, rows = flatten_columns(batch), np.arange(start, start + len(batch))
            start += len(batch)
            numbers: dict[str, Any] = {}
            for name in columns.numeric:
                if name in text_columns and name in columns.clocks:
                    numbers[name] = arrays[name].cast(pa.string())
                else:
                    column = _replace_ragged_rows(arrays[name], shapes[name], name, rows, diagnostics)
                    numbers[name] = convert_to_numbers(column, name, shapes[name])
            yield RowChunk(
                rows, numbers, {name: _encode_texts(arrays[name]) for name in columns.labels.values()}
            )

    def load_frames(name: str, rows: np.ndarray | None, loader: FrameLoader) -> Frames:
        used, positions = np.unique(np.arange(row_count) if rows is None else rows, return_inverse=True)

        def read_images() -> Iterator[np.ndarray]:
            start = 0
            for batch in read_batches(SAMPLE_ROW_COUNT, [name]):
                column = flatten_columns(batch)[name]
                for row in used[slice(*np.searchsorted(used, (start, start + len(batch))))].tolist():
                    yield read_image(column.slice(row - start, 1), name, shapes[name], row)
                start += len(batch)

        return loader.load_images(name, used, read_images).select_rows(positions)

    uint8_columns = [name for name, column in sample.items() if _get_value_type(column.type) == pa.uint8()]
    return Table(
        shapes, read_chunks, row_count, text_columns, load_frames, uint8_columns, allows_final_rows=True
    )


def read_image(cell: pa.Array, name: str, shape: tuple[int, ...] | None, row: int) -> np.ndarray:
    """The image in an array of one row: a file if `shape` is None, or else nested lists."""
    if shape is None:
        if isinstance(content := cell[0].as_py(), dict):
            return decode_image(content["bytes"], name, row)
        return decode_image(content, name, row, may_be_other_data=True)
    while isinstance(cell.type, LIST_TYPES):
        cell = cell.flatten()
    if len(cell) != math.prod(shape) or cell.null_count:
        raise UserError(f"{name!r} has no image of the shape {shape} in row {row}.")
    return cell.to_numpy(zero_copy_only=False).reshape(shape)


def is_text(data_type: pa.DataType) -> bool:
    data_type = data_type.value_type if isinstance(data_type, pa.DictionaryType) else data_type
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def flatten_columns(batch: pa.RecordBatch | pa.Table) -> dict[str, pa.Array]:
    """The columns, with a struct's entries as "column/key", in sorted order."""
    columns = {}

    def add_column(name: str, column: pa.Array) -> None:
        if isinstance(column.type, pa.StructType) and not _is_encoded_image(column.type):
            entries = {field.name: entry for field, entry in zip(column.type, column.flatten(), strict=True)}
            for key in sorted(entries):
                add_column(f"{name}/{key}", entries[key])
        else:
            columns[name] = column.storage if isinstance(column, pa.ExtensionArray) else column

    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        add_column(name, column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)
    return columns


def convert_to_numbers(column: pa.Array, name: str, shape: tuple[int, ...] | None) -> np.ndarray:
    """(B, *shape), with NaN where a row or a value is null. Times are datetimes or timedeltas."""
    if isinstance(column.type, LIST_TYPES):
        flat = column
        while isinstance(flat.type, LIST_TYPES):
            flat = flat.flatten()
        values, valid_count = convert_to_numbers(flat, name, ()), len(column) - column.null_count
        if len(values) != valid_count * math.prod(shape or ()):
            raise UserError(f"Column {name!r} is ragged: not every row has the shape {shape}.")
        values = values.reshape(valid_count, *(shape or ()))
        if not column.null_count:
            return values
        padded = np.full((len(column), *(shape or ())), np.nan)
        padded[column.is_valid().to_numpy(zero_copy_only=False)] = values
        return padded
    if pa.types.is_time(column.type):
        column = column.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    try:
        is_native = pa.types.is_floating(column.type) or pa.types.is_temporal(column.type)
        return (column if is_native else column.cast(pa.float64(), safe=False)).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(
            f"Column {name!r} must hold numbers: code categories as integers. {error}."
        ) from error


def _is_encoded_image(data_type: pa.DataType) -> bool:
    """Whether a column holds image files: bytes, or Hugging Face's struct of bytes and a path."""
    if isinstance(data_type, pa.StructType):
        return {field.name for field in data_type} == {"bytes", "path"}
    return bool(pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))


def _get_value_type(data_type: pa.DataType) -> pa.DataType:
    return _get_value_type(data_type.value_type) if isinstance(data_type, LIST_TYPES) else data_type


def _infer_shape(column: pa.Array) -> tuple[int, ...] | None:
    if _is_encoded_image(column.type):
        return None
    shape = []
    while isinstance(column.type, LIST_TYPES):
        modes = pc.mode(pc.list_value_length(column))
        shape.append(modes[0]["mode"].as_py() if len(modes) else 0)
        column = column.flatten()
    return tuple(shape)


def _replace_ragged_rows(
    column: pa.Array, shape: tuple[int, ...] | None, name: str, rows: np.ndarray, diagnostics: Diagnostics
) -> pa.Array:
    """Report the ragged rows of a list column, and replace them with a valid row. Empty lists become null."""
    if not shape:
        return column
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if np.all(lengths == shape[0]):
        return column
    is_ragged = (lengths != shape[0]) & (lengths != 0)
    for index in np.flatnonzero(is_ragged):
        diagnostics.add_error(
            f"The row is ragged: {lengths[index]} values, not {shape[0]}.", int(rows[index]), name
        )
    indices = np.where(is_ragged, np.argmax(lengths == shape[0]), np.arange(len(column)))
    return column.take(pa.array(indices, mask=lengths[indices] != shape[0]))


def _encode_texts(column: pa.Array) -> TextColumn:
    column = column.flatten() if isinstance(column.type, LIST_TYPES) else column  # lists of one value
    encoded = column if isinstance(column, pa.DictionaryArray) else column.dictionary_encode()
    codes = encoded.indices.cast(pa.int64()).fill_null(len(encoded.dictionary)).to_numpy()
    # A stored dictionary may hold the values of the whole file.
    used, codes = np.unique(codes, return_inverse=True)
    values = encoded.dictionary.take(pa.array(used, mask=used == len(encoded.dictionary)))
    return TextColumn(codes, [convert_to_text(value) for value in values.to_pylist()])
