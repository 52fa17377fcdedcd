"""A short run on BabyAI's GoToLocal from an empty cache: grids, discrete actions and a text embedding."""

import json
import shutil
from collections.abc import Sequence

from benchmarks.speed.commands import format_profile, profile_training
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = False
SETTINGS = {
    "collect.demonstrations": 1000,
    "policy.steps": 200,
    "evaluation.fresh": 0,
    "evaluation.watched": 0,
}
TINY_SETTINGS = {"collect.demonstrations": 20}


def run_benchmark(runner: BenchmarkRunner) -> Json:
    directory, settings = runner.work_directory / "babyai", SETTINGS | (TINY_SETTINGS if runner.tiny else {})
    shutil.rmtree(directory, ignore_errors=True)
    options = [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]
    return {
        "train": profile_training(runner, "babyai-goto-local", directory / "run", *options, cache=directory),
        "rates": runner.call_job("flops:measure_peak_flops")["output"],
    }


def format_tables(results: Json) -> Sequence[str]:
    return format_profile("train babyai-goto-local", results)
