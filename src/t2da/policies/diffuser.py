"""T2DA-D (Algorithms 3 and 5): denoise a plan of states and actions, and take its first actions."""

from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from t2da.data.batch import Batch, BatchSpec, compute_masked_mean
from t2da.features import FeatureType
from t2da.policies.base import CameraSettings, ChunkSettings, Policy, PolicyDimensions, PolicySettings, Step
from t2da.policies.cameras import CameraEncoder
from t2da.policies.components import ObservationEncoder
from t2da.policies.dataset import PolicyDataset
from t2da.policies.modulation import WordModulation, add_sparsity_penalty
from t2da.policies.planner import Planner, PlannerSettings, build_condition_encoder
from t2da.training.updaters import Losses


class DiffuserSettings(CameraSettings, ChunkSettings, PolicySettings, PlannerSettings):
    steps: PositiveInt = Field(4000, description="Gradient steps.")
    batch: PositiveInt = Field(192, description="Plans per step.")
    target: float = Field(0.55, ge=0, le=1, description=PolicySettings.model_fields["target"].description)
    first_action_weight: NonNegativeFloat = Field(10.0, description="Loss weight of the executed actions.")


class DiffuserPolicy(Policy):
    """The planner models states and actions jointly, so it is both the trunk and the action head.

    With cameras it plans only actions, and the frames and the state are its context.
    """

    Settings = DiffuserSettings
    capturable = True
    feature_types = frozenset(FeatureType)
    settings: DiffuserSettings
    loss_weights: Tensor  # (H, 1)

    def __init__(self, settings: DiffuserSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        horizon = max(min(settings.horizon, dimensions.episode_steps), settings.chunk)
        has_cameras = bool(dimensions.schema.images)
        state_size = 0 if has_cameras else dimensions.state_size
        self.is_memoryless = settings.condition == "rank"
        self.batch_spec = BatchSpec(settings.batch, chunk=horizon)
        # Without cameras, only the words' path uses the encoder: the planner gets the states themselves.
        has_encoder = dimensions.word_count or has_cameras
        encoder = ObservationEncoder(dimensions.schema, dimensions) if has_encoder else None
        self.observation_encoder = encoder
        self.modulation = WordModulation(dimensions, encoder.output_size if encoder else 0)
        self.cameras = CameraEncoder(settings, dimensions, self.modulation.output_size)
        self.task = build_condition_encoder(dimensions.task_size + self.cameras.output_size, settings.width)
        self.condition = build_condition_encoder(1, settings.width)
        shape = horizon, state_size + dimensions.action_size
        self.planner = Planner(settings, shape, state_size, 2 * settings.width)
        self.memory_size, self.noise_size = 1, self.planner.noise_size  # the memory is the time
        loss_weights = torch.ones(horizon, 1)
        loss_weights[: self.replan_interval] = settings.first_action_weight
        self.register_buffer("loss_weights", loss_weights, persistent=False)

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        if self.planner.state_size:
            self.planner.set_bounds(dataset.buffer.normalizer)

    def encode_context(
        self, time: Tensor, state: Tensor, task: Tensor, condition: Tensor, frames: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor]:
        """The planner's (B, 1) time, which only a return-to-go needs, and its (B, 2 W) context."""
        if self.observation_encoder:
            encoded = self.modulation(self.observation_encoder.encode_states(state, task), task)
            # The planner combines the words with the states itself, too.
            direct = self.modulation.mask_text(task)[:, : task.shape[1] - self.dimensions.word_count]
            task = torch.cat([direct, task[:, direct.shape[1] :], self.cameras(frames, encoded, task)], 1)
        context = torch.cat([self.task(task), self.condition(condition)], 1)
        return time * (self.settings.condition == "return"), context

    def forward(self, batch: Batch) -> Losses:
        planned_states = batch.states[..., : self.planner.state_size]
        noisy = self.planner.add_noise(torch.cat([planned_states, batch.actions], -1))
        frames = [each[:, 0] for each in self.cameras.gather_inputs(batch.select_first_steps(1))]
        context = self.encode_context(
            batch.times[:, :1], batch.states[:, 0], batch.task_embeddings, batch.conditions[:, 0], frames
        )
        errors = self.planner.compute_errors(noisy, *context)
        loss = compute_masked_mean(self.loss_weights * errors, batch.mask)
        return add_sparsity_penalty(self, loss, batch.task_embeddings)

    def select_action(self, step: Step, memory: Tensor) -> tuple[Tensor, Tensor]:
        context = self.encode_context(memory, step.state, step.task_embedding, step.condition, step.frames)
        state_size = self.planner.state_size
        actions = self.planner.sample_plan(step.state[:, :state_size], *context, step.noise)[..., state_size:]
        time = (memory + 1).clamp(max=self.dimensions.episode_steps - 1)
        return actions[:, 0] if self.chunk_size == 1 else actions[:, : self.chunk_size], time
