"""Detection of features that wrap around, such as a heading in (-pi, pi]."""

import math
import re
from collections import defaultdict

import numpy as np

from t2da.data.columns import match_names
from t2da.data.dataset import Dataset
from t2da.data.diagnostics import Diagnostics
from t2da.data.options import ReadOptions
from t2da.data.runs import compute_column_range
from t2da.errors import make_unknown_name_error
from t2da.features import Angle

INTERVALS = ((-math.pi, math.tau), (0.0, math.tau), (-180.0, 360.0), (0.0, 360.0))  # low and period
ROUNDING = 1e-3  # of the period
EDGE_FRACTION = 0.1  # a wrapping feature has values this close to both ends of its interval
MIN_EMPTY_FRACTION = 0.1  # of the period: the smallest arc without values at which to cut the circle
SATURATION_FACTOR = 5  # both extremes of a clipped feature are this much more frequent than the next values
ANGLE_NAME = re.compile(r"(?<![a-z])(angle|heading|yaw|roll|azimuth|bearing|theta|phase|direction)(?![a-z])")
RATE_NAME = re.compile(r"rate|vel|speed|dot|acc|torque|delta")


def find_angles(training: Dataset, options: ReadOptions, diagnostics: Diagnostics) -> tuple[Angle, ...]:
    """The features whose training values lie on both sides of the point at which they wrap."""
    episodes, metadata = training.episodes, training.signals
    names = metadata.observations + metadata.actions
    requested = set()
    for pattern in options.angles or ():
        if not (matches := match_names(pattern, names)):
            raise make_unknown_name_error("data.angles name", pattern, names)
        requested.update(matches)
    categorical = dict(metadata.categories)
    columns = defaultdict(list)
    intervals = {}
    for role, lengths in (("observations", episodes.lengths + 1), ("actions", episodes.lengths)):
        values = getattr(episodes, role)
        for index, (name, low, high) in enumerate(
            zip(getattr(metadata, role), *compute_column_range(values), strict=True)
        ):
            columns[name].append((values[:, index], low, high))
            if name in categorical or not (interval := _find_interval(low, high)):
                continue
            if name in requested or (
                options.angles is None and _is_wrapping(name, values[:, index], lengths, interval[1])
            ):
                intervals[name] = interval

    angles = []
    for name, (low, period) in intervals.items():
        if not all(_is_within(*column[1:], low, period) for column in columns[name]):
            continue  # an observation and an action share the name, but not the unit
        distinct = np.unique(np.concatenate([column[0] for column in columns[name]])).astype(np.float64)
        widest = np.argmax(arcs := np.diff(distinct))
        if arcs[widest] >= MIN_EMPTY_FRACTION * period:
            angles.append((name, low, period, round(float(distinct[widest] + arcs[widest] / 2), 4)))
        elif name in metadata.actions:
            diagnostics.add_error(
                "The action is an angle that wraps around and covers the full circle, so the mean of two "
                "close angles may point the opposite way. Log its sine and cosine, or its change per step. "
                "If it is no angle, --set data.angles=",
                column=name,
            )
    if angles:
        diagnostics.add_warning(
            f"Read as angles that wrap around: {', '.join(angle[0] for angle in angles)}."
        )
    return tuple(angles)


def _is_within(min_value: float, max_value: float, low: float, period: float) -> bool:
    return bool(low - ROUNDING * period <= min_value and max_value <= low + (1 + ROUNDING) * period)


def _find_interval(min_value: float, max_value: float) -> tuple[float, float] | None:
    """The interval of which the values approach both ends."""
    for low, period in INTERVALS:
        if (
            _is_within(min_value, max_value, low, period)
            and max_value - min_value > (1 - EDGE_FRACTION) * period
        ):
            return low, period
    return None


def _is_wrapping(name: str, values: np.ndarray, lengths: np.ndarray, period: float) -> bool:
    """Whether the large changes of (N,) `values` are small on the circle, unlike those of a switch."""
    _, counts = np.unique(values[:: len(values) // 2**16 + 1], return_counts=True)
    if len(counts) < 10 or min(counts[0] / counts[1], counts[-1] / counts[-2]) > SATURATION_FACTOR:
        return False
    changes = np.abs(np.delete(np.diff(values), np.cumsum(lengths)[:-1] - 1)) / period
    is_named = bool(ANGLE_NAME.search(name.lower())) and not RATE_NAME.search(name.lower())
    wraps, ordinary = 1 - changes[changes > 0.75], changes[(changes > 0) & (changes <= 0.25)]
    if not len(wraps):  # each episode stays on one side
        return is_named and bool(np.diff(np.unique(values)).max() > period / 2)
    intermediate_count = np.count_nonzero((changes > 0.25) & (changes <= 0.75))
    if not len(ordinary) or len(wraps) < (3 if is_named else 20) * intermediate_count:
        return False
    return is_named or bool(np.median(wraps) <= 2 * np.quantile(ordinary, 0.9) + ROUNDING)
