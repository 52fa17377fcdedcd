"""Stages trained together on the sum of their losses: "w/o world" (Section 4.2), and Appendix F."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.language.slot_labeling import LabeledInstruction
from t2da.language.training import LanguageStage, TrainedLanguage
from t2da.policies.base import Policy
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.training.trainer import Trainer
from t2da.training.updaters import Losses, MultiOptimizerUpdater, OptimizerStep, TrainingSettings
from t2da.world_model import WorldModel


def train_jointly(
    buffer: TrajectoryBuffer,
    world: WorldModel,
    language: LanguageStage,
    trainer: Trainer,
    joint_policy: tuple[Policy, PolicyDataset] | None = None,
) -> TrainedLanguage:
    """The contrastive loss trains both encoders. The decoders add their loss unless the world model is
    disabled, and a `joint_policy` adds its own, which also trains the text encoder.

    Each component keeps its batch and optimizer settings. All run for the largest of their step counts.
    """
    autocast, decoding = trainer.hardware.autocast, world.settings.enabled
    components: dict[str, tuple[nn.Module, TrainingSettings]] = {
        "world": (world, world.settings),
        "language": (language.module, language.settings),
    }
    if joint_policy:
        components["policy"] = joint_policy[0], joint_policy[0].settings
    steps = max(settings.steps for name, (_, settings) in components.items() if decoding or name != "world")
    # (tasks, W) the text encoder's last output for each task
    latest = language.encoder.backbone.embed_pretrained([texts[0] for texts in language.task_instructions])

    def embed_trajectories(tasks: Tensor) -> Tensor:
        with autocast(world.settings.bfloat16):
            embeddings = world.encoder(world.sample_trajectories(buffer, tasks), world.delta_scale).float()
        return embeddings - embeddings.mean(0)  # centered, as a trained world model's are

    def run_step(minimize: OptimizerStep) -> Losses:
        with autocast(language.settings.bfloat16):
            batch, encoded = language.sample_batch()
            losses = {"contrastive": language.compute_loss(batch, encoded, embed_trajectories)["loss"]}
        if decoding:
            with autocast(world.settings.bfloat16):
                losses["world"] = world(world.sample_batch(buffer))["loss"]
        if joint_policy:
            policy, dataset = joint_policy
            dataset = replace(dataset, embeddings=_update_embeddings(latest, batch, encoded.pooled))
            with autocast(policy.settings.bfloat16):
                losses["policy"] = policy(policy.sample_batch(dataset))["loss"]
        minimize(total := torch.stack(list(losses.values())).sum(), *components)
        return losses | {"loss": total}

    extended = {
        name: (module, settings.model_copy(update={"steps": steps}))
        for name, (module, settings) in components.items()
    }
    trainer.run_updater("joint", MultiOptimizerUpdater(extended, run_step, {"latest": latest}), steps)
    for module, _ in components.values():
        module.eval()
    return language.finish_training()


def _update_embeddings(latest: Tensor, batch: Sequence[LabeledInstruction], pooled: Tensor) -> TaskEmbeddings:
    """Standardized embeddings of all tasks. Those of the batch are new, and carry gradients.

    The others are a few steps old, which saves a pass of every instruction through the text encoder.
    """
    rows = {instruction.task: row for row, instruction in enumerate(batch)}
    values = latest.index_copy(0, torch.tensor(list(rows), device=latest.device), pooled[list(rows.values())])
    latest.copy_(values.detach())
    values = values - values.mean(0)
    return TaskEmbeddings.from_matrix(values / values.square().mean().clamp(min=1e-8).sqrt())
