"""From a new process to the first action, and `interpret`: through `load_export` and through `t2da.load`."""

from collections.abc import Sequence

from benchmarks.markdown import Row, format_table
from benchmarks.speed.commands import INSTRUCTION, get_demo_run
from benchmarks.speed.formatting import format_comparison, format_duration, format_memory
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = False
ROUNDS, TARGET_SPEEDUP = 5, 5
LOADERS = ("t2da.runtime:load_export", "t2da:load")


def run_benchmark(runner: BenchmarkRunner) -> Json:
    run, export = get_demo_run(runner), runner.work_directory / "runtime"
    runner.run_command("t2da", "export", run, "--out", export, "--force")
    paths = dict(zip(LOADERS, (export, run), strict=True))
    results: Json = {loader: {"first": []} for loader in LOADERS}
    for _ in range(runner.limit_count(ROUNDS)):
        for loader, path in paths.items():
            job = runner.call_job("first_action:time_first_action", loader, path, INSTRUCTION)
            results[loader]["first"].append(job)
    for loader, path in paths.items():
        job = runner.call_job("first_action:time_interpret", loader, path, INSTRUCTION)
        results[loader]["interpret"] = job["output"]
    return results


def _get_totals(results: Json, loader: str) -> list[float]:
    return [run["seconds"] for run in results[loader]["first"]]


def format_summary(results: Json) -> list[Row]:
    work = "From a new process to the first action: the runtime, against `t2da.load`"
    return [format_comparison(work, *(_get_totals(results, loader) for loader in LOADERS), TARGET_SPEEDUP)]


def format_tables(results: Json) -> Sequence[str]:
    def format_column(loader: str) -> dict[str, str]:
        runs = results[loader]["first"]
        return {
            **{name: format_duration(*(run["output"][name] for run in runs)) for name in runs[0]["output"]},
            "The whole process": format_duration(*_get_totals(results, loader)),
            "Peak memory": format_memory(max(run["megabytes"] for run in runs)),
            **{name: format_duration(seconds) for name, seconds in results[loader]["interpret"].items()},
        }

    runtime, pytorch = map(format_column, LOADERS)
    rows = [(name, runtime[name], pytorch[name]) for name in runtime]
    return (format_table(("Default agent", "`load_export`", "`t2da.load`"), rows),)
