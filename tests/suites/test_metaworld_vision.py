"""MT10 and MT50 from a camera."""

import subprocess
import sys

import numpy as np
import pytest

from t2da.collect import CollectSettings
from t2da.collect.demonstrations import collect_demonstrations
from t2da.evaluation.env_batch import EnvBatch, WorkerEnvBatch, start_workers
from t2da.evaluation.metrics import _average_tiers
from t2da.suites import SUITES
from t2da.suites.metaworld_vision import CAMERA, CROP, IMAGE_SIZE, MT10, MT50, make_expert_policy
from t2da.suites.templates.metaworld_vision import INSTRUCTIONS, TIERS

env_dict = pytest.importorskip("metaworld.env_dict")


def project_point(scene, point):
    """The (row, column) of a 3D point in the cropped frame, by the pinhole model."""
    camera = scene.data.cam(CAMERA)
    x, y, z = camera.xmat.reshape(3, 3).T @ (point - camera.xpos)
    extent = -2 * z * np.tan(np.radians(scene.model.cam(CAMERA).fovy[0] / 2))
    left, top, side = CROP
    return (np.array([0.5 + y / extent - top, 0.5 - x / extent - left]) / side * IMAGE_SIZE) - 0.5


def test_suites_have_the_benchmarks_tasks():
    for suite, scenes in ((MT10, env_dict.MT10_V3), (MT50, env_dict.MT50_V3)):
        assert SUITES[suite.name] is suite
        assert {f"{task.params['scene']}-v3" for task in suite.list_tasks()} == set(scenes)
    assert [len(tier) for tier in TIERS.values()] == [28, 11, 6, 5]
    assert len(set(INSTRUCTIONS.values())) == 50


def test_tier_mean_weights_tiers_equally():
    metrics = _average_tiers(["easy", "easy", "hard"], np.array([1.0, 0.8, 0.1]))
    assert metrics == {"tier_returns": {"easy": 0.9, "hard": 0.1}, "tier_mean_return": 0.5}
    assert _average_tiers([None], np.ones(1)) == {}


def test_first_frame_shows_the_goal_and_splits_differ_in_it():
    goals = []
    for placements in ("train", "validation", "test", "test"):
        env = MT10.make_env({"scene": "pick-place", "placements": placements})
        observation, _ = env.reset(seed=0)
        assert observation in env.observation_space and observation["state"].shape == (4,)
        goals.append(tuple(env.full_observation[-3:]))
        red, _, blue = np.moveaxis(observation[CAMERA].astype(int), -1, 0)
        marker = np.argwhere((blue - red > 60) & (observation[CAMERA][..., 1] < 80)).mean(0)
        assert marker == pytest.approx(project_point(env.scene, goals[-1]), abs=1)
    assert len(set(goals)) == 3


def test_skipped_frames_change_nothing_else_and_success_ends_the_episode():
    results = []
    for interval in (4, 10):
        env = MT10.make_env({"scene": "reach"})
        env.reset(seed=0)
        select_action, steps = make_expert_policy(env), []
        while not steps or not steps[-1][2]:
            env.needs_frames = len(steps) % interval == 0
            steps.append(env.step(select_action()))
        assert [step[1] for step in steps] == [0] * (len(steps) - 1) + [1]
        assert np.array_equal(steps[0][0][CAMERA], steps[3][0][CAMERA])
        results.append([step[0] for step in steps[::20]])
    np.testing.assert_equal(*results)


@pytest.mark.slow
def test_every_expert_succeeds_and_renders():
    settings = CollectSettings(**MT50.defaults["all"]["collect"] | {"episodes": 1})
    data = collect_demonstrations(MT50, MT50.collector_hooks.expert, MT50.list_tasks(), settings, 0)
    assert data.episodes.tasks.tolist() == list(range(50))
    for episode in data.episodes:
        first, last = episode.frames[CAMERA].gather_frames([0, -1])
        assert (first != last).mean() > 0.02


@pytest.mark.slow
def test_pytorch_imports_after_rendering_and_the_process_exits_cleanly():
    script = (
        "from t2da.suites import SUITES; env = SUITES['metaworld-mt10'].make_env({'scene': 'reach'});"
        "env.reset(); import torch._dynamo"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.slow
def test_workers_render_the_same_frames_as_the_main_process():
    tasks, cameras = [{"scene": "reach"}, {"scene": "door-open"}, {"scene": "reach"}], {CAMERA: (96, 96)}

    def run_steps(batch):
        first = batch.reset_envs({0: 5, 1: 6, 2: 7}, cameras)
        return first, batch.step_envs(dict.fromkeys(first, np.ones(4, np.float32)), cameras)

    with start_workers(2) as workers:
        actual = run_steps(WorkerEnvBatch(MT10, tasks, workers))
    np.testing.assert_equal(actual, run_steps(EnvBatch(MT10, dict(enumerate(tasks)))))
    settings = CollectSettings(quality="expert", episodes=1)
    digests = {
        collect_demonstrations(
            MT10, MT10.collector_hooks.expert, MT10.list_tasks()[:2], settings, 0, worker_count
        ).compute_digest()
        for worker_count in (1, 2)
    }
    assert len(digests) == 1
