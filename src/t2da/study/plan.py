"""Expand a study into jobs. Planning validates every setting and dataset, and writes nothing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from t2da.data import read_dataset
from t2da.data.task_table import read_tasks
from t2da.errors import UserError
from t2da.evaluation.settings import EvaluationSettings
from t2da.pipeline.presets import Overrides
from t2da.pipeline.settings import Settings, parse_overrides, resolve_settings
from t2da.policies import find_policy
from t2da.schema import StrictModel
from t2da.study.code_hash import hash_collector_code, hash_run_code, hash_values
from t2da.study.job import Job
from t2da.study.metrics import FRESH_PREFIX, PARAMETER_METRICS, RETURN_METRICS
from t2da.study.options import StudyOptions
from t2da.study.results_csv import RunKey
from t2da.study.sources import SourcePaths, find_sources
from t2da.study.spec import Cell, CellSeed, Column, Study, check_names
from t2da.suites import find_suite

# All rows of a column train on the same data, and are evaluated on the same episodes.
COLUMN_SETTINGS = ("collect.", "data.", "evaluation.split", "evaluation.episodes", "evaluation.fresh")


@dataclass(frozen=True)
class Source:
    path: Path
    digest: str
    description: str
    collection_job: Job | None = None


@dataclass(frozen=True)
class Plan:
    sources: dict[Column, Source]
    jobs: dict[CellSeed, Job]  # of the selected cells, at every seed; equivalent cells share a job name
    selected: list[CellSeed]  # in start order
    name_suffixes: dict[Cell, str]  # of every cell: the hashes of its data, if selected, and of its code

    def get_collection_job(self, cell: Cell) -> Job | None:
        return source.collection_job if (source := self.sources.get(cell.column)) else None

    def is_current(self, key: RunKey) -> bool:
        """Unselected cells are compared by code and data only, since --set may differ between calls."""
        if job := self.jobs.get(key.cell_seed):
            return key.run == job.name
        return key.cell in self.name_suffixes and key.run.endswith(self.name_suffixes[key.cell])


def build_plan(study: Study, options: StudyOptions) -> Plan:
    cells, seeds = _select_cells(study, options.only)
    _check_metrics(study)
    cell_settings = {
        cell: _resolve_cell_settings(study, options, cell) for cell in cells
    }  # before slow reads
    columns = dict.fromkeys(cell.column for cell in cells)
    paths = {} if study.counts_parameters else find_sources(options.data, columns)
    sources = {column: _build_source(study, options, column, paths[column]) for column in paths}
    get_code_hash, name_suffixes = cache(hash_run_code), {}
    for cell in study.cells:
        data_hash = f"{sources[cell.column].digest}-" if cell.column in sources else ""
        name_suffixes[cell] = data_hash + get_code_hash(cell.suite, study.methods[cell.method].policy)
    jobs: dict[CellSeed, Job] = {}
    start_order: dict[CellSeed, int] = {}
    stage_counts: Counter[str] = Counter()
    for cell, (settings, overrides) in cell_settings.items():
        policy, source = settings.policy_name, sources.get(cell.column)
        settings_hash = hash_values(_get_nondefault_values(settings), settings.preset, study.threads)
        for seed in study.seeds:
            jobs[cell, seed] = Job(
                type="count" if study.counts_parameters else "train",
                name=f"{cell.suite}-{cell.dataset}-{policy}-seed{seed}-{settings_hash}-{name_suffixes[cell]}",
                code_hash=get_code_hash(cell.suite, policy),
                source=source.path if source else None,
                policy=policy,
                seed=seed,
                **_get_job_fields(study, options, cell.suite, settings, overrides),
            )
            # Runs that share a stage start as far apart as possible, so that none waits for another.
            stage = hash_values(cell.column, seed, settings.world.model_dump())
            shares_stage = find_policy(policy).text == "aligned"  # a baseline has its own stages
            start_order[cell, seed] = stage_counts[stage] * shares_stage
            stage_counts[stage] += shares_stage
    return Plan(sources, jobs, sorted(product(cells, seeds), key=start_order.__getitem__), name_suffixes)


def _select_cells(study: Study, only: Sequence[str]) -> tuple[list[Cell], list[int]]:
    """Apply filters such as "seed=0,1": the union of one key's values, and the intersection of the keys."""
    axes = {
        "suite": study.suites,
        "dataset": study.datasets,
        "method": tuple(study.methods),
        "variant": tuple(study.variants),
        "seed": tuple(map(str, study.seeds)),
    }
    filters: dict[str, list[str]] = {}
    for text in only:
        key, separator, value = map(str.strip, text.partition("="))
        if not separator:
            raise UserError(f"--only takes KEY=VALUE, as in suite=point-robot or seed=0,1, not {text!r}.")
        check_names("key of --only", [key], axes)
        values = [value] if value in axes[key] else list(map(str.strip, value.split(",")))
        check_names(key, values, axes[key])
        filters.setdefault(key, []).extend(values)
    allowed = axes | filters
    cells = [cell for cell in study.cells if all(v in allowed[key] for key, v in cell._asdict().items())]
    if not cells:
        raise UserError(f"--only {' '.join(only)} selects nothing: those methods do not run on those suites.")
    return cells, [seed for seed in study.seeds if str(seed) in allowed["seed"]]


def _check_metrics(study: Study) -> None:
    names = [
        *RETURN_METRICS,
        *(name for suite in study.suites for name in find_suite(suite).evaluation_spec.info_metrics),
    ]
    valid_names = [*names, *(FRESH_PREFIX + name for name in names), *PARAMETER_METRICS]
    check_names("metric", (*study.show, *study.paper, *(c.measure for c in study.claims)), valid_names)
    if len({name in PARAMETER_METRICS for name in study.show}) > 1:
        raise UserError(
            f"show={list(study.show)} mixes parameter counts, which need a separate study, with others."
        )


def _resolve_cell_settings(study: Study, options: StudyOptions, cell: Cell) -> tuple[Settings, Overrides]:
    method, suite = study.methods[cell.method], find_suite(cell.suite)
    # A study writes its own report, and its curves use the same tasks as its tables.
    task_count = len(suite.evaluation_spec.headline_tasks) or EvaluationSettings().watched
    defaults = {"evaluation": {"report": False, "rephrased": 0, "curve": "scored", "watched": task_count}}
    try:
        row_overrides = [parse_overrides(method.settings), parse_overrides(study.variants[cell.variant])]
        for name in (f"{stage}.{key}" for item in row_overrides for stage in item for key in item[stage]):
            if name.startswith(COLUMN_SETTINGS):
                raise UserError(f"{name} must be the same for every row. Put it under [settings].")
        column_overrides = [defaults, study.settings, study.suite_settings.get(cell.suite, {})]
        overrides = _merge_overrides([*column_overrides, *row_overrides, options.settings], method.policy)
        preset = method.preset or options.preset or study.preset
        settings = resolve_settings(preset, method.policy, 0, suite, [overrides])
    except UserError as error:
        raise UserError(f"{cell.row} on {cell.suite}: {error}") from None
    if "encoder" in overrides.get("language", {}):  # a worker needs the resolved, absolute path
        overrides["language"]["encoder"] = settings.language.encoder
    return settings, overrides


def _merge_overrides(sources: Sequence[Mapping[str, Any]], policy: str = "") -> dict[str, dict[str, Any]]:
    """The group named `policy` is merged into "policy", so that a later source wins under either name."""
    merged: dict[str, dict[str, Any]] = {}
    for overrides in sources:
        for stage, values in sorted(parse_overrides(overrides).items(), key=lambda item: item[0] == policy):
            merged.setdefault("policy" if stage == policy else stage, {}).update(values)
    return merged


def _get_nondefault_values(settings: Settings) -> dict[str, Any]:
    """Defaults are part of the code hash, so a setting that is added later leaves these values unchanged."""
    return {
        f"{stage}.{key}": value
        for stage, section in vars(settings).items()
        if isinstance(section, StrictModel) and stage != "collect"
        for key, value in section.model_dump(mode="json", exclude_defaults=True).items()
    }


def _build_source(study: Study, options: StudyOptions, column: Column, paths: SourcePaths) -> Source:
    (name, quality), suite = column, find_suite(column[0])
    defaults = {} if paths.dataset else {"collect.quality": quality}
    merged = _merge_overrides(
        [defaults, study.settings, study.suite_settings.get(name, {}), options.settings]
    )
    overrides = {stage: merged.get(stage, {}) for stage in ("data", "collect")}
    settings = resolve_settings(options.preset or study.preset, "transformer", 0, suite, [overrides])
    if paths.dataset:
        dataset = read_dataset(paths.dataset, settings.data)
        digest = hash_values(dataset.compute_digest(), *map(astuple, dataset.tasks))
        return Source(paths.dataset, digest, f"from {paths.dataset}")
    if settings.collect.quality != quality:
        raise UserError("A study's `datasets` set collect.quality. To run one, use --only dataset=NAME.")
    tasks, code_hash = (
        read_tasks(paths.tasks) if paths.tasks else suite.list_tasks(),
        hash_collector_code(name),
    )
    values = settings.collect.model_dump(exclude_defaults=True)
    digest = hash_values(values, study.threads, code_hash, *map(astuple, tasks))
    fields = _get_job_fields(study, options, name, settings, overrides)
    job = Job(
        type="collect", name=f"{name}-{quality}-{digest}", code_hash=code_hash, source=paths.tasks, **fields
    )
    origin = f"the tasks in {paths.tasks}" if paths.tasks else "the suite's own tasks"
    return Source(job.output_directory, digest, f"collected for {origin}", job)


def _get_job_fields(
    study: Study, options: StudyOptions, suite: str, settings: Settings, overrides: Overrides
) -> dict[str, Any]:
    fields = {"work_directory": options.work_directory, "threads": study.threads, "device": options.device}
    return fields | {"suite": suite, "preset": settings.preset, "settings": overrides}
