"""Train a policy (Algorithms 3 and 4), on the logged data or on the result of offline improvement."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from t2da.data.dataset import Dataset
from t2da.data.episodes import Episodes
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.improvement.filtering import filter_dataset
from t2da.improvement.model_based import (
    ImprovementResult,
    ImprovementSummary,
    find_unsupported_reason,
    improve_policy,
)
from t2da.improvement.settings import ImproveSettings
from t2da.pipeline.settings import Settings
from t2da.policies.base import Policy, PolicyDimensions, PolicySettings
from t2da.policies.cameras import find_backbone_metadata
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.policies.hidden_state import (
    LONG_CONTEXT,
    SHORT_CONTEXT,
    Disturbances,
    HiddenState,
    detect_hidden_state,
)
from t2da.policies.return_conditioning import ReturnConditions, compute_ranks, compute_returns_to_go
from t2da.policies.transformer import TransformerSettings
from t2da.training.progress import console
from t2da.training.trainer import Trainer
from t2da.training.updaters import TrainingSettings

LONG_CONTEXT_BATCH = 48


@dataclass(frozen=True)
class PreparedPolicyData:
    dataset: PolicyDataset
    conditions: ReturnConditions
    improvement: ImprovementSummary | None  # None if improvement is disabled
    hidden_state: HiddenState = HiddenState()  # noqa: RUF009


def can_use_memory(settings: Settings) -> bool:
    """Whether the policy has a long context, or gets one if the data has hidden state."""
    policy = settings.policy
    if settings.preset != "fast" or not isinstance(policy, TransformerSettings):
        return False
    return "context" not in policy.model_fields_set or policy.context > SHORT_CONTEXT


def extend_context(settings: TrainingSettings) -> TrainingSettings:
    """Unless the context was chosen. Fewer windows keep the cost of a step similar."""
    if "context" in settings.model_fields_set:
        return settings
    console.print(f"The observations omit some state, so the policy gets {LONG_CONTEXT} steps of context.")
    batch = settings.batch if "batch" in settings.model_fields_set else LONG_CONTEXT_BATCH
    return settings.model_copy(update={"context": LONG_CONTEXT, "batch": batch})


def prepare_policy_data(
    data: Dataset,
    buffer: TrajectoryBuffer,
    embeddings: TaskEmbeddings,
    settings: Settings,
    trainer: Trainer,
    no_model_reason: str | None = None,
) -> PreparedPolicyData:
    """Nothing trained here depends on the policy, so policies share it through the cache.

    With a `no_model_reason`, model-based improvement is not tried.
    """
    policy, improve, conditions = settings.policy, settings.improve, ReturnConditions.create_zeros(buffer)
    if not isinstance(policy, PolicySettings):
        return PreparedPolicyData(PolicyDataset(buffer, embeddings, conditions.values), conditions, None)
    if not no_model_reason:
        no_model_reason = find_unsupported_reason(buffer) if improve.model else "improve.model is off"
    with trainer.fork_rng("hidden_state"):
        # What the state omits, a camera may show.
        is_detectable = can_use_memory(settings) and not buffer.schema.images
        hidden = detect_hidden_state(buffer, embeddings) if is_detectable else HiddenState()
    needs_ranks = policy.condition == "rank" or (improve.enabled and not no_model_reason)
    if buffer.rewards is not None and needs_ranks and buffer.schema.images:
        # A rank would then describe the scene, and the target rank would misdescribe it while acting.
        console.print("Steps are not ranked by their returns: the value baseline does not see the cameras.")
    elif buffer.rewards is not None and needs_ranks:
        conditions = compute_ranks(buffer, embeddings, settings.rank, policy.target, trainer)
    episodes, dataset, summary = data.episodes, PolicyDataset(buffer, embeddings, conditions.values), None
    if improve.enabled:
        episodes, dataset, summary = _improve_dataset(
            data, dataset, no_model_reason, improve, trainer, hidden.disturbances
        )
        conditions = ReturnConditions(dataset.conditions, 0.0 if summary.improved else conditions.start)
    if buffer.rewards is not None and policy.condition == "return":
        conditions = compute_returns_to_go(episodes, policy.target, buffer.device)
    return PreparedPolicyData(replace(dataset, conditions=conditions.values), conditions, summary, hidden)


def _improve_dataset(
    data: Dataset,
    dataset: PolicyDataset,
    no_model_reason: str | None,
    settings: ImproveSettings,
    trainer: Trainer,
    disturbances: Disturbances | None,
) -> tuple[Episodes, PolicyDataset, ImprovementSummary]:
    """Generated episodes if the model passes its checks, and otherwise the best logged ones."""
    if no_model_reason:
        result = ImprovementResult(ImprovementSummary(improved=False, reason=no_model_reason))
    else:
        result = improve_policy(dataset, settings, trainer, disturbances)
    if result.episodes and result.embeddings:  # all equally good, so their condition is zero
        buffer = TrajectoryBuffer(result.episodes, dataset.buffer.normalizer)
        conditions = ReturnConditions.create_zeros(buffer).values
        return result.episodes, PolicyDataset(buffer, result.embeddings, conditions), result.summary
    fraction = 1.0 if dataset.buffer.rewards is None else settings.keep
    subset = f"best {fraction:.0%} of each task's episodes" if fraction < 1 else "logged data"
    console.print(f"Training on the {subset}, without model-based improvement: {result.summary.reason}.")
    episodes, dataset = filter_dataset(data, dataset, fraction, settings, trainer)
    return episodes, dataset, result.summary.model_copy(update={"kept": fraction})


def build_policy(
    policy_class: type[Policy], settings: TrainingSettings, dataset: PolicyDataset, trainer: Trainer
) -> Policy:
    with trainer.fork_rng("policy"):
        policy = policy_class(settings, PolicyDimensions.from_dataset(dataset)).to(trainer.device)
    policy.fit_statistics(dataset)
    return policy


@torch.no_grad()
def copy_weights(source: Policy, target: Policy) -> None:
    """Where a parameter differs in size, as positions do for longer episodes, the leading part is copied."""
    sources = dict(source.named_parameters())
    for name, weight in target.named_parameters():
        overlap = tuple(map(slice, map(min, weight.shape, sources[name].shape)))
        weight[overlap] = sources[name][overlap].to(weight.device)


def train_policy(
    policy_class: type[Policy],
    settings: TrainingSettings,
    dataset: PolicyDataset,
    trainer: Trainer,
    callback: Callable[[Policy], Mapping[str, float]] | None = None,
    initial_policy: Policy | None = None,
) -> Policy:
    policy = build_policy(policy_class, settings, dataset, trainer)
    if backbone := find_backbone_metadata(policy):
        trainer = trainer.add_dependencies(backbone.fingerprint)
    if initial_policy:
        copy_weights(initial_policy, policy)
    policy.run_training(dataset, trainer, callback and (lambda: callback(policy.eval())))
    return policy.eval()
