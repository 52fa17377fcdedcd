"""Algorithm Distillation (Laskin et al., 2023): a transformer trained on cross-episode learning histories."""

from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from t2da.baselines.adaptive import AdaptivePolicy, MemoryState
from t2da.baselines.defaults import SmallTransformerSettings
from t2da.baselines.sampling import ReturnIndex, sample_tasks
from t2da.data.batch import Batch
from t2da.data.trajectory_buffer import sample_integers_below
from t2da.nn.transformer import ALL, Transformer, build_position_embedding
from t2da.policies.base import PolicyDimensions, Presets, Step
from t2da.policies.components import build_action_head
from t2da.policies.dataset import PolicyDataset
from t2da.policies.memory import append_row
from t2da.training.updaters import Losses


class AdSettings(SmallTransformerSettings):
    steps: PositiveInt = Field(5000, description="Gradient steps.")
    batch: PositiveInt = Field(16, description="Learning histories per step.")
    cuda_graph: Literal[False] = Field(False, description="Sampling a history synchronizes with the host.")
    episodes: int = Field(4, ge=2, description="Episodes in a history, the current one included.")
    context: PositiveInt = Field(20, description="Latest steps that are kept of each episode.")


class AlgorithmDistillation(AdaptivePolicy):
    """A token is (s_t, a_{t-1}, r_{t-1}, t, mask), so T steps make T + 1 tokens."""

    Settings = AdSettings
    presets: ClassVar[Presets] = {
        "paper": {"layers": 3, "heads": 8, "width": 256, "dropout": 0.05, "context": 200, "batch": 24}
        | {"steps": 100_000, "learning_rate": 3e-4, "warmup": 10_000}
        | {"schedule": "constant", "bfloat16": True}
    }
    settings: AdSettings

    def __init__(self, settings: AdSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        self.length = min(settings.context, dimensions.episode_steps) + 1  # tokens per episode
        input_size = dimensions.state_size + dimensions.action_size + 1
        self.embedding = nn.Linear(input_size, settings.width)
        self.positions = build_position_embedding(dimensions.episode_steps + 1, settings.width)
        self.trunk = Transformer(settings, causal=True)
        self.action_head = build_action_head(dimensions.schema, settings.width)
        episode_shape, past_count = (self.length, input_size + 2), settings.episodes - 1
        self.add_memory_fields(episode=episode_shape, episode_return=(1,))
        self.add_memory_fields(past_episodes=(past_count, *episode_shape), past_returns=(past_count, 1))

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        super().fit_statistics(dataset)
        self.return_index = ReturnIndex(dataset.buffer)

    def compute_hidden(self, tokens: Tensor, queries: slice = ALL) -> Tensor:
        """(B, L, C) -> (B, queries, W). Attention crosses episode boundaries."""
        times = tokens[..., -2].long().clamp(0, self.dimensions.episode_steps)
        embedded = self.embedding(tokens[..., :-2]) + self.positions(times)
        return self.trunk(embedded, tokens[..., -1] > 0, queries=queries)

    def sample_batch(self, dataset: PolicyDataset) -> Batch:
        """Consecutive rows form a history: one task's episodes by ascending return, a proxy for their age."""
        buffer, tasks = dataset.buffer, sample_tasks(dataset.buffer, self.settings.batch)
        episodes, episode_mask = self.return_index.sample_histories(tasks, self.settings.episodes)
        episodes = episodes.flatten()
        last_times = sample_integers_below(buffer.lengths[episodes] + 1).clamp(min=self.length - 1)
        batch, previous = (buffer.get_history(episodes, last_times - lag, self.length) for lag in (0, 1))
        batch.extras = {"previous": previous, "episode_mask": episode_mask.view(-1, 1)}
        return batch

    def forward(self, batch: Batch) -> Losses:
        previous = batch.extras["previous"]
        has_previous, (_, actions, rewards, next_states) = previous.mask[..., None], previous.transitions
        states = torch.where(has_previous, next_states, batch.states)
        values = [each * has_previous for each in (actions, rewards, previous.times[..., None] + 1)]
        mask = (batch.mask | previous.mask) & batch.extras["episode_mask"]
        tokens = torch.cat([states, *values, mask[..., None]], -1)
        hidden = self.compute_hidden(tokens.view(self.settings.batch, -1, tokens.shape[-1]))
        hidden = hidden.view(*mask.shape, -1)
        return {"loss": self.action_head.compute_loss(hidden, batch.actions, batch.mask & mask)}

    def observe_transition(
        self, memory: MemoryState, action: Tensor, reward: Tensor, next_state: Tensor
    ) -> MemoryState:
        token = next_state, action, reward, memory["time"], torch.ones_like(reward)
        episode_return = memory["episode_return"] + reward + self.reward_offset
        return {"episode": append_row(memory["episode"], *token), "episode_return": episode_return}

    def compute_action(self, memory: MemoryState, step: Step) -> tuple[Tensor, MemoryState]:
        time, past = memory["time"], memory["past_episodes"]
        zeros = time.new_zeros(len(time), self.dimensions.action_size + 2)  # token 0: action, reward and time
        initial = append_row(memory["episode"], memory["state"], zeros, torch.ones_like(time))
        episode = torch.where(time[..., None] > 0, memory["episode"], initial)
        ascending = past.gather(1, memory["past_returns"].argsort(1)[..., None].expand_as(past))
        hidden = self.compute_hidden(torch.cat([ascending.flatten(1, 2), episode], 1), slice(-1, None))
        return self.action_head(hidden)[:, 0], {"episode": episode}

    def get_persistent_fields(self, memory: MemoryState) -> MemoryState:
        return {
            "past_episodes": torch.cat([memory["past_episodes"][:, 1:], memory["episode"][:, None]], 1),
            "past_returns": append_row(memory["past_returns"], memory["episode_return"]),
        }
