"""Resolve a run's `source`, once, into a dataset, an environment and settings."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from t2da.data import read_dataset
from t2da.data.dataset import Dataset
from t2da.errors import UserError, make_unknown_name_error
from t2da.pipeline.collect import load_or_collect_dataset
from t2da.pipeline.run_directory import resolve_simulator
from t2da.pipeline.settings import Settings
from t2da.suites import SUITES, Simulator
from t2da.training.device import DeviceSettings


class ResolvedSource(NamedTuple):
    dataset: Dataset
    simulator: Simulator | None
    suite: str | None  # given, or named by the source


def resolve_source(
    source: str | Path | Dataset,
    suite: str | None,
    env: str | None,
    get_settings: Callable[[Simulator | None], Settings],
    validate_settings: Callable[[Settings], None],
    hardware: DeviceSettings,
) -> ResolvedSource:
    """`validate_settings` runs before a suite's data is collected, which takes minutes."""
    if isinstance(source, str) and source in SUITES:
        if env or suite not in (None, source):
            raise UserError(f"The suite {source} has its own environment. --suite and --env are for a path.")
        validate_settings(settings := get_settings(SUITES[source]))
        dataset = load_or_collect_dataset(SUITES[source], settings.collect, hardware)
        return ResolvedSource(dataset, SUITES[source], source)
    if isinstance(source, str) and not Path(source).expanduser().exists() and not set(source) & set("/\\."):
        raise UserError(
            f"There is no file or directory {source}. {make_unknown_name_error('suite', source, SUITES)}"
        )
    options = get_settings(resolve_simulator(suite, env)).data
    dataset = source if isinstance(source, Dataset) else read_dataset(source, options)
    if not suite and not env and dataset.origin.get("suite") in SUITES:
        suite = dataset.origin["suite"]
    return ResolvedSource(dataset, resolve_simulator(suite, env, dataset.signals), suite)
