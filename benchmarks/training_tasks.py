"""A baseline's return on its training tasks, next to that of random actions.

python -m benchmarks.training_tasks RUN [RUN ...]
"""

import sys
from pathlib import Path

import t2da
from benchmarks.markdown import format_table
from benchmarks.results_table import BenchmarkTable
from t2da.evaluation.metrics import evaluate_tasks
from t2da.pipeline.run_directory import RunDirectory
from t2da.suites import SUITES

COLUMNS = ["mean_return", "random_return"]
MAX_TOTAL_STEPS = 3600  # of all the tasks' episodes: every Point-Robot task, and the first 18 elsewhere


def format_returns(results: BenchmarkTable) -> str:
    by_key = {tuple(row["name"].split(" ", 1)): row for row in results.read_rows()}
    suites = [name for name in SUITES if any(suite == name for suite, _ in by_key)]
    returns = {key: row["mean_return"] for key, row in sorted(by_key.items(), key=lambda pair: pair[0][1])}
    returns |= {(suite, "Random actions"): row["random_return"] for (suite, _), row in by_key.items()}
    cells = {key: f"{float(value):.1f}" for key, value in returns.items()}
    methods = dict.fromkeys(method for _, method in cells)
    rows = [[method, *(cells.get((suite, method), "") for suite in suites)] for method in methods]
    return format_table(["Policy", *suites], rows)


def add_run(results: BenchmarkTable, run: Path) -> None:
    manifest = RunDirectory(run).read_manifest()
    suite, settings = SUITES[manifest.suite], manifest.settings
    tasks = [task for task in manifest.tasks if task.split == "train"][
        : MAX_TOTAL_STEPS // suite.simulator.episode_steps
    ]

    def run_benchmark(name: str, seed: int) -> dict[str, float]:
        scores = evaluate_tasks(t2da.load(run), suite, tasks)
        return {column: scores[column] for column in COLUMNS}

    method = settings["policy"] + " (w/ goal)" * settings.get("policy.with_goal", False)
    results.add_missing_rows([f"{suite.name} {method}"], [settings["seed"]], run_benchmark)


if __name__ == "__main__":
    results = BenchmarkTable("training_tasks", COLUMNS)
    for run in sys.argv[1:]:
        add_run(results, Path(run))
    print(format_returns(results))
