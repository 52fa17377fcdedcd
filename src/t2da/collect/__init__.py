"""Offline datasets from an environment: SAC learns the training tasks, then its checkpoints are recorded."""

from typing import TYPE_CHECKING, Any

from t2da.collect.settings import PAPER, CollectSettings

if TYPE_CHECKING:
    from t2da.collect.collector import collect_dataset, score_expert

__all__ = ["PAPER", "CollectSettings", "collect_dataset", "score_expert"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from t2da.collect import collector  # lazy, so that the settings import without torch

    return getattr(collector, name)
