"""Detect state that the observations omit, so that a policy gets a long context only where it needs one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from t2da.data.batch import Batch
from t2da.data.trajectory_buffer import TrajectoryBuffer, sample_integers_below
from t2da.features import STATE
from t2da.nn.ridge import expand_features, solve_ridge
from t2da.policies.dataset import TaskEmbeddings

SHORT_CONTEXT, LONG_CONTEXT = 3, 16
WINDOW_STEPS, WINDOW_COUNT = 32, 400  # a disturbance counts as constant within a window
ACTION_SAMPLE_COUNT = 6000
MIN_EPISODES, MIN_STEPS = 10, 1500  # with fewer, the regressions overfit
# Of each window's mean. The remainder determines the effect of inputs that are constant within a window.
REMOVED_MEAN_FRACTION = 0.98
# The fractions of the remaining squared error, and of the whole variance, that hidden state must explain.
MIN_ERROR_REDUCTION, MIN_VARIANCE_FRACTION = 0.3, 0.01


@dataclass(frozen=True)
class Disturbances:
    """Persistent inputs to the dynamics, such as an unmeasured load, as offsets of the state's change."""

    columns: Tensor  # (K,) of the state
    values: Tensor  # (E, K) each episode's offsets, standardized
    scale: Tensor  # (K,) their standard deviations, in the normalized state's units


@dataclass(frozen=True)
class HiddenState:
    disturbances: Disturbances | None = None
    has_old_cues: bool = False  # whether the logged actions depend on steps before SHORT_CONTEXT

    @property
    def needs_memory(self) -> bool:
        return self.has_old_cues or self.disturbances is not None


@torch.no_grad()
def detect_hidden_state(buffer: TrajectoryBuffer, embeddings: TaskEmbeddings) -> HiddenState:
    """Uses torch's generator."""
    if (
        len(buffer.lengths) < MIN_EPISODES
        or buffer.step_count < MIN_STEPS
        or buffer.max_length <= 2 * SHORT_CONTEXT
    ):
        return HiddenState()
    return HiddenState(_estimate_disturbances(buffer, embeddings), _has_old_cues(buffer, embeddings))


def _estimate_disturbances(buffer: TrajectoryBuffer, embeddings: TaskEmbeddings) -> Disturbances | None:
    """A fixed-effects regression, which is unbiased even if the logged actions compensate a disturbance."""
    if STATE not in buffer.schema.observations:
        return None

    def get_regression_data(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        tasks = embeddings.primary[batch.tasks, None].expand(-1, WINDOW_STEPS, -1)
        features = expand_features(torch.cat([batch.states, batch.actions], -1), tasks)
        deltas = (batch.next_states - batch.states)[..., : buffer.schema.observations[STATE].size]
        return features, deltas, batch.next_observed[..., None]

    windows = get_regression_data(buffer.get_batch(buffer.sample_indices(WINDOW_COUNT), WINDOW_STEPS))
    _, variance, pooled_error = _fit_centered(*windows, axes=(0, 1))
    *_, within_error = _fit_centered(*windows, axes=(1,))
    columns = _is_reduced(pooled_error, within_error, variance).nonzero()[:, 0]
    if not len(columns):
        return None
    chunks, (weights, *_) = [], _fit_centered(*windows, axes=(1,), fraction=REMOVED_MEAN_FRACTION)
    for episodes in torch.arange(len(buffer.lengths), device=buffer.device).split(WINDOW_COUNT):
        times = sample_integers_below(buffer.lengths[episodes, None].expand(-1, WINDOW_STEPS))
        features, deltas, mask = get_regression_data(Batch(buffer, episodes, times))
        chunks.append(_compute_mean(deltas - features @ weights, mask, (1,))[:, 0, columns])
    scale, mean = torch.std_mean(offsets := torch.cat(chunks), 0)
    return Disturbances(columns, (offsets - mean) / scale.clamp(min=1e-9), scale.clamp(min=1e-9))


def _fit_centered(
    features: Tensor, targets: Tensor, mask: Tensor, axes: tuple[int, ...], fraction: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, and the variances of targets and residuals, less `fraction` of their means over `axes`."""
    inputs, targets = (
        ((values - fraction * _compute_mean(values, mask, axes)) * mask).flatten(0, 1)
        for values in (features, targets)
    )
    weights, degrees_of_freedom = solve_ridge(inputs, targets), (mask.sum(axes) - 1).clamp(min=0).sum()
    variance, error = (
        each.square().sum(0) / degrees_of_freedom for each in (targets, targets - inputs @ weights)
    )
    return weights, variance, error


def _compute_mean(values: Tensor, mask: Tensor, axes: tuple[int, ...]) -> Tensor:
    return (values * mask).sum(axes, keepdim=True) / mask.sum(axes, keepdim=True).clamp(min=1)


def _has_old_cues(buffer: TrajectoryBuffer, embeddings: TaskEmbeddings) -> bool:
    """Whether the mean of the older steps improves the prediction of held-out episodes' actions."""
    batch = buffer.get_history(*buffer.locate_steps(buffer.sample_indices(ACTION_SAMPLE_COUNT)), LONG_CONTEXT)
    states, targets = batch.states[:, -1], batch.actions[:, -1]
    past = torch.cat([batch.states, batch.actions], -1)[:, :-1] * batch.mask[:, :-1, None]
    older, recent = past.split([LONG_CONTEXT - SHORT_CONTEXT, SHORT_CONTEXT - 1], 1)
    short = expand_features(torch.cat([states, recent.flatten(1)], 1), embeddings.primary[batch.tasks])
    is_training = batch.episodes % 4 > 0
    if is_training.all() or not is_training.any():
        return False

    def compute_error(inputs: Tensor) -> Tensor:
        weights = solve_ridge(inputs[is_training], targets[is_training])
        return (targets - inputs @ weights)[~is_training].square().mean(0)

    long = torch.cat([short, expand_features(older.mean(1), states)], 1)
    return bool(_is_reduced(compute_error(short), compute_error(long), targets.var(0)).any())


def _is_reduced(error_before: Tensor, error_after: Tensor, variance: Tensor) -> Tensor:
    error_before = error_before.minimum(variance)  # an overfitted model is no reference
    reduction = error_before - error_after
    is_large = (reduction > MIN_ERROR_REDUCTION * error_before) & (
        reduction > MIN_VARIANCE_FRACTION * variance
    )
    return is_large & (variance > 0)
