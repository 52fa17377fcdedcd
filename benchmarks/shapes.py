"""Default settings on tests/shape_world.py: a camera only, and held-out combinations of color and shape.

python -m benchmarks.shapes --runs DIRECTORY [--seeds 0 1 2] [--only NAME ...]
"""

import time
from pathlib import Path
from typing import Any

import t2da
from benchmarks.results_table import BenchmarkTable, parse_arguments
from tests import shape_world

VARIANTS: dict[str, dict[str, Any]] = {
    "transformer": {},
    "diffuser": {"policy": "diffuser"},
    "reflex": {"policy": "reflex"},
    "resnet-50": {"settings": {"policy.image_encoder": "microsoft/resnet-50"}},
    "dinov2-small": {"settings": {"policy.image_encoder": "facebook/dinov2-small"}},
}
SPLITS = "train", "validation", "test"
COLUMNS = [*(f"{split}_success_%" for split in SPLITS), "training_cpu_seconds"]


def run_benchmark(runs: Path, name: str, seed: int) -> dict[str, Any]:
    dataset, start_time = shape_world.make_dataset(seed=seed), time.process_time()
    agent = t2da.train(dataset, runs / f"shapes-{name}-{seed}", seed=seed, **VARIANTS[name])
    seconds = time.process_time() - start_time
    rates = [100 * shape_world.compute_success_rate(agent.instruct, split) for split in SPLITS]
    return dict(zip(COLUMNS, [*rates, seconds], strict=True))


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, list(VARIANTS))
    table = BenchmarkTable("shapes", COLUMNS)
    table.add_missing_rows(
        arguments.only, arguments.seeds, lambda name, seed: run_benchmark(arguments.runs, name, seed)
    )
    print(table.to_markdown())
