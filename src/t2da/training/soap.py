"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each axis of a weight's gradient.

A controller's action often depends on a small difference of observations that vary widely. That makes
imitation ill-conditioned, and this basis removes most of it.
"""

import torch
from torch import Tensor, nn

MOMENTUM, SQUARE_DECAY, EPSILON = 0.95, 0.99, 1e-8
BASIS_INTERVAL = 20  # steps
MAX_AXIS_SIZE = 512  # a weight with a longer axis is left to AdamW


class Soap:
    """Updates the weights of `module` that have two or three axes."""

    def __init__(self, module: nn.Module, weight_decay: float) -> None:
        self.weight_decay = weight_decay
        self.weights = {
            name: weight
            for name, weight in module.named_parameters()
            if weight.requires_grad
            and weight.dim() in (2, 3)
            and 1 < min(weight.shape) <= max(weight.shape) <= MAX_AXIS_SIZE
        }
        self.state = {"step": torch.zeros((), dtype=torch.long)}
        for name, weight in self.weights.items():
            self.state |= {f"{name}/{moment}": torch.zeros_like(weight) for moment in ("mean", "square")}
            for axis, size in enumerate(weight.shape):
                self.state[f"{name}/gram{axis}"] = weight.new_zeros(size, size)
                self.state[f"{name}/basis{axis}"] = torch.eye(size, device=weight.device)

    @torch.no_grad()
    def consume_gradients(self, learning_rate: float | Tensor) -> None:
        """One step. It clears the gradients that it uses, so that another optimizer skips those weights."""
        step = int(self.state["step"].add_(1))
        step_size = float(learning_rate) * (1 - SQUARE_DECAY**step) ** 0.5 / (1 - MOMENTUM**step)
        for name, weight in self.weights.items():
            if (gradient := weight.grad) is None:
                continue
            mean, square = self.state[f"{name}/mean"], self.state[f"{name}/square"]
            grams, bases = (
                [self.state[f"{name}/{kind}{axis}"] for axis in range(weight.dim())]
                for kind in ("gram", "basis")
            )
            for axis, gram in enumerate(grams):
                rows = gradient.movedim(axis, 0).flatten(1)
                gram.addmm_(rows, rows.T, beta=SQUARE_DECAY, alpha=1 - SQUARE_DECAY)
            if step == 1:
                for gram, basis in zip(grams, bases, strict=True):
                    basis.copy_(torch.linalg.eigh(gram.double().nan_to_num(0, 0, 0)).eigenvectors.flip(1))
            rotated = _rotate_axes(gradient, bases)
            square.mul_(SQUARE_DECAY).addcmul_(rotated, rotated, value=1 - SQUARE_DECAY)
            update = _rotate_axes(mean.lerp_(gradient, 1 - MOMENTUM), bases) / (square.sqrt() + EPSILON)
            weight.mul_(1 - learning_rate * self.weight_decay)
            weight.sub_(_rotate_axes(update, [basis.T for basis in bases]), alpha=step_size)
            weight.grad = None
            if step % BASIS_INTERVAL == 0:
                _update_bases(grams, bases, square)


def _rotate_axes(values: Tensor, bases: list[Tensor]) -> Tensor:
    if len(bases) == 2:
        return bases[0].T @ values @ bases[1]
    for basis in bases:
        values = torch.tensordot(values, basis, ([0], [0]))
    return values


def _update_bases(grams: list[Tensor], bases: list[Tensor], square: Tensor) -> None:
    """One power iteration on each axis, sorted by eigenvalue. `square` is permuted to match."""
    for axis, (gram, basis) in enumerate(zip(grams, bases, strict=True)):
        product = gram @ basis
        order = (basis * product).sum(0).argsort(descending=True, stable=True)
        square.copy_(square.index_select(axis, order))
        basis.copy_(torch.linalg.qr(product[:, order]).Q)
