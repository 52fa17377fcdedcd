"""Decision Diffuser (Ajay et al., 2023), on all tasks pooled: plan states, then infer the action."""

from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from t2da.baselines.defaults import SmallPlannerSettings
from t2da.data.batch import Batch, BatchSpec, compute_masked_mean
from t2da.nn.mlp import build_mlp
from t2da.policies.base import Policy, PolicyDimensions, PolicySettings, Presets, Step
from t2da.policies.dataset import PolicyDataset
from t2da.policies.planner import Planner, build_condition_encoder
from t2da.training.updaters import Losses
from t2da.world_model import compute_delta_scale


class DdSettings(SmallPlannerSettings, PolicySettings):
    condition: Literal["return"] = Field("return", description="The return-to-go.")
    inverse_width: PositiveInt = Field(128, description="Width of the inverse dynamics' two hidden layers.")


class DecisionDiffuser(Policy):
    Settings, text, paper_preset_base = DdSettings, "none", "diffuser"
    presets: ClassVar[Presets] = {"paper": {"levels": 20, "inverse_width": 256}}
    delta_scale: Tensor

    def __init__(self, settings: DdSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        self.batch_spec, state_size = (
            BatchSpec(settings.batch, chunk=settings.horizon - 1),
            dimensions.state_size,
        )
        self.condition = build_condition_encoder(1, settings.width)
        self.planner = Planner(settings, (settings.horizon, state_size), state_size, settings.width)
        self.memory_size, self.noise_size = 1, self.planner.noise_size  # the memory is the time
        self.inverse_dynamics = build_mlp(2 * state_size, dimensions.action_size, settings.inverse_width)
        self.register_buffer("delta_scale", torch.ones(state_size))

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        self.planner.set_bounds(dataset.buffer.normalizer)
        self.delta_scale.copy_(compute_delta_scale(dataset.buffer))

    def infer_actions(self, states: Tensor, next_states: Tensor) -> Tensor:
        """f(s, s'). It takes s' as a scaled delta, which is small relative to the states' range."""
        return self.inverse_dynamics(torch.cat([states, (next_states - states) / self.delta_scale], -1))

    def sample_batch(self, dataset: PolicyDataset) -> Batch:
        batch = dataset.buffer.sample_batch(self.batch_spec)
        batch.conditions = dataset.conditions[batch.rows, None]
        return batch

    def forward(self, batch: Batch) -> Losses:
        noisy = self.planner.add_noise(torch.cat([batch.states[:, :1], batch.next_states], 1))
        errors = self.planner.compute_errors(
            noisy, batch.times[:, :1], self.condition(batch.conditions[:, 0])
        )
        planning = compute_masked_mean(errors, torch.cat([batch.mask[:, :1], batch.next_observed], 1))
        action_errors = self.infer_actions(batch.states, batch.next_states) - batch.actions
        inverse = compute_masked_mean(action_errors.square(), batch.next_observed)
        return {"planning": planning, "inverse": inverse, "loss": (planning + inverse) / 2}

    def select_action(self, step: Step, memory: Tensor) -> tuple[Tensor, Tensor]:
        plan = self.planner.sample_plan(step.state, memory, self.condition(step.condition), step.noise)
        action = self.infer_actions(step.state, plan[:, 1]).clamp(-1, 1)
        return action, (memory + 1).clamp(max=self.dimensions.episode_steps - 1)
