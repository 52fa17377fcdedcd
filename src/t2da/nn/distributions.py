"""A Gaussian squashed by tanh, the action distribution of soft actor-critic."""

import math

from torch import Tensor
from torch.nn.functional import softplus

LOG_STD_RANGE = (-10.0, 2.0)


def sample_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> Tensor:
    return mean + log_std.clamp(*LOG_STD_RANGE).exp() * noise


def sample_squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """All (..., A), with standard normal noise -> actions in [-1, 1] and their (..., 1) log density."""
    unsquashed, log_std = sample_gaussian(mean, log_std, noise), log_std.clamp(*LOG_STD_RANGE)
    log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    log_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))  # log(1 - tanh^2), stably
    return unsquashed.tanh(), (log_gaussian - log_slope).sum(dim=-1, keepdim=True)


def convert_normal_to_uniform(noise: Tensor) -> Tensor:
    """Map standard normal samples to uniform ones on [-1, 1]."""
    return (noise / math.sqrt(2)).erf()
