"""Statistics of a dataset, which do not depend on the format of its source."""

from typing import Any

import numpy as np

from t2da.data.dataset import Dataset
from t2da.data.runs import compute_column_range
from t2da.data.tasks import SPLITS


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """As JSON values, without task names, declared bounds and warnings, which depend on the format."""
    episodes, metadata, count = dataset.episodes, dataset.signals, len(dataset.tasks)
    returns = episodes.compute_returns()  # (E,)
    episode_counts = np.bincount(episodes.tasks, minlength=count)
    step_counts = np.bincount(episodes.tasks, episodes.lengths, count).astype(int)
    totals = None if returns is None else np.bincount(episodes.tasks, returns, count)
    splits = np.array([task.split for task in dataset.tasks])
    return {
        "tasks": count,
        "episodes": len(episodes),
        "steps": len(episodes.actions),
        "mean_return": None if returns is None else float(returns.mean()),
        "terminated": int(episodes.terminated.sum()),
        "lengths": _summarize_values(episodes.lengths),
        "returns": None if returns is None else _summarize_values(returns),
        "period": metadata.period,
        "gaps": {"count": dataset.gaps, "longest": dataset.longest_gap},
        "splits": {
            split: {
                "tasks": int(np.count_nonzero(splits == split)),
                "episodes": int(episode_counts[splits == split].sum()),
                "steps": int(step_counts[splits == split].sum()),
            }
            for split in SPLITS
        },
        "observations": _compute_ranges(metadata.observations, episodes.observations),
        **({"cameras": _summarize_cameras(dataset)} if episodes.frames else {}),
        "actions": _compute_ranges(metadata.actions, episodes.actions),
        "by_task": [
            {
                "instruction": task.instruction,
                "split": task.split,
                "episodes": int(episode_counts[i]),
                "steps": int(step_counts[i]),
                "mean_return": None
                if totals is None or not episode_counts[i]
                else float(totals[i] / episode_counts[i]),
            }
            for i, task in enumerate(dataset.tasks)
        ],
    }


def _summarize_cameras(dataset: Dataset) -> list[dict[str, Any]]:
    """Sizes are (height, width). A frame that repeats as an unobserved final one is not counted."""
    observed = dataset.episodes.final_observed
    repeat_count = 0 if observed is None else int(np.count_nonzero(~observed))
    return [
        {
            "name": key,
            "source_size": list(frames.files[0].source_size),
            "size": list(frames.size),
            "frames": len(frames) - repeat_count,
        }
        for key, frames in dataset.episodes.frames.items()
    ]


def _summarize_values(values: np.ndarray) -> dict[str, float]:
    return {"min": values.min().item(), "median": float(np.median(values)), "max": values.max().item()}


def _compute_ranges(names: tuple[str, ...], values: np.ndarray) -> list[dict[str, Any]]:
    # Through `str`, so that a float32 0.1 is not shown as 0.10000000149.
    return [
        {"name": name, "min": float(str(low)), "max": float(str(high))}
        for name, low, high in zip(names, *compute_column_range(values), strict=True)
    ]
