"""Behavior cloning baselines, which measure how predictable the logged actions are from the instructions.

They have no memory, so unlike an agent they cannot infer the task from the preceding logged actions.
They do not see the cameras.
"""

import torch
from torch import Tensor

from t2da.data.batch import Batch, BatchSpec
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.evaluation.offline_metrics import HeldOutEvaluator
from t2da.improvement.checks import Check, check_action_variety
from t2da.improvement.model_based import train_bc_policy
from t2da.improvement.settings import ImproveSettings
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.training.trainer import Trainer

TASK_ID_SIZE, SAMPLE_COUNT = 32, 4096
MIN_TASK_GAIN = 0.5  # if knowing the task removes less of the error, actions cannot validate instructions


class BcBaseline:
    def __init__(
        self,
        stage: str,
        buffer: TrajectoryBuffer,
        embeddings: TaskEmbeddings,
        settings: ImproveSettings,
        trainer: Trainer,
    ) -> None:
        self.dataset = PolicyDataset(buffer, embeddings, torch.zeros(buffer.step_count, device=buffer.device))
        self.policy = train_bc_policy(stage, self.dataset, settings, trainer)

    def check_variety(self) -> Check:
        return check_action_variety(self.policy, self.dataset)

    def predict_actions(self, batch: Batch, embeddings: Tensor) -> Tensor:
        """(steps, A) at the batch's unmasked steps, given the (tasks, D) embeddings of its buffer's tasks."""
        states = batch.states
        tasks = embeddings[batch.tasks, None].expand(-1, states.shape[1], -1)
        return self.policy.predict_actions(tasks, states, torch.zeros_like(tasks[..., :1]))[batch.mask]

    def compute_error(self, batch: Batch, embeddings: Tensor) -> float:
        return float((self.predict_actions(batch, embeddings) - batch.actions[batch.mask]).square().mean())


class BcBaselines:
    """One is conditioned on the instruction, one on the task's identity, and one on neither."""

    def __init__(
        self,
        buffer: TrajectoryBuffer,
        embeddings: TaskEmbeddings,
        settings: ImproveSettings,
        trainer: Trainer,
    ) -> None:
        buffer = buffer.drop_cameras()
        with trainer.fork_rng("codes"):
            task_ids = torch.randn(buffer.task_count, TASK_ID_SIZE, device=buffer.device) / 2
            batch = buffer.sample_batch(BatchSpec(SAMPLE_COUNT))
        identities, zeros = map(TaskEmbeddings.from_matrix, (task_ids, 0 * task_ids[:, :1]))
        self.by_instruction = BcBaseline("by_caption", buffer, embeddings, settings, trainer)
        self.by_task = BcBaseline("by_task", buffer, identities, settings, trainer)
        self.unconditioned = BcBaseline("blind", buffer, zeros, settings, trainer)
        self.task_gain = self._compute_gain(self.by_task, batch, task_ids)

    @torch.no_grad()
    def _compute_gain(self, baseline: BcBaseline, batch: Batch, embeddings: Tensor) -> float:
        """The fraction of the unconditioned baseline's error that `baseline` removes."""
        reference = self.unconditioned.compute_error(batch, 0 * embeddings[:, :1])
        return 1 - baseline.compute_error(batch, embeddings) / max(reference, 1e-9)

    def compute_explained_variance(self, evaluator: HeldOutEvaluator, conditioned: bool = True) -> float:
        embeddings, normalizer = evaluator.embeddings[0].primary, evaluator.normalizer
        if conditioned:
            actions = self.by_instruction.predict_actions(evaluator.batch, embeddings)
        else:
            actions = self.unconditioned.predict_actions(evaluator.batch, 0 * embeddings[:, :1])
        # The round trip makes discrete actions as discrete as an agent's.
        return evaluator.compute_explained_variance(
            normalizer.normalize_actions(normalizer.denormalize_actions(actions))
        )

    def compute_instruction_value(self, evaluator: HeldOutEvaluator) -> float | None:
        """1 if the instruction predicts the actions as well as the task's identity, and 0 if not at all."""
        if self.task_gain < MIN_TASK_GAIN or self.by_task.dataset.buffer.task_count == 1:
            return None
        gain = self._compute_gain(self.by_instruction, evaluator.batch, evaluator.embeddings[0].primary)
        return gain / self.task_gain
