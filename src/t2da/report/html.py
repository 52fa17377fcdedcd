"""report.html: one file, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from t2da.agent import Agent
from t2da.data.dataset import Dataset
from t2da.data.sample_frames import draw_sample_frames
from t2da.data.tasks import Task
from t2da.evaluation.metrics import Metrics, run_tasks
from t2da.evaluation.offline_checks import GROUPS
from t2da.evaluation.offline_metrics import HeldOutEvaluator
from t2da.files import write_bytes
from t2da.report import plots
from t2da.report.embedding_plots import plot_embeddings
from t2da.report.templating import render_template
from t2da.report.video import can_render, record_preview
from t2da.suites import Simulator
from t2da.training.loggers import MetricsRow


@dataclass(frozen=True)
class Report:
    name: str
    agent: Agent
    results: Metrics  # as in results.json
    run: Mapping[str, Any]  # as in run.json
    data: Dataset  # the training split
    metrics: Mapping[str, Sequence[MetricsRow]]
    embeddings: Mapping[str, np.ndarray]
    warnings: Sequence[str] = ()
    # Either an environment and the tasks evaluated in it, or the evaluators of held-out logs.
    simulator: Simulator | None = None
    scored: Sequence[Task] = ()
    trials: Mapping[str, HeldOutEvaluator] = field(default_factory=dict)


def write_report(path: Path, report: Report) -> None:
    embedding_plots, embedding_legend = plot_embeddings(report.embeddings, report.data.tasks)
    returns, simulator = report.data.episodes.compute_returns(), report.simulator
    page = render_template(
        "t2da.report",
        "page.html",
        **vars(report),
        training_curves=plots.plot_training_curves(report.metrics),
        embedding_plots=embedding_plots,
        embedding_legend=embedding_legend,
        data_return=None if returns is None else returns.mean(),
        sample_frames=_encode_sample_frames(report.data) if report.data.signals.images else None,
        RETURN_STYLES=plots.RETURN_STYLES,
        GROUPS=GROUPS,
        **(_build_online_context(report, simulator) if simulator else _build_offline_context(report)),
    )
    write_bytes(path, page.encode(errors="replace"))


def _encode_sample_frames(data: Dataset) -> str:
    """As a data URL."""
    draw_sample_frames(data).save(content := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _build_online_context(report: Report, simulator: Simulator) -> dict[str, Any]:
    tasks, preview, preview_error = report.scored[: len(plots.ROLLOUT_COLORS)], None, None
    rollouts = run_tasks(report.agent, simulator, tasks, trial=report.results["scores"]["trial"])
    goals = [simulator.evaluation_spec.get_goal_position(task.params) for task in tasks]
    if can_render(simulator, tasks[0].params):
        try:
            preview = record_preview(report.agent, simulator, tasks[0])
        except Exception as error:  # a rendering failure must not fail a finished run
            preview_error = str(error) or type(error).__name__
    return {
        "return_plots": plots.plot_task_returns(report.results["scores"]),
        "rollout_plots": plots.plot_rollouts(
            rollouts, report.agent.signals, simulator.evaluation_spec.path_axes, goals
        ),
        "rollout_legend": list(zip(plots.ROLLOUT_COLORS, tasks, strict=False)),
        "preview": preview,
        "preview_error": preview_error,
    }


def _build_offline_context(report: Report) -> dict[str, Any]:
    groups = report.results["trust"]["groups"]
    estimates = {GROUPS[name]: group["estimate"] for name, group in groups.items() if group["estimate"]}
    return {
        "estimates": estimates,
        "estimate_plots": plots.plot_estimated_returns(estimates),
        "action_plots": {name: plots.plot_logged_actions(value) for name, value in report.trials.items()},
    }
