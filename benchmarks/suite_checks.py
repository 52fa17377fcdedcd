"""Evaluate beyond a study's test tasks: Meta-World's training tasks, and Humanoid's range of speeds.

python -m benchmarks.suite_checks RUN [RUN ...]
"""

import sys
from pathlib import Path

import numpy as np

import t2da
from benchmarks.results_table import BenchmarkTable
from t2da.data.tasks import Task
from t2da.evaluation.metrics import evaluate_tasks
from t2da.pipeline.run_directory import RunDirectory
from t2da.suites import SUITES

SPEEDS = [{"velocity": speed} for speed in np.linspace(0.5, 2, 16).tolist()]
TASKS = {
    "metaworld": [task for task in SUITES["metaworld"].list_tasks() if task.split == "train"],
    "humanoid": [
        Task(str(speed), "test", (SUITES["humanoid"].instruction_generator.write_instruction(speed),), speed)
        for speed in SPEEDS
    ],
}
COLUMNS = ["mean_return", "success", "upright", "speed_error"]
EPISODES = 5

if __name__ == "__main__":
    table = BenchmarkTable("suite_checks", COLUMNS)
    for run in map(Path, sys.argv[1:]):
        manifest = RunDirectory(run).read_manifest()

        def run_benchmark(
            name: str, seed: int, run: Path = run, suite: str = manifest.suite
        ) -> dict[str, float]:
            scores = evaluate_tasks(t2da.load(run), SUITES[suite], TASKS[suite], EPISODES, controls=False)
            return {column: scores[column] for column in COLUMNS if column in scores}

        table.add_missing_rows([manifest.suite], [manifest.settings["seed"]], run_benchmark)
    print(table.to_markdown())
