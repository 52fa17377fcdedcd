"""A suite's scripted policies. They run the warm-up, and label SAC's observations with target actions."""

from collections.abc import Sequence

import numpy as np

from t2da.collect.vector_env import EpisodeWithInfo, VectorEnv
from t2da.errors import UserError


class ScriptedPolicies:
    def __init__(self, envs: VectorEnv, noise_std: float) -> None:
        if not (make_policy := envs.simulator.collector_hooks.make_scripted_policy):
            raise UserError(f"{envs.simulator.name} has no scripted policy. Set collect.imitation=0.")
        self.envs, self.noise_std = envs, noise_std
        self.policies = [make_policy(task.params) for task in envs.tasks]

    def select_actions(self, tasks: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """(B,) task indices and (B, O) observations -> (B, A) actions in [-1, 1]."""
        rows = observations.copy()  # a policy may edit its input, or reuse its output buffer
        actions = [np.array(self.policies[task](row)) for task, row in zip(tasks, rows, strict=True)]
        return self.envs.bounds.normalize_actions(np.array(actions, dtype=np.float32))

    def run_episodes(self, tasks: np.ndarray, seed: Sequence[int]) -> list[EpisodeWithInfo]:
        return self.envs.run_episodes(
            tasks, lambda rows, noise: self.select_actions(tasks, rows) + self.noise_std * noise, seed
        )
