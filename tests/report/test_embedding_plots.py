import numpy as np
import pytest
from scipy.spatial.distance import cdist

from t2da.data.tasks import Task
from t2da.report.embedding_plots import compute_task_colors, plot_embeddings, project_to_2d


def make_tasks(**columns):
    rows = zip(*columns.values(), strict=True)
    return [Task("t", "train", ("go",), dict(zip(columns, row, strict=True))) for row in rows]


@pytest.mark.parametrize("size", [1, 2, 32])
def test_projection_preserves_clusters(size):
    rng, clusters = np.random.default_rng(0), np.arange(6).repeat(8)
    points = project_to_2d(rng.normal(size=(6, size))[clusters] + 0.002 * rng.normal(size=(48, size)))
    nearest = (cdist(points, points) + np.diag([np.inf] * 48)).argmin(1)
    assert (clusters[nearest] == clusters).all()


def test_projection_merges_equal_vectors_and_is_linear_for_few():
    assert (project_to_2d(np.ones((30, 4))) == 0).all()
    points = project_to_2d(np.array([[0, 0, 0], [3, 0, 0], [0, 0, 4], [0, 0, 0]]))
    distances = cdist(points, points)
    assert distances[0] / distances[1, 2] == pytest.approx([0, 0.6, 0.8, 0])


@pytest.mark.parametrize(("count", "size"), [(1, 8), (2, 1), (2000, 8)])
def test_embedding_plots_accept_any_task_count(count, size):
    rng = np.random.default_rng(0)
    embeddings = {"decisions_before": np.zeros((count, 4, size)), "text_before": np.ones((count, size))}
    embeddings |= {
        "decisions_after": rng.normal(size=(count, 4, size)),
        "text_after": rng.normal(size=(count, 1)),
    }
    panels, legend = plot_embeddings(embeddings, make_tasks(speed=range(count)))
    assert len(panels) == 4
    assert ("60 of the 2,000 tasks" in legend) == (count == 2000)


def test_task_colors_follow_varying_parameters():
    colors, legend = compute_task_colors(make_tasks(mass=[1, 1, 1], speed=[3.0, 0.0, 3.0]))
    assert "speed" in legend
    assert colors[1] == pytest.approx([1, 0, 0], abs=0.01)
    assert (colors[0] == colors[2]).all()
    colors, _ = compute_task_colors(make_tasks(x=[-1, 1, -1, 1], side=["left", "left", "right", "right"]))
    assert len(np.unique(colors, axis=0)) == 4
