"""SAC's replay buffer."""

from typing import NamedTuple

import torch
from torch import Tensor

from t2da.training.updaters import StateDict


class Transitions(NamedTuple):
    """Every field has the same leading axes: (members, batch) in a sample."""

    observations: Tensor  # (..., O)
    actions: Tensor  # (..., A) in [-1, 1]
    rewards: Tensor  # (..., 1)
    next_observations: Tensor  # (..., O)
    terminated: Tensor  # (..., 1): 0 at a truncation, so that its value is bootstrapped
    tasks: Tensor  # (..., 1) task index
    info_values: Tensor  # (..., N) entries of the step's info, for reward relabeling
    scripted_actions: Tensor  # (..., A) in [-1, 1]; (..., 0) without a scripted policy

    def split_batches(self, batch_size: int) -> list["Transitions"]:
        chunks = zip(*(field.split(batch_size, 1) for field in self), strict=True)
        return [Transitions(*fields) for fields in chunks]


class ReplayBuffer:
    """A ring buffer for each member, in one tensor so that sampling is one indexing operation."""

    def __init__(self, member_count: int, capacity: int, widths: list[int], device: torch.device) -> None:
        """`widths` has the last dimension of each field of `Transitions`."""
        self.capacity, self.widths = capacity, widths
        self.rows = torch.zeros(member_count, capacity, sum(widths), device=device)
        self.row_counts = torch.zeros(member_count, dtype=torch.int64, device=device)  # overwritten ones too

    def add_transitions(self, member: int, transitions: Transitions) -> None:
        rows = torch.cat(transitions, dim=-1)[-self.capacity :].to(self.rows.device)
        indices = self.row_counts[member] + torch.arange(len(rows), device=rows.device)
        self.rows[member, indices % self.capacity] = rows
        self.row_counts[member] += len(rows)

    def sample_batch(self, batch_size: int) -> Transitions:
        member_count, device = len(self.rows), self.rows.device
        sizes = self.row_counts.clamp(max=self.capacity)[:, None]  # (M, 1)
        indices = torch.randint(2**62, (member_count, batch_size), device=device) % sizes
        rows = self.rows[torch.arange(member_count, device=device)[:, None], indices]
        return Transitions(*rows.split(self.widths, dim=-1))

    def get_state(self) -> StateDict:
        return {"rows": self.rows[:, : int(self.row_counts.max())], "added": self.row_counts}

    def load_state(self, state: StateDict) -> None:
        self.rows[:, : state["rows"].shape[1]] = state["rows"]
        self.row_counts.copy_(state["added"])
