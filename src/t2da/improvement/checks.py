"""Checks of whether the data supports the dynamics model. Rewards are in standard deviations."""

import torch
from torch import Tensor

from t2da.data.batch import Batch, BatchSpec
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.improvement.ensemble import DynamicsEnsemble, InputSelection
from t2da.improvement.rollouts import ModelRollouts, replay_actions
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.policies.mlp import MlpPolicy
from t2da.schema import StrictModel

SAMPLE_COUNT, NEIGHBOR_COUNT = 512, 20_000
MIN_ACTION_VARIETY = 0.03  # in half action ranges
MAX_REPLAY_ERROR = 0.15
MAX_DISAGREEMENT = 0.1
MIN_GAIN = 3.0  # times the replay error, which is larger in the rarely logged states that an actor visits
MAX_OUT_OF_DISTRIBUTION = 0.2  # a fraction of model steps
OUTLIER_DISTANCE = 3.0  # times the distance from the data within which 99% of held-out steps lie
ERROR_SAMPLE_COUNT, ERROR_CHUNK_STEPS = 32_768, 4096
TAIL_ERROR_RATIO = 8.0  # times the median absolute error: 5.4 standard deviations of Gaussian noise
MIN_TAIL_ERROR = 0.05  # in standard deviations of the feature, so that a sensor's quantization is ignored
MAX_STATE_TAIL_ERROR, MAX_LOCAL_TAIL_ERROR = 0.3, 0.1  # times the root mean square of a state delta
NEIGHBORS_PER_STEP = 8
MAX_REWARD_TAIL_ERROR = 0.1
MIN_HEADROOM = 0.15
MAX_REWARD_EXCESS = 0.02


class Check(StrictModel):
    name: str
    value: float
    limit: float
    passed: bool
    failure: str  # what a failure means

    @classmethod
    def require_at_most(cls, name: str, value: Tensor | float, limit: float, failure: str) -> "Check":
        return cls(name=name, value=float(value), limit=limit, passed=bool(value <= limit), failure=failure)

    @classmethod
    def require_at_least(cls, name: str, value: Tensor | float, limit: float, failure: str) -> "Check":
        return cls(name=name, value=float(value), limit=limit, passed=bool(value >= limit), failure=failure)


def check_action_variety(bc_policy: MlpPolicy, dataset: PolicyDataset) -> Check:
    """If the state and task determine the logged action, the effect of other actions is unidentifiable."""
    batch, normalizer = dataset.buffer.sample_batch(BatchSpec(8 * SAMPLE_COUNT)), dataset.buffer.normalizer
    tasks, conditions = dataset.embeddings.primary[batch.tasks], dataset.conditions[batch.rows]
    predicted = bc_policy.predict_actions(tasks, batch.states[:, 0], conditions)
    residuals = (predicted - batch.actions[:, 0]).abs().quantile(0.75, 0)
    variety = torch.where(normalizer.action_high > normalizer.action_low, residuals, 1).min()
    failure = "the logged actions vary too little for a model to learn their effect"
    return Check.require_at_least("action variety", variety, MIN_ACTION_VARIETY, failure)


def check_state_tail_error(selection: InputSelection, dataset: PolicyDataset) -> Check:
    """A smooth model interpolates across a contact or a switch, and an actor exploits the interpolation.

    Such steps are too rare to raise the mean error, so this measures the tail, in the worst state feature.
    """
    candidates = selection.candidates
    errors = _compute_logged_errors(candidates, dataset)[1][selection.delta_member]
    tail_error = compute_tail_error(errors, MIN_TAIL_ERROR / candidates.delta_scale).max()
    failure = "the model mispredicts abrupt changes of state, as at a contact or a switch"
    return Check.require_at_most("state tail error", tail_error, MAX_STATE_TAIL_ERROR, failure)


def check_reward_tail_error(ensemble: DynamicsEnsemble, dataset: PolicyDataset) -> Check:
    """The reward model fits the median, so an actor would ignore a rare penalty."""
    tail_error = compute_tail_error(_compute_logged_errors(ensemble, dataset)[0].mean(0), MIN_TAIL_ERROR)
    failure = "the model mispredicts rare, large rewards or penalties"
    return Check.require_at_most("reward tail error", tail_error, MAX_REWARD_TAIL_ERROR, failure)


def check_local_tail_error(
    improved: ModelRollouts, ensemble: DynamicsEnsemble, dataset: PolicyDataset
) -> Check:
    """The state tail error on the logged steps nearest to the actor's, which may seek out a rare error."""
    buffer = dataset.buffer
    indices = buffer.sample_indices(NEIGHBOR_COUNT)
    distances = torch.cdist(_sample_visited_points(improved), _get_logged_points(buffer, indices))
    neighbors = indices[distances.topk(NEIGHBORS_PER_STEP, largest=False).indices.flatten()]
    _, errors = ensemble.compute_errors(buffer, dataset.embeddings, neighbors.expand(ensemble.members, -1))
    tail_error = compute_tail_error(errors.mean(0), MIN_TAIL_ERROR / ensemble.delta_scale).max()
    failure = "the model mispredicts abrupt changes of state near the improved actor's trajectories"
    return Check.require_at_most("local tail error", tail_error, MAX_LOCAL_TAIL_ERROR, failure)


def compute_tail_error(errors: Tensor, min_error: Tensor | float) -> Tensor:
    """The root mean square of (N, ...) `errors` over N, with all but the outliers set to zero."""
    magnitudes = errors.abs()
    threshold = (TAIL_ERROR_RATIO * magnitudes.median(0).values).clamp(min=min_error)
    return (magnitudes * (magnitudes > threshold)).square().mean(0).sqrt()


def _compute_logged_errors(ensemble: DynamicsEnsemble, dataset: PolicyDataset) -> tuple[Tensor, Tensor]:
    """Reward (M, N) and delta (M, N, O) errors. Rare events need the training steps too."""
    buffer = dataset.buffer
    indices = torch.randperm(buffer.step_count, device=buffer.device)[:ERROR_SAMPLE_COUNT]
    chunks = [
        ensemble.compute_errors(buffer, dataset.embeddings, chunk.expand(ensemble.members, -1))
        for chunk in indices.split(ERROR_CHUNK_STEPS)
    ]
    reward_errors, delta_errors = zip(*chunks, strict=True)
    return torch.cat(reward_errors, 1), torch.cat(delta_errors, 1)


def check_replay_error(
    ensemble: DynamicsEnsemble, validation: TrajectoryBuffer, embeddings: TaskEmbeddings, horizon: int
) -> Check:
    """Replay held-out actions in the model, and compare the mean reward with the logged one."""
    batch = validation.sample_batch(BatchSpec(SAMPLE_COUNT, context=horizon))
    replayed = replay_actions(ensemble, batch, embeddings.primary[batch.tasks], horizon)
    error = ((replayed.rewards.mean(0) - batch.rewards) * batch.mask).sum(1) / batch.mask.sum(1)
    failure = "the model mispredicts held-out episodes"
    return Check.require_at_most("replay error", error.abs().mean(), MAX_REPLAY_ERROR, failure)


def check_headroom(cloned: ModelRollouts, logged: Batch) -> Check:
    """Cloning the best-ranked steps must beat the `logged` episodes, from the same initial states.

    Otherwise the logs are near-expert: the gain is small, and they omit the failures that experts avoid.
    """
    differences = cloned.rewards.mean(0) - logged.rewards
    failure = "the logged episodes are about as good as their best steps, which leaves little to gain"
    return Check.require_at_least("headroom", differences[logged.mask].mean(), MIN_HEADROOM, failure)


def check_reward_bound(improved: ModelRollouts, buffer: TrajectoryBuffer) -> Check:
    """No data supports a reward above the highest logged one. A return may exceed every logged return."""
    assert buffer.rewards is not None
    excess = (improved.rewards - buffer.normalizer.normalize_rewards(buffer.rewards.max())).relu().mean()
    failure = "the model predicts higher rewards for the improved actor than any that was logged"
    return Check.require_at_most("reward excess", excess, MAX_REWARD_EXCESS, failure)


def check_disagreement(improved: ModelRollouts) -> Check:
    failure = "the ensemble's members disagree about the improved actor's return"
    disagreement = improved.rewards.mean(2).std(0).mean()
    return Check.require_at_most("disagreement", disagreement, MAX_DISAGREEMENT, failure)


def check_distribution_shift(
    improved: ModelRollouts, training: TrajectoryBuffer, validation: TrajectoryBuffer
) -> Check:
    logged = _get_logged_points(training, training.sample_indices(NEIGHBOR_COUNT))
    held_out = _get_logged_points(validation, validation.sample_indices(SAMPLE_COUNT))
    typical = torch.cdist(held_out, logged).min(1).values.quantile(0.99)
    distances = torch.cdist(_sample_visited_points(improved), logged).min(1).values
    fraction = (distances > OUTLIER_DISTANCE * typical).float().mean()
    failure = "the improved actor leaves the data's distribution"
    return Check.require_at_most("straying", fraction, MAX_OUT_OF_DISTRIBUTION, failure)


def check_gain(improved: ModelRollouts, cloned: ModelRollouts, replay_error: float) -> Check:
    """Every member must predict a gain over behavior cloning, the held-out member included."""
    gain = (improved.rewards - cloned.rewards).mean((1, 2)).min()
    failure = "the predicted gain is within the model's error"
    return Check.require_at_least("gain", gain, MIN_GAIN * replay_error, failure)


def _get_logged_points(buffer: TrajectoryBuffer, indices: Tensor) -> Tensor:
    """(B, O + A) states and actions."""
    batch = buffer.get_batch(indices)
    return torch.cat([batch.states, batch.actions], -1)[:, 0]


def _sample_visited_points(rollouts: ModelRollouts) -> Tensor:
    """(SAMPLE_COUNT, O + A) states and actions, from the held-out member."""
    visited = torch.cat([rollouts.states[-1, :, :-1], rollouts.actions[-1]], -1).flatten(0, 1)
    return visited[torch.randint(len(visited), (SAMPLE_COUNT,))]
