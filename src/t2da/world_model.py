"""The generalized world model (Algorithm 1): a trajectory encoder, and reward and transition decoders."""

import warnings
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.data.batch import Batch
from t2da.data.trajectory_buffer import TrajectoryBuffer, sample_integers_below
from t2da.nn.mlp import build_mlp
from t2da.nn.transformer import Transformer, TransformerSize, build_position_embedding
from t2da.training.trainer import Trainer
from t2da.training.updaters import Losses, TrainingSettings

TOKENS_PER_PASS = 8192  # in `embed_tasks`


class WorldSettings(TrainingSettings, TransformerSize):
    enabled: bool = Field(
        True, description='False is "w/o world": only the contrastive loss trains the trajectory encoder.'
    )
    steps: PositiveInt = Field(1000, description="Gradient steps.")
    batch: PositiveInt = Field(48, description="Encoded trajectories per step.")
    context: PositiveInt = Field(20, description="Maximum steps of an episode that are encoded.")
    tokens_per_step: Literal[1, 3] = Field(1, description="3 gives state, action and reward a token each.")
    embedding: PositiveInt = Field(32, description="Size of the trajectory embedding z.")
    decoder_width: PositiveInt = Field(128, description="Width of the decoders' two hidden layers.")
    decoded: PositiveInt = Field(10, description="Transitions decoded from each embedding.")


class TrajectoryEncoder(nn.Module):
    """Eq. 1: a bidirectional transformer from a trajectory to its embedding z."""

    def __init__(self, settings: WorldSettings, state_size: int, action_size: int) -> None:
        super().__init__()
        self.tokens_per_step, width = settings.tokens_per_step, settings.width
        with warnings.catch_warnings(action="ignore"):  # with only cameras, the state's weights are empty
            self.observation, self.action = nn.Linear(state_size, width), nn.Linear(action_size, width)
            self.reward = nn.Linear(1, width)
            if self.tokens_per_step == 1:  # a token holds a whole transition, so one layer can infer dynamics
                self.delta = nn.Linear(state_size, width)
        self.positions = build_position_embedding(settings.context, width)
        self.transformer = Transformer(settings, causal=False)
        self.out = nn.Linear(width, settings.embedding)

    def forward(self, batch: Batch, delta_scale: Tensor) -> Tensor:
        """(B, Z)."""
        inputs = [
            self.observation(batch.states),
            self.action(batch.actions),
            self.reward(batch.rewards[..., None]),
        ]
        if self.tokens_per_step == 1:
            inputs = [sum(inputs, self.delta((batch.next_states - batch.states) / delta_scale))]
        positions = self.positions.weight[: batch.mask.shape[1], None]
        tokens = (torch.stack(inputs, 2) + positions).flatten(1, 2)  # (B, L * tokens_per_step, W)
        mask = batch.mask.repeat_interleave(self.tokens_per_step, 1)
        hidden = self.transformer(tokens, mask)
        return self.out((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class Decoder(nn.Module):
    """An MLP on concatenated inputs. With `members`, an ensemble on (members, B, size) inputs."""

    input_mask: Tensor  # (members, 1, inputs)

    def __init__(
        self,
        input_sizes: Sequence[int],
        outputs: int,
        width: int,
        layers: int = 2,
        *,
        members: int | None = None,
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        self.input_sizes, inputs = list(input_sizes), sum(input_sizes)
        self.network = build_mlp(inputs, outputs, width, layers, members=members, activation=activation)
        self.register_buffer("input_mask", torch.ones((members, 1, inputs) if members else inputs))

    def set_input_mask(self, mask: Sequence[Sequence[int]]) -> None:
        """`mask` has a row for each member, with 1 for each input that it uses."""
        self.input_mask.copy_(
            torch.tensor(mask).repeat_interleave(torch.tensor(self.input_sizes), 1)[:, None]
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(torch.cat(inputs, -1) * self.input_mask)


def compute_delta_scale(buffer: TrajectoryBuffer) -> Tensor:
    """(O,) the root mean square of s' - s. In these units, slow and fast features weigh the same."""
    indices = torch.linspace(0, buffer.step_count - 1, 8192, dtype=torch.float64).long()
    batch = buffer.get_batch(indices.to(buffer.device))
    return (batch.next_states - batch.states).square().mean((0, 1)).sqrt().clamp(min=1e-3)


class WorldModel(nn.Module):
    delta_scale: Tensor

    def __init__(self, settings: WorldSettings, buffer: TrajectoryBuffer) -> None:
        super().__init__()
        self.settings = settings
        state_size, action_size = buffer.schema.state_size, buffer.schema.action.size
        embedding, width = settings.embedding, settings.decoder_width
        self.encoder = TrajectoryEncoder(settings, state_size, action_size)
        if state_size:  # frames are neither encoded nor predicted
            self.transition = Decoder([state_size, action_size, embedding], state_size, width)
        if buffer.rewards is None:  # without rewards, only the actions identify the task
            self.action = Decoder([state_size, embedding], action_size, width)
        else:
            self.reward = Decoder([state_size, action_size, state_size, embedding], 1, width)
        self.register_buffer("delta_scale", compute_delta_scale(buffer))
        self.context = min(settings.context, buffer.max_length)

    def forward(self, batches: tuple[Batch, Batch]) -> Losses:
        """Eq. 2, on B trajectories to encode and D consecutive rows of single steps to decode for each."""
        encoded, decoded = batches
        z = self.encoder(encoded, self.delta_scale)
        z = z.repeat_interleave(len(decoded.rows) // len(z), 0)[:, None]  # (B * D, 1, Z)
        states, actions, rewards, next_states = decoded.transitions
        losses = {}
        if states.shape[-1]:
            error = self.transition(states, actions, z) - (next_states - states) / self.delta_scale
            losses["transition"] = (error * decoded.next_observed[..., None]).square().mean()
        if decoded.buffer.rewards is None:
            losses["action"] = F.mse_loss(self.action(states, z), actions)
        else:
            losses["reward"] = F.mse_loss(self.reward(states, actions, next_states, z), rewards)
        return losses | {"loss": torch.stack(list(losses.values())).sum()}

    def sample_batch(self, buffer: TrajectoryBuffer) -> tuple[Batch, Batch]:
        tasks = torch.randint(buffer.task_count, (self.settings.batch,), device=buffer.device)
        encoded = self.sample_trajectories(buffer, tasks)
        # Decode steps outside the encoded episode or, if the task has no other, outside the encoded window.
        start, skipped = buffer.starts[encoded.episodes], buffer.lengths[encoded.episodes]
        task_sizes = buffer.task_sizes[tasks]
        single_episode = skipped == task_sizes
        start = torch.where(single_episode, start + encoded.times[:, 0], start)
        skipped = torch.where(single_episode, encoded.mask.sum(1), skipped) % task_sizes  # 0 for one step
        candidate_counts = (task_sizes - skipped)[:, None].expand(-1, self.settings.decoded)
        indices = buffer.task_starts[tasks, None] + sample_integers_below(candidate_counts)
        indices = indices + skipped[:, None] * (indices >= start[:, None])
        return encoded, buffer.get_batch(indices.flatten())

    def sample_trajectories(self, buffer: TrajectoryBuffer, tasks: Tensor) -> Batch:
        """A window of one episode of each task, which leaves at least half of the task's steps to decode."""
        episodes, _ = buffer.locate_steps(buffer.sample_task_indices(tasks))
        lengths, offsets = buffer.lengths[episodes], torch.arange(self.context, device=buffer.device)
        window_lengths = torch.minimum(lengths, buffer.task_sizes[tasks] // 2).clamp(1, self.context)
        batch = Batch(
            buffer, episodes, sample_integers_below(lengths - window_lengths + 1)[:, None] + offsets
        )
        batch.mask = batch.mask & (offsets < window_lengths[:, None])
        return batch

    @torch.no_grad()
    def embed_tasks(self, buffer: TrajectoryBuffer, samples: int) -> Tensor:
        """(tasks, samples, Z) embeddings of trajectories sampled from each task."""
        tasks = torch.arange(buffer.task_count, device=buffer.device).repeat_interleave(samples)
        chunks = tasks.split(max(TOKENS_PER_PASS // (self.context * self.settings.tokens_per_step), 1))
        embeddings = [
            self.encoder(self.sample_trajectories(buffer, chunk), self.delta_scale) for chunk in chunks
        ]
        return torch.cat(embeddings).unflatten(0, (-1, samples))


def build_world_model(buffer: TrajectoryBuffer, settings: WorldSettings, trainer: Trainer) -> WorldModel:
    with trainer.fork_rng("world"):
        return WorldModel(settings, buffer).to(buffer.device).eval()


def train_world_model(buffer: TrajectoryBuffer, settings: WorldSettings, trainer: Trainer) -> WorldModel:
    model = build_world_model(buffer, settings, trainer)
    trainer.fit_model("world", model, lambda: model.sample_batch(buffer), settings, capturable=True)
    return model
