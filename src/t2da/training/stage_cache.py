"""Finished stages, shared between runs and processes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from t2da.files import lock_directory
from t2da.training.checkpoint import Checkpoint, CheckpointStore


@dataclass(frozen=True)
class StageCache:
    directory: Path | None  # None caches nothing

    def load_or_compute_result(self, stage: str, key: str, compute: Callable[[], Checkpoint]) -> Checkpoint:
        """When several processes need one stage, the first computes it and the others wait."""
        if not self.directory:
            return compute()
        name, store = f"{stage}-{key[:32]}", CheckpointStore(self.directory)
        with lock_directory(self.directory / "locks" / name, wait=True):
            if not (result := store.load_state(name, key)):
                store.save_state(name, result := compute())
        return result
