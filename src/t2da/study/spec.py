"""A study file: its grid, the paper's values and the claims to check."""

import tomllib
from collections import Counter
from collections.abc import Iterable
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, ValidationError, model_validator

from t2da.errors import UserError, make_unknown_name_error
from t2da.feature_names import clean_text
from t2da.schema import StrictModel
from t2da.study.metrics import PARAMETER_METRICS

MAX_RUNS = 10_000
MAX_FILE_BYTES = 1_000_000


def _check_name(name: str) -> str:
    if name != clean_text(name) or not name.isprintable():  # it would not survive a CSV round trip
        raise ValueError(f"the name {name!r} has an invisible or combining character, or a space at an end")
    return name


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _expand_seeds(seeds: Any) -> Any:
    if type(seeds) not in (int, list, tuple):
        raise ValueError(f"expected a count or a list of integers, got {seeds!r}")
    if type(seeds) is int and seeds > MAX_RUNS:
        raise ValueError(f"a study has at most {MAX_RUNS:,} runs")
    return list(range(seeds)) if type(seeds) is int else seeds


Name = Annotated[str, Field(max_length=100), AfterValidator(_check_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_wrap_in_list)]
Seeds = Annotated[tuple[Annotated[StrictInt, Field(ge=0)], ...], BeforeValidator(_expand_seeds)]
SettingsTable = dict[str, Any]  # settings, as `t2da train --config` takes them


type Column = tuple[str, str]  # a suite and a dataset


class Cell(NamedTuple):
    """A table cell, which has one run per seed."""

    suite: str
    dataset: str
    method: str
    variant: str

    @property
    def row(self) -> str:
        return f"{self.method} {self.variant}".strip()

    @property
    def column(self) -> Column:
        return self.suite, self.dataset


type CellSeed = tuple[Cell, int]


class Method(StrictModel):
    policy: str
    preset: str | None = None  # overrides the study's
    suites: Names | None = None  # by default all of the study's
    settings: SettingsTable = Field(default_factory=dict)


class Claim(StrictModel):
    text: str
    rows: Names = Field(min_length=1)
    beat: Names = ()
    match: Names = ()
    suites: Names | None = None
    measure: str = "return"

    @model_validator(mode="after")
    def _check_relation(self) -> Self:
        if bool(self.beat) == bool(self.match):
            raise ValueError("a claim needs either `beat` or `match`")
        return self


class Study(StrictModel):
    title: str = "Study"
    note: str = ""
    preset: str = "fast"
    suites: Names = Field(min_length=1)
    datasets: Names = Field(("mixed",), min_length=1)
    methods: dict[Name, Method] = Field(min_length=1)
    variants: dict[Name, SettingsTable] = Field({"": {}}, min_length=1)
    seeds: Seeds = Field((0,), min_length=1)
    threads: StrictInt = Field(1, ge=1, le=1024)  # per run; results depend on it
    settings: SettingsTable = Field(default_factory=dict)
    suite_settings: dict[str, SettingsTable] = Field(default_factory=dict)
    show: Names = Field(("return",), min_length=1)
    maps: bool = False
    # {metric: {row: {"suite" or "suite/dataset": value}}}
    paper: dict[str, dict[str, dict[str, str | int | float]]] = Field(default_factory=dict)
    claims: tuple[Claim, ...] = ()

    @property
    def counts_parameters(self) -> bool:
        return self.show[0] in PARAMETER_METRICS

    @property
    def cells(self) -> list[Cell]:
        grid = product(self.methods, self.variants, self.datasets, self.suites)
        return [
            Cell(suite, dataset, method, variant)
            for method, variant, dataset, suite in grid
            if suite in (self.methods[method].suites or self.suites)
        ]

    @property
    def rows(self) -> list[str]:
        return [Cell("", "", *names).row for names in product(self.methods, self.variants)]

    @property
    def columns(self) -> list[Column]:
        return [(suite, dataset) for dataset in self.datasets for suite in self.suites]

    def get_paper_value(self, metric: str, row: str, column: Column) -> str:
        values = self.paper.get(metric, {}).get(row, {})
        return str(values.get("/".join(column), values.get(column[0], "")))


def read_study(path: Path | str) -> Study:
    path = Path(path).expanduser()
    content = _read_toml(path)
    if "extends" in content:
        base = _read_toml(path.parent / str(content.pop("extends")))
        if "extends" in base:
            raise UserError(f"{path} extends a file that itself extends one. Name that one instead.")
        content = base | content
    try:
        study = Study.model_validate({"title": path.stem} | content)
        _check_study(study)
    except ValidationError as error:
        raise UserError(f"{path}: {_format_validation_error(error)}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return study


def check_names(label: str, names: Iterable[str], valid_names: Iterable[str]) -> None:
    choices = dict.fromkeys(valid_names)
    for name in names:
        if name not in choices:
            raise make_unknown_name_error(label, name, choices)


def _read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"There is no study file {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(
            f"{path} has {path.stat().st_size:,} bytes; a study file's limit is {MAX_FILE_BYTES:,}."
        )
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid UTF-8 TOML: {error}.") from error


def _format_validation_error(error: ValidationError) -> str:
    # A mistyped key is also reported as a missing one, which is the less useful error.
    detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    location = [str(key) for key in detail["loc"] if key != "[key]"]
    if detail["type"] != "extra_forbidden":
        return (
            f"{'.'.join(location)}: {detail['msg'].removeprefix('Value error, ').replace('tuple', 'list')}."
        )
    model: type[StrictModel] = Study if len(location) == 1 else Method if location[0] == "methods" else Claim
    prefix = f"In {'.'.join(location[:-1])}: " if location[:-1] else ""
    return f"{prefix}{make_unknown_name_error('key', location[-1], model.model_fields)}"


def _check_study(study: Study) -> None:
    axes = (study.suites, study.datasets, study.methods, study.variants, study.seeds)
    if (run_count := prod(map(len, axes))) > MAX_RUNS:
        raise UserError(f"The grid has {run_count:,} runs; the limit is {MAX_RUNS:,}.")
    rows = study.rows
    lists = {"suite": study.suites, "dataset": study.datasets, "seed": study.seeds, "row": rows}
    for label, values in (lists | {"metric": study.show}).items():
        value, count = Counter(values).most_common(1)[0]
        if count > 1 or value == "":
            raise UserError(
                f"The {label} {value!r} is listed twice." if value != "" else f"A {label} has an empty name."
            )
    for dataset in study.datasets:
        if not all(character.isalnum() or character in "-_." for character in dataset):
            raise UserError(
                f"The dataset {dataset!r} may contain only letters, digits and -_. Pass its path as --data."
            )
    check_names("suite", study.suite_settings, study.suites)
    for method in study.methods.values():
        check_names("suite", method.suites or (), study.suites)
    for claim in study.claims:
        check_names("suite", claim.suites or (), study.suites)
        check_names("row", (*claim.rows, *claim.beat, *claim.match), rows)
    columns = [*study.suites, *map("/".join, study.columns)]
    for by_row in study.paper.values():
        check_names("row", by_row, rows)
        check_names("suite or suite/dataset", (name for row in by_row.values() for name in row), columns)
