"""Episodes as indices into the row buffer, which can be selected and sliced without copying rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from t2da.data.runs import concatenate_ranges


@dataclass(frozen=True)
class Segments:
    """E episodes with N steps in total."""

    steps: np.ndarray  # (N,) rows of the buffer
    lengths: np.ndarray  # (E,)
    finals: np.ndarray  # (E, O) the observation after the last action
    final_frames: np.ndarray  # (E,) its index in the frame buffer
    final_observed: np.ndarray  # (E,) bool; where it is false, `finals` repeats the last step's observation
    terminated: np.ndarray  # (E,) bool
    done_lengths: np.ndarray  # (E,) the logged length, if the end may be a termination or a truncation; or 0

    @classmethod
    def concatenate_segments(cls, parts: Sequence["Segments"]) -> "Segments":
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def select_episodes(self, indices: np.ndarray) -> "Segments":
        starts = np.cumsum(self.lengths) - self.lengths
        steps = self.steps[concatenate_ranges(starts[indices], self.lengths[indices])]
        return Segments(steps, *(values[indices] for name, values in vars(self).items() if name != "steps"))

    def select_steps(self, positions: np.ndarray, observations: np.ndarray) -> tuple["Segments", np.ndarray]:
        """The runs of consecutive `positions` in `steps`, as episodes; and the episode that each is from."""
        stops = np.cumsum(self.lengths)
        parents = np.searchsorted(stops, positions, side="right")
        lasts = np.flatnonzero(np.append((np.diff(positions) != 1) | (np.diff(parents) != 0), True))
        parents, following = parents[lasts], positions[lasts] + 1
        is_end = following == stops[parents]
        next_rows = self.steps.take(following, mode="clip")
        segments = Segments(
            steps=self.steps[positions],
            lengths=np.diff(lasts, prepend=-1),
            finals=np.where(is_end[:, None], self.finals[parents], observations[next_rows]),
            final_frames=np.where(is_end, self.final_frames[parents], next_rows),
            final_observed=self.final_observed[parents] | ~is_end,
            terminated=self.terminated[parents] & is_end,
            done_lengths=self.done_lengths[parents] * is_end,
        )
        return segments, parents

    def discard_finals(self, mask: np.ndarray, observations: np.ndarray) -> "Segments":
        """Mark the final observations of the episodes in (E,) `mask` as not observed."""
        last_rows = self.steps[np.cumsum(self.lengths) - 1]
        return replace(
            self,
            finals=np.where(mask[:, None], observations[last_rows], self.finals),
            final_frames=np.where(mask, last_rows, self.final_frames),
            final_observed=self.final_observed & ~mask,
        )
