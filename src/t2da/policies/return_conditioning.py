"""Each step's return condition: the value that a policy is trained on, and is given while acting."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from t2da.data.episodes import Episodes
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.nn.mlp import build_mlp
from t2da.policies.dataset import TaskEmbeddings
from t2da.training.trainer import Trainer
from t2da.training.updaters import Losses, TrainingSettings

CHUNK_STEPS = 1 << 15


@dataclass(frozen=True)
class ReturnConditions:
    values: Tensor  # (N,)
    start: float = 0.0  # the condition at an episode's first step, while acting
    per_reward: float = 0.0  # its decrease for each unit of reward received

    @classmethod
    def create_zeros(cls, buffer: TrajectoryBuffer) -> "ReturnConditions":
        return cls(torch.zeros(buffer.step_count, device=buffer.device))


class RankSettings(TrainingSettings):
    """The value baseline that a step's n-step return is compared with."""

    steps: PositiveInt = Field(800, description="Gradient steps.")
    batch: PositiveInt = Field(256, description="Samples per step.")
    width: PositiveInt = Field(64, description="Width of its two hidden layers.")
    lookahead: PositiveInt = Field(20, description="Steps in the n-step return.")


def compute_returns_to_go(episodes: Episodes, target: float, device: torch.device) -> ReturnConditions:
    """The paper's condition, standardized. `target` is a quantile of the tasks' best returns."""
    assert episodes.rewards is not None
    to_go = np.concatenate(
        [rewards[::-1].cumsum()[::-1] for rewards in np.split(episodes.rewards, episodes.starts[1:])]
    )
    best = np.maximum.reduceat(to_go[episodes.starts], np.unique(episodes.tasks, return_index=True)[1])
    mean, scale = float(to_go.mean(dtype=np.float64)), float(to_go.std(dtype=np.float64)) or 1.0
    start = (float(np.quantile(best, target)) - mean) / scale
    return ReturnConditions(torch.from_numpy((to_go - mean) / scale).to(device), start, 1 / scale)


def compute_ranks(
    buffer: TrajectoryBuffer,
    embeddings: TaskEmbeddings,
    settings: RankSettings,
    target: float,
    trainer: Trainer,
) -> ReturnConditions:
    """The rank of each step's advantage within its task, from -1 to 1.

    A rank has no unit, has the same range on every task, and needs no rewards while acting.
    """
    returns = _compute_n_step_returns(buffer, settings.lookahead)
    with trainer.fork_rng("baseline"):
        input_size = buffer.schema.state_size + embeddings.primary.shape[1] + 1
        baseline = build_mlp(input_size, 1, settings.width).to(buffer.device)

    def predict_returns(indices: Tensor) -> Tensor:
        # The horizon shrinks near the time limit. The episode's own length would leak an early termination.
        batch = buffer.get_batch(indices)
        horizon = ((buffer.max_length - batch.times) / settings.lookahead).clamp(max=1)
        return baseline(torch.cat([batch.states[:, 0], embeddings.primary[batch.tasks], horizon], 1))[:, 0]

    def compute_loss(indices: Tensor) -> Losses:
        return {"loss": F.mse_loss(predict_returns(indices), returns[indices])}

    sample_indices = partial(buffer.sample_indices, settings.batch)
    trainer.fit_model("baseline", baseline, sample_indices, settings, None, compute_loss, capturable=True)
    with torch.no_grad():
        for indices in _iterate_chunks(buffer):
            returns[indices] -= predict_returns(indices)
    for advantages in returns.split(buffer.task_sizes.tolist()):
        _, groups, counts = advantages.unique(return_inverse=True, return_counts=True)  # ties share a rank
        advantages.copy_(((2 * counts.cumsum(0) - counts).double() / len(advantages) - 1)[groups])
    return ReturnConditions(returns, start=2 * target - 1)


def _compute_n_step_returns(buffer: TrajectoryBuffer, lookahead: int) -> Tensor:
    """(N,) the standardized mean reward of the next steps. After a termination, rewards are 0."""
    assert buffer.rewards is not None
    normalize = buffer.normalizer.normalize_rewards
    cumulative = F.pad(normalize(buffer.rewards).cumsum(0, dtype=torch.float64), (1, 0))
    returns = torch.empty(buffer.step_count, device=buffer.device)
    for indices in _iterate_chunks(buffer):
        episodes, _ = buffer.locate_steps(indices)
        logged = (buffer.ends[episodes] - indices).clamp(max=lookahead)
        padded = (lookahead - logged) * buffer.terminated[episodes]
        total = cumulative[indices + logged] - cumulative[indices] + padded * normalize(torch.zeros(()))
        returns[indices] = (total / (logged + padded)).float()
    return returns.sub_(returns.mean()).div_(returns.std(correction=0).clamp(min=1e-6))


def _iterate_chunks(buffer: TrajectoryBuffer) -> Iterator[Tensor]:
    for start in range(0, buffer.step_count, CHUNK_STEPS):
        yield torch.arange(start, min(start + CHUNK_STEPS, buffer.step_count), device=buffer.device)
