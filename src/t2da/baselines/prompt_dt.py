"""Prompt-DT (Xu et al., 2022): a decision transformer prompted with a segment of another episode."""

from typing import ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.baselines.adaptive import AdaptivePolicy, MemoryState
from t2da.baselines.defaults import SmallTransformerSettings
from t2da.baselines.sampling import ReturnIndex, sample_tasks
from t2da.data.batch import Batch
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.nn.transformer import Transformer, build_position_embedding
from t2da.policies.base import PolicyDimensions, PolicySettings, Presets, Step
from t2da.policies.components import build_action_head
from t2da.policies.dataset import PolicyDataset
from t2da.policies.memory import append_row
from t2da.training.updaters import Losses


class PromptDtSettings(SmallTransformerSettings, PolicySettings):
    condition: Literal["return"] = Field("return", description="The return-to-go.")
    steps: PositiveInt = Field(9000, description="Gradient steps.")
    batch: PositiveInt = Field(96, description="Windows per step.")
    context: PositiveInt = Field(4, description="Steps of history.")
    tokens_per_step: Literal[1, 3] = Field(1, description="3 gives return, state and action a token each.")
    prompt: PositiveInt = Field(5, description="Steps in a prompt.")
    prompt_episodes: NonNegativeInt = Field(0, description="Prompt with a task's N best episodes; 0: all.")
    prompt_dropout: float = Field(0.1, ge=0, le=1, description="Fraction of windows with no prompt.")


class StepTokenizer(nn.Module):
    """Embeds rows of (return-to-go, state, action, time, mask)."""

    def __init__(self, settings: PromptDtSettings, dimensions: PolicyDimensions, state_size: int) -> None:
        super().__init__()
        self.sizes, self.stride = [1, state_size, dimensions.action_size, 1, 1], settings.tokens_per_step
        self.projections = nn.ModuleList(nn.Linear(size, settings.width) for size in self.sizes[:3])
        self.positions = build_position_embedding(dimensions.episode_steps, settings.width)

    def forward(self, rows: Tensor, hide_actions: bool) -> tuple[Tensor, Tensor]:
        """(B, L, C) -> tokens and their mask. With `hide_actions`, no state's token holds its own action."""
        return_to_go, state, action, time, mask = rows.split(self.sizes, -1)
        if hide_actions and self.stride == 1:
            action = F.pad((action * mask)[:, :-1], (0, 0, 1, 0))
        pairs = zip(self.projections, (return_to_go, state, action), strict=True)
        tokens = torch.stack([projection(value) for projection, value in pairs], 2)
        tokens = tokens.sum(2, keepdim=True) if self.stride == 1 else tokens
        tokens = tokens + self.positions(time.long().clamp(max=self.positions.num_embeddings - 1))
        return tokens.flatten(1, 2), mask.expand(-1, -1, self.stride).flatten(1) > 0


def build_rows(returns_to_go: Tensor, states: Tensor, batch: Batch) -> Tensor:
    """(B, L, C) the input of a StepTokenizer."""
    return torch.cat(
        [returns_to_go, states, batch.actions, batch.times[..., None], batch.mask[..., None]], -1
    )


class PromptDt(AdaptivePolicy):
    """The prompt is the end of an episode: a logged one in training, and the best so far while acting."""

    Settings: ClassVar[type[PromptDtSettings]] = PromptDtSettings
    paper_preset_base = "transformer"
    presets: ClassVar[Presets] = {"paper": {"steps": 50_000}}
    settings: PromptDtSettings
    prompt_mean: Tensor  # of the returns-to-go in prompts
    prompt_scale: Tensor

    def __init__(
        self, settings: PromptDtSettings, dimensions: PolicyDimensions, latent_size: int = 0
    ) -> None:
        """A subclass may append `latent_size` values to each state outside the prompt."""
        super().__init__(settings, dimensions)
        self.context = min(settings.context, dimensions.episode_steps)
        self.prompt_length = min(settings.prompt, dimensions.episode_steps)
        self.prompt_range = self.prompt_length  # an episode's last steps, that a prompt is taken from
        self.prompt_tokens = StepTokenizer(settings, dimensions, dimensions.state_size)
        self.window_tokens = StepTokenizer(settings, dimensions, dimensions.state_size + latent_size)
        self.trunk = Transformer(settings, causal=True)
        self.action_head = build_action_head(dimensions.schema, settings.width)
        self.register_buffer("prompt_mean", torch.zeros(()))
        self.register_buffer("prompt_scale", torch.ones(()))
        prompt_shape = self.prompt_length, sum(self.prompt_tokens.sizes)
        # Returns-to-go are unknown until the episode ends, so `segment` holds the return before each step.
        self.add_memory_fields(window=(self.context, sum(self.window_tokens.sizes)), segment=prompt_shape)
        self.add_memory_fields(episode_return=(1,), prompt=prompt_shape, best_return=(1,))

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        super().fit_statistics(dataset)
        buffer, self.return_index = dataset.buffer, ReturnIndex(dataset.buffer)
        episodes = torch.arange(0, len(buffer.lengths), len(buffer.lengths) // 256 + 1, device=buffer.device)
        batch = buffer.get_history(episodes, buffer.lengths[episodes] - 1, self.prompt_range)
        returns_to_go = self.return_index.get_returns_to_go(batch)[batch.mask]
        self.prompt_mean.copy_(returns_to_go.mean())
        self.prompt_scale.copy_(returns_to_go.std(correction=0).clamp(min=1e-3))

    def compute_hidden(self, prompt: Tensor, window: Tensor) -> Tensor:
        """(B, L, W) for each step of the window. Both inputs are rows for a StepTokenizer."""
        prompt = torch.cat([(prompt[..., :1] - self.prompt_mean) / self.prompt_scale, prompt[..., 1:]], -1)
        prefix, prefix_mask = self.prompt_tokens(prompt, hide_actions=False)
        tokens, mask = self.window_tokens(window, hide_actions=True)
        queries = slice(
            prefix.shape[1] + self.settings.tokens_per_step // 2, None, self.settings.tokens_per_step
        )
        return self.trunk(torch.cat([prefix, tokens], 1), torch.cat([prefix_mask, mask], 1), queries=queries)

    def sample_batch(self, dataset: PolicyDataset) -> Batch:
        settings, buffer = self.settings, dataset.buffer
        tasks = sample_tasks(buffer, settings.batch)
        batch = buffer.get_history(*buffer.locate_steps(buffer.sample_task_indices(tasks)), self.context)
        episodes = self.return_index.sample_episodes(tasks, settings.prompt_episodes)
        prompt = buffer.get_history(episodes, self.select_prompt_ends(buffer, episodes), self.prompt_length)
        prompt.mask &= torch.rand(settings.batch, 1, device=buffer.device) >= settings.prompt_dropout
        batch.conditions = dataset.conditions[batch.rows, None]
        batch.extras["prompt"] = build_rows(
            self.return_index.get_returns_to_go(prompt), prompt.states, prompt
        )
        return batch

    def forward(self, batch: Batch) -> Losses:
        window = build_rows(batch.conditions, self.get_training_states(batch), batch)
        hidden = self.compute_hidden(batch.extras["prompt"], window)
        return {"loss": self.action_head.compute_loss(hidden, batch.actions, batch.mask)}

    def select_prompt_ends(self, buffer: TrajectoryBuffer, episodes: Tensor) -> Tensor:
        """(B,) the time of the last step of each logged episode's prompt."""
        return buffer.lengths[episodes] - 1

    def get_training_states(self, batch: Batch) -> Tensor:
        return batch.states

    def get_acting_state(self, memory: MemoryState) -> Tensor:
        return memory["state"]

    def get_prompt_candidate(self, memory: MemoryState) -> Tensor:
        """The segment of the finished episode that becomes the prompt if its return is the best."""
        return memory["segment"]

    def observe_transition(
        self, memory: MemoryState, action: Tensor, reward: Tensor, next_state: Tensor
    ) -> MemoryState:
        window, suffix = memory["window"], torch.cat([action, memory["time"] - 1, torch.ones_like(reward)], 1)
        last_row = torch.cat([window[:, -1, : -suffix.shape[1]], suffix], 1)  # now with its action
        return {
            "window": torch.cat([window[:, :-1], last_row[:, None]], 1),
            "segment": append_row(memory["segment"], memory["episode_return"], memory["state"], suffix),
            "episode_return": memory["episode_return"] + reward + self.reward_offset,
        }

    def compute_action(self, memory: MemoryState, step: Step) -> tuple[Tensor, MemoryState]:
        time, state = memory["time"], self.get_acting_state(memory)
        no_action = time.new_zeros(len(time), self.dimensions.action_size)
        window = append_row(memory["window"], step.condition, state, no_action, time, torch.ones_like(time))
        return self.action_head(self.compute_hidden(memory["prompt"], window))[:, -1], {"window": window}

    def get_persistent_fields(self, memory: MemoryState) -> MemoryState:
        segment, episode_return = self.get_prompt_candidate(memory), memory["episode_return"]
        prompt = torch.cat([episode_return[:, None] - segment[..., :1], segment[..., 1:]], -1)
        is_best = (episode_return > memory["best_return"]) | (memory["prompt"][:, -1, -1:] == 0)
        return {
            "prompt": torch.where(is_best[..., None], prompt, memory["prompt"]),
            "best_return": torch.where(is_best, episode_return, memory["best_return"]),
        }
