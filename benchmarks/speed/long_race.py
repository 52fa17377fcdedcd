"""The race to a return near the optimum, with default settings."""

from benchmarks.speed.race import ONE_THREAD, REQUIRED_OPTION, format_summary, format_tables, run_race
from benchmarks.speed.runner import BenchmarkRunner, Json

__all__ = ["ONE_THREAD", "REQUIRED_OPTION", "format_summary", "format_tables", "run_benchmark"]


def run_benchmark(runner: BenchmarkRunner) -> Json:
    return run_race(runner, "fast", seed_count=1, target=-3.5, aim=2, rates=(3e-3,))
