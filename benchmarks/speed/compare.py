"""`t2da train point-robot` from an empty cache, against another commit's checkout on the same libraries."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.markdown import Row, format_table
from benchmarks.speed.formatting import format_comparison, format_duration, format_memory
from benchmarks.speed.runner import ROOT, BenchmarkRunner, Json

ONE_THREAD = False
REQUIRED_OPTION = "baseline"
AIM = 2


def train_checkout(runner: BenchmarkRunner, checkout: Path, run: Path, cache: Path) -> Json:
    for directory in (run, cache):
        shutil.rmtree(directory, ignore_errors=True)
    arguments = "t2da", "train", "point-robot", "--out", run, *runner.format_overrides({})
    result = runner.run_command(*arguments, cache=cache, source=checkout / "src") | {"output": None}
    scores = json.loads((run / "results.json").read_text())
    return result | {key: scores[key]["mean_return"] for key in ("scores", "fresh") if key in scores}


def run_benchmark(runner: BenchmarkRunner) -> Json:
    """This checkout's run is the one that the other parts reuse."""
    assert runner.baseline
    work, command = runner.work_directory, ["git", "-C", runner.baseline, "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    baseline = runner, runner.baseline, work / "baseline", work / "baseline-cache"
    return {
        "commit": commit,
        "ours": train_checkout(runner, ROOT, work / "transformer", work / "cache"),
        "baseline": runner.run_cached(f"compare, {commit}", train_checkout, *baseline),
    }


def format_summary(results: Json) -> list[Row]:
    work = f"`t2da train point-robot`, against commit `{results['commit']}`"
    return [format_comparison(work, [results["ours"]["seconds"]], [results["baseline"]["seconds"]], AIM)]


def format_tables(results: Json) -> Sequence[str]:
    def format_row(name: str, run: Json) -> Row:
        returns = (f"{run[key]:.2f}" if key in run else "" for key in ("scores", "fresh"))
        return name, format_duration(run["seconds"]), format_memory(run["megabytes"]), *returns

    rows = (
        format_row("This version", results["ours"]),
        format_row(f"`{results['commit']}`", results["baseline"]),
    )
    return [format_table(("", "Time", "Peak memory", "Test return", "Fresh return"), rows)]
