"""A policy's training data: episodes, their task embeddings, and each step's return condition."""

from dataclasses import dataclass

import torch
from torch import Tensor

from t2da.data.batch import Batch, BatchSpec
from t2da.data.trajectory_buffer import TrajectoryBuffer, sample_integers_below


class TaskEmbeddings:
    """The embeddings of each task's instructions."""

    def __init__(self, values: Tensor, tasks: Tensor, aligned_size: int = 0, word_count: int = 0) -> None:
        """`values` (V, D) belong to the sorted `tasks` (V,). Each task's primary instruction comes first.

        Their last columns are `aligned_size` of the aligned text embedding, then `word_count` word features.
        """
        self.aligned_size, self.word_count = aligned_size, word_count
        self.values, self.counts = values, tasks.bincount()
        self.starts = self.counts.cumsum(0) - self.counts
        self.primary = values[self.starts]  # (tasks, D)

    @classmethod
    def from_matrix(cls, values: Tensor) -> "TaskEmbeddings":
        """One embedding per task."""
        return cls(values, torch.arange(len(values), device=values.device))

    def replace_values(self, values: Tensor, tasks: Tensor | None = None) -> "TaskEmbeddings":
        """Other embeddings with the same columns; by default one per task."""
        tasks = torch.arange(len(values), device=values.device) if tasks is None else tasks
        return TaskEmbeddings(values, tasks, self.aligned_size, self.word_count)

    def sample_embeddings(self, tasks: Tensor) -> Tensor:
        return self.values[self.starts[tasks] + sample_integers_below(self.counts[tasks])]


@dataclass(frozen=True)
class PolicyDataset:
    buffer: TrajectoryBuffer
    embeddings: TaskEmbeddings
    conditions: Tensor  # (N,) one for each row of the buffer

    def sample_batch(self, spec: BatchSpec) -> Batch:
        return self.add_conditioning(self.buffer.sample_batch(spec))

    def add_conditioning(self, batch: Batch) -> Batch:
        batch.task_embeddings = self.embeddings.sample_embeddings(batch.tasks)
        batch.conditions = self.conditions[batch.rows, None]
        return batch
