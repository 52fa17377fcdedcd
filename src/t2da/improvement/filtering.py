"""Improvement without a model: clone only each task's best episodes."""

import math
from dataclasses import replace

import numpy as np
import torch

from t2da.data.dataset import Dataset
from t2da.data.episodes import Episodes
from t2da.data.processors import Normalizer
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.improvement.augmentation import augment_episodes
from t2da.improvement.settings import ImproveSettings
from t2da.policies.dataset import PolicyDataset
from t2da.training.trainer import Trainer


def filter_dataset(
    data: Dataset, dataset: PolicyDataset, fraction: float, settings: ImproveSettings, trainer: Trainer
) -> tuple[Episodes, PolicyDataset]:
    """The episodes of the best `fraction`, augmented as `settings` say, and their PolicyDataset."""
    episodes, buffer = data.episodes, dataset.buffer
    selected = (
        select_best_episodes(episodes, fraction) if fraction < 1 else np.ones(len(episodes), dtype=bool)
    )
    if settings.copies:
        indices = np.flatnonzero(selected).tolist()
        conditions = dataset.conditions.split(episodes.lengths.tolist())
        episodes = augment_episodes([episodes[index] for index in indices], settings, trainer.seed)
        normalizer = Normalizer.from_dataset(replace(data, episodes=episodes)).to(
            buffer.device
        )  # copies widen the range
        repeated = torch.cat([conditions[index].repeat(settings.copies + 1) for index in indices])
        dataset = PolicyDataset(TrajectoryBuffer(episodes, normalizer), dataset.embeddings, repeated)
    else:
        dataset = replace(
            dataset, buffer=buffer.select_episodes(torch.from_numpy(selected).to(buffer.device))
        )
    return episodes, dataset


def select_best_episodes(episodes: Episodes, fraction: float) -> np.ndarray:
    """(E,) bool: the `fraction` of each task's episodes with the highest returns, and at least one."""
    returns, selected = np.asarray(episodes.compute_returns()), np.zeros(len(episodes), dtype=bool)
    starts = np.unique(episodes.tasks, return_index=True)[1]
    for task_episodes in np.split(np.arange(len(episodes)), starts[1:]):
        selected[
            task_episodes[
                np.argsort(-returns[task_episodes], kind="stable")[: math.ceil(fraction * len(task_episodes))]
            ]
        ] = True
    return selected
