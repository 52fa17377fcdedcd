"""The base of CSRO and UNICORN: a behavior-regularized actor-critic, conditioned on a task latent."""

import copy
from abc import abstractmethod
from functools import partial
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.baselines.adaptive import AdaptivePolicy, MemoryState
from t2da.baselines.sampling import sample_tasks, sample_transitions
from t2da.data.batch import Batch, compute_masked_mean
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.nn.distributions import sample_squashed_gaussian
from t2da.nn.mlp import build_mlp
from t2da.policies.base import GoalSettings, PolicyDimensions, Step
from t2da.policies.dataset import PolicyDataset
from t2da.training.trainer import EvaluationCallback, Trainer
from t2da.training.updaters import Losses, MultiOptimizerUpdater, OptimizerStep

DUAL_STEPS, DUAL_LEARNING_RATE_FACTOR = 3, 1 / 3  # of the dual critic, per update
MAX_ALPHA = 2000.0
# CSRO's published settings for Ant.
PAPER_PRESET = (
    {"steps": 210_000, "tasks": 10, "batch": 256, "width": 256, "layers": 3, "learning_rate": 3e-4}
    | {"schedule": "constant", "warmup": 0, "discount": 0.99, "soft_rate": 0.005}
    | {"reward_scale": 5.0, "alpha": 500.0}
)


class ActorCriticSettings(GoalSettings):
    steps: PositiveInt = Field(9000, description="Updates.")
    tasks: PositiveInt = Field(16, description="Tasks per update, sampled with replacement.")
    batch: PositiveInt = Field(16, description="Transitions per task, for the actor and the critics.")
    learning_rate: PositiveFloat = Field(3e-3, description="Adam's peak learning rate.")
    weight_decay: NonNegativeFloat = Field(0.0, description="AdamW's weight decay.")
    clip: PositiveFloat = Field(100.0, description="Maximum gradient norm.")
    bfloat16: Literal[False] = Field(False, description="Value estimates need float32.")
    cuda_graph: Literal[False] = Field(False, description="Only a step with one optimizer can be captured.")
    width: PositiveInt = Field(96, description="Width of the actor's and critics' hidden layers.")
    layers: PositiveInt = Field(2, description="Their hidden layers.")
    encoder_width: PositiveInt = Field(64, description="Width of the task encoder's hidden layers.")
    encoder_layers: PositiveInt = Field(2, description="Its hidden layers.")
    code: PositiveInt = Field(5, description="Size of the task latent z.")
    context: PositiveInt = Field(32, description="Transitions that z is the mean of, in training.")
    discount: float = Field(0.9, ge=0, lt=1, description="Gamma.")
    soft_rate: float = Field(0.02, gt=0, le=1, description="Soft update rate of the target value network.")
    reward_scale: PositiveFloat = Field(20.0, description="Weight of standardized rewards, against entropy.")
    alpha: NonNegativeFloat = Field(100.0, description="Initial weight of the divergence penalty; 0: none.")
    divergence: PositiveFloat = Field(0.05, description="Target divergence from the data, which tunes alpha.")
    cloning: NonNegativeFloat = Field(0.0, description="Weight of the actor's behavior cloning loss.")
    gathering: NonNegativeInt = Field(
        3, description="Episodes on a new task with sampled actions. Later ones use the mean action."
    )


def compute_metric_loss(latents: Tensor, tasks: Tensor) -> Tensor:
    """Distance metric learning on (M, Z) latents of (M,) tasks."""
    distances = (latents[:, None] - latents).square().mean(-1, keepdim=True)
    same_task = tasks[:, None] == tasks
    repulsion = compute_masked_mean(1 / (distances + 0.1), ~same_task)
    return compute_masked_mean((distances + 1e-3).sqrt(), same_task.triu(1)) + repulsion


def estimate_divergence(policy_scores: Tensor, data_scores: Tensor) -> Tensor:
    """The dual estimate of KL(actor || data), from the dual critic's outputs."""
    return ((F.softplus(policy_scores) + 1e-8).log() - F.softplus(data_scores) + 1).mean()


class ActorCritic(AdaptivePolicy):
    """A subclass defines the task encoder and its loss. No RL loss backpropagates into the encoder."""

    settings: ActorCriticSettings
    alpha: Tensor
    goal_mean: Tensor
    goal_scale: Tensor

    def __init__(self, settings: ActorCriticSettings, dimensions: PolicyDimensions) -> None:
        super().__init__(settings, dimensions)
        self.state_size = dimensions.state_size + dimensions.task_size * settings.with_goal
        input_size, action_size = self.state_size + settings.code, dimensions.action_size
        build_network = partial(build_mlp, width=settings.width, layers=settings.layers)
        self.actor = build_network(input_size, 2 * action_size)
        twin_q = build_network(input_size + action_size, 1, members=2)
        self.critics = nn.ModuleDict({"q": twin_q, "value": build_network(input_size, 1)})
        self.target_value = copy.deepcopy(self.critics["value"]).requires_grad_(False)
        self.dual = build_network(input_size + action_size, 1)
        self.register_buffer("alpha", torch.tensor(settings.alpha))
        self.register_buffer("goal_mean", torch.zeros(dimensions.task_size))
        self.register_buffer("goal_scale", torch.ones(dimensions.task_size))
        self.add_memory_fields(latent=(settings.code,), transition_count=(1,), episode_count=(1,))
        self.noise_size = action_size

    @abstractmethod
    def encode_transitions(self, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor) -> Tensor:
        """(..., Z) one latent per transition."""

    @abstractmethod
    def get_encoder_components(self) -> dict[str, nn.Module]: ...

    @abstractmethod
    def update_encoder(self, context: Batch, minimize: OptimizerStep) -> tuple[Tensor, Losses]:
        """One step on the contexts of M tasks. Returns their (M, Z) latents."""

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        super().fit_statistics(dataset)
        self.goal_mean.copy_(dataset.embeddings.primary.mean(0))
        self.goal_scale.copy_(dataset.embeddings.primary.std(0, correction=0).clamp(min=1e-3))

    def sample_context(self, buffer: TrajectoryBuffer, tasks: Tensor) -> Batch:
        """The transitions that the latent of each of `tasks` is inferred from."""
        return sample_transitions(buffer, tasks, self.settings.context)

    def sample_batch(self, dataset: PolicyDataset) -> Batch:
        buffer, tasks = dataset.buffer, sample_tasks(dataset.buffer, self.settings.tasks)
        context = self.sample_context(buffer, tasks)
        batch = sample_transitions(buffer, tasks, self.settings.batch)
        batch.task_embeddings, context.task_embeddings = (
            dataset.embeddings.primary[each.tasks] for each in (batch, context)
        )
        batch.extras["context"] = context
        return batch

    def append_goal(self, states: Tensor, goals: Tensor) -> Tensor:
        if not self.settings.with_goal:
            return states
        goals = (goals - self.goal_mean) / self.goal_scale
        return torch.cat([states, goals.expand(*states.shape[:-1], -1)], -1)

    def group_transitions(self, batch: Batch) -> tuple[Tensor, ...]:
        """s, a, r and s' as (tasks, n, size), with any goal appended to the states."""
        state, action, reward, next_state = batch.transitions
        state, next_state = (
            self.append_goal(each, batch.task_embeddings[:, None]) for each in (state, next_state)
        )
        transitions = state, action, reward, next_state
        return tuple(each.view(self.settings.tasks, -1, each.shape[-1]) for each in transitions)

    def run_training(
        self, dataset: PolicyDataset, trainer: Trainer, callback: EvaluationCallback | None = None
    ) -> None:
        settings = self.settings
        modules = self.get_encoder_components() | {"actor": self.actor, "critics": self.critics}
        components = {name: (module, settings) for name, module in modules.items()}
        dual_rate = DUAL_LEARNING_RATE_FACTOR * settings.learning_rate
        components["dual"] = self.dual, settings.model_copy(update={"learning_rate": dual_rate})
        extra_state = self.target_value.state_dict() | {"alpha": self.alpha}
        updater = MultiOptimizerUpdater(components, partial(self._run_update, dataset), extra_state)
        trainer.run_updater("policy", updater, settings.steps, callback)

    def _run_update(self, dataset: PolicyDataset, minimize: OptimizerStep) -> Losses:
        losses, value = self(self.sample_batch(dataset), minimize), self.critics["value"]
        with torch.no_grad():
            if self.settings.alpha:
                self.alpha.add_(losses["divergence"] - self.settings.divergence).clamp_(0, MAX_ALPHA)
            for target, online in zip(self.target_value.parameters(), value.parameters(), strict=True):
                target.lerp_(online, self.settings.soft_rate)
        return losses

    def forward(self, batch: Batch, minimize: OptimizerStep = lambda *_: None) -> Losses:
        """Passes each component's loss to `minimize` before it computes the next one's."""
        latents, losses = self.update_encoder(batch.extras["context"], minimize)
        latents = latents.detach()[:, None].expand(-1, self.settings.batch, -1)
        state, action, reward, next_state = self.group_transitions(batch)
        inputs, next_inputs = (torch.cat([each, latents], -1).flatten(0, 1) for each in (state, next_state))
        action, reward = action.flatten(0, 1), reward.flatten(0, 1)
        soft_value, actor_losses = self._update_actor(inputs, action, minimize)

        # Rewards are centered, so a terminal state's value is that of a zero reward in every later step.
        buffer, episodes, discount = batch.buffer, batch.episodes[:, None], self.settings.discount
        terminal = (batch.times + 1 == buffer.lengths[episodes]) & buffer.terminated[episodes]
        next_value = torch.where(terminal, -self.reward_offset, self.target_value(next_inputs))
        error = self._predict_q(inputs, action) - ((1 - discount) * reward + discount * next_value)
        losses["q"] = 2 * compute_masked_mean(error.square().mean(0), (batch.next_observed | terminal)[:, 0])
        losses["value"] = F.mse_loss(self.critics["value"](inputs), soft_value)
        minimize(losses["q"] + losses["value"], "critics")
        return losses | actor_losses

    def _predict_q(self, inputs: Tensor, action: Tensor) -> Tensor:
        """(2, B, 1) in mean standardized reward per step, which keeps the critics' outputs near 1."""
        return self.critics["q"](torch.cat([inputs, action], 1).expand(2, -1, -1))

    def _update_actor(self, inputs: Tensor, logged: Tensor, minimize: OptimizerStep) -> tuple[Tensor, Losses]:
        """Returns the (B, 1) soft values of the actor's actions, in the critics' units."""
        settings, losses = self.settings, {}
        value_scale = settings.reward_scale / (1 - settings.discount)
        mean, log_std = self.actor(inputs).chunk(2, -1)
        action, log_density = sample_squashed_gaussian(mean, log_std, torch.randn_like(mean))
        soft_value = value_scale * self._predict_q(inputs, action).amin(0) - log_density
        loss = 1e-3 * (mean.square().mean() + log_std.square().mean()) - soft_value.mean()
        if settings.cloning:
            losses["cloning"] = F.mse_loss(mean.tanh(), logged)
            loss = loss + settings.cloning * value_scale * losses["cloning"]
        if settings.alpha:
            for _ in range(DUAL_STEPS):
                minimize(self._compute_dual_loss(inputs, action.detach(), logged), "dual")
            losses["divergence"] = estimate_divergence(*self._score_actions(inputs, action, logged))
            loss = loss + self.alpha * losses["divergence"]
        minimize(loss, "actor")
        return soft_value.detach() / value_scale, losses

    def _score_actions(self, inputs: Tensor, *actions: Tensor) -> tuple[Tensor, ...]:
        return self.dual(torch.stack([torch.cat([inputs, action], 1) for action in actions])).unbind()

    def _compute_dual_loss(self, inputs: Tensor, action: Tensor, logged: Tensor) -> Tensor:
        interpolated = action.lerp(logged, torch.rand_like(action[:, :1]))
        *scores, interpolated_scores = self._score_actions(inputs, action, logged, interpolated)
        return 5 * F.relu(interpolated_scores.abs() - 1).square().mean() - estimate_divergence(*scores)

    def observe_transition(
        self, memory: MemoryState, action: Tensor, reward: Tensor, next_state: Tensor
    ) -> MemoryState:
        """z is the running mean over all transitions on this task."""
        state, next_state = (self.append_goal(each, memory["task"]) for each in (memory["state"], next_state))
        latent, count = self.encode_transitions(state, action, reward, next_state), memory["transition_count"]
        mean = memory["latent"] + (latent - memory["latent"]) / (count + 1)
        return {"latent": mean, "transition_count": count + 1}

    def compute_action(self, memory: MemoryState, step: Step) -> tuple[Tensor, MemoryState]:
        inputs = torch.cat([self.append_goal(memory["state"], memory["task"]), memory["latent"]], 1)
        mean, log_std = self.actor(inputs).chunk(2, -1)
        noise = step.noise * (memory["episode_count"] < self.settings.gathering)
        return sample_squashed_gaussian(mean, log_std, noise)[0], {}

    def get_persistent_fields(self, memory: MemoryState) -> MemoryState:
        fields = {name: memory[name] for name in ("latent", "transition_count")}
        return fields | {"episode_count": memory["episode_count"] + 1}
