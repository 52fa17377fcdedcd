"""The `reflex` policy: a small text-conditioned MLP with no memory, for control loops of several kHz."""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from t2da.data.batch import Batch, BatchSpec
from t2da.features import FeatureType
from t2da.nn.mlp import build_mlp
from t2da.policies.base import CameraSettings, Policy, PolicyDimensions, PolicySettings, Step
from t2da.policies.cameras import CameraEncoder
from t2da.policies.components import HeadSettings, build_action_head
from t2da.policies.dataset import PolicyDataset
from t2da.policies.modulation import WordModulation, add_sparsity_penalty
from t2da.policies.transfer import TransferEncoder, TransferSettings
from t2da.training.updaters import Losses


class MlpSettings(TransferSettings, CameraSettings, HeadSettings, PolicySettings):
    steps: PositiveInt = Field(4000, description="Gradient steps.")
    batch: PositiveInt = Field(256, description="Samples per step.")
    width: PositiveInt = Field(128, description="Width of a hidden layer.")
    layers: PositiveInt = Field(2, description="Hidden layers.")


class MlpPolicy(Policy):
    Settings = MlpSettings
    capturable = True
    feature_types = frozenset(FeatureType)
    is_memoryless = True

    def __init__(self, settings: MlpSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        self.batch_spec = BatchSpec(settings.batch, chunk=settings.chunk)
        self.observation_encoder, width = TransferEncoder(settings, dimensions), settings.width
        self.modulation = WordModulation(dimensions, self.observation_encoder.output_size)
        self.cameras = CameraEncoder(settings, dimensions, self.modulation.output_size)
        input_size = dimensions.task_size + self.cameras.output_size + 1
        self.trunk = build_mlp(input_size, width, width, settings.layers - 1).append(nn.ReLU())
        self.action_head = build_action_head(dimensions.schema, width, settings)

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        self.observation_encoder.fit_offsets(dataset.buffer.normalizer)

    def compute_hidden(
        self, task_embeddings: Tensor, states: Tensor, conditions: Tensor, frames: Sequence[Tensor] = ()
    ) -> Tensor:
        task_embeddings = self.observation_encoder.drop_words(task_embeddings)
        encoded = self.observation_encoder.encode_states(states, task_embeddings)
        encoded = self.cameras(frames, self.modulation(encoded, task_embeddings), task_embeddings)
        return self.trunk(torch.cat([self.modulation.mask_text(task_embeddings), encoded, conditions], -1))

    def predict_actions(self, task_embeddings: Tensor, states: Tensor, conditions: Tensor) -> Tensor:
        """Without cameras. The inputs may have any leading shape."""
        return self.action_head(self.compute_hidden(task_embeddings, states, conditions))

    def forward(self, batch: Batch) -> Losses:
        first, (actions, mask) = batch.select_first_steps(1), batch.get_action_chunks(self.chunk_size)
        frames = [each[:, 0] for each in self.cameras.gather_inputs(first)]
        hidden = self.compute_hidden(
            batch.task_embeddings, first.states[:, 0], batch.conditions[:, 0], frames
        )
        loss = self.action_head.compute_loss(hidden, actions[:, 0], mask[:, 0])
        return add_sparsity_penalty(self, loss, batch.task_embeddings)

    def select_action(self, step: Step, memory: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.compute_hidden(step.task_embedding, step.state, step.condition, step.frames)
        return self.action_head(hidden), memory
