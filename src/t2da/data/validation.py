"""Checks of a dataset as a whole."""

import numpy as np

from t2da.data.dataset import Dataset
from t2da.data.diagnostics import Diagnostics
from t2da.data.options import ReadOptions
from t2da.data.runs import find_distinct_values
from t2da.data.strings import format_names

MAX_UNDECLARED_CATEGORIES = 32  # more integers than these are amounts
MAX_CATEGORY_CODE = 2**24  # float32 holds every integer below this
SAMPLE_ROW_COUNT = 10_000
MIN_ONE_STEP_EPISODES = 10  # for a warning, if they are also half of all episodes
EPOCH_SECONDS = (1e9, 2.5e9)  # the years 2001 to 2049


def collect_categories(
    training: Dataset, declared: dict[str, set[float]], diagnostics: Diagnostics
) -> tuple[tuple[str, tuple[float, ...]], ...]:
    """The values of each feature in `declared`: the declared ones and those of the training data."""
    categories: dict[str, set[float]] = {}
    for role in ("observations", "actions"):
        names = getattr(training.signals, role)
        indices = [index for index, name in enumerate(names) if name in declared]
        for index, values in zip(
            indices, find_distinct_values(getattr(training.episodes, role), indices), strict=True
        ):
            if len(invalid := values[(values % 1 != 0) | (np.abs(values) >= MAX_CATEGORY_CODE)]):
                message = f"data.categorical needs integers below {MAX_CATEGORY_CODE:,}, not {invalid[0]:g}."
                diagnostics.add_error(message, column=names[index])
            categories.setdefault(names[index], set(declared[names[index]])).update(values.tolist())
    return tuple(
        (name, tuple(sorted(value + 0.0 for value in values))) for name, values in categories.items()
    )


def check_features(training: Dataset, options: ReadOptions, diagnostics: Diagnostics) -> None:
    """Refuse features that are probably not the quantities that they would be learned as."""
    metadata, categorical = training.signals, dict(training.signals.categories)
    for index, name in enumerate(metadata.actions):
        values = training.episodes.actions[:, index]
        is_declared = options.whole_actions or metadata.action_low or name in categorical
        if not is_declared and _has_category_codes(values):
            diagnostics.add_error(
                f"The action takes only integers from {values.min():g} to {values.max():g}. If they are "
                f"categories, --set data.categorical={name}. If they are amounts, "
                "--set data.whole_actions=true.",
                column=name,
            )
    for role in ("observations", "actions"):
        sample = getattr(training.episodes, role)[:SAMPLE_ROW_COUNT]
        if len(sample) < 3 or not any("*" in pattern for pattern in getattr(options, role)):
            continue
        for index in np.flatnonzero(sample[0] > EPOCH_SECONDS[0]):
            values = sample[:, index].astype(np.float64)
            seconds = values / 1000 ** np.floor(np.log10(values[0] / EPOCH_SECONDS[0]) / 3)
            if (
                EPOCH_SECONDS[0] < seconds.min()
                and seconds.max() < EPOCH_SECONDS[1]
                and np.ptp(seconds) < 1e8
            ):
                diagnostics.add_error(
                    f"The values look like epoch timestamps. List the {role}, without `*`: "
                    f"--set data.{role}=NAMES.",
                    column=getattr(metadata, role)[index],
                )


def add_dataset_warnings(dataset: Dataset, training: Dataset, diagnostics: Diagnostics) -> None:
    episodes, metadata, add_warning = dataset.episodes, dataset.signals, diagnostics.add_warning
    if metadata.action_low and metadata.action_high:
        actions = training.episodes.actions
        is_outside = (actions.min(axis=0) < np.float32(metadata.action_low)) | (
            actions.max(axis=0) > np.float32(metadata.action_high)
        )
        if outside := [metadata.actions[index] for index in np.flatnonzero(is_outside)]:
            add_warning(f"Actions outside their declared bounds are clipped: {format_names(outside)}.")
    instructions = {text.casefold() for task in training.tasks for text in task.captions}
    held_out = (task for task in dataset.tasks if task.split != "train")
    if shared := [task.name for task in held_out if any(t.casefold() in instructions for t in task.captions)]:
        add_warning(
            f"Held-out tasks have a training instruction, so are not zero-shot: {format_names(shared)}."
        )
    names = {task.name for task in training.tasks}
    if empty := [task.name for task in dataset.tasks if task.split == "train" and task.name not in names]:
        add_warning(f"Training tasks have no episodes: {format_names(empty)}.")
    if len(training.tasks) == 1:
        add_warning("There is one training task, so language has no effect.")
    elif len({task.instruction for task in training.tasks}) < len(training.tasks):
        add_warning("Some training tasks share an instruction, so language cannot distinguish them.")
    if episodes.rewards is None:
        add_warning("There are no rewards, so the episodes are demonstrations.")
    elif np.ptp(episodes.rewards) == 0 and (episodes.rewards[0] == 0 or np.ptp(episodes.lengths) == 0):
        add_warning("Every return is the same, so the rewards do not rank the episodes.")
    if (count := np.count_nonzero(episodes.lengths == 1)) >= max(MIN_ONE_STEP_EPISODES, len(episodes) / 2):
        add_warning(f"{count} episodes have one step. Check the flags, or set data.episode_length.")
    if dataset.gaps:
        longest = f", the longest {dataset.longest_gap:g} s" * bool(dataset.longest_gap)
        add_warning(f"Episodes are split at {dataset.gaps} gaps in time or step numbers{longest}.")
    values = training.episodes.observations
    candidates = np.flatnonzero(np.ptp(values[:SAMPLE_ROW_COUNT], axis=0) == 0)  # avoids a full pass
    candidates = candidates[
        ~np.isin(np.array(metadata.observations)[candidates], list(dict(metadata.categories)))
    ]
    if constant := [metadata.observations[index] for index in candidates if np.ptp(values[:, index]) == 0]:
        add_warning(f"Observations that never change in training: {format_names(constant)}.")


def _has_category_codes(values: np.ndarray) -> bool:
    """Whether (N,) `values` are small integers such as 0, 1, 2 or -1, 0, 1. Two values are a switch."""
    if (
        np.any(values[:SAMPLE_ROW_COUNT] % 1)
        or values.min() > 1
        or np.ptp(values) > MAX_UNDECLARED_CATEGORIES
    ):
        return False
    distinct = np.unique(values)
    return bool(
        len(distinct) > max(2, np.ptp(distinct) / 2) and distinct[-1] >= 0 and not np.any(distinct % 1)
    )
