"""BC-Z (Jang et al., 2022): behavior cloning on a text embedding, aligned with a trajectory embedding."""

import math
from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.data.batch import Batch, BatchSpec
from t2da.policies.base import Policy, PolicyDimensions, Presets, Step
from t2da.policies.components import ObservationEncoder, build_action_head
from t2da.policies.dataset import PolicyDataset
from t2da.training.updaters import Losses, TrainingSettings
from t2da.world_model import TrajectoryEncoder, WorldSettings, compute_delta_scale

MIN_LOG_STD = -5.0


class BcZSettings(TrainingSettings):
    steps: PositiveInt = Field(12_000, description="Gradient steps.")
    batch: PositiveInt = Field(256, description="Transitions per step.")
    bfloat16: bool = Field(True, description="Use bfloat16 if the hardware has it.")
    trajectories: PositiveInt = Field(16, description="Encoded trajectories per step.")
    width: PositiveInt = Field(256, description="Width of the policy's hidden layers.")
    layers: PositiveInt = Field(3, description="Its hidden layers, each modulated by the task.")
    embedding: PositiveInt = Field(64, description="Size of the joint text and trajectory embedding.")
    noise: NonNegativeFloat = Field(0.1, description="Norm of the noise on a text embedding in training.")
    cosine_weight: NonNegativeFloat = Field(1.0, description="Weight of the distance between the embeddings.")
    encoder_width: int = Field(64, gt=0, multiple_of=32, description="Width of the trajectory encoder.")
    encoder_layers: PositiveInt = Field(2, description="Its transformer blocks.")
    context: PositiveInt = Field(20, description="Maximum steps of an episode that it encodes.")


class BcZ(Policy):
    Settings, text = BcZSettings, "pretrained"
    presets: ClassVar[Presets] = {
        "paper": {"width": 256, "layers": 4, "embedding": 256, "encoder_width": 256, "encoder_layers": 6}
        | {"context": 200, "trajectories": 32, "steps": 50_000, "learning_rate": 2.5e-4, "warmup": 0}
        | {"schedule": "constant", "weight_decay": 0.0, "bfloat16": True}
    }
    settings: BcZSettings
    delta_scale: Tensor

    def __init__(self, settings: BcZSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        self.observation_encoder, width = ObservationEncoder(dimensions.schema), settings.width
        self.trajectory_spec = BatchSpec(
            settings.trajectories, min(settings.context, dimensions.episode_steps)
        )
        # A bias could map all the centered texts to one point, a trivial minimum of the cosine loss.
        self.projection = nn.Linear(dimensions.task_size, settings.embedding, bias=False)
        input_sizes = [self.observation_encoder.output_size] + [width] * (settings.layers - 1)
        self.trunk = nn.ModuleList(nn.Linear(size, width) for size in input_sizes)
        self.film = nn.Linear(settings.embedding, 2 * width * settings.layers)
        self.action_head = build_action_head(dimensions.schema, width)
        self.log_std = nn.Parameter(torch.zeros(dimensions.action_size))
        encoder = WorldSettings(
            width=settings.encoder_width,
            heads=settings.encoder_width // 32,
            layers=settings.encoder_layers,
            context=self.trajectory_spec.context,
            embedding=settings.embedding,
        )
        self.trajectory_encoder = TrajectoryEncoder(encoder, dimensions.state_size, dimensions.action_size)
        self.register_buffer("delta_scale", torch.ones(dimensions.state_size))

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        self.delta_scale.copy_(compute_delta_scale(dataset.buffer))

    def project_text(self, task_embeddings: Tensor) -> Tensor:
        """e(l): (B, E), of unit norm."""
        return F.normalize(self.projection(task_embeddings).float(), dim=-1)

    def predict_actions(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        """(B, A) the mean action, from encoded observations."""
        modulations = self.film(embedding).unflatten(1, (len(self.trunk), 2, -1)).unbind(1)
        for layer, modulation in zip(self.trunk, modulations, strict=True):
            hidden = F.relu((1 + modulation[:, 0]) * layer(hidden) + modulation[:, 1])
        return self.action_head(hidden)

    def sample_batch(self, dataset: PolicyDataset) -> Batch:
        batch = super().sample_batch(dataset)
        noise = torch.randn(self.settings.batch, self.settings.embedding, device=dataset.buffer.device)
        batch.extras = {"noise": noise, "trajectories": dataset.sample_batch(self.trajectory_spec)}
        return batch

    def forward(self, batch: Batch) -> Losses:
        settings, trajectories = self.settings, batch.extras["trajectories"]
        noise = settings.noise / math.sqrt(settings.embedding) * batch.extras["noise"]
        embedding = self.project_text(batch.task_embeddings) + noise
        actions = self.predict_actions(self.observation_encoder(batch.observations)[:, 0], embedding)
        error, log_std = actions - batch.actions[:, 0], self.log_std.clamp(min=MIN_LOG_STD)
        cloning = ((error / log_std.exp()).square() / 2 + log_std).sum(-1).mean()
        encoded = self.trajectory_encoder(trajectories, self.delta_scale).float()
        cosine = 1 - F.cosine_similarity(self.project_text(trajectories.task_embeddings), encoded).mean()
        return {"cloning": cloning, "cosine": cosine, "loss": cloning + settings.cosine_weight * cosine}

    def select_action(self, step: Step, memory: Tensor) -> tuple[Tensor, Tensor]:
        encoded = self.observation_encoder(step.observations)
        return self.predict_actions(encoded, self.project_text(step.task_embedding)), memory
