"""The three stages in order: training episodes in, an agent out."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from t2da.agent import Agent
from t2da.agent.inference_model import InferenceModel
from t2da.agent.instruction_processor import InstructionProcessor
from t2da.agent.metadata import AgentMetadata
from t2da.data.dataset import Dataset
from t2da.data.processors import Normalizer
from t2da.data.tasks import Task
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.evaluation.metrics import compute_mean_return, run_tasks
from t2da.improvement.model_based import ImprovementSummary
from t2da.language.backbone import TextBackbone
from t2da.pipeline.fine_tuning import FineTuner
from t2da.pipeline.holdout import HeldOut
from t2da.pipeline.initial_agent import extend_normalizer
from t2da.pipeline.new_instructions import add_instructions
from t2da.pipeline.policy_training import (
    PreparedPolicyData,
    build_policy,
    extend_context,
    prepare_policy_data,
    train_policy,
)
from t2da.pipeline.settings import Settings
from t2da.pipeline.task_conditioning import TaskConditioning, condition_on_text, condition_without_text
from t2da.policies import find_policy
from t2da.policies.base import Policy, PolicyDimensions
from t2da.policies.cameras import find_backbone_metadata
from t2da.policies.dataset import TaskEmbeddings
from t2da.suites import Simulator, Suite
from t2da.training.cache_keys import get_library_versions, hash_class_source, hash_source
from t2da.training.distributed import ProcessGroup
from t2da.training.loggers import MetricsLogger, MetricsRow
from t2da.training.progress import console
from t2da.training.trainer import Trainer
from t2da.training.updaters import SHORT_RUN_BETA2

SHARED_SOURCES = (
    "features.py",
    "data",
    "nn",
    "training",
    "world_model.py",
    "pipeline/stages.py",
    "pipeline/task_conditioning.py",
)
POLICY_DATA_SOURCES = ("policies", "improvement", "pipeline/policy_training.py")
FINE_TUNING_SOURCES = (
    "language",
    "pipeline/distillation.py",
    "pipeline/fine_tuning.py",
    "pipeline/initial_agent.py",
    "pipeline/new_instructions.py",
)
FINAL_PREFIX = "final"  # of the stages that continue on the whole training split
FINAL_STEP_FRACTION = 1 / 3  # of policy.steps


@dataclass(frozen=True)
class ValidationCallback:
    """Computes the validation or test return during training. It is only logged."""

    simulator: Simulator
    tasks: Sequence[Task]
    trial: int

    def __call__(self, agent: Agent) -> dict[str, float]:
        rollouts = run_tasks(agent, self.simulator, self.tasks, trial=self.trial)
        return {f"{self.tasks[0].split}_return": compute_mean_return(rollouts)}


@dataclass(frozen=True)
class TrainingResult:
    agent: Agent
    improvement: ImprovementSummary | None
    plot_embeddings: dict[str, np.ndarray]
    buffer: TrajectoryBuffer  # the logged episodes, with the agent's normalizer
    task_embeddings: TaskEmbeddings
    improvement_trainer: Trainer  # the one that improvement's models were, or would be, trained with
    checked: "TrainingResult | None" = None  # the result before the held-out episodes were trained on


def train_stages(
    data: Dataset,
    suite: Suite | None,
    backbone: TextBackbone | None,
    settings: Settings,
    trainer: Trainer,
    validation: ValidationCallback | None = None,
    held_out: HeldOut | None = None,
    initial: Agent | None = None,
) -> TrainingResult:
    """`data` is the training split only. `suite` only generates instructions, or defines goals.

    An `initial` agent is fine-tuned, and needs no `backbone`.
    """
    normalizer = (
        extend_normalizer(initial.inference_model.normalizer, data)
        if initial
        else Normalizer.from_dataset(data).to(trainer.device)
    )
    buffer = TrajectoryBuffer(data.episodes, normalizer)
    trainer = trainer.add_dependencies(
        data.compute_digest(), hash_source(*SHARED_SOURCES), get_library_versions()
    )
    if held_out and held_out.mask.any():
        # Held-out tasks stay: the text encoder cannot tell them from the other tasks of their template.
        buffer = buffer.select_episodes(torch.from_numpy(~held_out.known_mask).to(buffer.device))
        trainer = trainer.add_dependencies(np.flatnonzero(held_out.mask).tolist())

    joint_policy, fine_tuner = None, None
    if initial:
        trainer = trainer.add_dependencies(initial.fingerprint, hash_source(*FINE_TUNING_SOURCES))
    if initial and settings.language.enabled:
        fine_tuner, embeddings = add_instructions(initial, data, trainer)
        conditioning = TaskConditioning(embeddings, trainer)
    elif backbone is None:
        conditioning = condition_without_text(data, suite, settings, trainer)
        if initial:
            fine_tuner = FineTuner(initial, initial.metadata, [], conditioning.embeddings.primary[:0], False)
    else:
        if settings.joint.stages == "abc":  # only the size of the task embeddings is known yet
            zeros = TaskEmbeddings.from_matrix(
                torch.zeros(len(data.tasks), backbone.width, device=buffer.device)
            )
            dataset = prepare_policy_data(data, buffer, zeros, settings, trainer).dataset
            policy_class = find_policy(settings.policy_name)
            joint_policy = build_policy(policy_class, settings.policy, dataset, trainer), dataset
            trainer = trainer.add_dependencies(_get_data_key(settings), _get_policy_key(settings))
        conditioning = condition_on_text(data, buffer, suite, backbone, settings, trainer, joint_policy)

    if not held_out or not held_out.mask.any():
        trained_policy = joint_policy[0] if joint_policy else None
        return _train_agent(data, normalizer, conditioning, settings, fine_tuner, validation, trained_policy)
    subset_conditioning = conditioning.select_tasks(np.unique(data.episodes.tasks[~held_out.mask]))
    checked = _train_agent(
        data.select_episodes(~held_out.mask), normalizer, subset_conditioning, settings, fine_tuner
    )
    console.print("Continuing on the whole training split, with the held-out episodes.")
    conditioning = replace(conditioning, trainer=_add_stage_prefix(conditioning.trainer, FINAL_PREFIX))
    return _train_agent(data, normalizer, conditioning, settings, fine_tuner, checked=checked)


def _train_agent(
    data: Dataset,
    normalizer: Normalizer,
    conditioning: TaskConditioning,
    settings: Settings,
    fine_tuner: FineTuner | None,
    validation: ValidationCallback | None = None,
    policy: Policy | None = None,
    checked: TrainingResult | None = None,
) -> TrainingResult:
    """Train a policy, unless `policy` is one that is trained already. That of `checked` is continued."""
    buffer, embeddings = TrajectoryBuffer(data.episodes, normalizer), conditioning.embeddings
    trainer = conditioning.trainer.add_dependencies(_get_data_key(settings))
    previous = checked.improvement if checked else None
    rejection = previous.reason if previous and not previous.improved else None
    prepared = prepare_policy_data(data, buffer, embeddings, settings, trainer, rejection)
    if prepared.hidden_state.needs_memory:
        settings = replace(settings, policy=extend_context(settings.policy))
    improvement = previous if rejection else prepared.improvement
    if fine_tuner:
        prepared, fit_policy = fine_tuner.align_conditions(prepared), fine_tuner.train_policy
        build_agent = fine_tuner.make_agent_builder(
            data, embeddings, prepared.dataset.buffer.normalizer, settings.policy
        )
    else:
        fit_policy = partial(train_policy, find_policy(settings.policy_name))
        build_agent = _make_agent_builder(data, conditioning, prepared, settings)
    if policy is None:  # the validation curve is stored with the weights, so it is part of the key
        curve_key = validation and [validation.simulator.name, repr(validation.tasks), validation.trial]
        callback = (lambda policy: validation(build_agent(policy))) if validation else None
        policy_trainer = trainer.add_dependencies(
            _get_policy_key(settings), curve_key, prepared.hidden_state.needs_memory
        )
        initial_policy, fraction, beta2 = None, 1.0, settings.policy.beta2
        if improvement and improvement.improved:
            fraction, beta2 = settings.improve.policy_fraction, min(beta2, SHORT_RUN_BETA2)
        # A policy that cloned generated episodes is no start for one that clones the logs.
        if checked and not (previous and improvement and previous.improved != improvement.improved):
            initial_policy, fraction = checked.agent.inference_model.policy, FINAL_STEP_FRACTION * fraction
        steps = math.ceil(fraction * settings.policy.steps)
        policy_settings = settings.policy.model_copy(update={"steps": steps, "beta2": beta2})
        policy = fit_policy(policy_settings, prepared.dataset, policy_trainer, callback, initial_policy)
    plot_embeddings = {name: values.cpu().numpy() for name, values in conditioning.plot_embeddings.items()}
    if (refitted := prepared.dataset.buffer.normalizer) is not normalizer:  # to augmented data
        buffer, trainer = TrajectoryBuffer(data.episodes, refitted), trainer.add_dependencies("refitted")
    agent, trainer = build_agent(policy), replace(trainer, processes=ProcessGroup())  # one process evaluates
    return TrainingResult(agent, improvement, plot_embeddings, buffer, embeddings, trainer, checked)


def _get_data_key(settings: Settings) -> tuple[object, ...]:
    return hash_source(*POLICY_DATA_SOURCES), settings.rank.model_dump(), settings.improve.model_dump()


def _get_policy_key(settings: Settings) -> tuple[object, ...]:
    name = settings.policy_name
    return name, settings.policy.model_dump(), hash_class_source(find_policy(name))


class _PrefixedLogger(MetricsLogger):
    def __init__(self, logger: MetricsLogger, prefix: str) -> None:
        super().__init__(logger.directory)
        self.stages, self.prefix = logger.stages, prefix

    def write_rows(self, stage: str, rows: list[MetricsRow]) -> None:
        super().write_rows(f"{self.prefix}_{stage}", rows)


def _add_stage_prefix(trainer: Trainer, prefix: str) -> Trainer:
    """A trainer that can repeat stages without replacing their checkpoints, cache entries or metrics."""
    return replace(
        trainer.add_dependencies(prefix),
        folder=trainer.folder and trainer.folder / prefix,
        logger=trainer.logger and _PrefixedLogger(trainer.logger, prefix),
    )


def _make_agent_builder(
    data: Dataset, conditioning: TaskConditioning, prepared: PreparedPolicyData, settings: Settings
) -> Callable[[Policy], Agent]:
    """Each agent gets a copy of the policy, which may still be training."""
    dimensions, language = PolicyDimensions.from_dataset(prepared.dataset), conditioning.language
    metadata = AgentMetadata(
        policy=settings.policy_name,
        policy_settings=settings.policy.model_dump(),
        signals=data.signals,
        task_size=dimensions.task_size,
        episode_steps=dimensions.episode_steps,
        condition_start=prepared.conditions.start,
        condition_per_reward=prepared.conditions.per_reward,
        language=settings.language,
        extra_instructions=conditioning.extra_instructions,
        with_goal=settings.with_goal,
        instructions=tuple(task.instruction for task in data.tasks),
    )
    if language:
        backbone = language.encoder.backbone
        text_fields = {
            "text_model_fingerprint": backbone.fingerprint,
            "text_model_revision": backbone.revision,
            "vocabulary_hash": backbone.vocabulary_hash,
            "layout": language.encoder.layout,
            "parser": language.parser,
        }
        metadata = metadata.model_copy(update=text_fields)

    def build_agent(policy: Policy) -> Agent:
        complete = metadata.model_copy(update={"image_backbone": find_backbone_metadata(policy)})
        processor = InstructionProcessor(
            complete, conditioning.embeddings.primary, lambda: language.encoder if language else None
        )
        normalizer = prepared.dataset.buffer.normalizer
        return Agent(InferenceModel(complete, normalizer, copy.deepcopy(policy).eval()), processor)

    return build_agent
