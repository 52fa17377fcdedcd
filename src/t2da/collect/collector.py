"""Collect an offline dataset from an environment and its tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from t2da.collect.checkpoints import plan_episodes
from t2da.collect.demonstrations import collect_demonstrations
from t2da.collect.rollout_worker import EpisodeRecorder, RolloutWorker
from t2da.collect.sac_training import SacUpdater
from t2da.collect.settings import CollectSettings
from t2da.collect.task_sharing import build_task_sharing, uses_shared_learner
from t2da.collect.vector_env import open_vector_env
from t2da.data.dataset import Dataset
from t2da.data.episodes import Episodes
from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.suites.base import Simulator, Suite
from t2da.training.trainer import Trainer

# These do not affect SAC training, so one cached SAC run serves all three qualities.
RECORDING_SETTINGS = {"quality", "episodes", "demonstrations"}


def collect_dataset(
    simulator: Simulator, tasks: Sequence[Task], settings: CollectSettings, trainer: Trainer
) -> Dataset:
    """Record episodes of the training tasks. Other tasks are listed in the dataset but never simulated."""
    if isinstance(simulator, Suite) and (expert := simulator.collector_hooks.expert):
        key = trainer.add_dependencies(simulator.name, repr(tuple(tasks)), settings.model_dump()).key
        directory = trainer.folder and trainer.folder / f"demonstrations-{key[:16]}"
        return collect_demonstrations(
            simulator, expert, tasks, settings, trainer.seed, trainer.hardware.threads, directory
        )
    train_indices = np.flatnonzero([task.split == "train" for task in tasks])
    with _train_sac(simulator, tasks, settings, trainer) as (updater, trainer):
        settings, checkpoints = updater.settings, updater.checkpoints
        curves = np.array(checkpoints.returns)  # (K, T)
        plan = plan_episodes(settings.quality, curves, settings.episodes)
        recorder = EpisodeRecorder(updater.worker, checkpoints, plan)
        trainer = trainer.add_dependencies(settings.model_dump(include=RECORDING_SETTINGS))
        if updater.worker.envs.image_sizes:  # a checkpoint cannot hold frames, so this stage has none
            updater.worker.envs.records_frames, trainer = True, replace(trainer, folder=None, cache=None)
        trainer.run_updater("record", recorder, settings.episodes)

    episodes, envs = Episodes.concatenate_episodes(recorder.episodes), updater.worker.envs
    origin = {
        "suite" if isinstance(simulator, Suite) else "env": simulator.name,
        "settings": settings.model_dump(exclude={"demonstrations"}),
        "seed": trainer.seed,
        "learning_curves": {"steps": checkpoints.steps, "returns": _key_by_task(envs.tasks, curves.T)},
        "expert_returns": _key_by_task(envs.tasks, updater.expert_returns),
    }
    episodes = replace(episodes, tasks=train_indices[episodes.tasks])
    return Dataset(tuple(tasks), episodes, envs.get_feature_metadata(), origin)


def score_expert(
    simulator: Simulator,
    tasks: Sequence[Task],
    settings: CollectSettings,
    trainer: Trainer,
    scored: Sequence[Task],
    episodes: int = 10,
) -> dict[str, float]:
    """The mean return on each `scored` task of the expert that `collect_dataset` trains with these arguments.

    Its checkpoint is selected on the training tasks. SAC runs again unless `trainer` has the same `folder`
    or `cache` as in that call.
    """
    if not uses_shared_learner(simulator, settings):
        raise UserError(
            f"Only a shared learner can be scored on other tasks, but {simulator.name} with collect.mode="
            f"{settings.mode!r} has independent learners. Their returns are in origin['expert_returns']."
        )
    if not scored or episodes < 1:
        raise UserError(f"score_expert needs a task and an episode, but got {len(scored)=} and {episodes=}.")
    with (
        _train_sac(simulator, tasks, settings, trainer) as (updater, _),
        open_vector_env(simulator, scored, settings.longest_episode, trainer.hardware.threads) as envs,
        trainer.fork_rng("expert"),
    ):
        worker = RolloutWorker(envs, build_task_sharing(envs, settings), updater.sac.actor, trainer.device)
        expert = updater.checkpoints.select_experts(updater.sharing.task_members)
        return _key_by_task(scored, worker.evaluate_actor(expert, episodes, stochastic=False))


@contextmanager
def _train_sac(
    simulator: Simulator, tasks: Sequence[Task], settings: CollectSettings, trainer: Trainer
) -> Iterator[tuple[SacUpdater, Trainer]]:
    """Yield SAC trained on the training tasks, and a trainer for the stages that depend on it."""
    tasks = [task for task in tasks if task.split == "train"]
    if not tasks:
        raise UserError("There is nothing to collect: no task is in the train split.")
    with open_vector_env(simulator, tasks, settings.longest_episode, trainer.hardware.threads) as envs:
        sharing = build_task_sharing(envs, settings)
        settings = settings.model_copy(update={"mode": sharing.mode})
        trainer = trainer.add_dependencies(
            simulator.name,
            [dict(task.params) for task in tasks],
            settings.model_dump(exclude=RECORDING_SETTINGS),
        )
        with trainer.fork_rng("sac"):
            updater = SacUpdater(envs, sharing, settings, trainer.hardware)
        trainer.run_updater("sac", updater, updater.round_count)
        yield updater, trainer


def _key_by_task(tasks: Sequence[Task], values: np.ndarray) -> dict[str, Any]:
    return dict(zip((task.name for task in tasks), values.tolist(), strict=True))
