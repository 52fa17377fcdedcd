"""The interface between an Actor and the code that runs its policy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class BackendSpec:
    observation_names: tuple[str, ...]
    action_names: tuple[str, ...]
    task_size: int
    memory_size: int
    noise_size: int
    needs_rewards: bool  # for the return-to-go, or because the policy reads them
    reads_rewards: bool
    remembers: bool
    has_discrete_actions: bool = False  # whether every action is categorical
    observation_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of nested arrays
    image_shapes: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # (H, W) of each camera
    # The actions that are predicted at once, and how many are executed before the next prediction. With a
    # `chunk_size` above 1, the memory ends with the steps until that prediction, then the remaining actions.
    chunk_size: int = 1
    replan_interval: int = 1

    @property
    def input_sizes(self) -> dict[str, int]:
        """The vector arguments of `Backend.run_step`, in order."""
        return {
            "memory": self.memory_size,
            "task": self.task_size,
            "observation": len(self.observation_names),
            "last_action": len(self.action_names),
            "reward": 1,
            "noise": self.noise_size,
        }


class Backend(Protocol):
    """Pure functions of float32 (B, size) arrays in the data's units. An empty memory is all zeros."""

    spec: BackendSpec

    def run_step(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The action, the next memory, and (B,) whether the observation is out of range.

        The inputs of `spec.input_sizes` are followed by uint8 (B, H, W, 3) frames for each camera.
        """

    def finish_episode(self, *inputs: np.ndarray) -> np.ndarray:
        """The next episode's memory, from the final memory, observation vector, action and reward."""
