"""Muon's orthogonalization, and its use beside AdamW."""

import copy

import pytest
import torch
from torch import nn

from t2da.training.device import DeviceSettings
from t2da.training.muon import orthogonalize_matrix
from t2da.training.updaters import GradientUpdater, TrainingSettings


@pytest.mark.parametrize("shape", [(16, 48), (64, 16), (32, 300)])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e4])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_values(shape, scale):
    matrix = scale * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalize_matrix(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-2, rtol=0)
    assert values.diag().min() > 0.6 and values.diag().max() < 1.25


def test_orthogonalization_is_bounded_for_low_rank_gradients():
    generator = torch.Generator().manual_seed(0)
    for rank in (0, 1, 8):
        matrix = torch.randn(128, rank, generator=generator) @ torch.randn(rank, 2304, generator=generator)
        assert torch.linalg.matrix_norm(orthogonalize_matrix(matrix), 2) < 1.25


def test_muon_fits_a_network_and_resumes_exactly():
    def make_updater(model):
        settings = TrainingSettings(steps=40, warmup=0, learning_rate=0.02, optimizer="muon")
        return GradientUpdater(
            model, lambda: {"loss": (model(inputs) - targets).square().mean()}, settings, DeviceSettings()
        )

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 16, 2), nn.Flatten(), nn.ReLU(), nn.Linear(16, 1))
    inputs, targets = torch.randn(16, 4, 2, 2), torch.randn(16, 1)
    original, resumed = make_updater(model), make_updater(copy.deepcopy(model))
    assert list(original.matrix_optimizer.weights) == ["0"]
    losses = [original.update(step)["loss"] for step in range(20)]
    resumed.load_state(copy.deepcopy(original.get_state(finished=False)), finished=False)
    losses += [original.update(step)["loss"] for step in range(20, 40)]
    assert [resumed.update(step)["loss"] for step in range(20, 40)] == losses[20:]
    assert losses[-1] < 0.1 * losses[0]
