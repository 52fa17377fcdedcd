"""Array operations on runs of consecutive rows, and on columns."""

import numpy as np

ROWS_PER_BLOCK = 64
CACHED_ROW_COUNT = 4000  # these rows are transposed within the CPU cache


def mark_run_ends(values: np.ndarray) -> np.ndarray:
    """(R,) bool: the last row of each run of equal values."""
    return np.append(values[1:] != values[:-1], True)


def compute_run_lengths(ends: np.ndarray) -> np.ndarray:
    """(E,) from (R,) bool."""
    return np.diff(np.flatnonzero(ends), prepend=-1)


def compute_run_indices(ends: np.ndarray) -> np.ndarray:
    """(R,) the index of each row's run."""
    return np.cumsum(ends) - ends


def compute_run_positions(ends: np.ndarray) -> np.ndarray:
    """(R,) each row's position in its run, from 0."""
    lengths = compute_run_lengths(ends)
    return concatenate_ranges(np.zeros_like(lengths), lengths)


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each pair, concatenated."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def compute_column_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The minimum and maximum of each column of (R, width) values, ignoring NaN."""
    if not values.shape[1]:
        return np.empty(0, values.dtype), np.empty(0, values.dtype)
    # NumPy reduces a few wide rows several times as fast as many narrow ones.
    count, width = len(values) // ROWS_PER_BLOCK * ROWS_PER_BLOCK, values.shape[1]
    blocks = values[:count].reshape(-1, ROWS_PER_BLOCK * width)
    lows, highs = np.fmin.reduce(blocks, initial=np.inf), np.fmax.reduce(blocks, initial=-np.inf)
    return (
        np.fmin.reduce(np.vstack([lows.reshape(-1, width), values[count:]])),
        np.fmax.reduce(np.vstack([highs.reshape(-1, width), values[count:]])),
    )


def find_distinct_values(values: np.ndarray, columns: list[int]) -> list[np.ndarray]:
    """The sorted distinct values in each of the `columns` of (R, width) values."""
    parts: list[list[np.ndarray]] = [[] for _ in columns]
    for start in range(0, len(values) if columns else 0, CACHED_ROW_COUNT):
        block = values[start : start + CACHED_ROW_COUNT].take(columns, axis=1).T.copy()
        block.sort()
        for part, column in zip(parts, block, strict=True):
            part.append(column[mark_run_ends(column)])
    return [np.unique(np.concatenate(part)) for part in parts]
