"""The position of the most salient small blob of each of several colors. It has no trained weights.

A marker of a few pixels changes few of a convolutional network's activations, so the network finds it late
in training or never.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Weights of red, green and blue. Each color's complement is detected too.
COLORS = {"red": (1, -0.5, -0.5), "green": (-0.5, 1, -0.5), "blue": (-0.5, -0.5, 1), "white": (0.3, 0.3, 0.3)}
CENTER_SIDE, SURROUND_SIDE, STRIDE = 3, 7, 2  # pixels
INVERSE_TEMPERATURE = 60.0
COORDINATE_SCALE = 6.0  # so that a position varies about as much as a standardized state


class BlobDetector(nn.Module):
    """For each color, a center-surround filter and a spatial softmax."""

    kernel: Tensor
    coordinates: Tensor  # (cells, 2)
    output_size = 2 * len(COLORS) * 3

    def __init__(self, frame_size: tuple[int, int]) -> None:
        super().__init__()
        colors = torch.tensor(list(COLORS.values())) / 255
        margin = (SURROUND_SIDE - CENTER_SIDE) // 2
        center = F.pad(torch.ones(CENTER_SIDE, CENTER_SIDE), (margin,) * 4)
        contrast = center / CENTER_SIDE**2 - 1 / SURROUND_SIDE**2
        self.register_buffer("kernel", torch.cat([colors, -colors])[..., None, None] * contrast, False)
        cell_counts = ((size - SURROUND_SIDE) // STRIDE + 1 for size in frame_size)
        axes = (torch.linspace(-COORDINATE_SCALE, COORDINATE_SCALE, count) for count in cell_counts)
        self.register_buffer("coordinates", torch.cartesian_prod(*axes), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        """uint8 (N, H, W, 3) -> (N, output_size): each blob's row, column and contrast."""
        with torch.autocast(frames.device.type, enabled=False):  # bfloat16 would round the positions
            contrasts = F.conv2d(frames.float().permute(0, 3, 1, 2), self.kernel, stride=STRIDE)
            contrasts = contrasts.flatten(2).contiguous()
            positions = (INVERSE_TEMPERATURE * contrasts).softmax(2) @ self.coordinates
            return torch.cat([positions, contrasts.amax(2, keepdim=True)], 2).flatten(1)
