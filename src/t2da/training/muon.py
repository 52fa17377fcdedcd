"""Muon (Jordan et al., 2024): momentum whose update of each weight matrix is orthogonalized.

`torch.optim.Muon` takes no convolution kernels, and computes in bfloat16, which most CPUs emulate slowly.
"""

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
UPDATE_RMS = 0.3  # similar to AdamW's, so that both share one learning rate
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
MIN_MATRIX_SIDE = 16


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Moves the singular values to about 1. It iterates on the Gram matrix of the shorter side."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    gram, product = matrix @ matrix.T, None
    for remaining in reversed(range(NEWTON_SCHULZ_STEPS)):
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal().add_(linear)
        product = factor if product is None else factor @ product
        if remaining:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ matrix


class Muon:
    """Updates the weights of `module`'s linear and convolutional layers, unless they are narrow or zero.

    A layer that starts at zero gates something, and only its largest gradients should open it.
    """

    def __init__(self, module: nn.Module, weight_decay: float) -> None:
        self.weight_decay = weight_decay
        self.weights = {
            name: layer.weight
            for name, layer in module.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d)
            and layer.weight.requires_grad
            and min(layer.weight.flatten(1).shape) >= MIN_MATRIX_SIDE
            and layer.weight.any()
        }
        self.state = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}  # momenta

    @torch.no_grad()
    def consume_gradients(self, learning_rate: float | Tensor) -> None:
        """One step. It clears the gradients that it uses, so that another optimizer skips those weights."""
        for weight, momentum in zip(self.weights.values(), self.state.values(), strict=True):
            if weight.grad is None:
                continue
            momentum.lerp_(weight.grad, 1 - MOMENTUM)
            update = orthogonalize_matrix(weight.grad.lerp(momentum, MOMENTUM).flatten(1))  # Nesterov's
            update *= learning_rate * UPDATE_RMS * max(update.shape) ** 0.5
            weight.mul_(1 - learning_rate * self.weight_decay).sub_(update.reshape(weight.shape))
            weight.grad = None
