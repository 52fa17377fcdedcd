"""Soft actor-critic (Haarnoja et al., 2018), as a batch of M members with no shared weights."""

import math
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

from t2da.collect.replay_buffer import Transitions
from t2da.collect.settings import CollectSettings
from t2da.nn.distributions import sample_gaussian, sample_squashed_gaussian
from t2da.nn.mlp import BatchedLinear, build_mlp
from t2da.training.device import DeviceSettings
from t2da.training.updaters import (
    StateDict,
    add_prefix,
    get_optimizer_state,
    load_optimizer_state,
    strip_prefix,
)


def _run_network(network: nn.Sequential, inputs: Tensor) -> Tensor:
    """The last layer is always float32: bfloat16 would round a value of 300 to the nearest 2."""
    *hidden, last = network
    assert isinstance(last, BatchedLinear)
    for layer in hidden:
        inputs = layer(inputs)
    with torch.autocast(inputs.device.type, enabled=False):
        # Transposed, because a product with few columns is several times slower than one with few rows.
        return torch.baddbmm(last.bias.mT, last.weight.mT, inputs.float().mT).mT


def _build_normalized_relu(width: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), nn.ReLU())


class SquashedGaussianActor(nn.Module):
    """Every weight has the members on its first axis."""

    def __init__(self, members: int, input_dim: int, action_dim: int, settings: CollectSettings) -> None:
        super().__init__()
        self.network = build_mlp(input_dim, 2 * action_dim, settings.width, settings.layers, members=members)

    def forward(self, observations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """(M, B, O) and standard normal (M, B, A) -> actions in [-1, 1] and their (M, B, 1) log density."""
        mean, log_std = _run_network(self.network, observations).chunk(2, dim=-1)
        return sample_squashed_gaussian(mean, log_std, noise)

    def sample_actions(self, observations: Tensor, noise: Tensor) -> Tensor:
        """`forward` without the density."""
        mean, log_std = _run_network(self.network, observations).chunk(2, dim=-1)
        return sample_gaussian(mean, log_std, noise).tanh()


class TwinCritic(nn.Module):
    def __init__(self, members: int, input_dim: int, action_dim: int, settings: CollectSettings) -> None:
        super().__init__()
        activation = partial(_build_normalized_relu, settings.width) if settings.layer_norm else nn.ReLU
        sizes = input_dim + action_dim, 1, settings.width, settings.layers
        self.network = build_mlp(*sizes, members=2 * members, activation=activation)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """(M, B, O) and (M, B, A) -> (2, M, B, 1)."""
        inputs = torch.cat([observations, actions], dim=-1)
        return _run_network(self.network, inputs.repeat(2, 1, 1)).unflatten(0, (2, -1))


class Sac(nn.Module):
    """Each loss is (M,). Their sum is minimized, and Adam is elementwise, so members stay independent."""

    def __init__(
        self,
        members: int,
        input_dim: int,
        action_dim: int,
        settings: CollectSettings,
        hardware: DeviceSettings,
    ) -> None:
        super().__init__()
        self.settings, self.hardware = settings, hardware
        self.target_entropy = settings.target_entropy * action_dim
        self.actor = SquashedGaussianActor(members, input_dim, action_dim, settings)
        self.critic = TwinCritic(members, input_dim, action_dim, settings)
        self.target_critic = deepcopy(self.critic).requires_grad_(False)
        self.log_entropy_weight = nn.Parameter(torch.full((members, 1, 1), math.log(settings.entropy_weight)))
        self.to(hardware.device)
        learned = [self.log_entropy_weight] if settings.learn_entropy_weight else []
        groups = {"critic": [*self.critic.parameters()], "actor": [*self.actor.parameters(), *learned]}
        self.optimizers = {
            name: torch.optim.Adam(weights, settings.learning_rate, fused=True)
            for name, weights in groups.items()
        }

    @property
    def entropy_weight(self) -> Tensor:
        return self.log_entropy_weight.detach().exp()

    def compute_critic_loss(self, batch: Transitions, noise: Tensor) -> Tensor:
        with torch.no_grad():
            sample = self.actor(batch.next_observations, noise)
            next_values = self._compute_soft_values(self.target_critic, batch.next_observations, *sample)
            targets = batch.rewards + self.settings.discount * (1 - batch.terminated) * next_values
        return (self.critic(batch.observations, batch.actions) - targets).square().mean(dim=(0, 2, 3))

    def compute_actor_losses(
        self, batch: Transitions, noise: Tensor, imitation: float = 0
    ) -> tuple[Tensor, Tensor]:
        """The policy's loss, and that of its entropy weight."""
        actions, log_density = self.actor(batch.observations, noise)
        losses = -self._compute_soft_values(self.critic, batch.observations, actions, log_density)
        if imitation:
            errors = actions - batch.scripted_actions
            losses = losses + imitation * errors.square().sum(dim=-1, keepdim=True)
        excess_entropy = -log_density.detach() - self.target_entropy
        return losses.mean(dim=(1, 2)), (self.log_entropy_weight * excess_entropy).mean(dim=(1, 2))

    def set_learning_rate(self, learning_rate: float) -> None:
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = learning_rate

    def update_critic(self, batch: Transitions) -> dict[str, Tensor]:
        with self.hardware.autocast(self.settings.bfloat16):
            loss = self.compute_critic_loss(batch, torch.randn_like(batch.actions))
        self._step_optimizer("critic", loss)
        with torch.no_grad():
            for target, weight in zip(self.target_critic.parameters(), self.critic.parameters(), strict=True):
                target.lerp_(weight, self.settings.soft_update)
        return {"critic_loss": loss.detach().mean()}

    def update_actor(self, batch: Transitions, imitation: float = 0) -> dict[str, Tensor]:
        with self.hardware.autocast(self.settings.bfloat16):
            loss, entropy_loss = self.compute_actor_losses(batch, torch.randn_like(batch.actions), imitation)
        self._step_optimizer("actor", loss + entropy_loss)
        return {"actor_loss": loss.detach().mean(), "entropy_weight": self.entropy_weight.mean()}

    def get_state(self) -> StateDict:
        state = add_prefix("weights", self.state_dict())
        for name, optimizer in self.optimizers.items():
            state |= add_prefix(name, get_optimizer_state(optimizer))
        return state

    def load_state(self, state: StateDict) -> None:
        self.load_state_dict(strip_prefix("weights", state))
        for name, optimizer in self.optimizers.items():
            load_optimizer_state(optimizer, strip_prefix(name, state))

    def _compute_soft_values(
        self, critic: TwinCritic, inputs: Tensor, actions: Tensor, log_density: Tensor
    ) -> Tensor:
        """The minimum of the two Q-values, plus the entropy bonus."""
        return critic(inputs, actions).amin(dim=0) - self.entropy_weight * log_density

    def _step_optimizer(self, name: str, losses: Tensor) -> None:
        optimizer = self.optimizers[name]
        optimizer.zero_grad()
        losses.sum().backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
