"""JSON or JSON Lines with one object per step or per episode, or one object of arrays."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from t2da.data.columns import FEATURE_ROLES, find_column
from t2da.data.csv_file import open_file
from t2da.data.diagnostics import Diagnostics, NotALogError
from t2da.data.formats.arrays import build_array_table, build_episode_table, flatten_arrays
from t2da.data.formats.arrow import build_arrow_table
from t2da.data.options import ReadOptions
from t2da.data.table import Table
from t2da.errors import UserError


def read_tables(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Iterator[Table]:
    with open_file(path, "rt", encoding="utf-8-sig") as file:
        is_lines = ".json" not in map(str.lower, path.suffixes[-2:]) or _has_several_documents(path)
        content = (
            (json.loads(line) for line in file if line.strip())
            if is_lines
            else _convert_data_frame(json.load(file))
        )
        records: Iterator[Any] = iter(
            [content] if not is_lines and not isinstance(content, list) else content
        )
        first = next(records, None)
        if not isinstance(first, dict) or not all(
            find_column(role, first, options) for role in FEATURE_ROLES
        ):
            raise NotALogError(
                "The first object has no observations and actions. Name their keys with "
                "--set data.observations=NAMES and --set data.actions=NAMES."
            )
        if isinstance(content, dict):
            yield build_array_table(flatten_arrays(content), options)
        elif _is_episode(first, options):
            yield build_episode_table(map(flatten_arrays, chain([first], records)), options)
        else:
            try:
                if is_lines:
                    with open_file(path, "rb") as binary_file:
                        table = pyarrow.json.read_json(
                            binary_file, pyarrow.json.ReadOptions(use_threads=False)
                        )
                else:
                    table = pa.Table.from_struct_array(pa.array(content))
            except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
                raise UserError(
                    f"The JSON is invalid, or a key has values of different types: {error}"
                ) from error
            yield build_arrow_table(table, diagnostics)


def _convert_data_frame(content: Any) -> Any:
    """The records of what `DataFrame.to_json` writes, in any `orient`. Other content is unchanged."""
    if not isinstance(content, dict) or not content:
        return content
    if content.keys() == {"schema", "data"}:
        return content["data"]
    if content.keys() - {"index"} == {"columns", "data"}:
        return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
    columns = list(content.values())
    if not all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return content
    if all(map(str.isdecimal, content)):
        return columns
    if all(map(str.isdecimal, columns[0])):
        return [{name: column[index] for name, column in content.items()} for index in columns[0]]
    return content


def _has_several_documents(path: Path) -> bool:
    """Whether a .json file holds JSON Lines, as pandas writes with `lines=True`."""
    with open_file(path, "rt", encoding="utf-8-sig") as file:
        first, second = file.readline().strip(), file.readline().strip()
    return first.startswith("{") and first.endswith("}") and second.startswith("{")


def _is_episode(record: dict[str, Any], options: ReadOptions) -> bool:
    """Whether a record holds a list of rewards, or lists of observation and action vectors."""
    reward, observations, actions = (
        record.get(find_column(r, record, options) or "") for r in ("reward", *FEATURE_ROLES)
    )
    if reward is not None:
        return isinstance(reward, list) and isinstance(actions, list) and len(reward) > 1
    while isinstance(observations, dict) and observations:
        observations = next(iter(observations.values()))
    if not (isinstance(observations, list) and isinstance(actions, list) and observations):
        return False
    return isinstance(observations[0], list | dict) and 0 <= len(observations) - len(actions) <= 1
