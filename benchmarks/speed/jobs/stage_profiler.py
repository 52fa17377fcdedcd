"""A t2da command, with a timer on each of its stages."""

from collections.abc import Callable
from statistics import mean
from typing import Any

from benchmarks.speed.jobs import clock
from benchmarks.speed.jobs.flops import count_flops
from t2da.cli import app
from t2da.pipeline import results
from t2da.report import html
from t2da.training.trainer import Trainer
from t2da.training.updaters import GradientUpdater, Losses, Updater

COUNTED_STEPS = 4  # the size of a batch of instructions varies


def profile_command(*arguments: str) -> dict[str, dict[str, Any]]:
    stages: dict[str, dict[str, Any]] = {}

    def add_timer(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*args: Any, **kwargs: Any) -> Any:
            started, result = clock(), function(*args, **kwargs)
            stages.setdefault(name, {})["seconds"] = clock() - started
            return result

        return call_timed

    def run_profiled(trainer: Trainer, stage: str, updater: Updater, steps: int, *rest: Any) -> Any:
        if isinstance(updater, GradientUpdater):
            _profile_updates(updater, stages.setdefault(stage, {}))
        return add_timer(stage, original_run)(trainer, stage, updater, steps, *rest)

    original_run, Trainer.run_updater = Trainer.run_updater, run_profiled
    results.compute_final_metrics = add_timer("evaluation", results.compute_final_metrics)
    html.write_report = add_timer("report", html.write_report)
    app(list(arguments), standalone_mode=False)
    return stages


def _profile_updates(updater: GradientUpdater, stage: dict[str, Any]) -> None:
    """Count the FLOPs of a few steps, and time the others."""
    update, steps, flops, seconds = updater.update, updater.settings.steps, [], []

    def update_profiled(step: int) -> Losses:
        if step < COUNTED_STEPS:
            losses, count = count_flops(lambda: update(step))
            flops.append(count)
            return losses
        started, losses = clock(), update(step)
        seconds.append(clock() - started)
        if step == steps - 1:
            precision = "bfloat16" if updater.settings.bfloat16 and updater.hardware.bfloat16 else "float32"
            stage.update(steps=steps, step_seconds=mean(seconds), flops=mean(flops), precision=precision)
        return losses

    updater.update = update_profiled
