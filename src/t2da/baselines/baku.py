"""BAKU (Haldar et al., 2024): a transformer predicts action chunks, which are temporally ensembled."""

from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from t2da.baselines.defaults import SmallTransformerSettings
from t2da.data.batch import Batch, BatchSpec, compute_masked_mean
from t2da.nn.mlp import build_mlp
from t2da.nn.transformer import Transformer, build_position_embedding
from t2da.policies.base import Policy, PolicyDimensions, Presets, Step
from t2da.policies.components import ObservationEncoder
from t2da.training.updaters import Losses


class BakuSettings(SmallTransformerSettings):
    steps: PositiveInt = Field(12_000, description="Gradient steps.")
    batch: PositiveInt = Field(128, description="Chunks per step.")
    chunk: PositiveInt = Field(10, description="Actions predicted at once.")
    decay: NonNegativeFloat = Field(0.01, description="Exponential decay of each newer chunk's weight.")


class Baku(Policy):
    Settings, text = BakuSettings, "pretrained"
    presets: ClassVar[Presets] = {
        "paper": {"layers": 8, "heads": 4, "width": 256, "dropout": 0.1, "batch": 64, "steps": 100_000}
        | {"learning_rate": 1e-4, "warmup": 0, "schedule": "constant", "bfloat16": True}
    }
    settings: BakuSettings

    def __init__(self, settings: BakuSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        self.batch_spec = BatchSpec(settings.batch, chunk=settings.chunk)
        self.observation_encoder, width = ObservationEncoder(dimensions.schema), settings.width
        self.task = build_mlp(dimensions.task_size, width, 2 * width, 1)
        self.observation = build_mlp(self.observation_encoder.output_size, width, 2 * width, 1)
        self.positions = build_position_embedding(3, width)  # the third is the learned action token
        self.trunk = Transformer(settings, causal=True)
        self.action_head = build_mlp(width, settings.chunk * dimensions.action_size, width)
        # For each upcoming step: the weighted sum of its predictions, their total weight, and their count.
        self.memory_size = settings.chunk * (dimensions.action_size + 2)

    def predict_chunks(self, task_embeddings: Tensor, encoded: Tensor) -> Tensor:
        """(B, chunk, A)."""
        tokens = torch.stack([self.task(task_embeddings), self.observation(encoded)], 1)
        hidden = self.trunk(F.pad(tokens, (0, 0, 0, 1)) + self.positions.weight, queries=slice(2, 3))
        return self.action_head(hidden[:, 0]).unflatten(1, (self.settings.chunk, -1)).tanh()

    def forward(self, batch: Batch) -> Losses:
        chunks = self.predict_chunks(
            batch.task_embeddings, self.observation_encoder(batch.observations)[:, 0]
        )
        return {"loss": compute_masked_mean((chunks - batch.actions).square(), batch.mask)}

    def select_action(self, step: Step, memory: Tensor) -> tuple[Tensor, Tensor]:
        chunks = self.predict_chunks(step.task_embedding, self.observation_encoder(step.observations))
        totals = memory.unflatten(1, (self.settings.chunk, -1))
        weight = torch.exp(-self.settings.decay * totals[..., -1:])
        totals = totals + torch.cat([weight * chunks, weight, torch.ones_like(weight)], -1)
        return totals[:, 0, :-2] / totals[:, 0, -2:-1], F.pad(totals[:, 1:], (0, 0, 0, 1)).flatten(1)
