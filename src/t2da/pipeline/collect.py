"""Collect a dataset into a directory, or into the cache when a suite's name is the source."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from t2da.collect import CollectSettings, collect_dataset
from t2da.data import read_dataset
from t2da.data.dataset import Dataset
from t2da.data.task_table import TABLE_NAME, read_tasks
from t2da.data.tasks import Task
from t2da.data.writer import write_dataset
from t2da.errors import UserError
from t2da.files import get_cache_directory, lock_directory, remove_partial_writes
from t2da.pipeline.dataset_cache import read_cached_dataset, write_cached_dataset
from t2da.pipeline.run_directory import resolve_simulator
from t2da.pipeline.settings import parse_overrides, resolve_settings
from t2da.suites import Simulator, Suite
from t2da.training.cache_keys import get_library_versions, hash_class_source, hash_source
from t2da.training.device import DeviceSettings
from t2da.training.loggers import MetricsLogger
from t2da.training.progress import console
from t2da.training.spin_waiting import limit_spin_waiting
from t2da.training.trainer import Trainer

WORK_DIRECTORY = "collecting"  # checkpoints and metrics, within the dataset's directory
CURVES_FILE = f"{WORK_DIRECTORY}/learning_curves.svg"
SOURCES = ("collect", "suites", "training", "nn")


@limit_spin_waiting()
def collect_data(
    suite: str | None = None,
    *,
    out: Path | str,
    env: str | None = None,
    tasks: Path | str | Sequence[Task] | None = None,
    preset: str = "fast",
    seed: int = 0,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
) -> Dataset:
    """Make an offline dataset in `out`. The same call resumes; a finished dataset is never overwritten."""
    simulator = resolve_simulator(suite, env)
    if simulator is None:
        raise UserError("Name a suite, or give --env with --tasks.")
    if tasks is None:
        if not isinstance(simulator, Suite):
            raise UserError("An environment from --env needs a task table: give --tasks.")
        tasks = simulator.list_tasks()
    table = read_tasks(tasks) if isinstance(tasks, str | Path) else tuple(tasks)
    collect_settings = resolve_settings(
        preset, seed=seed, simulator=simulator, overrides=[parse_overrides(settings or {})]
    ).collect
    directory = Path(out).expanduser()
    with lock_directory(directory):
        if not (directory / TABLE_NAME).exists():
            return _collect_into_directory(
                directory,
                simulator,
                table,
                collect_settings,
                Trainer(DeviceSettings.detect_device(device), seed),
            )
        if not (directory / WORK_DIRECTORY).exists():
            raise UserError(
                f"{directory} already holds a {TABLE_NAME}, which would be replaced. Use another --out."
            )
        dataset = read_dataset(directory)
    if differing := ", ".join(_find_differences(dataset, simulator, table, collect_settings, seed)):
        raise UserError(f"{directory} holds a dataset that differs in {differing}. Use another directory.")
    return dataset


def _find_differences(
    dataset: Dataset, simulator: Simulator, tasks: Sequence[Task], settings: CollectSettings, seed: int
) -> list[str]:
    """The differences between how a dataset was collected and what is requested."""
    origin, splits = dataset.origin, {task.split for task in tasks}
    stored = origin.get("settings", {})  # only those that its collector used
    pairs = {name: (value, stored[name]) for name, value in settings if name in stored and value != "auto"}
    stored_tasks = {task.name: task for task in dataset.tasks if "train" in splits or task.split != "train"}
    pairs |= {
        "simulator": (simulator.name, origin.get("suite", origin.get("env"))),
        "seed": (seed, origin.get("seed")),
        "tasks": ({task.name: task for task in tasks}, stored_tasks),
    }
    return [name for name, (requested, actual) in pairs.items() if requested != actual]


def load_or_collect_dataset(suite: Suite, settings: CollectSettings, hardware: DeviceSettings) -> Dataset:
    """Always from seed 0, so that runs with different seeds train on one dataset."""
    trainer = Trainer(hardware)
    key = trainer.add_dependencies(settings.model_dump(), _get_code_key(suite)).key
    directory = get_cache_directory() / "datasets" / f"{suite.name}-{settings.quality}-{key[:16]}"
    with lock_directory(directory, wait=True):
        try:
            if dataset := read_cached_dataset(directory):
                return dataset
        except UserError as error:
            console.print(f"{error}\nThe cached dataset will be collected again.")
        tasks = suite.list_tasks()
        return _collect_into_directory(directory, suite, tasks, settings, trainer, write_cached_dataset)


def _collect_into_directory(
    directory: Path,
    simulator: Simulator,
    tasks: Sequence[Task],
    settings: CollectSettings,
    trainer: Trainer,
    write: Callable[[Dataset, Path], None] = write_dataset,
) -> Dataset:
    work_directory = directory / WORK_DIRECTORY
    for pattern in (
        f"{WORK_DIRECTORY}/**/.*",
        ".episodes[-.]*",
        f".{TABLE_NAME}.*",
    ):  # the user may keep other files here
        remove_partial_writes(directory, pattern)
    # A user's environment can change undetected, so only a suite's SAC runs are cached.
    cache = get_cache_directory() / "stages" if isinstance(simulator, Suite) else None
    trainer = replace(
        trainer, folder=work_directory / "stages", cache=cache, logger=MetricsLogger(work_directory)
    )
    dataset = collect_dataset(simulator, tasks, settings, trainer.add_dependencies(_get_code_key(simulator)))
    work_directory.mkdir(exist_ok=True)  # it marks the directory as collected
    if "learning_curves" in dataset.origin:
        from t2da.report.plots import save_learning_curves  # slow to import

        save_learning_curves(directory / CURVES_FILE, dataset.origin)
        console.print(f"Each task's learning curve: {directory / CURVES_FILE}")
    write(dataset, directory)
    shutil.rmtree(work_directory / "stages", ignore_errors=True)
    return dataset


def _get_code_key(simulator: Simulator) -> list[object]:
    """A suite may come from another package."""
    definitions: list[object] = [simulator]
    if isinstance(simulator, Suite):  # its simulator and its sampler can come from different packages
        definitions = [simulator.simulator, simulator.task_sampler.sample_params]
    return [hash_source(*SOURCES), *map(hash_class_source, definitions), get_library_versions()]
