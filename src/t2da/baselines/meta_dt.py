"""Meta-DT (Wang et al., 2024): Prompt-DT with a task latent per step, and prompts chosen by model error."""

from functools import partial
from typing import ClassVar

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.baselines.adaptive import MemoryState
from t2da.baselines.decoders import Decoders, TaskModelSettings
from t2da.baselines.prompt_dt import PromptDt, PromptDtSettings
from t2da.data.batch import Batch, BatchSpec
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.nn.distributions import convert_normal_to_uniform
from t2da.policies.base import PolicyDimensions, Presets, Step
from t2da.policies.dataset import PolicyDataset
from t2da.policies.memory import append_row
from t2da.training.trainer import EvaluationCallback, Trainer
from t2da.training.updaters import Losses
from t2da.world_model import compute_delta_scale

PROJECTION_SIZE = 16  # of each of s, a and r
CHUNK_STEPS = 4096


class MetaDtSettings(PromptDtSettings, TaskModelSettings):
    steps: PositiveInt = Field(7000, description="Gradient steps.")
    prompt_episodes: NonNegativeInt = Field(3, description="Prompt with a task's N best episodes; 0: all.")


class ContextModel(nn.Module):
    """The first stage: z_t from the h transitions before step t, trained to predict that step."""

    def __init__(self, settings: MetaDtSettings, dimensions: PolicyDimensions) -> None:
        super().__init__()
        self.history, self.sizes = settings.history, [dimensions.state_size, dimensions.action_size, 1]
        self.projections = nn.ModuleList(nn.Linear(size, PROJECTION_SIZE) for size in self.sizes)
        self.cell = nn.GRUCell(3 * PROJECTION_SIZE, settings.model_width)
        self.out = nn.Linear(settings.model_width, settings.code)
        self.decoders = Decoders(settings, dimensions, use_next_state=True)

    def encode_history(self, history: Tensor) -> Tensor:
        """(B, h, O + A + 1), with zeros before an episode's start -> (B, Z)."""
        pairs, hidden = zip(self.projections, history.split(self.sizes, -1), strict=True), None
        for embedded in F.relu(torch.cat([projection(value) for projection, value in pairs], -1)).unbind(1):
            hidden = self.cell(embedded, hidden)
        return self.out(hidden)

    def encode_batch(self, batch: Batch) -> Tensor:
        """(B, 1, Z) the latents at a batch of single steps."""
        history = batch.buffer.get_history(batch.episodes, batch.times[:, 0] - 1, self.history)
        return self.encode_history(torch.cat(history.transitions[:3], -1) * history.mask[..., None])[:, None]

    def forward(self, batch: Batch) -> Losses:
        return self.decoders(self.encode_batch(batch), batch)

    def compute_error(self, latent: Tensor, *transition: Tensor) -> Tensor:
        """(..., 1) the absolute prediction error on s, a, r and s'."""
        reward_error, delta_error = self.decoders.compute_errors(latent, *transition)
        return reward_error.abs() + delta_error.abs().mean(-1, keepdim=True)


class MetaDt(PromptDt):
    Settings = MetaDtSettings
    presets: ClassVar[Presets] = {
        "paper": {"steps": 500_000, "model_steps": 100_000, "model_rate": 1e-3, "model_width": 128}
    }
    settings: MetaDtSettings

    def __init__(self, settings: MetaDtSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions, settings.code)
        self.context_model = ContextModel(settings, dimensions)
        self.prompt_range, self.noise_size = dimensions.episode_steps, 1
        history_shape = settings.history, sum(self.context_model.sizes)
        self.add_memory_fields(history=history_shape, latent=(settings.code,), errors=(self.prompt_length, 1))
        self.add_memory_fields(candidate=self.layout.shapes["segment"], total_weight=(1,), uniform=(1,))

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        super().fit_statistics(dataset)
        self.context_model.decoders.delta_scale.copy_(compute_delta_scale(dataset.buffer))

    def run_training(
        self, dataset: PolicyDataset, trainer: Trainer, callback: EvaluationCallback | None = None
    ) -> None:
        buffer, model, settings = dataset.buffer, self.context_model, self.settings
        sample_batch = partial(buffer.sample_batch, BatchSpec(settings.model_batch))
        trainer.fit_model("task_code", model, sample_batch, settings.first_stage)
        model.requires_grad_(False)
        # The model is frozen, so each logged step's latent (N, Z) and error (N,) are computed once.
        self.latents = torch.empty(len(buffer.actions), settings.code, device=buffer.device)
        self.errors = torch.empty(len(buffer.actions), device=buffer.device)
        for indices in torch.arange(buffer.step_count, device=buffer.device).split(CHUNK_STEPS):
            batch = buffer.get_batch(indices)
            self.latents[batch.rows] = latents = model.encode_batch(batch)
            self.errors[batch.rows] = model.compute_error(latents, *batch.transitions)[..., 0]
        super().run_training(dataset, trainer, callback)

    def select_prompt_ends(self, buffer: TrajectoryBuffer, episodes: Tensor) -> Tensor:
        """Samples among the segments that have a full history, in proportion to their prediction error."""
        times, length = torch.arange(self.prompt_range, device=buffer.device), self.prompt_length
        last_times = buffer.lengths[episodes, None] - 1
        errors = self.errors[buffer.first_rows[episodes, None] + times.minimum(last_times)]
        weights = F.pad(errors, (length - 1, 0)).unfold(1, length, 1).sum(-1) + 1e-8
        mask = (times >= last_times.clamp(max=self.settings.history + length - 1)) & (times <= last_times)
        return torch.multinomial(weights * mask, 1)[:, 0]

    def get_training_states(self, batch: Batch) -> Tensor:
        return torch.cat([batch.states, self.latents[batch.rows]], -1)

    def get_acting_state(self, memory: MemoryState) -> Tensor:
        return torch.cat([memory["state"], memory["latent"]], 1)

    def get_prompt_candidate(self, memory: MemoryState) -> Tensor:
        return memory["candidate"]

    def observe_transition(
        self, memory: MemoryState, action: Tensor, reward: Tensor, next_state: Tensor
    ) -> MemoryState:
        """Weighted reservoir sampling gives the candidate the distribution of `select_prompt_ends`."""
        updates = super().observe_transition(memory, action, reward, next_state)
        error = self.context_model.compute_error(
            memory["latent"], memory["state"], action, reward, next_state
        )
        errors = append_row(memory["errors"], error)
        weight, has_candidate = errors.sum(1), memory["time"] > self.settings.history + self.prompt_length
        total_weight = weight + memory["total_weight"] * has_candidate
        selected = memory["uniform"] * total_weight <= weight
        return updates | {
            "history": append_row(memory["history"], memory["state"], action, reward),
            "errors": errors,
            "candidate": torch.where(selected[..., None], updates["segment"], memory["candidate"]),
            "total_weight": total_weight,
        }

    def compute_action(self, memory: MemoryState, step: Step) -> tuple[Tensor, MemoryState]:
        latent = {"latent": self.context_model.encode_history(memory["history"])}
        action, updates = super().compute_action(memory | latent, step)
        return action, updates | latent | {"uniform": (1 + convert_normal_to_uniform(step.noise)) / 2}
