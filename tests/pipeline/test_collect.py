"""Collecting into a non-empty directory."""

from dataclasses import replace

import pytest

import t2da
from t2da.data.tasks import Task
from t2da.suites.point_robot import ENV_ID

TASKS = [Task("east", "train", ("go east",), {"goal_x": 1.0, "goal_y": 0.0})]
TINY = {"collect": {"steps": 2, "warmup": 1, "episodes": 1, "checkpoints": 1, "evaluations": 1, "width": 4}}


def test_finished_dataset_requires_same_environment_and_tasks(tmp_path):
    def collect_tasks(tasks=TASKS, **simulator):
        return t2da.collect_data(out=tmp_path, tasks=tasks, settings=TINY, **simulator)

    assert (
        collect_tasks(env=ENV_ID).compute_digest() == collect_tasks(env=ENV_ID).compute_digest()
    )  # the table stores 1.0 as 1
    with pytest.raises(t2da.UserError, match="differs in simulator"):
        collect_tasks(env="Pendulum-v1")
    with pytest.raises(t2da.UserError, match="differs in tasks"):
        collect_tasks([replace(TASKS[0], params={"goal_x": 0.5, "goal_y": 0.0})], env=ENV_ID)


def test_collecting_removes_only_its_own_partial_writes(tmp_path):
    stale_files = [".episodes-0123.7.partial", ".tasks.csv.7.partial", "collecting/.metrics.jsonl.7.partial"]
    user_files = [".notes.partial", "runs/demo/.results.json.7.partial"]
    for name in stale_files + user_files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    t2da.collect_data(env=ENV_ID, out=tmp_path, tasks=TASKS, settings=TINY)
    assert set(tmp_path.rglob("*.partial")) == {tmp_path / name for name in user_files}
