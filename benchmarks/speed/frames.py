"""Decoding and sampling a camera's frames, as a dataset grows. It needs 5 GB of disk."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.markdown import format_table
from benchmarks.speed.formatting import format_duration, format_memory
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = True
FRAME_COUNTS, TINY_FRAME_COUNTS = (16_000, 160_000), (400,)


def run_benchmark(runner: BenchmarkRunner) -> Json:
    runs = []
    for count in TINY_FRAME_COUNTS if runner.tiny else FRAME_COUNTS:
        with TemporaryDirectory() as name:
            runner.call_job("videos:write_dataset", dataset := Path(name) / "dataset", count)
            runs.append({"frames": count} | runner.call_job("videos:time_reading", dataset, cache=Path(name)))
    return runs


def format_tables(results: Json) -> Sequence[str]:
    rows = [
        (
            f"{run['frames']:,}",
            format_memory(run["output"]["megabytes"]),
            *(format_duration(run["output"][key]) for key in ("decoding", "reopening", "batch")),
            format_memory(run["megabytes"]),
        )
        for run in results
    ]
    header = ("Frames", "Cache", "First read", "Later reads", "A random batch of 256", "Peak memory")
    return (format_table(header, rows),)
