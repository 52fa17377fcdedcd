"""The encoder of a grid of categorical cells."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.features import FeatureSpec
from t2da.policies.base import PolicyDimensions
from t2da.policies.modulation import WordModulation

CELL_FEATURES, WIDTH, CONVOLUTIONS = 16, 32, 2
POSITION_STD = 0.2  # at initialization; about that of a cell's embedding


class GridEncoder(nn.Module):
    """Embeds each cell, applies residual convolutions, and max-pools.

    Only the cells' embedding depends on the text. The convolutions then see which cells match the words,
    and not their codes, so they treat a new combination of words like a trained one.
    """

    def __init__(self, spec: FeatureSpec, dimensions: PolicyDimensions | None) -> None:
        """Without `dimensions`, it takes no task embeddings."""
        super().__init__()
        self.grid_shape, self.output_size = spec.shape[:2], WIDTH
        self.cell_size = spec.size // (spec.shape[0] * spec.shape[1])
        self.modulation = dimensions and WordModulation(dimensions, self.cell_size, CELL_FEATURES)
        self.cell = nn.Linear(self.modulation.output_size if self.modulation else self.cell_size, WIDTH)
        self.positions = nn.Parameter(POSITION_STD * torch.randn(*self.grid_shape, WIDTH))
        self.convolutions = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(CONVOLUTIONS))

    def forward(self, feature: Tensor, task_embeddings: Tensor | None) -> Tensor:
        """(B, ..., size) one-hot cells and (B, D) or (B, ..., D) tasks -> (B, ..., output_size)."""
        batch_axes = 1 if task_embeddings is None else task_embeddings.dim() - 1
        cells = feature.unflatten(-1, (-1, self.cell_size)).flatten(batch_axes, -2)
        hidden = self.cell(self.modulation(cells, task_embeddings) if self.modulation else cells)
        hidden = hidden.view(-1, *self.grid_shape, WIDTH) + self.positions.to(hidden.dtype)
        hidden = hidden.relu().permute(0, 3, 1, 2)
        for convolution in self.convolutions:
            hidden = hidden + convolution(hidden).relu()
        return F.max_pool2d(hidden, self.grid_shape).reshape(*feature.shape[:-1], WIDTH)
