"""The blob detector locates a small marker among large shapes of its color."""

import pytest
import torch

from t2da.policies.blob_detector import COORDINATE_SCALE, SURROUND_SIDE, BlobDetector

MARKER_COLORS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)]


@pytest.mark.parametrize("color_index", range(len(MARKER_COLORS)))
def test_marker_is_located_within_a_pixel(color_index):
    size, color = torch.tensor([41, 65]), torch.tensor(MARKER_COLORS[color_index], dtype=torch.uint8)
    centers = torch.randint(6, 30, (20, 2), generator=torch.Generator().manual_seed(0))
    frames = torch.full((len(centers), *size, 3), 60, dtype=torch.uint8)
    frames[:, :, 50:] = color
    for frame, (row, column) in zip(frames, centers, strict=True):
        frame[row - 2 : row + 3, column - 2 : column + 3] = color
    outputs = BlobDetector((41, 65))(frames).unflatten(1, (-1, 3))[:, color_index]
    pixels = SURROUND_SIDE // 2 + (outputs[:, :2] / COORDINATE_SCALE + 1) / 2 * (size - SURROUND_SIDE)
    assert (pixels - centers).abs().max() <= 1
