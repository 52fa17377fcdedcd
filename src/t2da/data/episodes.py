"""Episodes of any length, concatenated in flat float32 arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from t2da.data.frames import Frames, select_frames


@dataclass(frozen=True)
class Episode:
    observations: np.ndarray  # (T + 1, O): the last row follows the last action
    actions: np.ndarray  # (T, A)
    rewards: np.ndarray | None  # (T,); None for a demonstration
    terminated: bool  # a terminal state; otherwise the episode was truncated
    task: int  # an index into the dataset's tasks
    # False where the source has no observation after the last action. The previous one is then repeated.
    final_observed: bool = True
    frames: Mapping[str, Frames] = field(default_factory=dict)  # by camera: T + 1 each


@dataclass(frozen=True)
class Episodes:
    """E episodes with N steps in total, ordered by task."""

    observations: np.ndarray  # (N + E, O) float32: step i of episode e has row i + e
    actions: np.ndarray  # (N, A) float32
    rewards: np.ndarray | None  # (N,) float32
    lengths: np.ndarray  # (E,) int64, each at least 1
    terminated: np.ndarray  # (E,) bool
    tasks: np.ndarray  # (E,) int64, never decreasing
    final_observed: np.ndarray | None = None  # (E,) bool, as in Episode; None if all are true
    frames: Mapping[str, Frames] = field(default_factory=dict)  # by camera: one for each observation row

    @classmethod
    def concatenate_episodes(cls, episodes: Sequence[Episode]) -> "Episodes":
        ordered = sorted(episodes, key=lambda episode: episode.task)
        rewards = [episode.rewards for episode in ordered if episode.rewards is not None]
        final_observed = np.array([episode.final_observed for episode in ordered], dtype=bool)
        return cls(
            observations=np.concatenate([episode.observations for episode in ordered], dtype=np.float32),
            actions=np.concatenate([episode.actions for episode in ordered], dtype=np.float32),
            rewards=np.concatenate(rewards, dtype=np.float32) if rewards else None,
            lengths=np.array([len(episode.actions) for episode in ordered], dtype=np.int64),
            terminated=np.array([episode.terminated for episode in ordered], dtype=bool),
            tasks=np.array([episode.task for episode in ordered], dtype=np.int64),
            final_observed=None if final_observed.all() else final_observed,
            frames={
                key: Frames.concatenate_frames([episode.frames[key] for episode in ordered])
                for key in ordered[0].frames
            },
        )

    @cached_property
    def starts(self) -> np.ndarray:
        """(E,) each episode's first step."""
        return np.cumsum(self.lengths) - self.lengths

    def compute_returns(self) -> np.ndarray | None:
        """(E,) undiscounted."""
        return None if self.rewards is None else np.add.reduceat(self.rewards, self.starts, dtype=np.float64)

    def next_observed(self) -> np.ndarray:
        """(N,) bool: whether a step's next observation was logged. Learn dynamics from these steps only."""
        observed = np.ones(len(self.actions), dtype=bool)
        if self.final_observed is not None:
            observed[self.starts + self.lengths - 1] = self.final_observed
        return observed

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Episode:
        start = self.starts[index]
        stop = start + self.lengths[index]
        observation_rows = slice(start + index, stop + index + 1)
        return Episode(
            observations=self.observations[observation_rows],
            actions=self.actions[start:stop],
            rewards=None if self.rewards is None else self.rewards[start:stop],
            terminated=bool(self.terminated[index]),
            task=int(self.tasks[index]),
            final_observed=self.final_observed is None or bool(self.final_observed[index]),
            frames=select_frames(self.frames, observation_rows),
        )

    def __iter__(self) -> Iterator[Episode]:
        return (self[index] for index in range(len(self)))
