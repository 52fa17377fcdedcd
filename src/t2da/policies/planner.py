"""Diffusion over plans that start at the observation, for T2DA-D and the two baselines that plan."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from t2da.data.processors import Normalizer
from t2da.nn.dit import DiT
from t2da.nn.mlp import build_mlp
from t2da.nn.noise_scheduler import NoiseScheduler
from t2da.nn.transformer import TransformerSize


class PlannerSettings(TransformerSize):
    horizon: PositiveInt = Field(2, description="Steps in a plan.")
    levels: PositiveInt = Field(20, description="Diffusion steps.")
    predict: Literal["noise", "plan"] = Field("noise", description="The network's prediction target.")
    guidance: NonNegativeFloat = Field(1.2, description="Classifier-free guidance scale, w.")
    condition_dropout: float = Field(
        0.25, ge=0, lt=1, description="Fraction of plans trained unconditionally."
    )
    noise_scale: NonNegativeFloat = Field(
        0.2, description="Scale of sampling noise: the square root of alpha."
    )


class NoisyPlans(NamedTuple):
    plans: Tensor  # (B, H, C)
    timesteps: Tensor  # (B,)
    target: Tensor  # (B, H, C) the prediction target


def build_condition_encoder(input_size: int, width: int) -> nn.Module:
    return build_mlp(input_size, width, width, 1, activation=nn.SiLU)


class Planner(nn.Module):
    """A plan is (H, C): O channels of states, then any actions. A context of zeros is no condition."""

    low: Tensor
    high: Tensor
    free_mask: Tensor  # (H, C) false at the first state, which is fixed

    def __init__(
        self, settings: PlannerSettings, shape: tuple[int, int], state_size: int, context_size: int
    ) -> None:
        super().__init__()
        self.settings, self.state_size = settings, state_size
        self.scheduler = NoiseScheduler(settings.levels)
        self.network = DiT(settings, shape[1], context_size)
        free_mask = torch.ones(shape, dtype=torch.bool)
        free_mask[0, :state_size] = False
        self.noise_size = settings.levels * free_mask.numel()
        self.register_buffer("free_mask", free_mask, persistent=False)
        self.register_buffer("low", -torch.ones(shape[1]))
        self.register_buffer("high", torch.ones(shape[1]))

    def set_bounds(self, normalizer: Normalizer) -> None:
        """Clip planned states to the data's range."""
        size = len(normalizer.observation_one_hot.continuous_columns)  # one-hot entries stay within [-1, 1]
        self.low[:size] = normalizer.normalize_observations(normalizer.observation_low)[:size]
        self.high[:size] = normalizer.normalize_observations(normalizer.observation_high)[:size]

    def forward(self, plans: Tensor, time: Tensor, timesteps: Tensor, context: Tensor) -> Tensor:
        """The estimate for noisy (B, H, C) plans that start at (B, 1) times."""
        return self.network(
            plans, time + torch.arange(plans.shape[1], device=plans.device), timesteps, context
        )

    def add_noise(self, plans: Tensor) -> NoisyPlans:
        """Each plan gets a random diffusion timestep."""
        timesteps = torch.randint(self.settings.levels, (len(plans),), device=plans.device)
        noise = torch.randn_like(plans)
        noisy = torch.where(self.free_mask, self.scheduler.add_noise(plans, noise, timesteps), plans)
        return NoisyPlans(noisy, timesteps, noise if self.settings.predict == "noise" else plans)

    def compute_errors(self, noisy_plans: NoisyPlans, time: Tensor, context: Tensor) -> Tensor:
        """(B, H, C) squared errors, and zeros at the first state. Applies condition dropout."""
        context = context * (torch.rand_like(context[:, :1]) >= self.settings.condition_dropout)
        return (
            self.free_mask
            * (self(noisy_plans.plans, time, noisy_plans.timesteps, context) - noisy_plans.target).square()
        )

    def sample_plan(
        self,
        first_state: Tensor,
        time: Tensor,
        context: Tensor,
        noise: Tensor,
        guide: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """(B, H, C) plans from (B, O) states. `guide` returns the gradient of a guidance objective."""
        settings, scheduler, guided = self.settings, self.scheduler, self.settings.guidance != 1
        first_state = nn.functional.pad(first_state, (0, len(self.low) - self.state_size))[:, None]
        if guided:  # both passes in one batch
            time, context = time.repeat(2, 1), torch.cat([context, torch.zeros_like(context)])

        def denoise_plan(noisy: Tensor, timestep: int) -> Tensor:
            noisy, timesteps = (
                torch.where(self.free_mask, noisy, first_state),
                torch.full_like(time[:, 0], timestep),
            )
            estimate = self(noisy.repeat(2, 1, 1) if guided else noisy, time, timesteps, context)
            if guided:
                conditional, unconditional = estimate.unflatten(0, (2, -1))
                estimate = unconditional + settings.guidance * (conditional - unconditional)
            if settings.predict == "noise":
                estimate = scheduler.remove_noise(noisy, estimate, timestep)
            if guide:  # equivalent to subtracting noise_scale * gradient from the predicted noise
                estimate = estimate + scheduler.noise_scale[timestep] ** 2 / scheduler.signal_scale[
                    timestep
                ] * guide(noisy)
            return estimate.clamp(self.low, self.high)

        noise = noise.unflatten(1, (settings.levels, *self.free_mask.shape)).transpose(0, 1)
        return torch.where(
            self.free_mask, scheduler.sample_plan(denoise_plan, settings.noise_scale * noise), first_state
        )
