"""Optimize a small actor in the dynamics ensemble, and generate episodes with it for the policy."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from t2da.data.batch import Batch, BatchSpec
from t2da.data.episodes import Episodes
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.improvement import checks
from t2da.improvement.checks import Check
from t2da.improvement.disturbance_observer import add_disturbances, observe_disturbances
from t2da.improvement.ensemble import DynamicsEnsemble, fit_ensemble, select_inputs
from t2da.improvement.rollouts import ModelRollouts, run_model_rollouts
from t2da.improvement.settings import ImproveSettings
from t2da.policies.base import PolicyDimensions
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.policies.hidden_state import Disturbances
from t2da.policies.mlp import MlpPolicy, MlpSettings
from t2da.schema import StrictModel
from t2da.training.trainer import Trainer
from t2da.training.updaters import SHORT_RUN_BETA2, Losses, TrainingSettings

HOLDOUT_INTERVAL = 10  # episodes
ROLLOUTS_PER_MEMBER = 48  # in one gradient step of the actor
EVALUATION_EPISODES, EVALUATION_STEPS = 128, 200
GENERATED_EPISODE_STEPS = 50
MAX_ACTION_NOISE = 0.6
TARGET_RANK = 0.8  # the actor's condition, on the scale from -1 to 1
CAMERA_REASON = "the data has cameras, and the model does not predict frames"
CATEGORICAL_REASON = "the data has categorical features, which the model does not predict"


class ImprovementSummary(StrictModel):
    improved: bool  # by the model
    reason: str
    kept: float = 1.0  # the fraction of episodes that is cloned otherwise
    checks: tuple[Check, ...] = ()


@dataclass(frozen=True)
class ImprovementResult:
    summary: ImprovementSummary
    episodes: Episodes | None = None  # generated, each as a task of its own; None if a check failed
    embeddings: TaskEmbeddings | None = None


def find_unsupported_reason(buffer: TrajectoryBuffer) -> str | None:
    """Why no model of this data could predict a return, where that is known without fitting one."""
    if buffer.schema.images:
        return CAMERA_REASON
    if buffer.schema.has_categories:
        return CATEGORICAL_REASON
    if buffer.rewards is None:
        return "the data has no rewards"
    if len(buffer.lengths) < HOLDOUT_INTERVAL:
        return "there are too few episodes to validate a model"
    if buffer.terminated.any():
        return "some episodes terminate, and the model does not predict terminations"
    return None


def split_episodes(buffer: TrajectoryBuffer) -> tuple[TrajectoryBuffer, TrajectoryBuffer]:
    """The ensemble's training and validation episodes."""
    held_out = (
        torch.arange(len(buffer.lengths), device=buffer.device) % HOLDOUT_INTERVAL == HOLDOUT_INTERVAL // 2
    )
    return buffer.select_episodes(~held_out), buffer.select_episodes(held_out)


def improve_policy(
    dataset: PolicyDataset,
    settings: ImproveSettings,
    trainer: Trainer,
    disturbances: Disturbances | None = None,
) -> ImprovementResult:
    """`dataset.conditions` are ranks. The cheap checks come first, so that unsuitable data costs little."""
    if disturbances:
        dataset, trainer = add_disturbances(dataset, disturbances), trainer.add_dependencies("disturbances")
    buffer, embeddings, results = dataset.buffer, dataset.embeddings, list[Check]()

    def report_failure() -> ImprovementResult:
        reason = next(check.failure for check in results if not check.passed)
        return ImprovementResult(ImprovementSummary(improved=False, reason=reason, checks=tuple(results)))

    training, validation = split_episodes(buffer)
    horizon, steps = min(settings.horizon, buffer.max_length), min(buffer.max_length, EVALUATION_STEPS)
    bc_policy = train_bc_policy("imitator", dataset, settings, trainer)
    with trainer.fork_rng("variety"), torch.no_grad():
        results.append(checks.check_action_variety(bc_policy, dataset))
    if not results[-1].passed:
        return report_failure()

    selection = select_inputs(training, validation, embeddings, settings, trainer)
    with trainer.fork_rng("state_tail"):
        results.append(checks.check_state_tail_error(selection, dataset))
    if not results[-1].passed:
        return report_failure()

    ensemble = fit_ensemble(training, validation, embeddings, settings, trainer, selection)
    with trainer.fork_rng("replay"), torch.no_grad():
        results.append(replay := checks.check_replay_error(ensemble, validation, embeddings, horizon))
        results.append(checks.check_reward_tail_error(ensemble, dataset))
        starts = _sample_episode_starts(buffer)
        cloned = _run_actor(bc_policy, ensemble, starts, embeddings.primary[starts.tasks], steps)
        results.append(
            checks.check_headroom(cloned, buffer.get_batch(buffer.starts[starts.episodes], chunk=steps))
        )
    if not all(check.passed for check in results):
        return report_failure()

    actor = optimize_actor(copy.deepcopy(bc_policy), ensemble, dataset, horizon, settings, trainer)
    with trainer.fork_rng("judge"), torch.no_grad():
        starts = _sample_episode_starts(buffer)
        improved, cloned = (
            _run_actor(policy, ensemble, starts, embeddings.primary[starts.tasks], steps)
            for policy in (actor, bc_policy)
        )
        results.append(checks.check_disagreement(improved))
        results.append(checks.check_distribution_shift(improved, training, validation))
        with trainer.fork_rng("local_tail"):
            results.append(checks.check_local_tail_error(improved, ensemble, dataset))
        results.append(checks.check_reward_bound(improved, buffer))
        results.append(checks.check_gain(improved, cloned, replay.value))
        if not all(check.passed for check in results):
            return report_failure()
        summary = ImprovementSummary(
            improved=True, reason="the model passed every check", checks=tuple(results)
        )
        return ImprovementResult(
            summary, *_generate_episodes(actor, ensemble, dataset, settings, disturbances)
        )


def train_bc_policy(
    stage: str, dataset: PolicyDataset, settings: ImproveSettings, trainer: Trainer
) -> MlpPolicy:
    """The actor's initialization, and the baseline that it must beat."""
    steps = max(settings.model_steps // 4, 1)
    bc_settings = MlpSettings(width=settings.width, steps=steps, learning_rate=6e-3, condition="rank")
    with trainer.fork_rng(stage):
        policy = MlpPolicy(bc_settings, PolicyDimensions.from_dataset(dataset)).to(trainer.device)
    trainer.fit_model(stage, policy, lambda: policy.sample_batch(dataset), bc_settings, capturable=True)
    return policy


def optimize_actor(
    actor: MlpPolicy,
    ensemble: DynamicsEnsemble,
    dataset: PolicyDataset,
    horizon: int,
    settings: ImproveSettings,
    trainer: Trainer,
) -> MlpPolicy:
    def sample_starts() -> tuple[Batch, Tensor]:
        starts = dataset.buffer.sample_batch(BatchSpec(ensemble.members * ROLLOUTS_PER_MEMBER))
        tasks = _sample_nearby_tasks(starts, dataset.embeddings, settings.task_spread)
        return starts, tasks.unflatten(0, (ensemble.members, -1))

    def compute_loss(inputs: tuple[Batch, Tensor]) -> Losses:
        rewards = _run_actor(actor, ensemble, *inputs, horizon).rewards
        return {"loss": -rewards[:-1].mean()}  # the last member is held out for evaluation

    actor_settings = TrainingSettings(
        steps=settings.actor_steps, learning_rate=3e-2, warmup=20, beta2=SHORT_RUN_BETA2
    )
    trainer.fit_model(
        "actor", actor, sample_starts, actor_settings, compute_loss=compute_loss, capturable=True
    )
    return actor


def _sample_episode_starts(buffer: TrajectoryBuffer) -> Batch:
    episodes = torch.randint(len(buffer.starts), (EVALUATION_EPISODES,), device=buffer.device)
    return buffer.get_batch(buffer.starts[episodes])


def _run_actor(
    actor: MlpPolicy,
    ensemble: DynamicsEnsemble,
    starts: Batch,
    tasks: Tensor,
    steps: int,
    action_noise: Tensor | None = None,
    disturbances: Disturbances | None = None,
) -> ModelRollouts:
    """`tasks` is (B, D), shared by the members, or (M, B, D) for `starts` of M * B rows."""
    normalizer = starts.buffer.normalizer

    def select_actions(states: Tensor, task_embeddings: Tensor) -> Tensor:
        conditions = torch.full_like(states[..., :1], TARGET_RANK)
        actions = actor.predict_actions(task_embeddings, states, conditions)
        # The model has only seen a binary action's two values, so use a straight-through estimator.
        return actions + normalizer.two_valued * (actions.sign() - actions).detach()

    policy = observe_disturbances(select_actions, ensemble, disturbances) if disturbances else select_actions
    states, tasks = starts.states.view(*tasks.shape[:-1], -1), tasks.expand(ensemble.members, -1, -1)
    return run_model_rollouts(
        ensemble,
        normalizer,
        lambda states, time: policy(states, tasks),
        states,
        tasks,
        steps,
        stochastic=True,
        action_noise=action_noise,
    )


def _sample_nearby_tasks(starts: Batch, embeddings: TaskEmbeddings, scale: float) -> Tensor:
    """(B, D) for each logged state its own task or a random one, perturbed.

    The perturbation is the difference of two tasks, so it stays in the subspace in which tasks differ.
    """
    count, device, primary = len(starts.tasks), starts.tasks.device, embeddings.primary
    random_tasks, plus, minus = torch.randint(len(primary), (3, count), device=device)
    tasks = torch.where(torch.rand(count, device=device) < 0.5, starts.tasks, random_tasks)
    offsets = scale * (primary[plus] - primary[minus]) / 2**0.5
    offsets[:, offsets.shape[1] - embeddings.word_count :] = 0  # a word is present or absent
    return embeddings.sample_embeddings(tasks) + offsets


def _generate_episodes(
    actor: MlpPolicy,
    ensemble: DynamicsEnsemble,
    dataset: PolicyDataset,
    settings: ImproveSettings,
    disturbances: Disturbances | None,
) -> tuple[Episodes, TaskEmbeddings]:
    buffer, members, normalizer = dataset.buffer, ensemble.members, dataset.buffer.normalizer
    steps = min(buffer.max_length, GENERATED_EPISODE_STEPS)
    count = members * max(settings.imagined_steps // (steps * members), 1)
    # A third start as logged episodes do. The rest start anywhere, as after a new instruction mid-episode.
    indices = buffer.sample_indices(count)
    first_indices = buffer.starts[buffer.locate_steps(indices)[0]]
    starts = buffer.get_batch(
        torch.where(torch.rand(count, device=buffer.device) < 1 / 3, first_indices, indices)
    )
    tasks = _sample_nearby_tasks(starts, dataset.embeddings, settings.task_spread)
    action_noise = MAX_ACTION_NOISE * torch.rand(members, count // members, 1, device=buffer.device).square()
    rollouts = _run_actor(
        actor, ensemble, starts, tasks.unflatten(0, (members, -1)), steps, action_noise, disturbances
    )
    episodes = Episodes(
        observations=normalizer.denormalize_observations(rollouts.states).flatten(0, 2).cpu().numpy(),
        actions=normalizer.denormalize_actions(rollouts.actions).flatten(0, 2).cpu().numpy(),
        rewards=normalizer.denormalize_rewards(rollouts.rewards).flatten().cpu().numpy(),
        lengths=np.full(count, steps),
        terminated=np.zeros(count, dtype=bool),
        tasks=np.arange(count),
    )
    return episodes, dataset.embeddings.replace_values(
        tasks[:, len(disturbances.columns) if disturbances else 0 :]
    )
