"""A training step of each stage that can be captured as a CUDA graph, with and without capture."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.speed.jobs.workload import EPISODE_STEPS, sample_episodes
from t2da.data.dataset import Dataset
from t2da.data.episodes import Episode, Episodes
from t2da.data.processors import Normalizer
from t2da.data.tasks import Task
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.features import FeatureMetadata
from t2da.improvement.ensemble import fit_ensemble
from t2da.improvement.model_based import optimize_actor, train_bc_policy
from t2da.pipeline.policy_training import train_policy
from t2da.pipeline.settings import resolve_settings
from t2da.policies import find_policy
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.policies.return_conditioning import compute_ranks
from t2da.training.cuda_graph import WARMUP_STEPS
from t2da.training.device import DeviceSettings
from t2da.training.trainer import Trainer
from t2da.training.updaters import TrainingSettings, Updater
from t2da.world_model import train_world_model

TASK_COUNT = 10
POLICIES = {"paper": ("transformer", "diffuser"), "fast": ("transformer", "diffuser", "reflex")}


@dataclass(frozen=True)
class TimingTrainer(Trainer):
    """Times `step_count` steps of each stage in place of training it."""

    is_graphed: bool = False
    step_count: int = 1
    timings: dict[str, dict[str, float]] = field(default_factory=dict)  # by stage

    def fit_model(
        self, stage: str, model: Any, sample_batch: Any, settings: TrainingSettings, *args: Any, **kwargs: Any
    ) -> None:
        settings = settings.model_copy(update={"cuda_graph": self.is_graphed})
        super().fit_model(stage, model, sample_batch, settings, *args, **kwargs)

    def run_updater(self, stage: str, updater: Updater, steps: int, callback: Any = None) -> list[Any]:
        with self.fork_rng(stage):
            for count in (WARMUP_STEPS + 2, self.step_count):
                started = time.perf_counter()
                losses = [updater.update(step)["loss"] for step in range(count)]
                loss = float(losses[-1])  # waits for the device
        seconds = (time.perf_counter() - started) / self.step_count
        self.timings[stage] = {"seconds": seconds, "steps": steps, "loss": loss}
        return []


def time_stages(device: str, step_count: int) -> dict[str, Any]:
    """For each stage, its timing without capture and then with it."""
    parts = zip(*sample_episodes(EPISODE_STEPS + 1), strict=True)
    episodes = Episodes.concatenate_episodes(
        [Episode(*arrays, False, index % TASK_COUNT) for index, arrays in enumerate(parts)]
    )
    tasks = tuple(Task(f"task_{index}", "train", ("go",)) for index in range(TASK_COUNT))
    data = Dataset(tasks, episodes, FeatureMetadata.from_sizes(4, 2))
    hardware = DeviceSettings.detect_device(device)
    buffer = TrajectoryBuffer(episodes, Normalizer.from_dataset(data).to(hardware.device))
    embeddings = TaskEmbeddings.from_matrix(torch.eye(TASK_COUNT, device=hardware.device))
    dataset, results = PolicyDataset(buffer, embeddings, buffer.rewards), dict[str, list[Any]]()

    def time_both(label: str, run_stages: Callable[..., Any], *arguments: Any) -> None:
        for is_graphed in (False, True):
            run_stages(
                *arguments, trainer := TimingTrainer(hardware, is_graphed=is_graphed, step_count=step_count)
            )
            for stage, timing in trainer.timings.items():
                results.setdefault(name := label.format(stage=stage), []).append(timing)
                print(f"{name}, {is_graphed=}: {timing}", file=sys.stderr)

    def run_improvement(trainer: Trainer) -> None:
        settings = resolve_settings("fast")
        compute_ranks(buffer, embeddings, settings.rank, settings.policy.target, trainer)
        actor = train_bc_policy("imitator", dataset, settings.improve, trainer)
        ensemble = fit_ensemble(buffer, buffer, embeddings, settings.improve, trainer)
        optimize_actor(actor, ensemble, dataset, settings.improve.horizon, settings.improve, trainer)

    for preset, names in POLICIES.items():
        for name in names:
            settings = resolve_settings(preset, name).policy
            time_both(f"{preset}: {name}", train_policy, find_policy(name), settings, dataset)
        time_both(f"{preset}: world", train_world_model, buffer, resolve_settings(preset).world)
    time_both("fast: {stage}", run_improvement)
    return {"device": "CPU" if device == "cpu" else torch.cuda.get_device_name(), "stages": results}
