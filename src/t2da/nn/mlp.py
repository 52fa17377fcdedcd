"""Multilayer perceptrons, alone or as a batch of independent ones."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn


class BatchedLinear(nn.Module):
    """M independent linear layers in one product: (M, B, inputs) -> (M, B, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # nn.Linear's initialization
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight)


def build_mlp(
    inputs: int,
    outputs: int,
    width: int,
    layers: int = 2,
    *,
    members: int | None = None,
    activation: Callable[[], nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """`layers` hidden layers. With `members`, that many independent networks on (members, B, inputs)."""
    modules: list[nn.Module] = []
    for input_size, output_size in pairwise([inputs, *[width] * layers, outputs]):
        linear = (
            nn.Linear(input_size, output_size)
            if members is None
            else BatchedLinear(members, input_size, output_size)
        )
        modules += [linear, activation()]
    return nn.Sequential(*modules[:-1])
