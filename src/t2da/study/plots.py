"""A study's learning curves and embedding plots."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from safetensors.numpy import load_file

from t2da.report.figures import Panel, add_figure, format_label
from t2da.study.job import JobResult
from t2da.study.results import StudyResults
from t2da.study.spec import Column
from t2da.study.statistics import compute_interval

COLOR_COUNT = 10
LINE_STYLES = ("-", "--", ":", "-.")  # the next one after every COLOR_COUNT rows


def plot_learning_curves(results: StudyResults) -> dict[Column, Panel]:
    """A panel for each column, with a line and a confidence band for each row."""
    panels: dict[Column, Panel] = {}
    for column in results.study.columns:
        rows = {row: _group_by_step(results.get_runs(row, column)) for row in results.study.rows}
        if any(rows.values()):
            splits = {point.split for run in results.get_runs(column=column) for point in run.curve}
            panels[column] = _plot_curves(", ".join(column), f"{' or '.join(sorted(splits))} return", rows)
    return panels


def plot_run_embeddings(results: StudyResults, runs_directory: Path) -> list[tuple[str, list[Panel], str]]:
    """A title, t-SNE panels and a color legend for each cell's first run that is in `runs_directory`."""
    from t2da.pipeline.run_directory import EMBEDDINGS_FILE, RunDirectory  # these take seconds to import
    from t2da.report.embedding_plots import plot_embeddings

    plots = []
    for (row, column), runs in results.finished.items():
        for key in [key for key in runs if (runs_directory / key.run / EMBEDDINGS_FILE).is_file()][:1]:
            embeddings = load_file(runs_directory / key.run / EMBEDDINGS_FILE)
            manifest = RunDirectory(runs_directory / key.run).read_manifest()
            tasks = [task for task in manifest.tasks if task.split == "train"] if manifest else []
            # A training task with no episodes would misalign the colors.
            if embeddings and all(len(matrix) == len(tasks) for matrix in embeddings.values()):
                title = f"{row} on {results.format_heading(column)}, seed {key.seed}"
                plots.append((title, *plot_embeddings(embeddings, tasks)))
    return plots


def _group_by_step(runs: Sequence[JobResult]) -> dict[int, list[float]]:
    values = defaultdict(list)
    for point in (point for run in runs for point in run.curve):
        values[point.step].append(point.value)
    return dict(sorted(values.items()))


def _plot_curves(title: str, y_label: str, rows: dict[str, dict[int, list[float]]]) -> Panel:
    panels: list[Panel] = []
    curves = {row: curve for row, curve in rows.items() if curve}
    same_steps = len({max(curve) for curve in curves.values()}) == 1
    width, height = 6.6, max(3.2, 0.19 * len(curves) + 0.3)
    with add_figure(panels, title, width, height) as axes:
        lines = []
        for index, curve in enumerate(rows.values()):  # a row has the same color in every panel
            if not curve:
                continue
            steps = np.array(list(curve)) * (1 if same_steps else 100 / max(curve))
            means, margins = np.array([compute_interval(values) for values in curve.values()], dtype=float).T
            color = colormaps["tab10"](index % COLOR_COUNT)
            style = LINE_STYLES[index // COLOR_COUNT % len(LINE_STYLES)]
            lines += axes.plot(steps, means, style, color=color, marker="o", ms=2.5)
            axes.fill_between(steps, means - margins, means + margins, color=color, alpha=0.14, lw=0)
        axes.set(xlabel="step" if same_steps else "% of the policy's training steps", ylabel=y_label)
        axes.locator_params(nbins=7)
        axes.set_position((0.65 / width, 0.45 / height, 1 - 2.85 / width, 1 - 0.62 / height))
        labels = [f"{format_label(row)} ({max(map(len, curve.values()))})" for row, curve in curves.items()]
        axes.legend(lines, labels, loc="center left", bbox_to_anchor=(1.01, 0.5))
    return panels[0]
