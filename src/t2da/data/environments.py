"""Whether the rows of a file interleave parallel environments, as shown by the observations."""

import numpy as np

from t2da.data.continuity import Continuity, sample_evenly
from t2da.data.row_order import EpisodeLabel, Rows

MAX_ENVIRONMENT_COUNT = 1024
MIN_ROWS_PER_ENVIRONMENT = 16
PROBE_COUNT = 256
# Distances, relative to that between unrelated rows:
MAX_TRANSITION_DISTANCE, MIN_UNRELATED_DISTANCE = 0.4, 0.7


def discard_false_environments(rows: Rows) -> None:
    """Discard the environment labels, in place, if the observations are continuous where they change.

    The column then holds a condition, such as wet or dry, and does not identify parallel environments.
    """
    count, codes = len({label.environment for label in rows.labels}), rows.encode_labels("environment")
    if count < len(codes) and np.mean(codes[count:] == codes[:-count]) > 0.5 > np.mean(np.diff(codes) == 0):
        return  # the environments alternate in a fixed order
    order = np.argsort(codes, kind="stable")
    is_change = (np.diff(order) > 1) & (np.diff(codes[order]) == 0)
    if not len(positions := sample_evenly(np.flatnonzero(is_change))):
        return
    continuity = _build_continuity(rows)
    to_next_row = continuity.compute_distances(order[positions])
    to_same_environment = continuity.compute_distances(order[positions], order[positions + 1])
    if np.median(to_next_row) < np.median(to_same_environment) / 2:
        _assign_environments(rows, [""])


def infer_environments(rows: Rows) -> None:
    """Label the rows, in place, if they are a flattened (steps, environments) buffer."""
    row_count = len(rows.keys)
    flags = [np.flatnonzero(values) for values in rows.scalars.values() if values.dtype == bool]
    max_count = min(row_count // MIN_ROWS_PER_ENVIRONMENT, MAX_ENVIRONMENT_COUNT)
    if not flags or max_count < 2 or rows.scalars.keys() & {"time", "step"}:
        return
    continuity = _build_continuity(rows)
    positions, others = np.random.default_rng(0).integers(row_count - max_count, size=(2, PROBE_COUNT))
    unrelated = np.median(continuity.compute_distances(positions, others))
    if np.median(continuity.compute_distances(positions)) < MIN_UNRELATED_DISTANCE * unrelated:
        return
    for count in range(2, max_count + 1):
        # Repeated episodes of `count` steps are similar too, but have all flags in one position.
        if row_count % count or len(np.unique(np.concatenate(flags) % count)) < 2:
            continue
        distance = np.median(continuity.compute_distances(positions, positions + count))
        if 0 < distance < MAX_TRANSITION_DISTANCE * unrelated:
            _assign_environments(rows, [str(index) for index in range(count)])
            rows.diagnostics.add_warning(
                f"The rows alternate between {count} parallel environments. If not, --set data.environment="
            )
            return


def _build_continuity(rows: Rows) -> Continuity:
    """In the file's order."""
    return Continuity(rows.observations, np.arange(len(rows.keys)), np.ones(len(rows.keys), bool))


def _assign_environments(rows: Rows, names: list[str]) -> None:
    """Give row i the environment `names[i % len(names)]`."""
    count = len(names)
    pairs, indices = np.unique(
        rows.keys.astype(np.int64) * count + np.arange(len(rows.keys)) % count, return_inverse=True
    )
    keys: dict[EpisodeLabel, int] = {}
    labels = (rows.labels[pair // count]._replace(environment=names[pair % count]) for pair in pairs)
    rows.keys[:] = np.array([keys.setdefault(label, len(keys)) for label in labels])[indices]
    rows.labels[:] = keys
