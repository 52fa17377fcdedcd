"""The temporal order of a file's rows, and the gaps in it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from t2da.data.continuity import Continuity, sample_evenly
from t2da.data.diagnostics import MAX_PER_COLUMN, Diagnostics
from t2da.data.runs import compute_run_indices, compute_run_lengths, mark_run_ends
from t2da.data.times import YEAR, correct_intervals

GAP_FACTOR = 1.5  # a longer interval, relative to the episode's median, is a gap
NUMBERED_GAP_FACTOR = 5.0  # the same, where consecutive step numbers show that no row is missing
JITTER_FACTOR = 6.0  # the logarithm of a gap's ratio also exceeds this many median absolute deviations
MAX_DELAYED_PAIR = 2.25  # the intervals on both sides of a delayed row add up to two periods
MAX_CONSECUTIVE_GAPS = 5  # more long intervals in a row are a change of the sampling rate
MAX_GAP_FRACTION = 0.2  # more frequent long intervals are irregular sampling, or a coarse clock


class EpisodeLabel(NamedTuple):
    """The labels of a row. A field is empty if the file has no such column."""

    environment: str = ""
    episode: str = ""
    task: str = ""
    task_id: str = ""  # distinguishes tasks without naming them
    instruction: str = ""
    split: str = ""


@dataclass(frozen=True)
class Rows:
    """The R rows of one file, in the file's order."""

    numbers: np.ndarray  # (R,) the row numbers that messages use
    keys: np.ndarray  # (R,) indices into `labels`
    labels: list[EpisodeLabel]
    scalars: dict[str, np.ndarray]  # (R,) by role: flags as bool, and time and step as float64
    observations: np.ndarray  # (R, O); without a state, the cameras' thumbnails
    actions: np.ndarray  # (R, A)
    rewards: np.ndarray  # (R,), NaN if there are none
    diagnostics: Diagnostics

    def report_rows(self, indices: np.ndarray, message: str, column: str | None = None) -> None:
        for index in indices[: MAX_PER_COLUMN + 1]:
            episode = self.labels[self.keys[index]].episode or None
            self.diagnostics.add_error(message, int(self.numbers[index]), column, episode)

    def encode_labels(self, *roles: str) -> np.ndarray:
        """(R,) a code for each distinct combination of the labels with these roles."""
        codes: dict[tuple[str, ...], int] = {}
        combinations = (tuple(getattr(label, role) for role in roles) for label in self.labels)
        return np.array([codes.setdefault(key, len(codes)) for key in combinations], np.int32)[self.keys]


def convert_durations(rows: Rows) -> None:
    """Replace a time or step column that holds each step's duration with elapsed time."""
    for role in ("time", "step"):
        if (values := rows.scalars.get(role)) is None or not 0 < values.min() <= values.max() < 1e6:
            continue
        order = np.argsort(rows.keys, kind="stable")
        is_inner = ~mark_run_ends(rows.keys[order])
        signs = np.sign(np.diff(values[order]))[is_inner[:-1]]
        is_fractional = bool(np.any(values % 1))
        if len(signs) < 3 or max(np.mean(signs > 0), np.mean(signs < 0)) > 0.8:
            continue
        if np.ptp(values):
            # Sorting by a true clock makes the observations smoother, and sorting by durations rougher.
            continuity = Continuity(rows.observations, order, is_inner)
            by_value = Continuity(rows.observations, np.lexsort((values, rows.keys)), is_inner)
            by_value.scale = continuity.scale
            unsorted, resorted = (c.compute_distances(c.sample).mean() for c in (continuity, by_value))
            is_narrow = role == "step" and is_fractional and np.ptp(values) < values.min()
            if resorted <= 1.25 * unsorted and not (is_narrow and resorted > 0.8 * unsorted):
                continue
        del rows.scalars[role]
        if "time" not in rows.scalars and (is_fractional or role == "time"):
            rows.scalars["time"] = np.empty(len(values))
            rows.scalars["time"][order] = np.cumsum(values[order]) - values[order]


def sort_rows(rows: Rows, has_ids: bool) -> tuple[np.ndarray, np.ndarray]:
    """The row indices in temporal order, by episode; and which of those positions end a run of one label.

    Duplicated rows are omitted. A reused id starts a new run.
    """
    clock = rows.scalars.get("step", rows.scalars.get("time"))
    order = np.arange(len(rows.keys))
    if has_ids and not _is_contiguous(rows, clock):
        order = np.argsort(rows.keys, kind="stable")
    if any(label.environment for label in rows.labels):
        order = order[np.argsort(rows.encode_labels("environment")[order], kind="stable")]
    ends = mark_run_ends(rows.keys[order])
    if clock is None:
        return order, ends

    differences = np.diff(clock[order])[~ends[:-1]]
    if np.all(differences > 0):
        return order, ends
    if has_ids and np.count_nonzero(differences < 0) > 0.8 * np.count_nonzero(differences):  # newest first
        order, ends = order[::-1], mark_run_ends(rows.keys[order[::-1]])
    restarts = _find_restarts(clock[order], ends)
    if "step" not in rows.scalars and clock.min() > YEAR:  # daylight saving repeats an hour
        restarts[:-1] &= correct_intervals(clock[order], ~ends[:-1]) < 0
    is_inner = ~(ends | restarts)[:-1]
    differences = (
        np.diff(clock[order]) if "step" in rows.scalars else correct_intervals(clock[order], is_inner)
    )
    backward = np.flatnonzero((differences < 0) & is_inner)
    if is_sorted := bool(has_ids and len(backward)):
        order = np.lexsort((clock, rows.keys))
        ends, differences = mark_run_ends(rows.keys[order]), np.diff(clock[order])
    else:
        ends = ends | restarts
        if not has_ids:
            flags = [values[order[backward]] for values in rows.scalars.values() if values.dtype == bool]
            backward = backward[~np.any(flags, axis=0)] if flags else backward
            rows.report_rows(
                order[backward + 1], "The time decreases within an episode. Add an episode column."
            )

    ties = np.flatnonzero((differences == 0) & ~ends[:-1])
    first, second = order[ties], order[ties + 1]
    is_duplicate = np.ones(len(ties), bool)
    for values in (rows.observations, rows.actions, rows.rewards[:, None]):
        is_duplicate &= np.isclose(values[first], values[second], 0, 0, equal_nan=True).all(axis=1)
    if is_sorted:
        rows.report_rows(
            second[~is_duplicate],
            "Another row of this episode has the same time or step, so their order is unknown. Give each "
            "episode its own number.",
        )
    if not is_duplicate.any() or not is_duplicate.all():  # a coarse clock also repeats
        return order, ends
    rows.diagnostics.add_warning(
        f"{len(ties)} duplicated rows are left out, first row {rows.numbers[second[0]]}."
    )
    return np.delete(order, ties), np.delete(ends, ties)


def find_gaps(
    rows: Rows, order: np.ndarray, ends: np.ndarray, max_gap: float | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """For each position: whether rows are missing after it; and the seconds to the next, NaN at an end."""
    gaps, is_inner = np.zeros(len(order), bool), ~ends[:-1]
    if "step" in rows.scalars and is_inner.any():
        strides = np.diff(rows.scalars["step"][order])
        if len(positive := strides[is_inner & (strides > 0)]):
            sample = sample_evenly(positive)
            stride = np.quantile(sample, 0.5, method="lower")
            gaps[:-1] = is_inner & (strides > _compute_gap_ratio(sample / stride) * stride)
    if "time" not in rows.scalars:
        return gaps, None
    intervals = np.append(correct_intervals(rows.scalars["time"][order], is_inner), np.nan)
    intervals[ends] = np.nan
    positions = np.flatnonzero(intervals > 0)
    values = intervals[positions]
    if max_gap:
        gaps[positions] |= values > max_gap
    elif len(values) and values.max() > GAP_FACTOR * values.min():
        episodes = compute_run_indices(ends)[positions]
        counts = compute_run_lengths(mark_run_ends(episodes))
        medians = values[np.lexsort((values, episodes))][np.cumsum(counts) - counts // 2 - 1]
        ratios = values / np.repeat(medians, counts)
        limit = _compute_gap_ratio(ratios)
        if np.mean(ratios > limit) > MAX_GAP_FRACTION:
            limit = max(limit, 2 * GAP_FACTOR)
        limit = max(limit, NUMBERED_GAP_FACTOR) if "step" in rows.scalars else limit
        neighbors = np.minimum(np.append(ratios[1:], 1), np.append(1, ratios[:-1]))
        is_long = (ratios > limit) & (ratios + neighbors > MAX_DELAYED_PAIR)
        lengths = compute_run_lengths(mark_run_ends(is_long))
        gaps[positions] |= is_long & np.repeat(lengths <= MAX_CONSECUTIVE_GAPS, lengths)
    return gaps, intervals.astype(np.float32)


def _compute_gap_ratio(ratios: np.ndarray) -> float:
    """The ratio of an interval to the median above which it is a gap, given the logged `ratios`."""
    return max(GAP_FACTOR, float(np.exp(JITTER_FACTOR * np.median(np.abs(ratios - 1)))))


def _is_contiguous(rows: Rows, clock: np.ndarray | None) -> bool:
    """Whether each run of equal labels is an episode, as opposed to interleaved or shuffled rows."""
    lengths = compute_run_lengths(mark_run_ends(rows.keys))
    if len(lengths) == len(rows.labels):
        return True
    if clock is None:  # rows of parallel episodes alternate, whereas a reused id has long runs
        is_interleaved = np.mean(lengths == 1) > 0.8 and len(lengths) > 2 * len(rows.labels)
        return not is_interleaved
    # An episode may return to an earlier instruction.
    id_ends = mark_run_ends(rows.encode_labels("environment", "episode"))
    id_count = len({label[:2] for label in rows.labels})
    is_increasing = np.all(np.diff(clock)[~id_ends[:-1]] > 0)
    return bool(np.count_nonzero(id_ends) == id_count and is_increasing and np.median(lengths) > 1)


def _find_restarts(clock: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """(R,) bool: the positions after which the clock returns to the run's first value and increases."""
    differences = np.append(np.where(ends[:-1], np.nan, np.diff(clock)), np.nan)
    lengths = compute_run_lengths(ends)
    firsts = np.repeat(clock[np.cumsum(lengths) - lengths], lengths)
    forward = differences[differences > 0]
    tolerance = 0.3 * np.quantile(forward, 0.1, method="lower") if len(forward) else 0
    restarts = np.zeros(len(clock), bool)
    restarts[:-1] = (
        (differences[:-1] < 0) & (np.abs(clock[1:] - firsts[:-1]) <= tolerance) & (differences[1:] >= 0)
    )
    return restarts
