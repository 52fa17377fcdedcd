"""Construction of a dataset from parsed files and tasks, in an order that does not depend on the format."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from t2da.data.angles import find_angles
from t2da.data.dataset import Dataset
from t2da.data.diagnostics import Diagnostics
from t2da.data.episode_parser import ParsedFile
from t2da.data.episodes import Episodes
from t2da.data.options import ReadOptions
from t2da.data.row_buffer import RowBuffer
from t2da.data.segments import Segments
from t2da.data.sentinels import remove_sentinels
from t2da.data.strings import get_natural_sort_key
from t2da.data.tasks import SPLITS, Task
from t2da.data.times import round_seconds
from t2da.data.validation import add_dataset_warnings, check_features, collect_categories
from t2da.errors import UserError
from t2da.features import FeatureMetadata

UNBOUNDED = 1e30  # environments declare the largest float to mean no bound
MIN_LIMIT_FRACTION = 0.5  # of a task's episodes have the length that is the task's own time limit


def build_dataset(
    tasks: Sequence[Task],
    task_indices: np.ndarray,
    files: Sequence[ParsedFile],
    buffer: RowBuffer,
    options: ReadOptions,
    diagnostics: Diagnostics,
) -> Dataset:
    """`task_indices` (E,) gives the task of each episode of `files`, or -1 to leave it out.

    Everything that training uses is computed from the training episodes alone.
    """
    file_indices = np.repeat(np.arange(len(files)), [len(file.labels) for file in files])
    is_training = np.array([task.split == "train" for task in tasks] + [False])[task_indices]
    training_files = [files[index] for index in np.unique(file_indices[is_training])]
    if not training_files:
        raise UserError(
            "No task of the train split has episodes. To ignore the data's splits, --set data.split="
        )
    first = training_files[0]
    for file in files:
        if file.has_rewards != first.has_rewards:
            raise UserError(
                f"Only one of {first.file} and {file.file} has rewards. "
                "Add them, or ignore all rewards with --set data.reward="
            )
    stored = first.stored_metadata if len(training_files) == 1 else None
    period = options.period or first.period or _compute_period(files, file_indices, is_training)
    categorical = defaultdict(set)
    for file in training_files:
        for name, values in file.categorical.items():
            categorical[name].update(values)

    task_order = list(range(len(tasks))) if stored else _sort_tasks(tasks, set(task_indices.tolist()))
    task_indices = np.append(np.argsort(task_order), -1)[task_indices]
    order = np.lexsort(
        (np.concatenate([np.argsort(file.episode_order) for file in files]), file_indices, task_indices)
    )
    order = order[np.count_nonzero(task_indices < 0) :]
    segments = Segments.concatenate_segments([file.segments for file in files]).select_episodes(order)
    task_indices, is_training = task_indices[order], is_training[order]
    terminated = segments.terminated | _infer_terminations(segments, task_indices, is_training, options)
    segments = replace(segments, terminated=terminated)
    if not stored or options.missing_values:
        segments, parents = remove_sentinels(segments, is_training, buffer, categorical, options, diagnostics)
        task_indices = task_indices[parents]

    gaps = np.concatenate([file.gaps for file in files])
    dataset = Dataset(
        _assign_task_names([tasks[index] for index in task_order]),
        _gather_episodes(segments, task_indices, buffer, first.has_rewards),
        FeatureMetadata(
            buffer.names["observations"],
            buffer.names["actions"],
            period,
            shapes=(*first.shapes.items(),),
            images=(*buffer.frames.sizes.items(),),
        ),
        gaps=len(gaps),
        longest_gap=round_seconds(gaps.max(initial=0)),
    )
    training = dataset.split("train")
    metadata = replace(dataset.signals, categories=collect_categories(training, categorical, diagnostics))
    if stored:
        metadata = _restore_metadata(metadata, stored)
        dataset = replace(dataset, **{key: stored[key] for key in ("origin", "gaps", "longest_gap")})
    else:
        metadata = _apply_declared_bounds(metadata, training.episodes.actions, training_files)
        check_features(replace(training, signals=metadata), options, diagnostics)
    if not stored or options.angles is not None:
        metadata = replace(
            metadata, angles=find_angles(replace(training, signals=metadata), options, diagnostics)
        )
    diagnostics.raise_errors()
    dataset = replace(dataset, signals=metadata)
    add_dataset_warnings(dataset, training, diagnostics)
    return replace(dataset, warnings=diagnostics.format_warnings())


def _sort_tasks(tasks: Sequence[Task], with_episodes: set[int]) -> list[int]:
    """By split, then by instruction, which every format has. Tasks with no episodes follow, as listed."""

    def get_sort_key(index: int) -> tuple:
        task = tasks[index]
        key = (0, task.instruction, get_natural_sort_key(task.name)) if index in with_episodes else (1, index)
        return SPLITS.index(task.split), *key

    return sorted(range(len(tasks)), key=get_sort_key)


def _assign_task_names(tasks: list[Task]) -> tuple[Task, ...]:
    """Unnamed tasks become train_0, train_1, ..., test_0, ..."""
    taken = {task.name for task in tasks}
    free = {
        split: (name for name in map(f"{split}_{{}}".format, count()) if name not in taken)
        for split in SPLITS
    }
    return tuple(task if task.name else replace(task, name=next(free[task.split])) for task in tasks)


def _compute_period(
    files: Sequence[ParsedFile], file_indices: np.ndarray, is_training: np.ndarray
) -> float | None:
    """The median interval between training steps."""
    parts = [np.empty(0, np.float32)]
    masks = np.split(is_training, np.searchsorted(file_indices, np.arange(1, len(files))))
    for file, mask in zip(files, masks, strict=True):
        if file.intervals is not None:
            parts.append(
                file.intervals[file.segments.steps[np.repeat(mask, file.segments.lengths)] - file.first_row]
            )
    intervals = np.concatenate(parts)
    intervals = intervals[np.isfinite(intervals)]
    return (round_seconds(max(np.median(intervals), 0)) or None) if len(intervals) else None


def _infer_terminations(
    segments: Segments, task_indices: np.ndarray, is_training: np.ndarray, options: ReadOptions
) -> np.ndarray:
    """(E,) bool: the episodes that a `done` flag ends before the time limit."""
    lengths = segments.done_lengths
    if not lengths.any():
        return lengths > 0
    limit = options.episode_length or np.maximum(lengths, segments.lengths)[is_training].max()
    task_limits = np.zeros(task_indices.max() + 1, int)
    np.maximum.at(task_limits, task_indices, lengths)
    is_longest = lengths == task_limits[task_indices]
    counts = np.bincount(task_indices, is_longest)
    has_own_limit = (counts > 2) & (counts >= MIN_LIMIT_FRACTION * np.bincount(task_indices))
    return (
        (lengths > 0)
        & (lengths < limit)
        & ~(is_longest & has_own_limit[task_indices] & (not options.episode_length))
    )


def _gather_episodes(
    segments: Segments, task_indices: np.ndarray, buffer: RowBuffer, has_rewards: bool
) -> Episodes:
    """Reorder the buffer in place."""
    steps, stops = segments.steps, np.cumsum(segments.lengths)
    observations = buffer.values["observations"].reorder_rows(np.insert(steps, stops, 0))
    observations[stops + np.arange(len(stops))] = segments.finals
    return Episodes(
        observations,
        buffer.values["actions"].reorder_rows(steps),
        buffer.values["reward"].reorder_rows(steps)[:, 0] if has_rewards else None,
        segments.lengths,
        segments.terminated,
        task_indices,
        None if segments.final_observed.all() else segments.final_observed,
        buffer.frames.select_frames(np.insert(steps, stops, segments.final_frames)),
    )


def _restore_metadata(metadata: FeatureMetadata, stored: dict[str, Any]) -> FeatureMetadata:
    """Add what `write_dataset` stored about the features that are selected."""
    names = {*metadata.observations, *metadata.actions}
    indices = [stored["actions"].index(name) for name in metadata.actions]
    low, high = (
        stored[key] and tuple(stored[key][i] for i in indices) for key in ("action_low", "action_high")
    )
    categories = dict(metadata.categories)
    stored_categories = {
        name: tuple(values) for name, values in stored.get("categories", ()) if name in names
    }
    shapes = [(name, tuple(shape)) for name, shape in stored.get("shapes", ())]
    is_complete = len(metadata.observations) == len(stored["observations"])
    return replace(
        metadata,
        action_low=low,
        action_high=high,
        categories=tuple((stored_categories | categories | stored_categories).items()),
        shapes=tuple(
            (name, shape)
            for name, shape in shapes
            if is_complete or all(f"{name}_{index}" in names for index in range(np.prod(shape)))
        ),
        angles=tuple(tuple(angle) for angle in stored.get("angles", ()) if angle[0] in names),
    )


def _apply_declared_bounds(
    metadata: FeatureMetadata, actions: np.ndarray, files: list[ParsedFile]
) -> FeatureMetadata:
    """The widest bounds that `files` declare. The range of `actions` replaces an infinite bound."""
    declared = [file.action_bounds for file in files if file.action_bounds is not None]
    if len(declared) < len(files):
        return metadata
    bounds = np.stack([np.min(declared, axis=0)[0], np.max(declared, axis=0)[1]])  # (2, A)
    is_finite = (np.abs(bounds) < UNBOUNDED) & (bounds[0] <= bounds[1])
    if not is_finite.any():
        return metadata
    low, high = np.where(is_finite, bounds, [actions.min(axis=0), actions.max(axis=0)]).tolist()
    return replace(metadata, action_low=tuple(low), action_high=tuple(high))
