"""An ensemble of reward and transition models, conditioned on the policy's task embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.features import FeatureSchema
from t2da.improvement.settings import ImproveSettings
from t2da.policies.dataset import TaskEmbeddings
from t2da.training.trainer import Trainer
from t2da.training.updaters import SHORT_RUN_BETA2, Losses, TrainingSettings
from t2da.world_model import Decoder, compute_delta_scale

# Logged actions correlate with the task, so a reward model that sees them learns that shortcut, and an actor
# then exploits it. So models with these input masks are compared, and the first near the best is used.
REWARD_INPUTS = ((0, 0, 1, 1), (1, 0, 0, 1), (0, 1, 1, 1), (1, 1, 0, 1), (1, 1, 1, 1))  # s, a, s', task
DELTA_INPUTS = ((0, 1, 0), (1, 1, 0), (1, 1, 1))  # s, a, task
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1.25, 0.005  # times the best error; in standard deviations
BATCH_SIZE, VALIDATION_STEPS = 256, 4096
# The candidates learn slowly on purpose: the state tail check needs a model that smooths over a contact.
CANDIDATE_TRAINING = TrainingSettings(learning_rate=1e-2, weight_decay=0.01)
ENSEMBLE_TRAINING = TrainingSettings(learning_rate=4e-2, weight_decay=0.002, beta2=SHORT_RUN_BETA2)
MAX_TABLE_VALUES, CHUNK_ROWS = 1 << 26, 1 << 15
HUBER_BETA = 0.02  # a nearly absolute error locates a reward's peak more exactly than a squared one

type InputMasks = Sequence[Sequence[int]]  # one for each member


class DynamicsEnsemble(nn.Module):
    """Inputs are (M, B, size), with a row for each member."""

    delta_scale: Tensor
    delta_noise: Tensor

    def __init__(
        self,
        schema: FeatureSchema,
        task_size: int,
        width: int,
        reward_inputs: InputMasks,
        delta_inputs: InputMasks,
    ) -> None:
        super().__init__()
        state_size, action_size = schema.state_size, schema.action.size
        self.members = members = len(reward_inputs)
        input_sizes = [state_size, action_size, state_size, task_size]
        self.row_sizes = [*input_sizes, 1, state_size, 1]  # then the reward, the delta and `next_observed`
        self.reward = Decoder(input_sizes, 1, width, members=members, activation=nn.SiLU)
        input_sizes = [state_size, action_size, task_size]
        self.delta = Decoder(input_sizes, state_size, width // 2 or 1, members=members, activation=nn.SiLU)
        self.reward.set_input_mask(reward_inputs)
        self.delta.set_input_mask(delta_inputs)
        self.register_buffer("delta_scale", torch.ones(state_size))
        self.register_buffer("delta_noise", torch.zeros(state_size))

    def predict_next_states(self, states: Tensor, actions: Tensor, tasks: Tensor) -> Tensor:
        return torch.addcmul(states, self.delta(states, actions, tasks), self.delta_scale)

    def compute_errors(
        self, buffer: TrajectoryBuffer, embeddings: TaskEmbeddings, indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Errors of the reward (M, B) and the state delta (M, B, O) at (M, B) step indices."""
        rows = self._gather_rows(buffer, embeddings, indices.flatten())
        return self._compute_row_errors(rows.unflatten(0, indices.shape))

    def _gather_rows(self, buffer: TrajectoryBuffer, embeddings: TaskEmbeddings, indices: Tensor) -> Tensor:
        """(N, sum(row_sizes)) the normalized inputs and targets of (N,) steps."""
        batch = buffer.get_batch(indices)
        states, actions, rewards, next_states = (values[:, 0] for values in batch.transitions)
        inputs = states, actions, next_states, embeddings.sample_embeddings(batch.tasks)
        return torch.cat(
            [*inputs, rewards, (next_states - states) / self.delta_scale, batch.next_observed], 1
        )

    def _compute_row_errors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        states, actions, next_states, tasks, rewards, deltas, observed = rows.split(self.row_sizes, -1)
        reward_error = (self.reward(states, actions, next_states, tasks) - rewards) * observed
        return reward_error[..., 0], (self.delta(states, actions, tasks) - deltas) * observed

    def run_training(
        self,
        stage: str,
        buffer: TrajectoryBuffer,
        embeddings: TaskEmbeddings,
        settings: TrainingSettings,
        trainer: Trainer,
    ) -> None:
        self.to(buffer.device).delta_scale.copy_(compute_delta_scale(buffer))
        # Gathering and normalizing each batch would cost a third of a step, so it is done once.
        row_count = min(settings.steps * self.members * BATCH_SIZE, MAX_TABLE_VALUES // sum(self.row_sizes))
        indices = torch.randperm(buffer.step_count, device=buffer.device)[:row_count]
        table = torch.cat([self._gather_rows(buffer, embeddings, part) for part in indices.split(CHUNK_ROWS)])

        def sample_rows() -> Tensor:
            indices = torch.randint(len(table), (self.members * BATCH_SIZE,), device=table.device)
            return table.index_select(0, indices).unflatten(0, (self.members, -1))

        def compute_loss(rows: Tensor) -> Losses:
            reward, delta = (
                F.smooth_l1_loss(error, torch.zeros_like(error), beta=HUBER_BETA)
                for error in self._compute_row_errors(rows)
            )
            return {"loss": reward + delta, "reward": reward, "change": delta}

        trainer.fit_model(stage, self, sample_rows, settings, compute_loss=compute_loss, capturable=True)
        self.requires_grad_(False)


@dataclass(frozen=True)
class InputSelection:
    """Small, briefly trained models with different input masks, and the member chosen for each output."""

    candidates: DynamicsEnsemble
    reward_member: int
    delta_member: int
    validation_indices: Tensor


def select_inputs(
    training: TrajectoryBuffer,
    validation: TrajectoryBuffer,
    embeddings: TaskEmbeddings,
    settings: ImproveSettings,
    trainer: Trainer,
) -> InputSelection:
    delta_candidates = [DELTA_INPUTS[index % len(DELTA_INPUTS)] for index in range(len(REWARD_INPUTS))]
    with trainer.fork_rng("race"):
        candidates = DynamicsEnsemble(
            training.schema,
            embeddings.primary.shape[1],
            settings.width // 2 or 1,
            REWARD_INPUTS,
            delta_candidates,
        )
        optimizer = CANDIDATE_TRAINING.model_copy(update={"steps": max(settings.model_steps // 3, 1)})
        candidates.run_training("race", training, embeddings, optimizer, trainer)
        indices = validation.sample_indices(VALIDATION_STEPS)
        reward, delta = candidates.compute_errors(
            validation, embeddings, indices.expand(candidates.members, -1)
        )
    reward_member = _select_simplest(reward.abs().mean(1, keepdim=True))
    delta_member = _select_simplest(delta.abs().mean(1)[: len(DELTA_INPUTS)])
    return InputSelection(candidates, reward_member, delta_member, indices)


def fit_ensemble(
    training: TrajectoryBuffer,
    validation: TrajectoryBuffer,
    embeddings: TaskEmbeddings,
    settings: ImproveSettings,
    trainer: Trainer,
    selection: InputSelection | None = None,
) -> DynamicsEnsemble:
    """`validation` measures the residual noise, and selects the input masks unless `selection` is given."""
    schema, task_size, members = training.schema, embeddings.primary.shape[1], settings.members
    selection = selection or select_inputs(training, validation, embeddings, settings, trainer)
    reward_inputs = [REWARD_INPUTS[selection.reward_member]] * members
    delta_inputs = [DELTA_INPUTS[selection.delta_member]] * members
    with trainer.fork_rng("ensemble"):
        ensemble = DynamicsEnsemble(schema, task_size, settings.width, reward_inputs, delta_inputs)
        optimizer = ENSEMBLE_TRAINING.model_copy(update={"steps": settings.model_steps})
        ensemble.run_training("ensemble", training, embeddings, optimizer, trainer)
        indices = selection.validation_indices.expand(members, -1)
        _, delta = ensemble.compute_errors(validation, embeddings, indices)
    ensemble.delta_noise.copy_(delta.abs().mean((0, 1)) * ensemble.delta_scale)
    return ensemble


def _select_simplest(errors: Tensor) -> int:
    """The first candidate whose (candidates, outputs) errors are all near the best."""
    excess = (errors - RELATIVE_TOLERANCE * errors.min(0).values - ABSOLUTE_TOLERANCE).max(1).values
    acceptable = (excess <= 0).nonzero()
    return int(acceptable[0]) if len(acceptable) else int(excess.argmin())
