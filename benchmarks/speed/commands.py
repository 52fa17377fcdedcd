"""`make demo` from an empty cache, stage by stage, and then every other command on its run."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.markdown import Row, format_table
from benchmarks.speed.formatting import format_duration, format_memory, format_number
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = False
INSTRUCTION = "Head 40 cm west and 0.7 m north, please"
DEMO = ("train point-robot", "play")
STAGE_HEADER = ("Stage", "Time", "Steps", "A step", "GFLOP/s", "Of the product rate")


def get_demo_run(runner: BenchmarkRunner) -> Path:
    """The default Point-Robot run. It is trained here if this part has not left one."""
    run = runner.work_directory / "transformer"
    if not (run / "report.html").exists():
        runner.run_command("t2da", "train", "point-robot", "--out", run, *runner.format_overrides({}))
    return run


def profile_training(
    runner: BenchmarkRunner, source: Any, out: Path, *options: Any, cache: Path | None = None
) -> Json:
    shutil.rmtree(out, ignore_errors=True)
    return runner.call_job(
        "stage_profiler:profile_command",
        "train",
        source,
        "--out",
        out,
        *options,
        *runner.format_overrides({}),
        cache=cache,
    )


def repeat_command(runner: BenchmarkRunner, count: int, *arguments: Any) -> list[Json]:
    return [
        runner.run_command("t2da", *arguments) | {"output": None} for _ in range(runner.limit_count(count))
    ]


def run_benchmark(runner: BenchmarkRunner) -> Json:
    shutil.rmtree(runner.work_directory / "cache", ignore_errors=True)
    times = {DEMO[0]: [profile_training(runner, "point-robot", runner.work_directory / "transformer")]}
    for policy in ("diffuser", "reflex"):
        options = "--policy", policy
        times[f"train --policy {policy}"] = [
            profile_training(runner, "point-robot", runner.work_directory / policy, *options)
        ]
    run, data = get_demo_run(runner), runner.work_directory / "data"
    runner.call_job("episodes:write_training_data", run, data)
    commands = {
        "--help": [],
        "inspect": [data],
        "eval": [run],
        "play": [run, INSTRUCTION, "--param", "goal_x=-0.4", "--param", "goal_y=0.7", "--force"],
        "embed": [run, INSTRUCTION, "--force"],
        "export": [run, "--out", runner.work_directory / "exported"],
    }
    times |= {name: repeat_command(runner, 3, name, *arguments) for name, arguments in commands.items()}
    return {"commands": times, "rates": runner.call_job("flops:measure_peak_flops")["output"]}


def format_commands(commands: dict[str, list[Json]]) -> str:
    def format_row(name: str, runs: list[Json]) -> Row:
        peak = max(run["megabytes"] for run in runs)
        return f"`t2da {name}`", format_duration(*(run["seconds"] for run in runs)), format_memory(peak)

    return format_table(("Command", "Time", "Peak memory"), map(format_row, commands, commands.values()))


def format_stage_rows(run: Json, rates: dict[str, float]) -> Iterator[Row]:
    for name, stage in run["output"].items():
        yield format_stage_row(name, stage, rates)
    other_seconds = run["seconds"] - sum(stage["seconds"] for stage in run["output"].values())
    yield "the rest: imports, data, captions, the text encoder", format_duration(other_seconds), *[""] * 4


def format_stage_row(name: str, stage: Json, rates: dict[str, float]) -> Row:
    if "flops" not in stage:
        return name, format_duration(stage["seconds"]), *[""] * 4
    rate = stage["flops"] / stage["step_seconds"]
    fraction = f"{rate / rates[stage['precision']]:.0%} in {stage['precision']}"
    steps = f"{stage['steps']:,}", format_duration(stage["step_seconds"])
    return name, format_duration(stage["seconds"]), *steps, format_number(rate / 1e9), fraction


def format_profile(command: str, results: Json) -> Sequence[str]:
    """The tables of one profiled run, `results["train"]`."""
    rows = format_stage_rows(results["train"], results["rates"])
    return format_commands({command: [results["train"]]}), format_table(STAGE_HEADER, rows)


def format_tables(results: Json) -> Sequence[str]:
    commands, rates = results["commands"], results["rates"]
    demo = sum(commands[name][0]["seconds"] for name in DEMO)
    rows = list(format_stage_rows(commands[DEMO[0]][0], rates))
    for policy in ("diffuser", "reflex"):
        stage = commands[f"train --policy {policy}"][0]["output"]["policy"]
        rows.append(format_stage_row(f"instead, the policy `{policy}`", stage, rates))
    return (
        f"`make demo`, which is `train` and `play`, takes **{format_duration(demo)}**.",
        format_commands(commands),
        format_table(STAGE_HEADER, rows),
    )
