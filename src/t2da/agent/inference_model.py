"""The pure acting step, which the actor, evaluation, the server and the export all run."""

import torch
from torch import Tensor, nn

from t2da.agent.metadata import AgentMetadata
from t2da.data.processors import Normalizer
from t2da.policies.base import Policy, Step
from t2da.runtime.backend import BackendSpec

HEADER_SIZE = 2  # the memory starts with whether the episode has started, and the condition's decrease


class InferenceModel(nn.Module):
    """A policy in the data's units.

    With chunks, the memory ends with the number of steps until the next chunk is predicted, and the current
    chunk from the latest action on.
    """

    action_low: Tensor  # (A,) the action bounds, which a user may narrow
    action_high: Tensor

    def __init__(self, metadata: AgentMetadata, normalizer: Normalizer, policy: Policy) -> None:
        super().__init__()
        self.normalizer, self.policy = normalizer, policy
        self.condition_start = metadata.condition_start
        self.condition_per_reward = metadata.condition_per_reward
        self.chunk_start = HEADER_SIZE + policy.memory_size
        chunk_memory_size = (
            1 + policy.chunk_size * len(metadata.signals.actions) if policy.chunk_size > 1 else 0
        )
        self.spec = BackendSpec(
            metadata.signals.observations,
            metadata.signals.actions,
            task_size=policy.dimensions.task_size,
            memory_size=self.chunk_start + chunk_memory_size,
            noise_size=policy.noise_size,
            needs_rewards=self.condition_per_reward != 0 or policy.reads_rewards,
            reads_rewards=policy.reads_rewards,
            remembers=policy.remembers,
            has_discrete_actions=not normalizer.schema.action.continuous_size,
            observation_shapes=dict(metadata.signals.shapes),
            image_shapes=dict(metadata.signals.images),
            chunk_size=policy.chunk_size,
            replan_interval=policy.replan_interval,
        )
        for name, bound in zip(("action_low", "action_high"), normalizer.get_action_bounds(), strict=True):
            self.register_buffer(name, bound, persistent=False)

    def forward(
        self,
        memory: Tensor,
        task: Tensor,
        observation: Tensor,
        last_action: Tensor,
        reward: Tensor,
        noise: Tensor,
        *frames: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`Backend.run_step` on tensors. With an empty memory, `last_action` and `reward` have no effect."""
        normalizer, started = self.normalizer, memory[:, :1]
        decrease = memory[:, 1:HEADER_SIZE] + self.condition_per_reward * started * reward
        step = Step(
            self.policy.dimensions.schema.split_state(normalizer.normalize_observations(observation)),
            task,
            normalizer.normalize_actions(last_action) * started,
            normalizer.normalize_rewards(reward) * started if self.policy.reads_rewards else reward,
            self.condition_start - decrease,
            noise,
            frames,
        )
        action, policy_memory = self.policy.select_action(step, memory[:, HEADER_SIZE : self.chunk_start])
        action = normalizer.denormalize_actions(action, (self.action_low, self.action_high))
        fields = [torch.ones_like(started), decrease, policy_memory]
        if self.spec.chunk_size > 1:
            countdown, chunk = self._advance_chunk(memory)
            chunk = torch.where(countdown < 0, action.flatten(1), chunk)
            fields += [torch.where(countdown < 0, self.spec.replan_interval - 1, countdown), chunk]
            action = chunk[:, : action.shape[2]]
        return action, torch.cat(fields, 1), normalizer.is_out_of_range(observation)

    @property
    def can_skip_policy(self) -> bool:
        """Whether `continue_chunk` can replace `forward` while a chunk is executed."""
        return self.spec.replan_interval > 1 and self.policy.is_memoryless and not self.spec.needs_rewards

    def continue_chunk(self, memory: Tensor, observation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The results of `forward`, without running the policy, if no row is due for a new chunk."""
        countdown, chunk = self._advance_chunk(memory)
        return (
            chunk[:, : len(self.spec.action_names)],
            torch.cat([memory[:, : self.chunk_start], countdown, chunk], 1),
            self.normalizer.is_out_of_range(observation),
        )

    def _advance_chunk(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The countdown, which is negative if a new chunk is due, and the chunk without its first action."""
        start, size = self.chunk_start, len(self.spec.action_names)
        chunk = torch.cat([memory[:, start + 1 + size :], memory[:, -size:]], 1)
        return memory[:, start : start + 1] - 1, chunk

    def finish_episode(
        self, memory: Tensor, observation: Tensor, last_action: Tensor, reward: Tensor
    ) -> Tensor:
        """`Backend.finish_episode` on tensors. An episode of no steps leaves the memory unchanged."""
        policy_memory = self.policy.finish_episode(
            memory[:, HEADER_SIZE : self.chunk_start],
            self.normalizer.normalize_observations(observation),
            self.normalizer.normalize_actions(last_action),
            self.normalizer.normalize_rewards(reward),
        )
        empty = torch.zeros_like(memory)
        next_memory = torch.cat([empty[:, :HEADER_SIZE], policy_memory, empty[:, self.chunk_start :]], 1)
        return torch.where(memory[:, :1] > 0, next_memory, memory)
