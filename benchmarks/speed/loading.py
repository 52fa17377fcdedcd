"""Loading, and then a whole run, as a log grows. It needs 5 GB of disk and 9 GB of memory."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.markdown import format_table
from benchmarks.speed.commands import profile_training
from benchmarks.speed.formatting import format_duration, format_memory
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = True
STEPS = {"csv": (200_000, 2_000_000), "parquet": (2_000_000, 20_000_000), "npz": (2_000_000, 20_000_000)}
TINY_STEPS = (20_000,)
# The data is noise, so stages are cut short. With no environment, holding out makes the most copies.
SHORT_BUDGETS = {"world.steps": 100, "language.steps": 20, "improve.model_steps": 200, "policy.steps": 300}


def run_benchmark(runner: BenchmarkRunner) -> Json:
    loaded, trained = [], []
    for extension, sizes in STEPS.items():
        for steps in TINY_STEPS if runner.tiny else sizes:
            with TemporaryDirectory() as name:
                directory = Path(name)
                runner.call_job("logs:write_log", log := directory / f"log.{extension}", steps)
                loaded.append({"format": extension} | runner.call_job("logs:time_loading", log))
                if extension == "npz":
                    run = profile_training(
                        runner,
                        log,
                        directory / "run",
                        *runner.format_overrides(SHORT_BUDGETS),
                        cache=directory,
                    )
                    step_seconds = {
                        stage: run["output"][stage]["step_seconds"] for stage in ("world", "policy")
                    }
                    trained.append({"steps": steps, "megabytes": run["megabytes"]} | step_seconds)
    return {"loaded": loaded, "trained": trained}


def format_tables(results: Json) -> Sequence[str]:
    loaded = [
        (
            run["format"],
            f"{read['steps']:,}",
            format_memory(read["megabytes"]),
            format_duration(read["seconds"]),
            format_memory(run["megabytes"]),
        )
        for run in results["loaded"]
        for read in [run["output"]]
    ]
    trained = [
        (
            f"{run['steps']:,}",
            format_duration(run["world"]),
            format_duration(run["policy"]),
            format_memory(run["megabytes"]),
        )
        for run in results["trained"]
    ]
    return (
        format_table(("Format", "Steps", "As float32", "Loading", "Peak memory"), loaded),
        format_table(("Steps", "World-model step", "Policy step", "Peak memory of a whole run"), trained),
    )
