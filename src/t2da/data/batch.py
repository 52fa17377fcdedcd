"""A batch of normalized trajectory windows."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from t2da.data.trajectory_buffer import TrajectoryBuffer


@dataclass(frozen=True)
class BatchSpec:
    size: int
    context: int = 1  # steps that end at the sampled one
    chunk: int = 1  # steps that start at it


class Batch:
    """B episodes at (B, L) times. Outside an episode its nearest step repeats, and `mask` is false.

    Values are gathered and normalized on first use.
    """

    task_embeddings: Tensor  # (B, D); PolicyDataset sets this and the next
    conditions: Tensor  # (B, L, 1)

    def __init__(self, buffer: "TrajectoryBuffer", episodes: Tensor, times: Tensor) -> None:
        self.buffer, self.episodes, self.tasks = buffer, episodes, buffer.tasks[episodes]  # (B,)
        self.times = torch.minimum(times.clamp(min=0), buffer.lengths[episodes, None] - 1)  # (B, L)
        self.mask = self.times == times  # (B, L)
        self.rows = buffer.first_rows[episodes, None] + self.times  # (B, L) indices of per-step arrays
        self.extras: dict[str, Any] = {}  # further samples that a method's loss needs, such as prompts

    @cached_property
    def states(self) -> Tensor:
        """(B, L, O) all observation features, concatenated."""
        return self._gather_states(0)

    @cached_property
    def next_states(self) -> Tensor:
        return self._gather_states(1)

    @property
    def observations(self) -> dict[str, Tensor]:
        """(B, L, size) for each feature."""
        return self.buffer.schema.split_state(self.states)

    @cached_property
    def next_observed(self) -> Tensor:
        """(B, L) whether the log has the next observation. Dynamics are learned from these steps only."""
        buffer, episodes = self.buffer, self.episodes[:, None]
        return self.mask & ((self.times + 1 < buffer.lengths[episodes]) | buffer.final_observed[episodes])

    @cached_property
    def actions(self) -> Tensor:  # (B, L, A)
        return self.buffer.normalizer.normalize_actions(self.buffer.actions[self.rows])

    @cached_property
    def rewards(self) -> Tensor:  # (B, L); zeros for data without rewards
        if self.buffer.rewards is None:
            return torch.zeros(self.rows.shape, device=self.buffer.device)
        return self.buffer.normalizer.normalize_rewards(self.buffer.rewards[self.rows])

    @property
    def transitions(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """s, a, r and s', each (B, L, size)."""
        return self.states, self.actions, self.rewards[..., None], self.next_states

    @property
    def observation_rows(self) -> Tensor:
        """(B, L) indices of per-observation arrays."""
        return self.buffer.first_observations[self.episodes, None] + self.times

    def gather_frames(self, key: str) -> Tensor:
        """One camera's uint8 (B, L, H, W, 3) frames."""
        return self.buffer.frames[key].gather_frames(self.observation_rows)

    def select_first_steps(self, count: int) -> "Batch":
        """The first `count` steps of each window of a PolicyDataset's batch."""
        if count == self.times.shape[1]:
            return self
        result = Batch(self.buffer, self.episodes, self.times[:, :count])
        result.mask, result.conditions = self.mask[:, :count], self.conditions[:, :count]
        result.task_embeddings = self.task_embeddings
        return result

    def get_action_chunks(self, size: int) -> tuple[Tensor, Tensor]:
        """The (B, L - size + 1, size, A) actions that start at each step, and their mask.

        With a `size` of 1, the result has no chunk axis.
        """
        if size == 1:
            return self.actions, self.mask
        return self.actions.unfold(1, size, 1).mT, self.mask.unfold(1, size, 1)

    def _gather_states(self, offset: int) -> Tensor:
        rows = self.observation_rows + offset
        return self.buffer.normalizer.normalize_observations(self.buffer.observations[rows])


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of (..., C) values where the (...) mask is true."""
    return (values.mean(-1) * mask).sum() / mask.sum().clamp(min=1)
