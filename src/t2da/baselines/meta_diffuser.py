"""MetaDiffuser (Ni et al., 2023): plans for an inferred task latent, guided by reward and dynamics models."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.baselines.adaptive import AdaptivePolicy, MemoryState
from t2da.baselines.decoders import Decoders, TaskModelSettings
from t2da.baselines.defaults import SmallPlannerSettings
from t2da.baselines.sampling import sample_tasks, sample_transitions
from t2da.data.batch import Batch, BatchSpec, compute_masked_mean
from t2da.data.trajectory_buffer import TrajectoryBuffer, sample_integers_below
from t2da.nn.mlp import build_mlp
from t2da.policies.base import PolicyDimensions, Presets, Step
from t2da.policies.dataset import PolicyDataset
from t2da.policies.memory import append_row
from t2da.policies.planner import Planner, build_condition_encoder
from t2da.training.trainer import EvaluationCallback, Trainer
from t2da.training.updaters import Losses
from t2da.world_model import Decoder, compute_delta_scale

TRANSITIONS_PER_LATENT = 8  # decoded in the first stage


class MetaDiffuserSettings(SmallPlannerSettings, TaskModelSettings):
    steps: PositiveInt = Field(5000, description="Gradient steps.")
    model_batch: PositiveInt = Field(64, description="Latents per step of the first stage.")
    windows: PositiveInt = Field(4, description="Windows that a latent is the mean of, in training.")
    steering: NonNegativeFloat = Field(5.0, description="Scale of the guidance gradient, g.")
    dynamics_weight: NonNegativeFloat = Field(0.5, description="Weight of dynamics error in it, lambda.")
    steering_clip: PositiveFloat = Field(1.0, description="Maximum norm of that gradient, before g.")


class MetaDiffuser(AdaptivePolicy):
    Settings, paper_preset_base = MetaDiffuserSettings, "diffuser"
    presets: ClassVar[Presets] = {
        "paper": {"history": 10, "horizon": 32, "levels": 20, "guidance": 1.4, "condition_dropout": 0.2}
        | {"steering": 1.0}
        | {"dynamics_weight": 1.0, "code": 64, "model_width": 256, "model_steps": 100_000, "model_rate": 2e-4}
    }
    settings: MetaDiffuserSettings

    def __init__(self, settings: MetaDiffuserSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        self.batch_spec = BatchSpec(settings.batch, chunk=settings.horizon)
        self.history, state_size = min(settings.history, dimensions.episode_steps), dimensions.state_size
        transition_size = 2 * state_size + dimensions.action_size + 1
        self.encoder = build_mlp(
            self.history * transition_size, settings.code, settings.model_width, 3, activation=nn.Mish
        )
        self.decoders = Decoders(settings, dimensions, use_next_state=False)
        self.condition = build_condition_encoder(settings.code, settings.width)
        shape = settings.horizon, state_size + dimensions.action_size
        self.planner = Planner(settings, shape, state_size, settings.width)
        self.noise_size = self.planner.noise_size
        self.add_memory_fields(history=(self.history, transition_size), latent=(settings.code,), count=(1,))

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        super().fit_statistics(dataset)
        self.planner.set_bounds(dataset.buffer.normalizer)
        self.decoders.delta_scale.copy_(compute_delta_scale(dataset.buffer))

    def sample_context(self, buffer: TrajectoryBuffer, tasks: Tensor) -> Batch:
        """`settings.windows` consecutive rows for each of `tasks`, from one of its episodes."""
        episodes, _ = buffer.locate_steps(buffer.sample_task_indices(tasks))
        episodes = episodes.repeat_interleave(self.settings.windows)
        last_times = buffer.lengths[episodes] - 1
        offsets = sample_integers_below((last_times - self.history + 2).clamp(min=1))
        return buffer.get_history(episodes, last_times - offsets, self.history)

    def encode_context(self, context: Batch) -> Tensor:
        """(tasks, Z) the mean latent of each task's windows."""
        latents = self.encoder((torch.cat(context.transitions, -1) * context.mask[..., None]).flatten(1))
        return latents.unflatten(0, (-1, self.settings.windows)).mean(1)

    def run_training(
        self, dataset: PolicyDataset, trainer: Trainer, callback: EvaluationCallback | None = None
    ) -> None:
        buffer, model = dataset.buffer, nn.ModuleList([self.encoder, self.decoders])

        def sample_batches() -> tuple[Batch, Batch]:
            tasks = sample_tasks(buffer, self.settings.model_batch)
            return self.sample_context(buffer, tasks), sample_transitions(
                buffer, tasks, TRANSITIONS_PER_LATENT
            )

        def compute_loss(batches: tuple[Batch, Batch]) -> Losses:
            latents = self.encode_context(batches[0]).repeat_interleave(TRANSITIONS_PER_LATENT, 0)
            return self.decoders(latents[:, None], batches[1])

        trainer.fit_model("task_code", model, sample_batches, self.settings.first_stage, None, compute_loss)
        model.requires_grad_(False)
        super().run_training(dataset, trainer, callback)

    def sample_batch(self, dataset: PolicyDataset) -> Batch:
        batch = dataset.buffer.sample_batch(self.batch_spec)
        batch.extras["context"] = self.sample_context(dataset.buffer, batch.tasks)
        return batch

    def forward(self, batch: Batch) -> Losses:
        context = self.condition(self.encode_context(batch.extras["context"]))
        noisy = self.planner.add_noise(torch.cat([batch.states, batch.actions], -1))
        errors = self.planner.compute_errors(noisy, torch.zeros_like(batch.times[:, :1]), context)
        return {"loss": compute_masked_mean(errors, batch.mask)}

    def compute_gradient(self, plans: Tensor, latent: Tensor) -> Tensor:
        """The gradient of J - lambda Z, reward minus squared dynamics error, at (B, H, C) plans."""
        states, (length, channels) = plans[..., : self.dimensions.state_size], plans.shape[1:]
        inputs = torch.cat([plans, latent[:, None].expand(-1, length, -1)], -1)
        rewards, reward_vjp = _compute_vjp(self.decoders.reward, inputs)
        deltas, delta_vjp = _compute_vjp(self.decoders.transition, inputs[:, :-1])
        scale = self.decoders.delta_scale
        errors = 2 * self.settings.dynamics_weight * (states[:, 1:] - states[:, :-1] - scale * deltas)
        direct, indirect = F.pad(errors, (0, self.dimensions.action_size)), delta_vjp(scale * errors)
        # Each state is the start of one transition and the end of another.
        dynamics = F.pad(direct + indirect[..., :channels], (0, 0, 0, 1)) - F.pad(direct, (0, 0, 1, 0))
        return reward_vjp(torch.ones_like(rewards))[..., :channels] + dynamics

    def compute_guidance(self, latent: Tensor, scale: Tensor, plans: Tensor) -> Tensor:
        gradient = self.compute_gradient(plans, latent) * self.planner.free_mask
        norm_ratio = gradient.square().sum((1, 2), keepdim=True).sqrt() / self.settings.steering_clip
        return scale[..., None] * gradient / norm_ratio.clamp(min=1)

    def observe_transition(
        self, memory: MemoryState, action: Tensor, reward: Tensor, next_state: Tensor
    ) -> MemoryState:
        """z is the running mean over the `count` full windows on this task."""
        history = append_row(memory["history"], memory["state"], action, reward, next_state)
        is_full = memory["time"] >= self.history
        count = memory["count"] + is_full
        update = is_full * (self.encoder(history.flatten(1)) - memory["latent"]) / count.clamp(min=1)
        return {"history": history, "latent": memory["latent"] + update, "count": count}

    def compute_action(self, memory: MemoryState, step: Step) -> tuple[Tensor, MemoryState]:
        has_latent = memory["count"].clamp(max=1)  # without one, sampling is unconditional and unguided
        context, time = has_latent * self.condition(memory["latent"]), torch.zeros_like(has_latent)
        guide = partial(self.compute_guidance, memory["latent"], has_latent * self.settings.steering)
        plan = self.planner.sample_plan(memory["state"], time, context, step.noise, guide)
        return plan[:, 0, self.dimensions.state_size :], {}

    def get_persistent_fields(self, memory: MemoryState) -> MemoryState:
        return {"latent": memory["latent"], "count": memory["count"]}


def _compute_vjp(decoder: Decoder, inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The outputs and vector-Jacobian product of a ReLU network, since acting has no autograd."""
    first_layer, *layers = (layer for layer in decoder.network if isinstance(layer, nn.Linear))
    outputs = [first_layer(inputs)]
    for layer in layers:
        outputs.append(layer(F.relu(outputs[-1])))

    def propagate_gradient(gradient: Tensor) -> Tensor:
        for layer, preactivation in zip(reversed(layers), reversed(outputs[:-1]), strict=True):
            gradient = (gradient @ layer.weight) * (preactivation > 0)
        return gradient @ first_layer.weight

    return outputs[-1], propagate_gradient
