"""A training step of the main stages on a GPU, with and without graph capture. It needs no peers."""

from collections.abc import Sequence

from benchmarks.markdown import Row, format_table
from benchmarks.speed.formatting import format_duration, format_ratio
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = False
IS_OPTIONAL = True
STEP_COUNT = 100


def run_benchmark(runner: BenchmarkRunner) -> Json:
    return runner.call_job("gpu_steps:time_stages", "cuda", runner.limit_count(STEP_COUNT))["output"]


def format_tables(results: Json) -> Sequence[str]:
    def format_row(name: str, timings: list[Json]) -> Row:
        eager, graphed = (timing["seconds"] for timing in timings)
        steps = timings[0]["steps"]
        durations = format_duration(eager), format_duration(graphed)
        return (
            name,
            *durations,
            format_ratio([graphed], [eager]),
            f"{steps:,}",
            format_duration(steps * graphed),
        )

    header = "Preset: stage", "A step, eager", "Captured", "Ratio", "Steps", "Steps x captured"
    stages = results["stages"]
    return format_table(header, map(format_row, stages, stages.values())), f"{results['device']}."
