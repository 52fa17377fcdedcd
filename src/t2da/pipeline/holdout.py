"""With no environment, hold some tasks and episodes out until the policy has been checked on them.

What is held out depends on the training split alone. A table's own validation and test tasks are checked as
well, never instead, so that adding, editing or removing one cannot change the weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from t2da.data.dataset import Dataset
from t2da.data.episodes import Episodes
from t2da.instructions.number_parser import mask_numbers

FRACTION = 0.1
MIN_TASKS = 10  # with one template
CENTRAL_FRACTION = 0.75  # the fraction of those, nearest their mean, that may be held out
MAX_EPISODE_FRACTION = 0.25  # of its task's steps: a longer episode is never held out
EVALUATION_STEPS = 4000  # of each group, approximately
EVALUATION_EPISODES = 24, 160  # of each group: the minimum and maximum
MIN_UNMEMORIZED_STEPS = 5000  # a baseline memorizes fewer, so it is no reference on its own training data


@dataclass(frozen=True)
class HeldOut:
    # Samples to evaluate on. "known": other episodes of the tasks that the checked policy is trained on.
    # "new": tasks that it is not trained on. "delivered": the training split, for the delivered agent.
    groups: Mapping[str, Dataset]
    tasks: tuple[str, ...]  # the training split's tasks that are held out
    # Both (E,), over the training split's episodes.
    known_mask: np.ndarray  # the held-out episodes of the remaining tasks
    mask: np.ndarray  # those, and the episodes of `tasks`


def hold_out_episodes(dataset: Dataset, whole_tasks: bool = True, single_episodes: bool = True) -> HeldOut:
    """The two flags say what the training split may contribute."""
    episodes = dataset.episodes
    training = [int(task) for task in np.unique(episodes.tasks) if dataset.tasks[task].split == "train"]
    instructions = [dataset.tasks[task].instruction for task in training] if whole_tasks else []
    held_out_tasks = [training[i] for i in select_held_out_tasks(instructions)]
    in_training = np.isin(episodes.tasks, training)
    trained = in_training & ~np.isin(episodes.tasks, held_out_tasks)
    known = _select_held_out_episodes(episodes, trained & single_episodes)
    masks = {"known": known, "new": ~trained}
    if known.any() or episodes.lengths[in_training].sum() >= MIN_UNMEMORIZED_STEPS:
        masks["delivered"] = in_training
    groups = {
        name: dataset.select_episodes(_sample_episodes(episodes, mask))
        for name, mask in masks.items()
        if mask.any()
    }
    names = tuple(dataset.tasks[task].name for task in held_out_tasks)
    return HeldOut(groups, names, known[in_training], (known | ~trained)[in_training])


def select_held_out_tasks(instructions: list[str]) -> list[int]:
    """Tasks that can be interpolated: each lies among many that differ from it only in numbers."""
    families: dict[str, dict[int, tuple[float, ...]]] = {}
    for task, masked in enumerate(map(mask_numbers, instructions)):
        families.setdefault(masked.template, {})[task] = masked.values
    held_out_tasks = []
    for family in families.values():
        values, first, counts = np.unique(
            list(family.values()), axis=0, return_index=True, return_counts=True
        )
        if len(values) < MIN_TASKS or not np.isfinite(values).all():
            continue
        count = math.ceil(FRACTION * len(values))
        distances = np.square((values - values.mean(0)) / values.std(0).clip(min=1e-12)).sum(1)
        allowed = (counts == 1) & (distances <= np.quantile(distances, CENTRAL_FRACTION))
        allowed &= np.all([_is_covered(column, count) for column in values.T], 0)
        tasks = np.array(list(family))[first[allowed]]  # in the order of their numbers
        held_out_tasks += _select_evenly(tasks, count).tolist()
    return sorted(held_out_tasks)


def _is_covered(values: np.ndarray, removed: int) -> np.ndarray:
    """(n,) whether the other values cover each one: many share it, or they lie on both sides of it."""
    distinct, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    are_labels = (np.diff(distinct) == 1).all()  # button 3 need not lie between buttons 2 and 4
    return (counts[indices] > removed) | (~are_labels & (values > distinct[0]) & (values < distinct[-1]))


def _select_evenly(items: np.ndarray, count: int) -> np.ndarray:
    count = min(count, len(items))
    return items[((np.arange(count) + 0.5) * len(items) / max(count, 1)).astype(int)]


def _select_held_out_episodes(episodes: Episodes, trained: np.ndarray) -> np.ndarray:
    """(E,) every tenth, in an order shuffled within each task, because logs often run from poor to good."""
    task_steps = np.bincount(episodes.tasks, episodes.lengths)[episodes.tasks]
    eligible = np.flatnonzero(trained & (episodes.lengths <= MAX_EPISODE_FRACTION * task_steps))
    shuffled = eligible[
        np.lexsort((np.random.default_rng(0).random(len(eligible)), episodes.tasks[eligible]))
    ]
    return _make_mask(len(episodes), _select_evenly(shuffled, round(FRACTION * len(shuffled))))


def _sample_episodes(episodes: Episodes, mask: np.ndarray) -> np.ndarray:
    indices = np.flatnonzero(mask)
    count = int(np.clip(EVALUATION_STEPS / episodes.lengths[indices].mean(), *EVALUATION_EPISODES))
    return _make_mask(len(episodes), np.random.default_rng(0).permutation(indices)[:count])


def _make_mask(size: int, indices: np.ndarray) -> np.ndarray:
    return np.bincount(indices, minlength=size) > 0
