"""Rollouts of SAC's actor, for exploration, checkpoint evaluation and dataset recording."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import fields

import numpy as np
import torch
from scipy.special import erf
from torch import Tensor

from t2da.collect.checkpoints import Checkpoints
from t2da.collect.sac import SquashedGaussianActor
from t2da.collect.task_sharing import TaskSharing
from t2da.collect.vector_env import EpisodeWithInfo, VectorEnv
from t2da.data.episodes import Episode, Episodes
from t2da.errors import UserError
from t2da.training.updaters import StateDict


def sample_seed() -> int:
    """Uses torch's global generator, which the training loop saves and restores."""
    return int(torch.randint(2**62, ()))


class RolloutWorker:
    def __init__(
        self, envs: VectorEnv, sharing: TaskSharing, actor: SquashedGaussianActor, device: torch.device
    ) -> None:
        self.envs, self.sharing, self.actor, self.device = envs, sharing, actor, device
        self.all_tasks = np.arange(len(envs.tasks))
        self.acting_actor = deepcopy(actor)  # holds the weights of the current rollouts

    def run_actor(
        self, tasks: np.ndarray, weights: StateDict, seed: Sequence[int], stochastic: bool = True
    ) -> list[EpisodeWithInfo]:
        """One episode for each of (L,) task indices. `weights` has L members, or one for all tasks."""
        # Assigned once, because a functional_call in each step would cost more than the network.
        for name, parameter in self.acting_actor.named_parameters():
            parameter.data = weights[name].to(self.device)
        shape = len(next(iter(weights.values()))), -1

        def split_by_member(rows: np.ndarray) -> Tensor:
            return torch.as_tensor(rows, dtype=torch.float32, device=self.device).unflatten(0, shape)

        @torch.no_grad()
        def select_actions(observations: np.ndarray, noise: np.ndarray) -> np.ndarray:
            inputs = self.sharing.build_inputs(observations, tasks)
            arguments = split_by_member(inputs), split_by_member(noise * stochastic)
            actions = self.acting_actor.sample_actions(*arguments).flatten(0, 1).cpu().numpy()
            if np.isnan(actions).any():
                raise UserError(
                    "SAC diverged: its actions are NaN. Lower collect.learning_rate, or scale the "
                    "environment's observations and rewards down."
                )
            return self.sharing.permute_actions(actions, tasks)

        with _use_one_torch_thread():
            return self.envs.run_episodes(tasks, select_actions, seed)

    def run_current_actor(self, tasks: np.ndarray, seed: Sequence[int]) -> list[EpisodeWithInfo]:
        weights = self.actor.state_dict()
        if self.sharing.member_count > 1:
            members = torch.as_tensor(self.sharing.task_members[tasks], device=self.device)
            weights = {name: value[members] for name, value in weights.items()}
        return self.run_actor(tasks, weights, seed)

    def run_random_policy(self, tasks: np.ndarray, seed: Sequence[int]) -> list[EpisodeWithInfo]:
        """`erf` maps the standard normal noise to uniform actions."""
        return self.envs.run_episodes(tasks, lambda _, noise: erf(noise / np.sqrt(2)), seed)

    def evaluate_actor(self, weights: StateDict, episode_count: int, stochastic: bool = True) -> np.ndarray:
        """(T,) the mean return on every task."""
        seed = sample_seed()
        runs = (self.run_actor(self.all_tasks, weights, (seed, i), stochastic) for i in range(episode_count))
        return np.mean(
            [np.asarray(Episodes.concatenate_episodes(episodes).compute_returns()) for episodes in runs],
            axis=0,
        )


class EpisodeRecorder:
    """An `Updater`, so that recording can resume. One update records an episode of every task."""

    def __init__(self, worker: RolloutWorker, checkpoints: Checkpoints, plan: np.ndarray) -> None:
        """`plan` is (episodes, T): the checkpoint index of each episode."""
        self.worker, self.checkpoints, self.plan = worker, checkpoints, plan
        self.episodes: list[Episode] = []

    def update(self, step: int) -> dict[str, float]:
        weights = self.checkpoints.gather_weights(self.plan[step], self.worker.sharing.task_members)
        episodes = self.worker.run_actor(self.worker.all_tasks, weights, (sample_seed(),))
        self.episodes += episodes
        return {"return": float(np.asarray(Episodes.concatenate_episodes(episodes).compute_returns()).mean())}

    def get_state(self, finished: bool) -> StateDict:
        joined = Episodes.concatenate_episodes(self.episodes)
        arrays = {field.name: getattr(joined, field.name) for field in fields(joined)}
        return {
            name: torch.from_numpy(array) for name, array in arrays.items() if isinstance(array, np.ndarray)
        }

    def load_state(self, state: StateDict, finished: bool) -> None:
        self.episodes = list(Episodes(**{name: tensor.numpy() for name, tensor in state.items()}))


@contextmanager
def _use_one_torch_thread() -> Iterator[None]:
    """Torch's idle threads busy-wait on the cores that the environments need."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
