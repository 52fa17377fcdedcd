"""UNICORN (Li et al., 2024), self-supervised: a task latent with a metric and a reconstruction loss."""

import math
from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from t2da.baselines.actor_critic import PAPER_PRESET, ActorCritic, ActorCriticSettings, compute_metric_loss
from t2da.data.batch import Batch, compute_masked_mean
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.nn.mlp import build_mlp
from t2da.policies.base import PolicyDimensions, Presets
from t2da.policies.dataset import PolicyDataset
from t2da.training.updaters import Losses, OptimizerStep
from t2da.world_model import Decoder, compute_delta_scale

ENCODER_LOG_VARIANCE_RANGE = math.log(0.1), math.log(10)
MIN_DECODER_LOG_VARIANCE = -6.0  # a constant feature would decrease it without bound


class UnicornSettings(ActorCriticSettings):
    metric_weight: NonNegativeFloat = Field(0.15, description="Weight of the metric loss.")


class Unicorn(ActorCritic):
    Settings = UnicornSettings
    presets: ClassVar[Presets] = {
        "paper": PAPER_PRESET | {"steps": 200_000, "tasks": 16, "context": 200, "layers": 2}
    }
    settings: UnicornSettings
    delta_scale: Tensor

    def __init__(self, settings: UnicornSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        hidden_sizes, action_size = (settings.encoder_width, settings.encoder_layers), dimensions.action_size
        self.encoder = build_mlp(2 * self.state_size + action_size + 1, settings.code, *hidden_sizes)
        input_sizes = [self.state_size, action_size, settings.code]
        output_sizes = {"delta": dimensions.state_size, "reward": 1}
        self.decoders = nn.ModuleDict(
            {name: Decoder(input_sizes, size, *hidden_sizes) for name, size in output_sizes.items()}
        )
        self.log_variances = nn.ParameterDict(
            {name: torch.zeros(size) for name, size in (output_sizes | {"latent": settings.code}).items()}
        )
        self.register_buffer("delta_scale", torch.ones(dimensions.state_size))

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        super().fit_statistics(dataset)
        self.delta_scale.copy_(compute_delta_scale(dataset.buffer))

    def get_encoder_components(self) -> dict[str, nn.Module]:
        return {"encoder": nn.ModuleList([self.encoder, self.decoders, self.log_variances])}

    def encode_transitions(self, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor) -> Tensor:
        return self.encoder(torch.cat([state, action, reward, next_state], -1)).tanh()

    def sample_context(self, buffer: TrajectoryBuffer, tasks: Tensor) -> Batch:
        """Evenly spaced steps of one episode of each task, and the encoder's noise on them."""
        count, device = min(self.settings.context, self.dimensions.episode_steps), buffer.device
        episodes, _ = buffer.locate_steps(buffer.sample_task_indices(tasks))
        positions = torch.arange(count, device=device) + torch.rand(len(tasks), 1, device=device)
        lengths = buffer.lengths[episodes, None]
        context = Batch(buffer, episodes, (positions / count * lengths).long().minimum(lengths - 1))
        context.extras["noise"] = torch.randn(len(tasks), count, self.settings.code, device=device)
        return context

    def update_encoder(self, context: Batch, minimize: OptimizerStep) -> tuple[Tensor, Losses]:
        state, action, reward, _ = transitions = self.group_transitions(context)
        mean = self.encoder(torch.cat(transitions, -1))
        deviation = (self.log_variances["latent"].clamp(*ENCODER_LOG_VARIANCE_RANGE) / 2).exp()
        latents = (mean + deviation * context.extras["noise"]).tanh().mean(1)

        def compute_decoder_loss(name: str, target: Tensor, mask: Tensor) -> Tensor:
            error = self.decoders[name](state, action, latents[:, None].expand_as(mean)) - target
            log_variance = self.log_variances[name].clamp(min=MIN_DECODER_LOG_VARIANCE)
            return compute_masked_mean((error.square() / log_variance.exp() + log_variance) / 2, mask)

        deltas = (context.next_states - context.states) / self.delta_scale
        delta_loss = compute_decoder_loss("delta", deltas, context.next_observed)
        reward_loss = compute_decoder_loss("reward", reward, context.mask)
        metric = compute_metric_loss(latents, context.tasks)
        minimize(delta_loss + reward_loss + self.settings.metric_weight * metric, "encoder")
        return latents, {"change": delta_loss, "reward": reward_loss, "metric": metric}
