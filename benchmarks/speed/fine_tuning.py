"""Fine-tune the default Point-Robot agent on the logs of ten tasks. Its other instructions are distilled."""

import shutil
from collections.abc import Sequence

from benchmarks.speed.commands import format_profile, get_demo_run, profile_training
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = False
TASK_COUNT = 10


def run_benchmark(runner: BenchmarkRunner) -> Json:
    directory, run = runner.work_directory / "fine_tuning", get_demo_run(runner)
    shutil.rmtree(directory, ignore_errors=True)
    runner.call_job("episodes:write_training_data", run, directory / "data", TASK_COUNT)
    options = directory / "data", directory / "run", "--initial-agent", run
    return {
        "train": profile_training(runner, *options, cache=directory),
        "rates": runner.call_job("flops:measure_peak_flops")["output"],
    }


def format_tables(results: Json) -> Sequence[str]:
    return format_profile("train DATA --initial-agent RUN", results)
