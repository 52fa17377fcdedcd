"""Tasks and episodes, their readers and writer, normalization and sampling."""

from t2da.data.options import ReadOptions
from t2da.data.reader import from_arrays, read_dataset

__all__ = ["ReadOptions", "from_arrays", "read_dataset"]
