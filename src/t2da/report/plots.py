"""Plots of returns, losses, rollouts and actions."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from t2da.evaluation.metrics import Metrics
from t2da.evaluation.offline_metrics import HeldOutEvaluator
from t2da.evaluation.rollouts import Rollout
from t2da.features import FeatureMetadata
from t2da.files import write_atomically
from t2da.report.figures import BLUE, GRAY, GREEN, ORANGE, SLATE, Panel, add_figure, apply_style, format_label
from t2da.training.loggers import MetricsRow

RETURN_STYLES = {  # key: name, color
    "optimum": ("Optimum", GREEN),
    "mean_return": ("Agent", BLUE),
    "logged_return": ("Logs", SLATE),
    "swapped_return": ("Swapped instructions", ORANGE),
    "blank_return": ("Blank images", "#b45309"),
    "still_return": ("Zero actions", GRAY),
    "random_return": ("Random actions", "#a855f7"),
}
STAGE_TITLES = {
    "world": "World model",
    "language": "Language",
    "refusal": "Refusal tagger",
    "baseline": "Baseline for ranks",
    "imitator": "Improvement: BC policy",
    "race": "Ensemble: model selection",
    "ensemble": "Ensemble",
    "actor": "Improvement: actor",
    "joint": "Joint training",
    "task_code": "Task latent",
    "policy": "Policy",
    "final_policy": "Policy, on the whole training split",
    "by_caption": "Checks: BC by instruction",
    "by_task": "Checks: BC by task",
    "blind": "Checks: unconditioned BC",
}
GUIDES = {
    "returns": "the dots are above every dashed line, and near the optimum where it is known",
    "estimate": "the agent's whole bar is right of the controls, and near or right of the logs",
    "evaluation": "it rises, and does not fall again",
    "loss": "it levels off, with no late rise or spike",
    "paths": "each path runs straight to the star of its color, and stops there",
    "reward": "it rises early in the episode, and stays high",
    "observation": "where instructions set this value, each line settles at its own level",
    "episode_actions": "blue follows the trend of the dots more closely than orange does",
    "all_actions": "blue rises along the diagonal, and orange scatters more",
}
ROLLOUT_COLORS = (BLUE, ORANGE, GREEN, "#dc2626", "#a855f7", "#0d9488", "#db2777", SLATE)
EVALUATION_SPLITS = {"validation_return": "Validation", "test_return": "Test"}
MAX_FEATURES, MAX_ACTIONS, MAX_POINTS = 5, 4, 400
MAX_GRID_COLUMNS, MAX_GRID_TASKS = 6, 60


def plot_task_returns(metrics: Metrics) -> list[Panel]:
    """Each task's return and optimum, sorted by return, and the controls' mean returns."""
    panels: list[Panel] = []
    rows = sorted(metrics["tasks"], key=lambda row: row["return"])
    rows = rows[:: len(rows) // MAX_POINTS + 1]
    positions, size = np.arange(1, len(rows) + 1), 6 if len(rows) < 30 else 3
    with add_figure(
        panels, "Return of each task, and the controls' means", 3.8, 2.7, GUIDES["returns"]
    ) as axes:
        if metrics["optimum"] is not None:
            axes.plot(
                positions, [row["optimum"] for row in rows], "_", color=GREEN, ms=3 * size, label="Optimum"
            )
        axes.plot(positions, [row["return"] for row in rows], "o", color=BLUE, ms=size, label="Agent")
        for key in ("swapped_return", "blank_return", "still_return", "random_return"):
            if metrics.get(key) is not None:
                axes.axhline(
                    metrics[key], color=RETURN_STYLES[key][1], ls="--", lw=1, label=RETURN_STYLES[key][0]
                )
        axes.locator_params(axis="x", integer=True)
        axes.set(xlabel="tasks, from the lowest return to the highest", ylabel="return")
        axes.set_position((0.17, 0.16, 0.8, 0.66))
        axes.figure.legend(loc="upper center", ncols=3, columnspacing=0.8, handlelength=1.2)
    return panels


def plot_estimated_returns(estimates: Mapping[str, Metrics]) -> list[Panel]:
    panels: list[Panel] = []
    for title, estimate in estimates.items():
        with add_figure(panels, f"Estimated return on {title}", 3.8, 1.8, GUIDES["estimate"]) as axes:
            keys = [key for key in reversed(RETURN_STYLES) if key in estimate]
            for position, key in enumerate(keys):
                error = estimate["spread"] if key == "mean_return" else None
                axes.errorbar(
                    estimate[key], position, xerr=error, fmt="o", color=RETURN_STYLES[key][1], capsize=4
                )
            axes.set_yticks(range(len(keys)), [RETURN_STYLES[key][0] for key in keys])
            axes.set(xlabel="return", ylim=(-0.6, len(keys) - 0.4))
            axes.set_position((0.38, 0.25, 0.58, 0.72))
    return panels


def plot_training_curves(stages: Mapping[str, Sequence[MetricsRow]]) -> list[Panel]:
    panels: list[Panel] = []
    for key, split in EVALUATION_SPLITS.items():
        if evaluations := [row for row in stages.get("policy", ()) if key in row]:
            with add_figure(
                panels, f"{split} return while the policy trains", guide=GUIDES["evaluation"]
            ) as axes:
                axes.plot(
                    [row["step"] for row in evaluations],
                    [row[key] for row in evaluations],
                    "o-",
                    c=GREEN,
                    ms=3,
                )
                axes.set_xlabel("step")
    for stage, rows in stages.items():
        terms = [name for name in rows[-1] if name not in ("step", "loss", *EVALUATION_SPLITS)] or ["loss"]
        steps = [row["step"] for row in rows]
        losses = np.array([[row.get(term, np.nan) for term in terms] for row in rows])
        name = stage if stage in STAGE_TITLES else stage.removeprefix("final_")
        title = STAGE_TITLES.get(name, name) + ("" if name == stage else ", repeated")
        with add_figure(panels, f"{title}: loss", guide=GUIDES["loss"]) as axes:
            axes.set_prop_cycle(color=[BLUE, ORANGE, GREEN, SLATE])
            axes.plot(steps, losses, marker="o" if len(rows) == 1 else "")
            if losses.min() > 0 and losses.max() > 30 * losses.min():
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")  # the default one writes mathtext
                axes.yaxis.set_minor_locator(NullLocator())
            if len(terms) > 1:
                axes.legend(terms, loc="upper right")
            axes.set_xlabel("step")
    return panels


def plot_rollouts(
    rollouts: Sequence[Rollout],
    features: FeatureMetadata,
    plane: tuple[int, int] | None,
    goals: Sequence[tuple[float, float] | None],
) -> list[Panel]:
    """Paths along the two observation indices in `plane`, or else features over time; and rewards."""
    panels: list[Panel] = []
    names = features.observations
    if plane:
        with add_figure(panels, "Paths, with a star at each goal", 3.4, 3.2, GUIDES["paths"]) as axes:
            for rollout, goal, color in zip(rollouts, goals, ROLLOUT_COLORS, strict=False):
                axes.plot(*_subsample(rollout.observations[:, plane])[1].T, ".-", c=color, ms=4)
                if goal:
                    axes.plot(*goal, "*", ms=13, mfc="none", mec=color)
            axes.set(xlabel=format_label(names[plane[0]]), ylabel=format_label(names[plane[1]]))
            axes.set_aspect("equal", "datalim")
    series = {"Reward": [rollout.rewards for rollout in rollouts]}
    episodes = [rollout.observations for rollout in rollouts]
    for column in () if plane else select_smoothest_features(episodes, MAX_FEATURES):
        series[f"Observation {names[column]}"] = [episode[:, column] for episode in episodes]
    for title, lines in series.items():
        guide = GUIDES["reward" if title == "Reward" else "observation"]
        with add_figure(panels, title, 3.4, 3.2 if plane else 2.3, guide) as axes:
            for line, color in zip(lines, ROLLOUT_COLORS, strict=False):
                axes.plot(*_subsample(line), c=color, lw=1.1)
            axes.set(xlabel="step", ylabel=format_label(title.removeprefix("Observation ")))
    return panels


def select_smoothest_features(episodes: Sequence[np.ndarray], count: int) -> list[int]:
    """The `count` columns of (T, O) observations that change most slowly relative to their range."""
    total_std = np.concatenate(episodes).std(0)
    delta_std = np.concatenate([np.diff(episode, axis=0) for episode in episodes]).std(0)
    return sorted(np.argsort(-total_std / (delta_std + 1e-9), kind="stable")[:count].tolist())


def _subsample(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    steps = np.unique(np.linspace(0, len(values) - 1, MAX_POINTS).astype(int))
    return steps, values[steps]


def plot_logged_actions(evaluator: HeldOutEvaluator) -> list[Panel]:
    """For each of the first few actions: two episodes over time, then predicted against logged values."""
    panels: list[Panel] = []
    normalizer, mask = evaluator.normalizer, evaluator.batch.mask.cpu().numpy()
    predicted = normalizer.denormalize_actions(evaluator.actions[:2]).cpu().numpy()  # (1 or 2, B, T, A)
    logged = normalizer.denormalize_actions(evaluator.batch.actions).cpu().numpy()
    colors = [BLUE, ORANGE][: len(predicted)]
    episode_indices = sorted({len(mask) // 4, 3 * len(mask) // 4})
    for action, name in enumerate(evaluator.agent.signals.actions[:MAX_ACTIONS]):
        for episode in episode_indices:
            task = evaluator.data.tasks[evaluator.data.episodes.tasks[episode]]
            with add_figure(panels, f"“{task.instruction}”", guide=GUIDES["episode_actions"]) as axes:
                axes.plot(logged[episode, mask[episode], action], ".", c=SLATE, ms=4)
                for actions, color in zip(predicted, colors, strict=True):
                    axes.plot(actions[episode, mask[episode], action], c=color)
                axes.set(xlabel="step", ylabel=format_label(name))
        steps, targets = _subsample(logged[mask][:, action])
        with add_figure(panels, f"All episodes: {name}", guide=GUIDES["all_actions"]) as axes:
            for actions, color in zip(predicted[::-1], colors[::-1], strict=True):
                axes.plot(targets, actions[mask][steps, action], ".", c=color, ms=3, alpha=0.6)
            axes.axline((targets[0], targets[0]), slope=1, c=GRAY, lw=1)
            axes.set(xlabel="logged", ylabel="agent")
    return panels


def save_learning_curves(path: Path, origin: Mapping[str, Any]) -> None:
    """Write an SVG of each task's checkpoint returns during collection, with the expert's return dashed."""
    steps, returns = origin["learning_curves"]["steps"], origin["learning_curves"]["returns"]
    names = list(returns)[:MAX_GRID_TASKS]
    columns = min(len(names), MAX_GRID_COLUMNS)
    rows = math.ceil(len(names) / columns)
    width, height = 2.1 * columns + 0.6, 1.6 * rows + 0.6
    margins = {"left": 0.8 / width, "right": 1 - 0.2 / width, "bottom": 0.6 / height, "top": 1 - 0.3 / height}
    with apply_style():
        figure = Figure((width, height))
        grid = figure.add_gridspec(rows, columns, wspace=0.4, hspace=0.6, **margins)
        for index, name in enumerate(names):
            axes = figure.add_subplot(grid[index], title=format_label(name))
            axes.plot(steps, returns[name], c=BLUE)
            axes.axhline(origin["expert_returns"][name], c=GREEN, ls="--", lw=1)
            axes.locator_params(nbins=2)
        figure.supxlabel("Environment steps per task")
        figure.supylabel("Return", x=0.1 / width)
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format="svg", metadata={"Date": None})
