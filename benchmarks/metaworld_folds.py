"""Generalization to unseen Meta-World tasks, by cross-validation over the training tasks. Resumable.

python -m benchmarks.metaworld_folds DATA --runs DIRECTORY [--seeds 0 1 2] [--only NAME ...]
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import t2da
from benchmarks.results_table import BenchmarkTable, parse_arguments

# Each held-out task has a related training task, as each of the paper's test tasks but one does.
FOLDS = (
    {"door-unlock", "window-open", "button-press-topdown", "plate-slide-side", "coffee-button"},
    {"door-lock", "window-close", "button-press-wall", "plate-slide-back", "handle-press"},
)
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "w/o text": {"language.enabled": False},
    "no word dropout": {"policy.word_dropout": 0},
    "no improvement": {"improve.enabled": False},
}
EVALUATION_SETTINGS = {"split": "validation", "episodes": 4, "fresh": 0, "report": False}
COLUMNS = {"held_out_return": "mean_return", "held_out_success": "success"}


def run_benchmark(data: Path, runs: Path, name: str, seed: int) -> dict[str, float]:
    dataset, scores = t2da.read_dataset(data).split("train"), []
    for index, fold in enumerate(FOLDS):
        tasks = tuple(
            replace(task, split="validation") if task.name in fold else task for task in dataset.tasks
        )
        run = runs / re.sub(r"\W+", "-", f"{name} {index} {seed}")
        settings = VARIANTS[name] | {"evaluation": EVALUATION_SETTINGS}
        t2da.train(replace(dataset, tasks=tasks), run, suite="metaworld", seed=seed, settings=settings)
        scores.append(json.loads((run / "results.json").read_text())["scores"])
    return {column: float(np.mean([fold[key] for fold in scores])) for column, key in COLUMNS.items()}


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, list(VARIANTS), has_data=True)
    table = BenchmarkTable("metaworld_folds", list(COLUMNS))
    table.add_missing_rows(
        arguments.only,
        arguments.seeds,
        lambda name, seed: run_benchmark(arguments.data, arguments.runs, name, seed),
    )
    print(table.to_markdown())
