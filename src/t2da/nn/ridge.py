"""Ridge regression on random features: a nonlinear model that is fitted in closed form."""

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_INPUTS, RANDOM_FEATURES, RIDGE = 128, 256, 1e-4


def expand_features(*groups: Tensor) -> Tensor:
    """The (..., size) inputs, random ReLU features that weight each group equally, and a constant.

    The same sizes always give the same function.
    """
    generator = torch.Generator().manual_seed(0)

    def project_values(values: Tensor, size: int) -> Tensor:
        matrix = torch.randn(values.shape[-1], size, generator=generator) / values.shape[-1] ** 0.5
        return values @ matrix.to(values.device)

    inputs = [project_values(each, MAX_INPUTS) if each.shape[-1] > MAX_INPUTS else each for each in groups]
    projected = [project_values(F.pad(each, (0, 1), value=1.0), RANDOM_FEATURES) for each in inputs]
    return F.pad(torch.cat([*inputs, torch.stack(projected).sum(0).relu()], -1), (0, 1), value=1.0)


def solve_ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """The (F, C) weights for (N, F) `inputs` and (N, C) `targets`."""
    inputs = inputs.double()
    gram = inputs.T @ inputs
    gram.diagonal().add_(RIDGE * len(inputs))
    return torch.linalg.solve(gram, inputs.T @ targets.double()).float()
