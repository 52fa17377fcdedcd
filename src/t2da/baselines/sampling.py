"""Sampling by task and by return."""

import torch
from torch import Tensor
from torch.nn import functional as F

from t2da.data.batch import Batch
from t2da.data.trajectory_buffer import TrajectoryBuffer, sample_integers_below


def sample_tasks(buffer: TrajectoryBuffer, count: int) -> Tensor:
    return torch.randint(buffer.task_count, (count,), device=buffer.device)


def sample_transitions(buffer: TrajectoryBuffer, tasks: Tensor, count: int) -> Batch:
    """`count` steps from each of M tasks, as (M * count, 1)."""
    return buffer.get_batch(buffer.sample_task_indices(tasks.repeat_interleave(count)))


class ReturnIndex:
    """A buffer's episodes, sorted by task and by return. Returns are divided by the reward scale."""

    def __init__(self, buffer: TrajectoryBuffer) -> None:
        assert buffer.rewards is not None
        rewards = buffer.rewards / buffer.normalizer.reward_scale
        self.cumulative = F.pad(rewards.cumsum(0, dtype=torch.float64), (1, 0))
        self.end_rows = buffer.first_rows + buffer.lengths
        returns = (self.cumulative[self.end_rows] - self.cumulative[buffer.first_rows]).float()
        order = returns.argsort(descending=True, stable=True)
        self.ranked = order[buffer.tasks[order].argsort(stable=True)]  # by task, then by descending return
        self.counts = buffer.tasks.bincount()
        self.starts = self.counts.cumsum(0) - self.counts

    def get_returns_to_go(self, batch: Batch) -> Tensor:
        """(B, L, 1)."""
        totals = self.cumulative[self.end_rows[batch.episodes, None]]
        return (totals - self.cumulative[batch.rows]).float()[..., None]

    def sample_episodes(self, tasks: Tensor, top_k: int = 0) -> Tensor:
        """One of each task's `top_k` best episodes, or of all of them if `top_k` is 0."""
        counts = self.counts[tasks].clamp(max=top_k) if top_k else self.counts[tasks]
        return self.ranked[self.starts[tasks] + sample_integers_below(counts)]

    def sample_histories(self, tasks: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """(B, count) distinct episodes of each task by ascending return, and a mask of the real ones."""
        counts = self.counts[tasks, None]
        indices = torch.arange(max(int(counts.max()), count), device=tasks.device)
        priorities = torch.rand(len(tasks), len(indices), device=tasks.device) + (indices < counts)
        ranks = priorities.topk(count).indices.sort(descending=True).values
        return self.ranked[self.starts[tasks, None] + ranks.minimum(counts - 1)], ranks < counts
