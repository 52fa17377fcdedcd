"""Rollouts in the dynamics ensemble. No environment is involved."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from t2da.data.batch import Batch
from t2da.data.processors import Normalizer
from t2da.improvement.ensemble import DynamicsEnsemble

type RolloutPolicy = Callable[[Tensor, int], Tensor]  # (M, B, O) states and the time -> (M, B, A) actions


@dataclass(frozen=True)
class ModelRollouts:
    states: Tensor  # (M, B, T + 1, O)
    actions: Tensor  # (M, B, T, A)
    rewards: Tensor  # (M, B, T)


def run_model_rollouts(
    ensemble: DynamicsEnsemble,
    normalizer: Normalizer,
    policy: RolloutPolicy,
    initial_states: Tensor,
    tasks: Tensor,
    steps: int,
    *,
    stochastic: bool = False,
    action_noise: Tensor | None = None,
) -> ModelRollouts:
    """Each member rolls out (B, O) `initial_states` on (B, D) `tasks`, or its row of (M, B, size) ones.

    `stochastic` adds the ensemble's residual noise. `action_noise` is the standard deviation of a disturbance
    to each action after it is recorded, so that the rollouts show recovery.
    """
    members = ensemble.members
    low, high = (
        normalizer.normalize_observations(torch.full_like(normalizer.observation_mean, bound))
        for bound in (-torch.inf, torch.inf)
    )
    tasks = tasks.expand(members, -1, -1)
    path, recorded_actions = [initial_states.expand(members, -1, -1)], []
    for time in range(steps):
        recorded_actions.append(action := policy(path[-1], time))
        if action_noise is not None:
            action = (action + action_noise * torch.randn_like(action)).clamp(-1, 1)
        next_states = ensemble.predict_next_states(path[-1], action, tasks)
        if stochastic:
            next_states = torch.addcmul(next_states, torch.randn_like(next_states), ensemble.delta_noise)
        path.append(next_states.clamp(low, high))
    states, actions = torch.stack(path, 2), torch.stack(recorded_actions, 2)
    inputs = states[:, :, :-1], actions, states[:, :, 1:], tasks[:, :, None].expand(-1, -1, steps, -1)
    rewards = ensemble.reward(*(values.flatten(1, 2) for values in inputs)).view(members, -1, steps)
    return ModelRollouts(states, actions, rewards)


def replay_actions(ensemble: DynamicsEnsemble, batch: Batch, tasks: Tensor, steps: int) -> ModelRollouts:
    """Apply the batch's logged actions in the model, open loop."""

    def get_logged_actions(states: Tensor, time: int) -> Tensor:
        return batch.actions[:, time].expand(len(states), -1, -1)

    normalizer = batch.buffer.normalizer
    return run_model_rollouts(ensemble, normalizer, get_logged_actions, batch.states[:, 0], tasks, steps)
