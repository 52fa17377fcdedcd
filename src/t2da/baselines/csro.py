"""CSRO (Gao et al., 2023): a task latent independent of the behavior policy, and random initial actions."""

from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.baselines.actor_critic import PAPER_PRESET, ActorCritic, ActorCriticSettings, compute_metric_loss
from t2da.baselines.adaptive import MemoryState
from t2da.data.batch import Batch
from t2da.nn.distributions import convert_normal_to_uniform
from t2da.nn.mlp import build_mlp
from t2da.policies.base import PolicyDimensions, Presets, Step
from t2da.training.updaters import Losses, OptimizerStep


class CsroSettings(ActorCriticSettings):
    club: NonNegativeFloat = Field(25.0, description="Weight of the bound on I(z; s, a), lambda.")
    exploration: float = Field(0.5, ge=0, le=1, description="Fraction of episode 1 with random actions.")


def compute_club_bound(latents: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """An upper bound on I(z; s, a). All (M, n, Z): M contexts' latents, and the adversary's predictions.

    It is the error on all pairs of a context minus that on matching pairs, without forming the n^2 pairs.
    """
    all_pairs = latents.var(1, correction=0, keepdim=True) + (latents.mean(1, keepdim=True) - mean).square()
    return ((all_pairs - (latents - mean).square()) / variance).mean()


class Csro(ActorCritic):
    Settings = CsroSettings
    presets: ClassVar[Presets] = {
        "paper": PAPER_PRESET
        | {"encoder_width": 200, "encoder_layers": 3, "code": 20, "context": 512, "club": 50.0}
    }
    settings: CsroSettings

    def __init__(self, settings: CsroSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        input_size = self.state_size + dimensions.action_size
        hidden_sizes = settings.encoder_width, settings.encoder_layers
        self.encoder = build_mlp(input_size + 1, settings.code, *hidden_sizes)
        self.adversary = build_mlp(input_size, 2 * settings.code, *hidden_sizes)

    def get_encoder_components(self) -> dict[str, nn.Module]:
        return {"encoder": self.encoder, "adversary": self.adversary}

    def encode_transitions(self, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor) -> Tensor:
        return self.encoder(torch.cat([state, action, reward], -1)).tanh()

    def predict_latents(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The adversary's mean and variance of a transition's latent."""
        mean, raw_variance = self.adversary(torch.cat([state, action], -1)).tanh().chunk(2, -1)
        return mean, F.softplus(raw_variance)

    def update_encoder(self, context: Batch, minimize: OptimizerStep) -> tuple[Tensor, Losses]:
        transitions = self.group_transitions(context)
        latents = self.encode_transitions(*transitions)
        mean, variance = self.predict_latents(*transitions[:2])
        adversary_loss = ((latents.detach() - mean).square() / (2 * variance) + variance.log() / 2).mean()
        minimize(10 * adversary_loss, "adversary")
        with torch.no_grad():
            mean, variance = self.predict_latents(*transitions[:2])
        metric = compute_metric_loss(latents.mean(1), context.tasks[:: self.settings.context])
        club = compute_club_bound(latents, mean, variance)
        minimize(10 * metric + self.settings.club * club, "encoder")
        return latents.mean(1), {"metric": metric, "club": club}

    def compute_action(self, memory: MemoryState, step: Step) -> tuple[Tensor, MemoryState]:
        action, updates = super().compute_action(memory, step)
        random_steps = self.settings.exploration * self.dimensions.episode_steps
        exploring = (memory["time"] < random_steps) & (memory["episode_count"] == 0)
        return torch.where(exploring, convert_normal_to_uniform(step.noise), action), updates
