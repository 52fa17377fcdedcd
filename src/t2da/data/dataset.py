"""A dataset: tasks, their episodes, and the metadata of the features."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from t2da.data.episodes import Episodes
from t2da.data.frames import select_frames
from t2da.data.tasks import Split, Task
from t2da.errors import UserError
from t2da.features import FeatureMetadata


@dataclass(frozen=True)
class Dataset:
    tasks: tuple[Task, ...]  # with or without episodes
    episodes: Episodes
    signals: FeatureMetadata
    origin: dict[str, Any] = field(default_factory=dict)  # how it was collected; "suite" names the suite
    warnings: tuple[str, ...] = ()
    gaps: int = 0  # the number of gaps in time or step numbers, at which episodes were split
    longest_gap: float = 0.0  # seconds

    def split(self, split: Split) -> "Dataset":
        """The tasks of one split that have episodes, renumbered. Nothing of another split remains."""
        episodes = self.episodes
        mask = np.array([task.split == split for task in self.tasks])[episodes.tasks]
        if not len(indices := np.flatnonzero(mask)):
            raise UserError(f"No task of the {split} split has episodes.")
        first, last = int(indices[0]), int(indices[-1])
        if last - first + 1 > len(indices):
            return self.select_episodes(mask)
        # The episodes are contiguous, so views avoid a copy.
        start, stop = episodes.starts[first], episodes.starts[last] + episodes.lengths[last]
        return self._select_rows(mask, slice(start, stop), slice(start + first, stop + last + 1))

    def select_episodes(self, mask: np.ndarray) -> "Dataset":
        """A copy of the episodes in (E,) `mask`, with their tasks renumbered."""
        lengths = self.episodes.lengths
        return self._select_rows(mask, np.repeat(mask, lengths), np.repeat(mask, lengths + 1))

    def _select_rows(
        self, mask: np.ndarray, step_rows: np.ndarray | slice, observation_rows: np.ndarray | slice
    ) -> "Dataset":
        episodes = self.episodes
        old_indices, task_indices = np.unique(episodes.tasks[mask], return_inverse=True)
        subset = Episodes(
            episodes.observations[observation_rows],
            episodes.actions[step_rows],
            None if episodes.rewards is None else episodes.rewards[step_rows],
            episodes.lengths[mask],
            episodes.terminated[mask],
            task_indices,
            None if episodes.final_observed is None else episodes.final_observed[mask],
            select_frames(episodes.frames, observation_rows),
        )
        return Dataset(tuple(self.tasks[index] for index in old_indices), subset, self.signals, self.origin)

    def compute_digest(self) -> str:
        """A hash of everything that training uses."""
        # A task table does not distinguish 2.0 from 2.
        params = [{k: v if isinstance(v, str) else v + 0.0 for k, v in t.params.items()} for t in self.tasks]
        metadata = [task.captions for task in self.tasks], params, self.signals.to_dict()
        digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
        episodes = self.episodes
        for array in (
            episodes.observations,
            episodes.actions,
            episodes.rewards,
            episodes.lengths,
            episodes.terminated,
            episodes.tasks,
            None if episodes.final_observed is None else np.flatnonzero(~episodes.final_observed),
        ):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        for key in sorted(episodes.frames):
            digest.update(episodes.frames[key].compute_digest().encode())
        return digest.hexdigest()
