"""The cosine noise schedule and its ancestral sampler."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn


class NoiseScheduler(nn.Module):
    """Timestep 0 has the least noise. A noisy plan is `signal_scale * clean + noise_scale * noise`."""

    signal_scale: Tensor
    noise_scale: Tensor

    def __init__(self, timestep_count: int) -> None:
        super().__init__()
        curve = [
            math.cos((t / timestep_count + 0.008) / 1.008 * math.pi / 2) ** 2
            for t in range(timestep_count + 1)
        ]
        self.betas = [min(1 - curve[t + 1] / curve[t], 0.999) for t in range(timestep_count)]
        self.alpha_bar = [math.prod(1 - beta for beta in self.betas[: t + 1]) for t in range(timestep_count)]
        self.register_buffer(
            "signal_scale", torch.tensor(self.alpha_bar).sqrt().view(-1, 1, 1), persistent=False
        )
        self.register_buffer(
            "noise_scale", (1 - torch.tensor(self.alpha_bar)).sqrt().view(-1, 1, 1), persistent=False
        )

    def add_noise(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """(B, H, C) plans at (B,) timesteps."""
        return self.signal_scale[timesteps] * clean + self.noise_scale[timesteps] * noise

    def remove_noise(self, noisy: Tensor, noise: Tensor, timestep: int) -> Tensor:
        return (noisy - self.noise_scale[timestep] * noise) / self.signal_scale[timestep]

    def sample_plan(self, denoise: Callable[[Tensor, int], Tensor], noise: Tensor) -> Tensor:
        """`denoise(noisy, timestep)` estimates the clean plan. `noise` is (timesteps, B, H, C)."""
        plan = noise[0]
        for timestep in range(len(self.betas) - 1, 0, -1):
            beta, alpha_bar, previous_alpha_bar = (
                self.betas[timestep],
                self.alpha_bar[timestep],
                self.alpha_bar[timestep - 1],
            )
            clean_weight = beta * math.sqrt(previous_alpha_bar) / (1 - alpha_bar)
            noisy_weight = (1 - previous_alpha_bar) * math.sqrt(1 - beta) / (1 - alpha_bar)
            deviation = math.sqrt(beta * (1 - previous_alpha_bar) / (1 - alpha_bar))
            plan = clean_weight * denoise(plan, timestep) + noisy_weight * plan + deviation * noise[timestep]
        return denoise(plan, 0)
