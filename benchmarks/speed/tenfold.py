"""Point-Robot with ten times the episodes."""

import shutil
from collections.abc import Sequence

from benchmarks.markdown import format_table
from benchmarks.speed.commands import (
    STAGE_HEADER,
    format_commands,
    format_stage_rows,
    profile_training,
    repeat_command,
)
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = False
EPISODES = 200, 2000  # of each task


def run_benchmark(runner: BenchmarkRunner) -> Json:
    directory, commands = runner.work_directory / "tenfold", {}
    for episodes in EPISODES:
        shutil.rmtree(directory, ignore_errors=True)
        flags = runner.format_overrides({"collect.episodes": episodes}, "collect")
        result = runner.run_command(
            "t2da", "collect", "point-robot", "--out", directory / "data", *flags, cache=directory
        )
        commands[f"collect --set collect.episodes={episodes}"] = [result | {"output": None}]
        commands[f"inspect DATA_{episodes}"] = repeat_command(runner, 1, "inspect", directory / "data")
    trained = profile_training(runner, directory / "data", directory / "run", cache=directory)
    return {
        "commands": commands,
        "train": trained,
        "rates": runner.call_job("flops:measure_peak_flops")["output"],
    }


def format_tables(results: Json) -> Sequence[str]:
    commands = results["commands"] | {f"train DATA_{EPISODES[-1]}": [results["train"]]}
    return format_commands(commands), format_table(
        STAGE_HEADER, format_stage_rows(results["train"], results["rates"])
    )
