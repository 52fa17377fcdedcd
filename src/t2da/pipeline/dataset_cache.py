"""A suite's dataset in the cache. Flat arrays are far faster than Minari's group for each episode."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from t2da.data import read_dataset
from t2da.data.dataset import Dataset
from t2da.data.episodes import Episodes
from t2da.data.task_table import TABLE_NAME
from t2da.data.tasks import Task
from t2da.data.writer import write_dataset
from t2da.features import FeatureMetadata
from t2da.training.checkpoint import read_tensors, write_tensors

ARRAYS_FILE = "episodes.safetensors"
ARRAY_FIELDS = "observations", "actions", "rewards", "lengths", "terminated", "tasks", "final_observed"
_METADATA = TypeAdapter(tuple[Sequence[Task], FeatureMetadata, dict])


def write_cached_dataset(dataset: Dataset, directory: Path) -> None:
    if dataset.episodes.frames:  # they may not fit in memory
        write_dataset(dataset, directory, overwrite=True)  # a table here is a damaged entry
        return
    arrays: dict[str, np.ndarray | None] = {name: getattr(dataset.episodes, name) for name in ARRAY_FIELDS}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}
    metadata = _METADATA.dump_python((dataset.tasks, dataset.signals, dataset.origin))
    write_tensors(directory / ARRAYS_FILE, tensors, metadata)


def read_cached_dataset(directory: Path) -> Dataset | None:
    """None if there is none. Raises UserError if it is corrupt."""
    if not (directory / ARRAYS_FILE).exists():
        return read_dataset(directory) if (directory / TABLE_NAME).exists() else None
    tensors, metadata = read_tensors(directory / ARRAYS_FILE)
    tasks, signals, origin = _METADATA.validate_python(metadata)
    episodes = Episodes(**{name: tensor.numpy() for name, tensor in tensors.items()})
    return Dataset(tuple(tasks), episodes, signals, origin)
