"""t-SNE plots of trajectory and text embeddings, before and after training (the paper's Figures 1 and 7)."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import hsv_to_rgb
from sklearn.manifold import TSNE

from t2da.data.tasks import Task
from t2da.report.figures import Panel, add_figure

PANELS = {  # key: title, guide
    "decisions_before": (
        "Trajectories, before training",
        "any layout; it is the reference for the next plot",
    ),
    "decisions_after": ("Trajectories, dynamics-aware", "each color forms a cluster, beside similar colors"),
    "text_before": ("Text, as pretrained", "any layout; it is the reference for the next plot"),
    "text_after": ("Text, aligned", "similar colors are neighbors"),
}
MAX_POINTS, MIN_POINTS_PER_TASK = 180, 3  # exact t-SNE is quadratic in the point count
MIN_TSNE_POINTS = 8


def plot_embeddings(embeddings: Mapping[str, np.ndarray], tasks: Sequence[Task]) -> tuple[list[Panel], str]:
    """Plot (tasks, n, Z) trajectory and (tasks, D) text embeddings. Also returns a legend for the colors."""
    indices = np.unique(np.linspace(0, len(tasks) - 1, MAX_POINTS // MIN_POINTS_PER_TASK).astype(int))
    colors, legend = compute_task_colors([tasks[index] for index in indices])
    panels: list[Panel] = []
    for name, (title, guide) in PANELS.items():
        if name not in embeddings:  # its stage was skipped
            continue
        vectors = embeddings[name][indices].reshape(len(indices), -1, embeddings[name].shape[-1])
        vectors = vectors[:, : MAX_POINTS // len(indices)]
        points = project_to_2d(vectors.reshape(-1, vectors.shape[-1]))
        with add_figure(panels, title, 2.5, 2.5, guide) as axes:
            size = 12 if vectors.shape[1] > 1 else 26
            axes.scatter(points[:, 0], points[:, 1], size, colors.repeat(vectors.shape[1], 0), linewidths=0)
            axes.set_position((0.03, 0.03, 0.94, 0.94))
            axes.set_axis_off()
    subset = f" {len(indices)} of the {len(tasks):,} tasks are plotted." if len(indices) < len(tasks) else ""
    return panels, legend + subset


def project_to_2d(vectors: np.ndarray) -> np.ndarray:
    """(n, D) -> (n, 2). Equal vectors share a point. Too few for t-SNE get their principal components."""
    unique, inverse = np.unique(vectors.astype(np.float64), axis=0, return_inverse=True)
    centered = unique - unique.mean(0)
    centered /= abs(centered).max() or 1
    left, singular_values, _ = np.linalg.svd(centered, full_matrices=False)
    points = np.pad(left * singular_values, ((0, 0), (0, 1)))[:, :2]
    if len(unique) >= MIN_TSNE_POINTS and vectors.shape[1] > 1:
        initial, perplexity = 1e-4 * points / points[:, 0].std(), min(20, len(unique) / 3)
        tsne = TSNE(perplexity=perplexity, init=initial, method="exact", max_iter=450, learning_rate=15)
        points = tsne.set_params(early_exaggeration=4).fit_transform(centered)
    return points[inverse.ravel()]


def compute_task_colors(tasks: Sequence[Task]) -> tuple[np.ndarray, str]:
    """RGB colors (tasks, 3) from the first two parameters that vary, and their legend."""
    shared = [name for name in tasks[0].params if all(name in task.params for task in tasks)]
    columns = {name: _scale_to_unit_interval([task.params[name] for task in tasks]) for name in shared}
    varying = [name for name in shared if columns[name].any()]
    if len(varying) >= 2:
        x, y = (2 * columns[name] - 1 for name in varying[:2])
        hue, saturation = np.arctan2(y, x) / (2 * np.pi) % 1, np.hypot(x, y).clip(0.15, 1)
        legend = (
            f"Hue is a task's direction in the plane of {varying[0]} and {varying[1]}; the middle is pale."
        )
        return hsv_to_rgb(np.stack([hue, saturation, np.full_like(hue, 0.88)], 1)), legend
    values = columns[varying[0]] if varying else np.linspace(0, 1, len(tasks))
    legend = f"Color is {varying[0]}, from red to violet." if varying else "Each task has its own color."
    return colormaps["rainbow_r"](values)[:, :3], legend


def _scale_to_unit_interval(values: Sequence[object]) -> np.ndarray:
    """Min-max scale numbers, or the alphabetical ranks of other values."""
    numbers = np.array(values)
    if numbers.dtype.kind not in "if" or not np.isfinite(numbers).all():
        numbers = np.unique(numbers.astype(str), return_inverse=True)[1]
    return (numbers - numbers.min()) / (np.ptp(numbers) or 1)
