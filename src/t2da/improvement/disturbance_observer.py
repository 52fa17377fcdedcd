"""Improvement under unmeasured disturbances: the model is given them, and the actor estimates them."""

from collections.abc import Callable

import torch
from torch import Tensor

from t2da.improvement.ensemble import DynamicsEnsemble
from t2da.policies.dataset import PolicyDataset
from t2da.policies.hidden_state import Disturbances

GAIN = 0.3  # of each step's prediction error

type ActorFunction = Callable[[Tensor, Tensor], Tensor]  # (M, B, size) states and task embeddings -> actions


def add_disturbances(dataset: PolicyDataset, disturbances: Disturbances) -> PolicyDataset:
    """Each episode becomes a task, whose embedding starts with its disturbances."""
    values = torch.cat([disturbances.values, dataset.embeddings.primary[dataset.buffer.tasks]], 1)
    return PolicyDataset(
        dataset.buffer.separate_episodes(), dataset.embeddings.replace_values(values), dataset.conditions
    )


def observe_disturbances(
    actor: ActorFunction, ensemble: DynamicsEnsemble, disturbances: Disturbances
) -> ActorFunction:
    """For one rollout: `actor`, with estimates in place of the task embeddings' first columns.

    Given the true values, its actions would reveal them, and a policy that clones those would learn to copy
    its last action instead of correcting it.
    """
    count, last_step = len(disturbances.columns), list[Tensor]()

    def select_actions(states: Tensor, tasks: Tensor) -> Tensor:
        estimates = torch.zeros_like(tasks[..., :count])
        if last_step:
            errors = (states - ensemble.predict_next_states(*last_step))[..., disturbances.columns]
            estimates = (last_step[-1][..., :count] + GAIN * errors / disturbances.scale).clamp(
                *disturbances.values.aminmax(dim=0)
            )
        tasks = torch.cat([estimates, tasks[..., count:]], -1)
        actions = actor(states, tasks)
        last_step[:] = states, actions, tasks
        return actions

    return select_actions
