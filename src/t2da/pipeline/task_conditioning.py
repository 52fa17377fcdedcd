"""The policy's task embeddings: from stages a and b, an ablation of them, the goal, or a constant."""

import math
from dataclasses import dataclass, field, replace
from random import Random

import numpy as np
import torch
from torch import Tensor

from t2da.data.dataset import Dataset
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.errors import UserError
from t2da.language.backbone import TextBackbone
from t2da.language.corpus import needs_trajectory_embeddings
from t2da.language.training import LanguageStage, TrainedLanguage, build_frozen_language, train_language
from t2da.pipeline.joint_training import train_jointly
from t2da.pipeline.settings import Settings
from t2da.policies.base import Policy
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.suites import Suite
from t2da.training.cache_keys import hash_source
from t2da.training.trainer import Trainer
from t2da.world_model import build_world_model, train_world_model

EMBEDDED_TRAJECTORIES = 3000  # in total, to pair with instructions
PLOTTED_TRAJECTORIES = 8  # per task
PLOT_ONLY_STEP_FRACTION = 0.15  # of world.steps, if only the report's plot uses the trajectory embeddings


@dataclass(frozen=True)
class TaskConditioning:
    embeddings: TaskEmbeddings
    trainer: Trainer  # its key covers everything that the embeddings depend on
    language: TrainedLanguage | None = None
    extra_instructions: bool = False
    # Trajectory (tasks, n, Z) and text (tasks, D) embeddings, before and after training.
    plot_embeddings: dict[str, Tensor] = field(default_factory=dict)

    def select_tasks(self, tasks: np.ndarray) -> "TaskConditioning":
        """With the embeddings of the sorted `tasks` only, renumbered from 0."""
        owners = torch.repeat_interleave(self.embeddings.counts)
        selected = torch.isin(owners, torch.from_numpy(tasks).to(owners.device))
        renumbered = owners[selected].unique(return_inverse=True)[1]
        return replace(
            self, embeddings=self.embeddings.replace_values(self.embeddings.values[selected], renumbered)
        )


def condition_without_text(
    data: Dataset, suite: Suite | None, settings: Settings, trainer: Trainer
) -> TaskConditioning:
    """One constant for all tasks or, "w/ goal", each task's parameters."""
    values = np.zeros((len(data.tasks), 1))
    if settings.with_goal:
        if suite is None:
            raise UserError("policy.with_goal needs a suite, which defines a task's goal. Pass --suite.")
        values = np.stack([suite.get_task_features(task.params) for task in data.tasks])
    embeddings = TaskEmbeddings.from_matrix(torch.tensor(values, dtype=torch.float32, device=trainer.device))
    return TaskConditioning(embeddings, trainer.add_dependencies(values.tolist()))


def condition_on_text(
    data: Dataset,
    buffer: TrajectoryBuffer,
    suite: Suite | None,
    backbone: TextBackbone,
    settings: Settings,
    trainer: Trainer,
    joint_policy: tuple[Policy, PolicyDataset] | None = None,
) -> TaskConditioning:
    """`suite` only generates instructions. A `joint_policy` is trained together with both stages."""
    instructions = [task.captions for task in data.tasks]
    generated = _generate_instructions(data, suite, settings)
    world_settings = settings.world
    if is_plot_only := not needs_trajectory_embeddings(instructions, generated, settings.language):
        steps = math.ceil(PLOT_ONLY_STEP_FRACTION * world_settings.steps)
        world_settings = world_settings.model_copy(update={"steps": steps})
    world_trainer = trainer.add_dependencies(world_settings.model_dump())
    trainer = world_trainer.add_dependencies(
        generated,
        settings.language.model_dump(),
        settings.joint.model_dump(),
        hash_source("language", "instructions", "pipeline/joint_training.py"),
        backbone.fingerprint,
        backbone.vocabulary_hash,
    )
    if not settings.language.align:
        language, plotted = (
            build_frozen_language(instructions, generated, backbone, settings.language, trainer),
            {},
        )
    else:
        min_count = 4 if len(data.tasks) <= EMBEDDED_TRAJECTORIES else 1
        sample_count = min(max(EMBEDDED_TRAJECTORIES // len(data.tasks), min_count), 64)
        untrained, plot_count = (
            build_world_model(buffer, settings.world, trainer),
            min(PLOTTED_TRAJECTORIES, sample_count),
        )
        separate = settings.world.enabled and settings.joint.stages == "none"
        world = train_world_model(buffer, world_settings, world_trainer) if separate else untrained
        with trainer.fork_rng("decisions"):
            trajectories = world.embed_tasks(
                buffer, sample_count if separate and not is_plot_only else plot_count
            )
            plotted = {"decisions_before": untrained.embed_tasks(buffer, plot_count)}
        inputs = instructions, generated, trajectories, backbone, settings.language, trainer
        if separate:
            language = train_language(*inputs)
        else:
            language = train_jointly(buffer, world, LanguageStage(*inputs), trainer, joint_policy)
            with trainer.fork_rng("decisions"):
                trajectories = world.embed_tasks(buffer, plot_count)
        plotted["decisions_after"] = trajectories[:, :plot_count]
    layout = language.encoder.layout
    embeddings = TaskEmbeddings(
        language.embeddings, language.embedding_tasks, layout.wording, len(layout.words.names)
    )
    if language.pretrained is not None:
        plotted["text_before"] = language.pretrained
    if settings.language.align:
        plotted["text_after"] = embeddings.primary
    return TaskConditioning(
        embeddings, trainer, language, any(generated) or settings.language.rewordings, plotted
    )


def _generate_instructions(data: Dataset, suite: Suite | None, settings: Settings) -> list[list[str]]:
    rng, count = Random(settings.seed), -(-settings.language.suite_captions // len(data.tasks))
    if suite is None or not count:
        return [[] for _ in data.tasks]
    generator = suite.instruction_generator
    groups = [
        [
            generator.write_paraphrase(task.params, rng.choice(generator.families["train"]), rng)
            for _ in range(count)
        ]
        if task.params
        else []
        for task in data.tasks
    ]
    if not settings.language.quantities or not (
        unpaired := generator.write_unpaired(settings.language.suite_captions, rng)
    ):
        return groups
    for group, task in zip(groups, data.tasks, strict=True):  # shows the roles of the canonical template
        group += [generator.write_instruction(task.params)] if task.params else []
    return groups + unpaired
