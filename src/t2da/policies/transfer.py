"""Inputs that help a policy transfer to a new scene: relative positions, noise, and word dropout."""

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn import functional as F

from t2da.data.processors import Normalizer
from t2da.errors import UserError
from t2da.features import STATE
from t2da.policies.base import PolicyDimensions
from t2da.policies.components import ObservationEncoder
from t2da.schema import StrictModel

AXIS_COUNT = 3


class TransferSettings(StrictModel):
    points: tuple[NonNegativeInt, ...] = Field(
        (), description="The first index of each observed (x, y, z). Adds their offsets from the first point."
    )
    observation_noise: NonNegativeFloat = Field(
        0.0, description="Training noise on the continuous observations, in their standard deviations."
    )
    offset_noise: NonNegativeFloat = Field(0.0, description="The same on the offsets of `points`.")
    word_dropout: float = Field(
        0.0, ge=0, le=0.9, description="The mean fraction of words hidden in training."
    )


class TransferEncoder(ObservationEncoder):
    """With few scenes, exact coordinates identify the task, and a policy memorizes a motion for each one.

    Noise on those, and less on the offsets, makes it rely on geometry that a new scene shares.
    """

    offset_weight: Tensor
    offset_bias: Tensor

    def __init__(self, settings: TransferSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(dimensions.schema, dimensions)
        self.settings, self.dimensions = settings, dimensions
        state = dimensions.schema.observations.get(STATE)
        self.continuous_size = state.size if state else 0
        if len(settings.points) == 1 or any(
            each + AXIS_COUNT > self.continuous_size for each in settings.points
        ):
            raise UserError(
                f"policy.points={settings.points} must name two or more (x, y, z) among the "
                f"{self.continuous_size} continuous observations."
            )
        if settings.points:
            offset_count = AXIS_COUNT * (len(settings.points) - 1)
            self.register_buffer("offset_weight", torch.zeros(offset_count, dimensions.state_size))
            self.register_buffer("offset_bias", torch.zeros(offset_count))
            self.output_size += offset_count

    def fit_offsets(self, normalizer: Normalizer) -> None:
        """The linear map from the normalized state to offsets in units of the points' mean scale."""
        if not self.settings.points:
            return
        is_continuous = ~normalizer.observation_one_hot.is_categorical
        mean, scale = normalizer.observation_mean[is_continuous], normalizer.observation_scale[is_continuous]
        columns = torch.tensor(self.settings.points)[:, None] + torch.arange(AXIS_COUNT)
        selection = F.one_hot(columns, self.continuous_size).to(scale)
        differences = (selection[1:] - selection[0]).flatten(0, 1) / scale[columns].mean().clamp(min=1e-9)
        self.offset_weight[:, : self.continuous_size] = differences * scale
        self.offset_bias.copy_(differences @ mean)

    def encode_states(self, states: Tensor, task_embeddings: Tensor) -> Tensor:
        noisy = self._add_noise(states, self.settings.observation_noise, self.continuous_size)
        encoded = super().encode_states(noisy, task_embeddings)
        if not self.settings.points:
            return encoded
        offsets = F.linear(states, self.offset_weight, self.offset_bias)
        return torch.cat(
            [encoded, self._add_noise(offsets, self.settings.offset_noise, offsets.shape[-1])], -1
        )

    def drop_words(self, task_embeddings: Tensor) -> Tensor:
        """In training, (B, D) with some words zeroed. The aligned embedding counts as one word."""
        count, aligned_size = self.dimensions.word_count, self.dimensions.aligned_size
        if not (self.training and self.settings.word_dropout and count):
            return task_embeddings
        draws = torch.rand(len(task_embeddings), count + 2, device=task_embeddings.device)
        # Each sample has its own rate, so that some have nearly all of their words, as while acting.
        rate = self.settings.word_dropout
        rates = rate + min(rate, 1 - rate) * (2 * draws[:, :1] - 1)
        is_kept = torch.cat([draws[:, 1:2].expand(-1, aligned_size), draws[:, 2:]], 1) >= rates
        return task_embeddings * F.pad(is_kept, (task_embeddings.shape[1] - is_kept.shape[1], 0), value=True)

    def _add_noise(self, values: Tensor, deviation: float, column_count: int) -> Tensor:
        if not (self.training and deviation):
            return values
        noise = deviation * torch.randn_like(values[..., :column_count])
        return values + F.pad(noise, (0, values.shape[-1] - column_count))
