"""Removal of the steps in which a code such as -9999 replaces a missing value."""

from collections.abc import Container

import numpy as np

from t2da.data.continuity import sample_evenly
from t2da.data.diagnostics import Diagnostics
from t2da.data.options import ReadOptions
from t2da.data.row_buffer import RowBuffer
from t2da.data.runs import compute_column_range
from t2da.data.segments import Segments
from t2da.data.strings import format_names
from t2da.errors import UserError

MAX_LOST_FRACTION = 0.5  # of the training steps
HUGE = 1e19  # such as 1e20, the largest float32, or netCDF's fill value
MIN_DISTINCT_COUNT = 20  # of a continuous feature
NEAR, FULL_SCALE, FAR = 0.25, 4.0, 100.0
_NINES = [10.0**digits - fraction for digits in range(3, 10) for fraction in (1, 0.1, 0.01, 0.001)]
_LIMITS = [2.0**bits - offset for bits in (15, 16, 31, 32, 63) for offset in (0, 1)]
# Each conventional code, with the distance from the column's other values, in units of their range, beyond
# which it is no measurement.
MIN_DISTANCES = {sign * 10.0**power: FAR for power in range(4, 19) for sign in (1, -1)}
MIN_DISTANCES |= {sign * code: 5.0 for code in (99, 99.9, 99.99, 888, 7777, 8888, 88888) for sign in (1, -1)}
MIN_DISTANCES |= {
    sign * code: NEAR for code in (*_NINES, *_LIMITS, 999.25, 3276.7, 6553.5) for sign in (1, -1)
}
MIN_DISTANCES |= {-1.0: 3.0, -127.0: 2.0, -128.0: 2.0}
CODES = {float(np.float32(code)): distance for code, distance in MIN_DISTANCES.items()}


def remove_sentinels(
    segments: Segments,
    is_training: np.ndarray,
    buffer: RowBuffer,
    categorical: Container[str],
    options: ReadOptions,
    diagnostics: Diagnostics,
) -> tuple[Segments, np.ndarray]:
    """Split the episodes around such steps. Also returns each new episode's index in `segments`.

    `is_training` is (E,) bool. The codes in training episodes are detected from those episodes alone.
    """
    observations = buffer.values["observations"].get_view()
    is_training_step = np.repeat(is_training, segments.lengths)
    is_last_step = np.zeros(len(segments.steps), bool)
    is_last_step[np.cumsum(segments.lengths) - 1] = True
    is_invalid, is_invalid_final = np.zeros_like(is_last_step), np.zeros_like(is_training)
    invalid_rows = np.zeros(len(observations), bool)  # with a missing observation
    causes = []
    for role, array in buffer.values.items():
        values = array.get_view()
        lows, highs = compute_column_range(values)
        if role == "observations":
            lows, highs = (
                np.fmin(lows, np.fmin.reduce(segments.finals)),
                np.fmax(highs, np.fmax.reduce(segments.finals)),
            )
        for index, name in enumerate(buffer.names.get(role, ("reward",))):
            low, high = float(lows[index]), float(highs[index])
            is_detected = options.missing_values is None
            if is_detected and (name in categorical or not _may_have_code(low, high, values[:, index])):
                continue
            if role == "reward" and low > high:  # demonstrations
                continue
            column, matches = values[segments.steps, index], np.zeros_like(is_invalid)
            finals = (
                segments.finals[:, index] if role == "observations" else np.full(len(is_training), np.inf)
            )
            codes = np.array(options.missing_values or (), np.float32).tolist()
            for steps, episodes in ((is_training_step, is_training), (~is_training_step, ~is_training)):
                if is_detected:
                    detected = _detect_codes(np.append(column[steps], finals[episodes]), role)
                    # A reward that occurs only where episodes end is a penalty.
                    codes += [c for c in detected if role != "reward" or c in column[steps & ~is_last_step]]
                matches[steps] = _match_codes(column[steps], codes)
                is_invalid_final[episodes] |= _match_codes(finals[episodes], codes)
            if matches.any():
                is_invalid |= matches
                invalid_rows[segments.steps[matches]] |= role == "observations"
                found = " or ".join(f"{code:g}" for code in np.unique(column[matches]))
                causes.append(f"{name} is {found} in {matches.sum():,}")

    parents = np.arange(len(is_training))
    if is_invalid_final.any():
        segments = segments.discard_finals(is_invalid_final, observations)
    if not causes:
        return segments, parents
    message = f"{is_invalid.sum():,} steps have a missing value ({format_names(causes)})"
    if is_invalid[is_training_step].mean() > MAX_LOST_FRACTION:
        raise UserError(
            f"{message}, which is most of the training data. Leave those columns out, or, if the values are "
            "measurements, --set data.missing_values="
        )
    diagnostics.add_warning(f"{message}, and are left out. data.missing_values overrides the codes.")
    positions = np.flatnonzero(~is_invalid)
    precedes_invalid = ~is_last_step & np.roll(invalid_rows[segments.steps], -1)
    segments, parents = segments.select_steps(positions, observations)
    return segments.discard_finals(
        precedes_invalid[positions[np.cumsum(segments.lengths) - 1]], observations
    ), parents


def _match_codes(values: np.ndarray, codes: list[float]) -> np.ndarray:
    return np.isin(values, codes) | (np.isnan(values) & bool(np.isnan(codes).any()))


def _may_have_code(low: float, high: float, column: np.ndarray) -> bool:
    """A test that avoids a pass over most columns."""
    if low == -1 and high not in CODES:  # also the bound of many normalized features
        sample = sample_evenly(column)
        return not np.any((sample <= 0) & (sample != -1))
    return low <= high and (low in CODES or high in CODES or _is_round_negative(low) or high >= HUGE)


def _is_round_negative(value: float) -> bool:
    return value <= -1000 and value.is_integer()


def _detect_codes(values: np.ndarray, role: str) -> list[float]:
    """The conventional codes among (N,) `values` that are far from all other values."""
    distinct, counts = np.unique(values[np.isfinite(values)].astype(np.float64), return_counts=True)
    is_code = np.isin(distinct, list(CODES)) | (np.abs(distinct) >= HUGE)
    if role != "reward" and len(distinct) >= MIN_DISTINCT_COUNT:
        is_code[0] |= _is_round_negative(distinct[0]) and counts[0] > 1
    others = distinct[~is_code]
    is_continuous = len(others) >= MIN_DISTINCT_COUNT
    codes = []
    for code in distinct[is_code].tolist():
        min_distance = CODES.get(code, FAR)
        # A switch between 0 and 999, or -999 and 999, is plausible. One between 0 and -999 is not.
        is_symmetric = abs(distinct[0] + distinct[-1]) <= 1
        is_negative = min_distance == NEAR and code < 0 <= others.min(initial=0)
        is_sentinel = abs(code) >= HUGE or (is_negative and not (is_symmetric and len(others) < 2))
        if len(others) > 1:
            distance = max(others[0] - code, code - others[-1]) / np.ptp(others)
            # The code may be the full scale of an actuator, or the highest of a few levels.
            is_full_scale = (code > 0 or is_symmetric) and (role == "actions" or not is_continuous)
            is_sentinel |= distance > max(min_distance, FULL_SCALE if is_full_scale else not is_continuous)
        # -1 is a common action and the bound of normalized values, and round numbers are common rewards.
        is_plausible = code == -1 and (role != "observations" or not is_continuous or others[0] <= 1)
        is_plausible |= role == "reward" and (-900 < code <= 999 or (min_distance == FAR and abs(code) < 1e6))
        if is_sentinel and not is_plausible:
            codes.append(code)
    return codes
