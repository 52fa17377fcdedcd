"""95% t intervals. With few seeds, bootstrap intervals would be too narrow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Interval(NamedTuple):
    mean: float
    half_width: float | None  # None if a sample has only one value

    @property
    def excludes_zero(self) -> bool:
        return self.half_width is not None and abs(self.mean) > self.half_width


def compute_interval(values: Sequence[float]) -> Interval:
    return _build_interval(float(np.mean(values)), values)


def compute_welch_interval(first: Sequence[float], second: Sequence[float]) -> Interval:
    """The interval of the difference of means, for unequal variances and sample sizes."""
    return _build_interval(float(np.mean(first) - np.mean(second)), first, second)


def _build_interval(mean: float, *samples: Sequence[float]) -> Interval:
    counts = np.array([len(sample) for sample in samples])
    if counts.min() < 2:
        return Interval(mean, None)
    variances = np.array([np.var(sample, ddof=1) for sample in samples]) / counts  # of the means
    if not variances.any():
        return Interval(mean, 0.0)
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return Interval(mean, float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variances.sum())))
