"""t2da's SAC job, and the inputs that the peers and other jobs receive."""

from pathlib import Path
from typing import Any

import numpy as np

import t2da
from t2da.collect import CollectSettings
from t2da.data.writer import write_dataset
from t2da.pipeline.collect import load_or_collect_dataset
from t2da.pipeline.run_directory import RunDirectory
from t2da.pipeline.settings import parse_overrides
from t2da.suites import SUITES, cheetah_vel


def write_with_goals(source: str, out: str) -> None:
    """Point-Robot's training episodes with the true goal after each observation, and the test goals."""
    suite, dataset = SUITES["point-robot"], t2da.read_dataset(source)
    data, steps = dataset.split("train"), suite.simulator.episode_steps
    episodes, goals = data.episodes, np.array([suite.get_task_features(task.params) for task in data.tasks])
    positions = episodes.observations.reshape(-1, steps + 1, 2)[:, :-1]  # (E, T, 2)
    np.savez(
        out,
        observations=np.dstack([positions, goals[episodes.tasks, None].repeat(steps, 1)]),
        actions=episodes.actions.reshape(-1, steps, 2),
        rewards=episodes.rewards.reshape(-1, steps),
        goals=[suite.get_task_features(task.params) for task in dataset.tasks if task.split == "test"],
    )


def write_training_data(run: str, out: str, task_count: int | None = None) -> None:
    """The cached episodes of a Point-Robot run, or those of its first `task_count` tasks."""
    manifest = RunDirectory(Path(run)).read_manifest()
    settings = CollectSettings(
        **parse_overrides({k: v for k, v in manifest.settings.items() if "." in k})["collect"]
    )
    data = load_or_collect_dataset(SUITES["point-robot"], settings, manifest.hardware)
    write_dataset(data.select_episodes(data.episodes.tasks < (task_count or len(data.tasks))), out)


def collect_cheetah_experts(out: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Each task's expert return, and the hyperparameters that the peer reuses."""
    dataset = t2da.collect_data("cheetah-vel", out=out, device="cpu", settings=settings)
    returns = dataset.origin["expert_returns"]
    tasks = [task for task in dataset.tasks if task.name in returns]
    return {
        "tasks": [
            {"velocity": float(task.params["velocity"]), "return": returns[task.name]} for task in tasks
        ],
        "advice": dataset.origin["settings"] | {"scales": cheetah_vel.SCALES.tolist()},
    }
