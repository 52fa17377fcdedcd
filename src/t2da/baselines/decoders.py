"""The reward and transition decoders that train the task latents of Meta-DT and MetaDiffuser."""

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from t2da.data.batch import Batch, compute_masked_mean
from t2da.policies.base import PolicyDimensions
from t2da.schema import StrictModel
from t2da.training.updaters import Losses, TrainingSettings
from t2da.world_model import Decoder


class TaskModelSettings(StrictModel):
    history: PositiveInt = Field(4, description="Transitions that a task latent is inferred from, h.")
    code: PositiveInt = Field(16, description="Size of the task latent z.")
    model_steps: PositiveInt = Field(4000, description="Gradient steps of the first stage, which learns z.")
    model_batch: PositiveInt = Field(128, description="Latents per step of the first stage.")
    model_rate: PositiveFloat = Field(3e-3, description="Peak learning rate of the first stage.")
    model_width: PositiveInt = Field(64, description="Width of the first stage's encoder and decoders.")

    @property
    def first_stage(self) -> TrainingSettings:
        return TrainingSettings(steps=self.model_steps, learning_rate=self.model_rate)


class Decoders(nn.Module):
    delta_scale: Tensor

    def __init__(
        self, settings: TaskModelSettings, dimensions: PolicyDimensions, use_next_state: bool
    ) -> None:
        """`use_next_state` makes s' an input of the reward decoder."""
        super().__init__()
        self.use_next_state, state_size = use_next_state, dimensions.state_size
        input_sizes = [state_size, dimensions.action_size, settings.code]
        self.reward = Decoder(input_sizes + [state_size] * use_next_state, 1, settings.model_width)
        self.transition = Decoder(input_sizes, state_size, settings.model_width)
        self.register_buffer("delta_scale", torch.ones(state_size))

    def compute_errors(
        self, latent: Tensor, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The prediction errors of the reward (..., 1) and of the scaled state delta (..., O)."""
        reward_error = self.reward(state, action, latent, *[next_state] * self.use_next_state) - reward
        return reward_error, self.transition(state, action, latent) - (next_state - state) / self.delta_scale

    def forward(self, latents: Tensor, batch: Batch) -> Losses:
        """`latents` is (B, L, Z)."""
        reward_errors, delta_errors = self.compute_errors(latents, *batch.transitions)
        reward = compute_masked_mean(reward_errors.square(), batch.mask)
        transition = compute_masked_mean(delta_errors.square(), batch.next_observed)
        return {"reward": reward, "transition": transition, "loss": reward + transition}
