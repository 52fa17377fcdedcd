"""A step log in Feather, which is Arrow's file format."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow.feather

from t2da.data.diagnostics import Diagnostics
from t2da.data.formats.arrow import build_arrow_table
from t2da.data.options import ReadOptions
from t2da.data.table import Table


def read_tables(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Iterator[Table]:
    yield build_arrow_table(pyarrow.feather.read_table(path, use_threads=False), diagnostics)
