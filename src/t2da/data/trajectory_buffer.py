"""Episodes in flat tensors on the training device."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from t2da.data.batch import Batch, BatchSpec
from t2da.data.device_frames import DeviceFrames
from t2da.data.episodes import Episodes
from t2da.data.processors import Normalizer


class TrajectoryBuffer:
    """A step index counts through the buffer's episodes, end to end. Sampling uses torch's global generator.

    The data stays in its original units and each batch is normalized, so the CPU holds no second copy.
    """

    def __init__(self, episodes: Episodes, normalizer: Normalizer) -> None:
        self.normalizer, self.schema = normalizer, normalizer.schema
        self.device, to_tensor = normalizer.observation_mean.device, self._convert_array
        self.observations, self.actions = to_tensor(episodes.observations), to_tensor(episodes.actions)
        self.rewards = None if episodes.rewards is None else to_tensor(episodes.rewards)
        self.frames = {key: DeviceFrames(frames, self.device) for key, frames in episodes.frames.items()}
        self.task_count = int(episodes.tasks.max()) + 1
        # All (E,). `select_episodes` shares the data above and filters only these.
        self.lengths, self.tasks = to_tensor(episodes.lengths), to_tensor(episodes.tasks)
        self.terminated = to_tensor(episodes.terminated)
        observed = episodes.final_observed
        self.final_observed = to_tensor(np.ones(len(episodes), bool) if observed is None else observed)
        self.first_rows = to_tensor(episodes.starts)
        self.first_observations = to_tensor(episodes.starts + np.arange(len(episodes)))
        self._build_index()

    def _convert_array(self, array: np.ndarray) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # torch warns about read-only arrays
            return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def _build_index(self) -> None:
        self.ends = self.lengths.cumsum(0)
        self.starts = self.ends - self.lengths
        self.step_count, self.max_length = int(self.ends[-1]), int(self.lengths.max())
        self.task_sizes = self.lengths.new_zeros(self.task_count).index_add_(0, self.tasks, self.lengths)
        self.task_starts = self.task_sizes.cumsum(0) - self.task_sizes

    def select_episodes(self, mask: Tensor) -> "TrajectoryBuffer":
        subset = copy.copy(self)
        for name in ("lengths", "tasks", "terminated", "final_observed", "first_rows", "first_observations"):
            setattr(subset, name, getattr(self, name)[mask])
        subset._build_index()
        return subset

    def drop_cameras(self) -> "TrajectoryBuffer":
        result = copy.copy(self)
        result.schema, result.frames = replace(self.schema, images={}), {}
        return result

    def separate_episodes(self) -> "TrajectoryBuffer":
        """The same data, with each episode as a task of its own."""
        separated = copy.copy(self)
        separated.task_count = len(self.lengths)
        separated.tasks = torch.arange(separated.task_count, device=self.device)
        separated._build_index()
        return separated

    def sample_indices(self, count: int) -> Tensor:
        """(count,) step indices, uniformly."""
        return torch.randint(self.step_count, (count,), device=self.device)

    def sample_task_indices(self, tasks: Tensor) -> Tensor:
        """One step index from each of `tasks`."""
        return self.task_starts[tasks] + sample_integers_below(self.task_sizes[tasks])

    def sample_batch(self, spec: BatchSpec) -> Batch:
        return self.get_batch(self.sample_indices(spec.size), spec.context, spec.chunk)

    def locate_steps(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's episode, and its time in that episode."""
        episodes = torch.searchsorted(self.ends, indices, right=True)
        return episodes, indices - self.starts[episodes]

    def get_batch(self, indices: Tensor, context: int = 1, chunk: int = 1) -> Batch:
        """Windows of `context + chunk - 1` steps. One that would start before its episode starts with it."""
        episodes, times = self.locate_steps(indices)
        first_times = (times - context + 1).clamp(min=0)[:, None]
        return Batch(self, episodes, first_times + torch.arange(context + chunk - 1, device=self.device))

    def get_history(self, episodes: Tensor, last_times: Tensor, length: int) -> Batch:
        """Windows of `length` steps that end at (B,) `last_times`, padded on the left."""
        return Batch(self, episodes, last_times[:, None] + torch.arange(1 - length, 1, device=self.device))


def sample_integers_below(limits: Tensor) -> Tensor:
    """An integer in [0, limit) for each limit."""
    return torch.randint(1 << 62, limits.shape, device=limits.device) % limits
