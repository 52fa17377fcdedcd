"""How T tasks are assigned to SAC's members: one member per task, or one for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeGuard

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from t2da.collect.replay_buffer import Transitions
from t2da.collect.settings import CollectSettings
from t2da.collect.vector_env import VectorEnv
from t2da.errors import UserError
from t2da.suites.base import Simulator, Suite


class TaskSharing(ABC):
    mode: str  # the value of collect.mode
    member_count: int
    task_members: np.ndarray  # (T,) the member that learns each task
    env_count: int  # environments run in a round
    input_size: int  # I: the width of the networks' input

    @abstractmethod
    def select_tasks(self) -> np.ndarray:
        """(env_count,) distinct task indices for the next round."""

    @abstractmethod
    def build_inputs(self, observations: np.ndarray, tasks: np.ndarray) -> np.ndarray:
        """(B, O) observations and (B,) task indices -> (B, I) network inputs."""

    @abstractmethod
    def prepare_batch(self, batch: Transitions) -> Transitions:
        """Convert replayed transitions into a training batch."""

    def permute_actions(self, actions: np.ndarray, tasks: np.ndarray) -> np.ndarray:
        """(B, A) network actions and (B,) task indices -> environment actions, still in [-1, 1]."""
        return actions


class IndependentLearners(TaskSharing):
    """As in the paper: each task has a learner, which trains on that task's transitions only."""

    mode = "independent"

    def __init__(self, envs: VectorEnv) -> None:
        self.member_count = self.env_count = len(envs.tasks)
        self.task_members = np.arange(self.member_count)
        self.hooks = envs.simulator.collector_hooks
        self.input_size = self.hooks.build_independent_inputs(np.zeros((1, envs.observation_size))).shape[1]

    def select_tasks(self) -> np.ndarray:
        return np.arange(self.member_count)

    def build_inputs(self, observations: np.ndarray, tasks: np.ndarray) -> np.ndarray:
        return self.hooks.build_independent_inputs(observations)

    def prepare_batch(self, batch: Transitions) -> Transitions:
        def apply_hook(hook: Callable[[np.ndarray], np.ndarray], field: Tensor) -> Tensor:
            return field.new_tensor(hook(field.flatten(0, 1).cpu().numpy())).view(*field.shape[:2], -1)

        return batch._replace(
            observations=apply_hook(self.hooks.build_independent_inputs, batch.observations),
            rewards=batch.rewards + apply_hook(self.hooks.compute_independent_bonus, batch.info_values),
            next_observations=apply_hook(self.hooks.build_independent_inputs, batch.next_observations),
        )


class SharedLearner(TaskSharing):
    """One task-conditioned learner. Tasks differ only in reward, so any transition can be relabeled."""

    mode = "shared"

    def __init__(self, suite: Suite, envs: VectorEnv, settings: CollectSettings) -> None:
        tasks, self.hooks = envs.tasks, suite.collector_hooks
        self.features = np.stack([suite.get_task_features(task.params) for task in tasks], dtype=np.float32)
        self.member_count, self.env_count = 1, min(settings.simulators, len(tasks))
        self.task_members = np.zeros(len(tasks), dtype=np.int64)
        observation, _ = envs.envs[0].reset(seed=0)
        self.input_size = self.build_inputs(observation[None], np.zeros(1, dtype=np.int64)).shape[1]
        self.permutations = self.hooks.get_action_permutations(self.features)  # (T, A, A)
        self.relabel_weights: Tensor | None = None  # (T, T) from the source task to the relabeled task
        if settings.rescoring_radius:
            distances = cdist(self.features, self.features) / settings.rescoring_radius
            self.relabel_weights = torch.from_numpy(np.exp(-0.5 * distances**2))

    def select_tasks(self) -> np.ndarray:
        return torch.randperm(len(self.features))[: self.env_count].numpy()

    def build_inputs(self, observations: np.ndarray, tasks: np.ndarray) -> np.ndarray:
        return self.hooks.build_shared_inputs(self.features[tasks], observations)

    def permute_actions(self, actions: np.ndarray, tasks: np.ndarray) -> np.ndarray:
        if self.permutations is None:
            return actions
        return np.einsum("bwn,bn->bw", self.permutations[tasks], actions)

    def prepare_batch(self, batch: Transitions) -> Transitions:
        fields = batch.observations, batch.next_observations, batch.info_values
        observations, next_observations, info_values = (field[0].cpu().numpy() for field in fields)
        tasks = self._sample_relabel_tasks(batch.tasks.flatten().long().cpu()).numpy()
        assert self.hooks.relabel_rewards
        bonus, failed = self.hooks.shape_shared_rewards(self.features[tasks], next_observations)
        rewards = self.hooks.relabel_rewards(self.features[tasks], next_observations, info_values) + bonus
        to_tensor = batch.rewards.new_tensor
        if self.permutations is not None:
            actions = (to_tensor(self.permutations[tasks]) * batch.actions[..., None]).sum(dim=2)
            batch = batch._replace(actions=actions)
        return batch._replace(
            observations=to_tensor(self.build_inputs(observations, tasks))[None],
            rewards=to_tensor(rewards).view_as(batch.rewards),
            next_observations=to_tensor(self.build_inputs(next_observations, tasks))[None],
            terminated=torch.maximum(batch.terminated, to_tensor(failed).view_as(batch.terminated)),
        )

    def _sample_relabel_tasks(self, source_tasks: Tensor) -> Tensor:
        if self.relabel_weights is None:
            return torch.randint(len(self.features), source_tasks.shape)
        totals = self.relabel_weights[source_tasks].cumsum(dim=1)  # (B, T); faster than torch.multinomial
        return torch.searchsorted(totals, torch.rand(len(source_tasks), 1) * totals[:, -1:])[:, 0]


def uses_shared_learner(simulator: Simulator, settings: CollectSettings) -> TypeGuard[Suite]:
    can_relabel = simulator.collector_hooks.relabel_rewards is not None
    return isinstance(simulator, Suite) and can_relabel and settings.mode != "independent"


def build_task_sharing(envs: VectorEnv, settings: CollectSettings) -> TaskSharing:
    if uses_shared_learner(envs.simulator, settings):
        return SharedLearner(envs.simulator, envs, settings)
    if settings.mode == "shared":
        raise UserError(
            f"collect.mode='shared' needs reward relabeling, which {envs.simulator.name} does not define. "
            "Set collect.mode=independent."
        )
    return IndependentLearners(envs)
