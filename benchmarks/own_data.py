"""Default settings on the control problems of tests/problems.py, from CSV logs to unseen instructions.

python -m benchmarks.own_data --runs DIRECTORY [--seeds 0 1 2] [--only NAME ...]
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

import t2da
from benchmarks.results_table import BenchmarkTable, parse_arguments
from tests import problems

NO_IMPROVEMENT = {"improve.enabled": False}
VARIANTS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    **{name: (name, {}, {}) for name in problems.PROBLEMS},
    **{f"{name}, no improvement": (name, {}, NO_IMPROVEMENT) for name in problems.PROBLEMS},
    "cart, demonstrations": ("cart", {"quality": "expert", "rewards": False}, {}),
    "cart, deterministic logs": ("cart", {"quality": "deterministic"}, {}),
    "cart, deterministic logs, no improvement": ("cart", {"quality": "deterministic"}, NO_IMPROVEMENT),
}
COLUMNS = ["return", "controller", "random", "swapped", "gap_closed_%", "refused"]


def run_benchmark(runs: Path, name: str, seed: int) -> dict[str, Any]:
    problem, log_options, settings = VARIANTS[name]
    directory = runs / re.sub(r"\W+", "-", f"{name} {seed}")
    data = problems.write_logs(problem, directory / "logs", **log_options)
    t2da.train(data, directory / "run", env=f"tests.problems:{problem}-v0", seed=seed, settings=settings)
    scores = json.loads((directory / "run" / "results.json").read_text())["scores"]
    # The controller that wrote the best logs, with the same initial states as the agent.
    tasks = [params for split, _, params in problems.sample_tasks(problem) if split == "test"] * scores[
        "episodes"
    ]
    seeds = np.random.SeedSequence(0).generate_state(len(tasks)).tolist()
    controller_return = float(
        np.mean([problems.run_episode(problem, *pair)[2].sum() for pair in zip(tasks, seeds, strict=True)])
    )
    agent_return, random = scores["mean_return"], scores["random_return"]
    values = (
        agent_return,
        controller_return,
        random,
        scores["swapped_return"],
        100 * (agent_return - random) / (controller_return - random),
        scores["refused"],
    )
    return dict(zip(COLUMNS, values, strict=True))


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, list(VARIANTS))
    table = BenchmarkTable("own_data", COLUMNS)
    table.add_missing_rows(
        arguments.only, arguments.seeds, lambda name, seed: run_benchmark(arguments.runs, name, seed)
    )
    print(table.to_markdown())
