import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest
from deploy.conftest import TIMEOUT_SECONDS, wait_until
from deploy.faulty_env import CRASH, HANG, OVERFLOW, RAISE

from t2da.pipeline.playing import Player
from t2da.serve import Limits
from t2da.serve.playground import TaskProjection

INSTRUCTION = "Please navigate to the goal position of (0.30, -0.40)"


def post_rollout(client, **fields):
    return client.post("/playground/rollout", json={"instruction": INSTRUCTION, **fields})


@pytest.fixture
def serve_faulty(serve, quick_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the environment reads and writes its flags there
    return lambda **limits: serve(quick_run(), env="deploy.faulty_env:Faulty-v0", limits=Limits(**limits))


def test_rollout_has_return_only_with_task(client, quick_run):
    unscored = post_rollout(client).json()
    assert [unscored[key] for key in ("episode_return", "optimum", "goal")] == [None] * 3
    assert [series["name"] for series in unscored["series"]] == ["x", "y", "dx", "dy"]

    params = {"goal_x": -1, "goal_y": 0.5}  # not the instruction's goal
    scored, expected = (
        post_rollout(client, params=params).json(),
        Player(quick_run()).play(INSTRUCTION, params),
    )
    assert scored["path"] == unscored["path"]
    np.testing.assert_allclose(scored["path"], expected.rollout.observations, atol=1e-5)
    assert scored["episode_return"] == pytest.approx(expected.episode_return, abs=1e-4)
    assert (scored["goal"], scored["optimum"]) == ([-1, 0.5], expected.optimum)


def test_examples_are_accepted_held_out_tasks(client):
    overview = client.get("/playground").json()
    splits = {task["name"]: task["split"] for task in overview["tasks"]}
    examples = [example for example in overview["examples"] if example["task"]]
    assert examples and splits[examples[0]["task"]] != "train"
    for example in examples:
        assert client.post("/playground/rollout", json=example).json()["episode_return"] < 0


def test_training_instruction_projects_to_its_map_point(client):
    expected = client.get("/playground").json()["map"][3]
    actual = client.post("/playground/interpret", json={"instruction": expected["instruction"]}).json()
    assert actual["point"] == pytest.approx(expected["point"], abs=1e-4)
    assert actual["nearest"][0] == expected


@pytest.mark.parametrize(("tasks", "size"), [(1, 1), (1, 5), (9, 1), (9, 2), (9, 32)])
def test_projection_preserves_distances_of_coplanar_tasks(tasks, size):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(tasks, 2)) @ rng.normal(size=(2, size)) + 5
    points = np.array([TaskProjection(vectors).project_embedding(vector) for vector in vectors])
    distances = [np.linalg.norm(rows[:, None] - rows, axis=-1) for rows in (points, vectors)]
    np.testing.assert_allclose(*distances, atol=1e-9)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"task": "nobody"}, "Unknown task"),
        ({"params": {"xml_file": 1}}, "Unknown parameter"),
        ({"params": {"goal_x": "a file"}}, "valid number"),
        ({"params": {"goal_x": 1}}, "no goal_y"),
        ({"instruction": " "}, "Refused"),
    ],
)
def test_invalid_rollout_error_names_cause(client, fields, cause):
    response = post_rollout(client, **fields)
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_environment_fault_affects_only_its_rollout(serve_faulty, tmp_path):
    client = serve_faulty(rollouts=1)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(post_rollout, client, params={"goal_x": HANG})
        try:
            wait_until((tmp_path / "hanging").exists)
            episode = client.post("/episodes", json={"instruction": INSTRUCTION}).json()["episode"]
            assert client.post(f"/episodes/{episode}/act", json={"observation": [0, 0]}).status_code == 200
            assert client.get("/health").json()["rollouts"] == 1
            assert post_rollout(client).status_code == 429
        finally:
            (tmp_path / "released").touch()
    view = pending.result().json()
    assert (view["path"], len(view["steps"]), view["steps"][-1]) == (None, 400, 1000)

    assert "first task" in post_rollout(client).json()["note"]
    raised = post_rollout(client, params={"goal_x": RAISE})
    assert raised.status_code == 503 and "RuntimeError" in raised.text and "secret" not in raised.text
    assert set(post_rollout(client, params={"goal_x": OVERFLOW}).json()["series"][-1]["values"]) == {None}
    assert post_rollout(client, params={"max_episode_steps": 1}).status_code == 422
    assert post_rollout(client, params={"goal_x": CRASH}).status_code == 503
    assert client.get("/health").json()["rollouts"] == 0


@pytest.mark.slow
def test_worker_restarts_after_crash(serve_faulty):
    client = serve_faulty()
    assert post_rollout(client, params={"goal_x": CRASH}).status_code == 503
    assert post_rollout(client).status_code == 200


def test_disconnect_cancels_queued_and_running_rollouts(serve_faulty, tmp_path):
    client = serve_faulty(rollout_seconds=10 * TIMEOUT_SECONDS)
    body = json.dumps({"instruction": INSTRUCTION, "params": {"goal_x": HANG}})
    connections = [HTTPConnection("127.0.0.1", client.base_url.port) for _ in range(2)]
    for connection in connections:
        connection.request("POST", "/playground/rollout", body, {"Content-Type": "application/json"})
        wait_until((tmp_path / "hanging").exists)
    for count in (2, 1):
        wait_until(lambda count=count: client.get("/health").json()["rollouts"] == count)
        connections.pop().close()
    wait_until(lambda: client.get("/health").json()["rollouts"] == 0)


def test_hung_rollout_times_out(serve_faulty):
    client = serve_faulty(rollout_seconds=0.2)
    response = post_rollout(client, params={"goal_x": HANG})
    assert response.status_code == 503 and "rollout_seconds is 0.2" in response.json()["detail"]
