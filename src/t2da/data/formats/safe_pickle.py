"""A pickled dict of numeric arrays, or a list of such episodes, read without executing code from the file."""

import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from t2da.data import limits
from t2da.data.diagnostics import Diagnostics
from t2da.data.formats.arrays import NUMERIC_KINDS, build_array_table, build_episode_table, flatten_arrays
from t2da.data.options import ReadOptions
from t2da.data.table import Table
from t2da.errors import UserError

ERROR_PREFIX = (
    "A pickle may hold only a dict of numeric arrays, or a list of such episodes, and this one holds"
)


# The file calls these proxies and never NumPy, whose `__setstate__` does not validate its argument.
class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in NUMERIC_KINDS:
            raise UserError(f"{ERROR_PREFIX} {self.dtype} values (objects, text or ragged rows).")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    values: np.ndarray

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) == 4:  # numpy's `_frombuffer`; its `_reconstruct` is followed by the state
            content, dtype, shape, order = arguments
            self.__setstate__((1, shape, dtype, order == "F", content))

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, fortran, content = state
        limits.check_count(math.prod(shape), limits.MAX_VALUES, "values")
        content = content.encode("latin1") if isinstance(content, str) else content
        self.values = np.frombuffer(content, dtype.dtype).reshape(shape, order="F" if fortran else "C")


class _Bytes:
    """Protocol 2 encodes bytes as a call on Latin-1 text, which `_Array` encodes itself."""

    def __new__(cls, text: str = "", *_: Any) -> Any:
        return text


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        proxies = {
            "numpy.dtype": _Dtype,
            "numpy.ndarray": _Array,
            "numpy.core.multiarray._reconstruct": _Array,
            "numpy.core.numeric._frombuffer": _Array,
            "_codecs.encode": _Bytes,
            "__builtin__.bytes": _Bytes,
        }
        if (proxy := proxies.get(f"{module}.{name}".replace("._core.", ".core."))) is None:
            raise UserError(f"{ERROR_PREFIX} {module}.{name}. It was not executed.")
        # A new function each time, so that the file cannot set attributes on the proxies.
        return lambda *arguments: proxy(*arguments)


def read_tables(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Iterator[Table]:
    with path.open("rb") as file:
        try:
            content = _ArrayUnpickler(file, encoding="latin1").load()
            parts = [_unwrap_arrays(part) for part in (content if isinstance(content, list) else [content])]
        except (
            pickle.UnpicklingError,
            TypeError,
            AttributeError,
            LookupError,
            OverflowError,
            MemoryError,
        ) as error:
            raise UserError(f"The pickle is damaged or cut short: {error}.") from error
    if not all(isinstance(part, dict) for part in parts):
        raise UserError(f"{ERROR_PREFIX} an array without a name.")
    if isinstance(content, list):
        yield build_episode_table(map(flatten_arrays, parts), options)
    else:
        yield build_array_table(flatten_arrays(parts[0]), options)


def _unwrap_arrays(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _unwrap_arrays(value) for key, value in content.items()}
    if not isinstance(content, _Array):
        raise UserError(f"{ERROR_PREFIX} a {type(content).__name__}.")
    return content.values
