"""Success rates on trained and held-out (verb, object) combinations, after training on each world's CSV log.

python -m benchmarks.worlds --runs DIRECTORY [--seeds 0 1 2] [--only NAME ...]

NAME is a world, or "WORLD, VARIANT" for a variant other than "default".
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

import t2da
from benchmarks.results_table import BenchmarkTable, parse_arguments
from benchmarks.worlds import WORLDS
from benchmarks.worlds.world import SPLITS, World, run_episode, sample_episodes, write_log

VARIANTS: dict[str, dict[str, Any]] = {  # the `settings` of t2da.train
    "default": {},
    "no aligned embedding": {"language.embedding_weight": 0},
    "no words": {"language.words": False},
}
BENCHMARKS = {
    name if variant == "default" else f"{name}, {variant}": (world_type, settings)
    for variant, settings in VARIANTS.items()
    for name, world_type in WORLDS.items()
}
COLUMNS = ["trained_%", "held_out_%", "trained_refused_%", "held_out_refused_%", "log_success_%"]
EPISODE_COUNT = 200


def score_split(run: Path, world_type: type[World], split: str) -> dict[str, float]:
    """Every run gets the same episodes, from a seed other than the log's. A refusal is a failure."""
    agent, rng = t2da.load(run), np.random.default_rng(1 + SPLITS.index(split))
    success_count = refusal_count = 0
    for index, (world, instruction) in enumerate(sample_episodes(world_type, split, EPISODE_COUNT, rng)):
        try:
            actor = agent.instruct(instruction, seed=index)
        except t2da.RefusedInstruction:
            refusal_count += 1
            continue
        run_episode(world, actor.act)
        success_count += world.is_successful()
    return {
        f"{split}_%": 100 * success_count / EPISODE_COUNT,
        f"{split}_refused_%": 100 * refusal_count / EPISODE_COUNT,
    }


def run_benchmark(runs: Path, name: str, seed: int) -> dict[str, float]:
    world_type, settings = BENCHMARKS[name]
    directory = runs / re.sub(r"\W+", "-", f"{name} {seed}")
    log, run = directory / "log.csv", directory / "run"
    scores = {"log_success_%": 100 * write_log(world_type, log)}
    t2da.train(log, run, seed=seed, settings=settings)
    for split in SPLITS:
        scores |= score_split(run, world_type, split)
    return scores


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, list(BENCHMARKS))
    table = BenchmarkTable("worlds", COLUMNS)
    table.add_missing_rows(
        arguments.only, arguments.seeds, lambda name, seed: run_benchmark(arguments.runs, name, seed)
    )
    print(table.to_markdown())
