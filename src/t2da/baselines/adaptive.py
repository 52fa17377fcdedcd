"""The base class of the baselines that use no text, and infer their task from rewards."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from t2da.policies.base import Policy, PolicyDimensions, Step
from t2da.policies.dataset import PolicyDataset
from t2da.policies.memory import MemoryLayout
from t2da.training.updaters import TrainingSettings

MemoryState = dict[str, Tensor]  # the memory's fields by name


class AdaptivePolicy(Policy):
    """Each step observes the last transition, then acts. Adaptation changes the memory, not the weights."""

    text, reads_rewards, remembers = "none", True, True
    removed_hooks: ClassVar[Mapping[str, str]] = {
        **Policy.removed_hooks,
        "observe": "observe_transition",
        "act": "compute_action",
        "carry": "get_persistent_fields",
        "keep": "add_memory_fields",
    }
    reward_offset: Tensor  # undoes the centering of a normalized reward

    def __init__(self, settings: TrainingSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        self.register_buffer("reward_offset", torch.zeros(()))
        self.layout = MemoryLayout()
        self.add_memory_fields(time=(1,), state=(dimensions.state_size,), task=(dimensions.task_size,))

    def add_memory_fields(self, **shapes: tuple[int, ...]) -> None:
        self.layout = MemoryLayout(**self.layout.shapes, **shapes)
        self.memory_size = self.layout.size

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        normalizer = dataset.buffer.normalizer
        self.reward_offset.copy_(normalizer.reward_mean / normalizer.reward_scale)

    @abstractmethod
    def observe_transition(
        self, memory: MemoryState, action: Tensor, reward: Tensor, next_state: Tensor
    ) -> MemoryState:
        """The fields that the transition from `memory["state"]` updates."""

    @abstractmethod
    def compute_action(self, memory: MemoryState, step: Step) -> tuple[Tensor, MemoryState]:
        """The action at `memory["state"]`, and the updated fields."""

    @abstractmethod
    def get_persistent_fields(self, memory: MemoryState) -> MemoryState:
        """The fields that the next episode starts with. All others start as zeros."""

    def select_action(self, step: Step, memory: Tensor) -> tuple[Tensor, Tensor]:
        fields = self._update_fields(memory, step.state, step.last_action, step.reward)
        fields["task"] = step.task_embedding
        action, updates = self.compute_action(fields, step)
        return action, self.layout.pack_fields(fields | updates | {"time": fields["time"] + 1})

    def finish_episode(self, memory: Tensor, state: Tensor, last_action: Tensor, reward: Tensor) -> Tensor:
        persistent = self.get_persistent_fields(self._update_fields(memory, state, last_action, reward))
        return self.layout.pack_fields(self.layout.unpack_fields(torch.zeros_like(memory)) | persistent)

    def _update_fields(self, memory: Tensor, state: Tensor, action: Tensor, reward: Tensor) -> MemoryState:
        fields = self.layout.unpack_fields(memory)
        started = fields["time"] > 0  # no transition precedes an episode's first step
        for name, value in self.observe_transition(fields, action, reward, state).items():
            fields[name] = torch.where(started.view(-1, *[1] * (value.dim() - 1)), value, fields[name])
        return fields | {"state": state}
