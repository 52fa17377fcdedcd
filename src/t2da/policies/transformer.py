"""T2DA-T (Algorithms 4 and 6): a decision transformer prompted with one text token."""

import math
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.data.batch import Batch, BatchSpec
from t2da.features import FeatureType
from t2da.nn.kv_cache import KeyValueCache
from t2da.nn.transformer import Transformer, TransformerSize, build_position_embedding
from t2da.policies.base import CameraSettings, Policy, PolicyDimensions, PolicySettings, Step
from t2da.policies.cameras import CameraEncoder
from t2da.policies.components import HeadSettings, build_action_head
from t2da.policies.dataset import PolicyDataset
from t2da.policies.modulation import WordModulation, add_sparsity_penalty
from t2da.policies.transfer import TransferEncoder, TransferSettings
from t2da.training.updaters import Losses


class TransformerSettings(TransferSettings, CameraSettings, HeadSettings, PolicySettings, TransformerSize):
    steps: PositiveInt = Field(3000, description="Gradient steps.")
    batch: PositiveInt = Field(128, description="Windows per step.")
    context: PositiveInt = Field(3, description="Steps of history.")
    tokens_per_step: Literal[1, 3] = Field(1, description="3 gives return, state and action a token each.")
    task_in_every_token: bool = Field(False, description="Also add the text token to each step's tokens.")


class TransformerPolicy(Policy):
    Settings = TransformerSettings
    capturable = True
    feature_types = frozenset(FeatureType)
    settings: TransformerSettings
    lags: Tensor  # of the steps that `select_action` embeds
    min_ages: Tensor

    def __init__(self, settings: TransformerSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        self.context, width = min(settings.context, dimensions.episode_steps), settings.width
        self.batch_spec = BatchSpec(settings.batch, self.context, settings.chunk)
        self.is_memoryless = self.context == 1 and settings.condition == "rank"
        self.observation_encoder = TransferEncoder(settings, dimensions)
        self.modulation = WordModulation(dimensions, self.observation_encoder.output_size)
        self.cameras = CameraEncoder(settings, dimensions, self.modulation.output_size)
        self.step_sizes = [1, self.cameras.output_size, dimensions.action_size]
        # A key depends on all earlier tokens of its window, so a cache is exact only if the window never
        # slides. Otherwise the window is recomputed in each step.
        self.use_cache = 1 < self.context == dimensions.episode_steps
        self.history_shape = (
            (settings.layers, settings.tokens_per_step * (self.context - 1), 2 * width)
            if self.use_cache
            else (self.context, sum(self.step_sizes))
        )
        self.memory_size = 1 + math.prod(self.history_shape)  # the time, then the history
        self.register_buffer("lags", torch.arange(0 if self.use_cache else self.context - 1, -1, -1), False)
        self.register_buffer("min_ages", _compute_min_ages(self.context, settings.tokens_per_step), False)
        self.task = nn.Linear(dimensions.task_size, width)
        self.condition, self.observation, self.action = (nn.Linear(size, width) for size in self.step_sizes)
        # A return-to-go is only meaningful with the episode time. A rank needs none, so it has no time limit.
        self.absolute_positions = settings.condition == "return"
        position_count = dimensions.episode_steps if self.absolute_positions else self.context
        self.positions = build_position_embedding(position_count, width)
        self.trunk = Transformer(settings, causal=True)
        self.action_head = build_action_head(dimensions.schema, width, settings)

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        self.observation_encoder.fit_offsets(dataset.buffer.normalizer)

    def compute_hidden(self, batch: Batch) -> Tensor:
        """Eq. 9: (B, L, W) the hidden state that predicts each step's action."""
        tasks, stride = (
            self.observation_encoder.drop_words(batch.task_embeddings),
            self.settings.tokens_per_step,
        )
        prompt = self.task(self.modulation.mask_text(tasks))[:, None]
        times, last_actions = batch.times, F.pad(batch.actions[:, :-1], (0, 0, 1, 0))
        positions = times if self.absolute_positions else torch.arange(times.shape[1], device=times.device)
        encoded = self.modulation(self.observation_encoder.encode_states(batch.states, tasks), tasks)
        encoded = self.cameras(self.cameras.gather_inputs(batch), encoded, tasks)
        tokens = self._embed_steps(prompt, batch.conditions, encoded, last_actions, positions)
        tokens = torch.cat([prompt, tokens[:, 1:] if stride == 3 else tokens], 1)  # no action precedes step 0
        return self.trunk(tokens, queries=slice(2 if stride == 3 else 1, None, stride))

    def _embed_steps(
        self, prompt: Tensor, conditions: Tensor, encoded: Tensor, last_actions: Tensor, positions: Tensor
    ) -> Tensor:
        """(B, L * tokens_per_step, W): for each step the previous action, the condition and the state."""

        def embed_positions(positions: Tensor) -> Tensor:
            embedded = self.positions(positions.clamp(0, self.positions.num_embeddings - 1))
            return embedded + prompt if self.settings.task_in_every_token else embedded

        action, position = self.action(last_actions), embed_positions(positions)
        condition, state = self.condition(conditions), self.observation(encoded)
        if self.settings.tokens_per_step == 1:
            return condition + state + action + position
        tokens = [action + embed_positions(positions - 1), condition + position, state + position]
        return torch.cat(tokens, 2).view(len(prompt), -1, prompt.shape[2])

    def forward(self, batch: Batch) -> Losses:
        actions, mask = batch.get_action_chunks(self.chunk_size)
        hidden = self.compute_hidden(batch.select_first_steps(mask.shape[1]))
        loss = self.action_head.compute_loss(hidden, actions, mask)
        return add_sparsity_penalty(self, loss, batch.task_embeddings)

    def select_action(self, step: Step, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The forward pass on the latest window. A cached window restarts once it is full."""
        time, history = memory[:, :1], memory[:, 1:].unflatten(1, self.history_shape)
        age = time % self.context if self.use_cache else time.clamp(max=self.context - 1)  # of the window
        encoded = self.observation_encoder.encode_states(step.state, step.task_embedding)
        encoded = self.cameras(
            step.frames, self.modulation(encoded, step.task_embedding), step.task_embedding
        )
        steps = torch.cat([step.condition, encoded, step.last_action], 1)[:, None]
        if not self.use_cache:
            steps = history = torch.cat([history[:, 1:], steps], 1)
        conditions, encoded, last_actions = steps.split(self.step_sizes, -1)
        last_actions = last_actions * (age > self.lags)[..., None]  # zero at a window's start, as in training
        prompt = self.task(self.modulation.mask_text(step.task_embedding))[:, None]
        positions = (time if self.absolute_positions else age).long() - self.lags
        tokens = self._embed_steps(prompt, conditions, encoded, last_actions, positions)
        if self.use_cache:  # the text token comes last, so that it is not cached
            cache = KeyValueCache(history, self.min_ages <= age[..., None])
            hidden = self.trunk(torch.cat([tokens, prompt], 1), queries=slice(-2, -1), cache=cache)
            histories = [key_values[:, self.settings.tokens_per_step : -1] for key_values in cache.present]
        else:
            mask = self.min_ages[-2].roll(1) <= age
            hidden = self.trunk(torch.cat([prompt, tokens], 1), mask, queries=slice(-1, None))
            histories = [history]
        # Far past the longest episode the time wraps, so that float32 can always represent it.
        max_time = self.dimensions.episode_steps + 2 * self.context - 1
        time = torch.where(time < max_time, time, time - self.context) + 1
        return self.action_head(hidden[:, 0]), torch.cat([time, *(each.flatten(1) for each in histories)], 1)


def _compute_min_ages(context: int, stride: int) -> Tensor:
    """(stride + 1, context * stride + 1) the window age from which a new token may attend to another.

    Rows are the latest step's tokens, columns those of `context` steps, and both end with the text token.
    """
    tokens = torch.arange(context * stride)
    ages = context - 1 - tokens // stride + (tokens % 3 == 0) * (stride == 3)  # an action is one step older
    causal = torch.where(tokens <= tokens[-stride:, None], ages, math.inf)
    return F.pad(F.pad(causal, (0, 0, 0, 1), value=math.inf), (0, 1))
