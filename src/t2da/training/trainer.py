"""The training loop."""

import hashlib
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from t2da.errors import UserError
from t2da.training.checkpoint import Checkpoint, CheckpointStore
from t2da.training.device import DeviceSettings
from t2da.training.distributed import ProcessGroup, add_rank
from t2da.training.heap import retain_freed_memory
from t2da.training.loggers import MetricsLogger, MetricsRow
from t2da.training.progress import console, show_progress
from t2da.training.spin_waiting import limit_spin_waiting
from t2da.training.stage_cache import StageCache
from t2da.training.updaters import GradientUpdater, Losses, StateDict, TrainingSettings, Updater

ROWS_PER_STAGE = 50
ROWS_PER_EVALUATION = 10
CHECKPOINT_SECONDS = 10.0
PARALLEL_STAGE = "policy"  # all processes train this one, and the main process alone trains the others

type EvaluationCallback = Callable[[], Mapping[str, float]]  # its metrics are only logged


@dataclass(frozen=True)
class Trainer:
    """`Trainer()` trains in memory and stores nothing."""

    hardware: DeviceSettings = field(default_factory=DeviceSettings.detect_device)
    seed: int = 0
    folder: Path | None = None  # of the CheckpointStore
    cache: Path | None = None  # of the StageCache
    logger: MetricsLogger | None = None
    key: str = ""  # a hash of everything that the next stage depends on
    processes: ProcessGroup = field(default_factory=ProcessGroup)

    @property
    def device(self) -> torch.device:
        return torch.device(self.hardware.device)

    def add_dependencies(self, *inputs: Any) -> "Trainer":
        """A trainer whose cache key also covers these JSON values."""
        serialized = json.dumps([self.key, self.seed, self.hardware.model_dump(), inputs], sort_keys=True)
        return replace(self, key=hashlib.sha256(serialized.encode()).hexdigest())

    @contextmanager
    def fork_rng(self, purpose: str) -> Iterator[None]:
        """A random stream for one purpose, the same whether earlier stages were trained or loaded."""
        digest = hashlib.sha256(f"{self.seed}/{purpose}".encode()).digest()
        with self.hardware.fork_rng(int.from_bytes(digest[:4])):
            yield

    def fit_model[B](
        self,
        stage: str,
        model: nn.Module,
        sample_batch: Callable[[], B],
        settings: TrainingSettings,
        callback: EvaluationCallback | None = None,
        compute_loss: Callable[[B], Losses] | None = None,
        *,
        capturable: bool = False,
    ) -> None:
        """Minimize `model(batch)["loss"]`, or that of `compute_loss`, and leave `model` in eval mode.

        `capturable` declares that sampling and the loss meet the conditions of GraphedStep.
        """
        forward, processes = compute_loss or model, self.processes if stage == PARALLEL_STAGE else None
        updater = GradientUpdater(
            model, lambda: forward(sample_batch()), settings, self.hardware, capturable, processes
        )
        trainer = self.add_dependencies(processes.size) if processes and processes.size > 1 else self
        trainer.run_updater(stage, updater, settings.steps, callback)
        model.zero_grad()
        model.eval()

    def load_or_compute_result(self, stage: str, compute: Callable[[], StateDict]) -> StateDict:
        """Cache a slow, deterministic result that involves no training."""
        result = StageCache(self.cache).load_or_compute_result(
            stage, self.key, lambda: Checkpoint(self.key, 0, [], compute())
        )
        return {name: tensor.to(self.device) for name, tensor in result.state.items()}

    def run_updater(
        self, stage: str, updater: Updater, steps: int, callback: EvaluationCallback | None = None
    ) -> list[MetricsRow]:
        """Resume from the stage's checkpoint, or load its result from the cache."""
        if not self.processes.is_main:
            return self._follow_main_process(stage, updater, steps)
        start = CheckpointStore(self.folder).load_state(stage, self.key) or Checkpoint(self.key, 0, [], {})
        trained = False

        def finish_stage() -> Checkpoint:
            nonlocal trained
            if start.step == steps:
                return start
            trained = True
            _get_processes(updater).send_checkpoint(start)
            return self._run_loop(stage, updater, start, steps, callback)

        with self.fork_rng(f"{stage}/loop"):
            result = StageCache(self.cache).load_or_compute_result(stage, self.key, finish_stage)
            if not trained:
                console.print(f"{stage:<12} already trained")
                updater.load_state(result.state, finished=True)
                self._save_checkpoint(stage, result)  # the run must outlive the cache
        self.processes.send_checkpoint(result)
        return result.rows

    def _follow_main_process(self, stage: str, updater: Updater, steps: int) -> list[MetricsRow]:
        """Receive the stage's result or, first, an unfinished checkpoint to train from together."""
        checkpoint, rank = self.processes.receive_checkpoint(), self.processes.rank
        if checkpoint.key != self.key:
            raise UserError(
                f"Processes 0 and {rank} differ in their data, code or hardware at stage {stage}."
            )
        if checkpoint.step < steps:
            with self.fork_rng(add_rank(f"{stage}/loop", rank)):
                self._run_loop(stage, updater, checkpoint, steps, None)
            checkpoint = self.processes.receive_checkpoint()
        updater.load_state(checkpoint.state, finished=True)
        return checkpoint.rows

    def _run_loop(
        self,
        stage: str,
        updater: Updater,
        checkpoint: Checkpoint,
        steps: int,
        callback: EvaluationCallback | None,
    ) -> Checkpoint:
        processes, hardware = _get_processes(updater), self.hardware
        if checkpoint.step:
            names = hardware.get_rng_state()
            hardware.set_rng_state({name: checkpoint.state[add_rank(name, processes.rank)] for name in names})
            tensors = {
                name: value for name, value in checkpoint.state.items() if not name.startswith("random/")
            }
            updater.load_state(tensors, finished=False)
        rows, row_interval = checkpoint.rows, min(max(steps // ROWS_PER_STAGE, 1), 500)
        pending: dict[str, list[Any]] = defaultdict(lambda: [0.0, 0])  # each metric's sum and count
        saved_at = time.monotonic()
        with (
            limit_spin_waiting(),
            retain_freed_memory(),
            show_progress(stage, steps, checkpoint.step) as advance,
        ):
            for step in range(checkpoint.step + 1, steps + 1):
                for name, value in updater.update(step - 1).items():  # summed on the device: no host sync
                    total, count = pending[name]
                    pending[name] = [
                        total + (value.detach() if isinstance(value, Tensor) else value),
                        count + 1,
                    ]
                advance()
                if not (finished := step == steps) and step % row_interval:
                    continue
                means = {name: float(total) / count for name, (total, count) in pending.items()}
                row = {"step": step} | processes.average_values(means)
                pending.clear()
                if not all(map(math.isfinite, row.values())):
                    raise _make_divergence_error(stage, step)
                if callback and (finished or (len(rows) + 1) % ROWS_PER_EVALUATION == 0):
                    with self.fork_rng("watch"):
                        row |= callback()
                rows.append(row)
                if finished or processes.broadcast_value(time.monotonic() - saved_at > CHECKPOINT_SECONDS):
                    rng_state = {} if finished else processes.gather_state(hardware.get_rng_state())
                    state = updater.get_state(finished) | rng_state
                    self._save_checkpoint(stage, checkpoint := Checkpoint(self.key, step, rows, state))
                    saved_at = time.monotonic()
        return checkpoint

    def _save_checkpoint(self, stage: str, checkpoint: Checkpoint) -> None:
        if any(tensor.is_floating_point() and tensor.isnan().any() for tensor in checkpoint.state.values()):
            raise _make_divergence_error(stage, checkpoint.step)
        CheckpointStore(self.folder).save_state(stage, checkpoint)
        if self.logger:
            self.logger.write_rows(stage, checkpoint.rows)


def _get_processes(updater: Updater) -> ProcessGroup:
    """The processes that take its steps together."""
    return updater.processes if isinstance(updater, GradientUpdater) else ProcessGroup()


def _make_divergence_error(stage: str, step: int) -> UserError:
    return UserError(
        f"Training diverged in the {stage} stage: a loss or weight is NaN or infinite by step {step}. "
        "The last good checkpoint is intact. Train into a new directory with a lower learning_rate for this "
        "stage; the earlier stages will be loaded from the cache."
    )
