"""Returns on the authors' Point-Robot data, and an ablation of each addition. Resumable.

python -m benchmarks.point_robot DATA --runs DIRECTORY [--seeds 0 1 2] [--only NAME ...]
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import t2da
from benchmarks.results_table import BenchmarkTable, parse_arguments
from t2da.suites import SUITES

SUITE = SUITES["point-robot"]
METHODS: dict[str, dict[str, Any]] = {
    "fast transformer": {},
    "fast diffuser": {"policy": "diffuser"},
    "fast reflex": {"policy": "reflex"},
    "small transformer": {"preset": "small"},
    "small diffuser": {"preset": "small", "policy": "diffuser"},
}
ABLATIONS: dict[str, dict[str, Any]] = {
    "no improvement": {"settings": {"improve.enabled": False}},
    "return-to-go, given rewards": {"settings": {"policy.condition": "return"}},
    "no quantities": {"settings": {"language.quantities": False}},
    "no suite captions": {"settings": {"language.suite_captions": 0}},
    "no rewordings": {"settings": {"language.rewordings": False}},
    "no refusal": {"settings": {"language.refusal": False}},
    "rewards times 1000": {"rewards": (1000, 0)},
    "rewards plus 10": {"rewards": (1, 10)},
}
VARIANTS = METHODS | ABLATIONS
RETURN_COLUMNS = ["test_return", "swapped_return", "fresh_return", "fresh_regret"]
LANGUAGE_COLUMNS = ["phrasing_regret", "appendix_h_regret", "valid_refused_%", "invalid_refused_%"]
DRIFT_COLUMNS = ["hold_error", "switch_error"]
# Model-written, and none of them is among the unrelated instructions used in training.
UNRELATED = Path(__file__).with_name("unrelated_instructions.txt").read_text().splitlines()


def sample_out_of_range() -> list[str]:
    rng, families = Random(0), [*SUITE.instruction_generator.families["test"], "pair", "axes", "directions"]
    goals = [rng.sample([rng.choice((-1, 1)) * rng.uniform(2, 50), rng.uniform(-3, 3)], 2) for _ in range(50)]
    return [
        SUITE.instruction_generator.write_paraphrase({"goal_x": x, "goal_y": y}, rng.choice(families), rng)
        for x, y in goals
    ]


def measure_drift(agent: t2da.Agent) -> dict[str, float]:
    """The maximum distance from 20 fresh goals over steps 30 to 1,000, and 30 steps after they swap."""
    tasks = SUITE.sample_tasks("fresh", "test", 20)
    goals, instructions = (
        np.array([SUITE.evaluation_spec.get_goal_position(t.params) for t in tasks]),
        [t.instruction for t in tasks],
    )
    actor, positions = agent.instruct(instructions, force=True), [np.zeros((20, 2))]
    for step in range(1030):
        if step == 1000:
            actor.instruct(instructions[::-1], force=True)
        positions.append(positions[-1] + 0.1 * actor.act(positions[-1]))
    hold_errors, switch_errors = np.array(positions[30:1001]) - goals, positions[-1] - goals[::-1]
    return {
        name: float(np.linalg.norm(errors, axis=-1).max())
        for name, errors in zip(DRIFT_COLUMNS, (hold_errors, switch_errors), strict=True)
    }


def run_benchmark(data: Path, runs: Path, name: str, seed: int) -> dict[str, Any]:
    options, dataset = dict(VARIANTS[name]), t2da.read_dataset(data)
    scale, offset = options.pop("rewards", (1, 0))
    dataset = replace(
        dataset, episodes=replace(dataset.episodes, rewards=dataset.episodes.rewards * scale + offset)
    )
    run = runs / re.sub(r"\W+", "-", f"{name} {seed}")
    agent = t2da.train(dataset, run, suite=SUITE.name, seed=seed, **options)
    results = json.loads((run / "results.json").read_text())
    test, fresh, phrasings = results["scores"], results["fresh"], results["phrasings"]
    valid_refused = [
        row["refusal"] is not None for scores in (fresh, *phrasings.values()) for row in scores["tasks"]
    ]
    invalid_refused = [
        result.refusal_reason is not None
        for result in agent.instruction_processor.interpret(UNRELATED + sample_out_of_range())
    ]
    values = [
        *(test["mean_return"], test["swapped_return"], fresh["mean_return"], fresh["mean_regret"]),
        float(np.mean([phrasings[family]["mean_regret"] for family in ("radio", "wish")])),
        float(np.mean([phrasings[family]["mean_regret"] for family in ("noisy", "conversational")])),
        100 * float(np.mean(valid_refused)),
        100 * float(np.mean(invalid_refused)),
    ]
    return dict(zip(RETURN_COLUMNS + LANGUAGE_COLUMNS, values, strict=True)) | (
        {} if agent.needs_rewards else measure_drift(agent)
    )


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, list(VARIANTS), has_data=True)
    table = BenchmarkTable("point_robot", RETURN_COLUMNS + LANGUAGE_COLUMNS + DRIFT_COLUMNS)
    table.add_missing_rows(
        arguments.only,
        arguments.seeds,
        lambda name, seed: run_benchmark(arguments.data, arguments.runs, name, seed),
    )
    print(table.to_markdown())
