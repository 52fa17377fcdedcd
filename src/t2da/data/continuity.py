"""Distances between observations, which distinguish a transition from a reset."""

from functools import cached_property

import numpy as np

SAMPLE_SIZE = 2048
MIN_SAMPLE_SIZE = 8
MIN_AGREEMENT = 0.8  # the fraction of episodes that must show a pattern
CHUNK_ROW_COUNT = 2**15


class Continuity:
    """Measures rows of (R, O) `observations`, in the order `order`, against the ordinary transitions.

    Positions index `order`. `is_ordinary` (R,) selects the positions whose transition is not in doubt.
    """

    def __init__(self, observations: np.ndarray, order: np.ndarray, is_ordinary: np.ndarray) -> None:
        self.observations, self.order = observations, order
        self.sample = sample_evenly(np.flatnonzero(is_ordinary[:-1]))

    @cached_property
    def scale(self) -> np.ndarray:
        """(O,) the inverse of each feature's large ordinary change; 0 if it is usually constant."""
        changes = self._compute_changes(self.sample, self.sample + 1)
        large = (
            np.quantile(changes, 0.9, axis=0, method="lower") if len(changes) else np.zeros(changes.shape[1])
        )
        return np.divide(1, large, out=np.zeros(len(large)), where=large > 1e-30)

    @cached_property
    def large_distance(self) -> float:
        """The 0.9 quantile of ordinary distances. Infinite if there are too few to tell."""
        if len(self.sample) < MIN_SAMPLE_SIZE or not self.scale.any():
            return np.inf
        return float(np.quantile(self.compute_distances(self.sample), 0.9, method="lower"))

    def compute_distances(self, positions: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
        """The mean scaled change from each position to the next, or to `others`."""
        changes = self._compute_changes(positions, positions + 1 if others is None else others)
        return changes @ self.scale / max(np.count_nonzero(self.scale), 1)

    def is_reset(self, positions: np.ndarray) -> bool:
        """Whether the transitions from `positions` are jumps. Fewer positions need larger jumps."""
        factor = 1.0 if len(positions) >= MIN_SAMPLE_SIZE else 2.0
        return bool(
            len(positions) and np.median(self.compute_distances(positions)) > factor * self.large_distance
        )

    def are_resets_instead(self, candidates: np.ndarray, flagged: np.ndarray) -> bool:
        """Whether resets follow the positions `candidates`, and not the equally many `flagged` ones."""
        if not len(candidates):
            return False
        jumps, flagged_jumps = self.compute_distances(candidates), self.compute_distances(flagged)
        if self.is_reset(flagged):  # the last step of an episode may be a crash
            return self.is_reset(candidates) and bool(np.mean(jumps > 2 * flagged_jumps) >= MIN_AGREEMENT)
        if self.is_reset(candidates) and np.mean(jumps > flagged_jumps) >= MIN_AGREEMENT:
            return True
        # With fast dynamics a reset is no larger than a step, but it returns near the first observation.
        return len(candidates) > 3 and self.is_return_to_start(candidates, flagged)

    def is_return_to_start(self, positions: np.ndarray, others: np.ndarray) -> bool:
        """Whether the rows after `positions` are nearer the first observation than those after `others`."""
        near, far = (self.compute_distances(p + 1, np.zeros_like(p)) for p in (positions, others))
        return bool(np.mean(2 * near < far) >= MIN_AGREEMENT)

    def compute_jump_scores(self, count: int) -> np.ndarray:
        """(count,) for the first positions, the scaled change that a third of the features reach.

        An impact or a wrapping angle changes one feature, whereas a reset changes many.
        """
        varying = np.count_nonzero(self.scale)
        rank = min(max(2, -(-varying // 3)), max(varying, 1))
        scores = []
        for start in range(0, count, CHUNK_ROW_COUNT):
            positions = np.arange(start, min(start + CHUNK_ROW_COUNT, count))
            scores.append(np.sort(self._compute_changes(positions, positions + 1) * self.scale)[:, -rank])
        return np.concatenate(scores)

    def _compute_changes(self, positions: np.ndarray, others: np.ndarray) -> np.ndarray:
        first, second = (self.observations[self.order.take(p, mode="clip")] for p in (positions, others))
        with np.errstate(invalid="ignore", over="ignore"):  # non-finite values are reported elsewhere
            return np.nan_to_num(np.abs(second - first)).astype(np.float64)


def sample_evenly(values: np.ndarray) -> np.ndarray:
    """At most SAMPLE_SIZE of `values`, in order. A random offset avoids aliasing with periodic data."""
    stride = -(-len(values) // SAMPLE_SIZE)
    if stride <= 1:
        return values
    starts = np.arange(0, len(values) - stride + 1, stride)
    return values[starts + np.random.default_rng(0).integers(stride, size=len(starts))]
