import json
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import SMOKE_SETTINGS, make_point_robot_dataset, merge_settings

from t2da.data.writer import write_dataset

GRID = """
title = "Small"
preset = "small"
suites = ["point-robot"]
seeds = 2
show = ["return", "fresh_return"]

[methods]
T = { policy = "transformer" }
R = { policy = "reflex" }

[[claims]]
text = "Memory helps"
rows = "T"
beat = "R"
"""


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    write_dataset(make_point_robot_dataset(tasks=4, episodes=4), directory / "point-robot")
    return directory


@pytest.fixture(scope="session")
def study_file(tmp_path_factory, tiny_bert):
    """study_file(text, stage={...}) writes a study whose runs take about a second each."""

    def write_study(text=GRID, **stages):
        settings = merge_settings(
            merge_settings(
                SMOKE_SETTINGS,
                language={"encoder": str(tiny_bert), "suite_captions": 0},
                evaluation={"episodes": 2, "fresh": 3, "watched": 5},
            ),
            **stages,
        )
        lines = [
            f"{stage}.{key} = {json.dumps(v)}" for stage in settings for key, v in settings[stage].items()
        ]
        path = tmp_path_factory.mktemp("study") / "small.toml"
        path.write_text("\n".join([text, "[settings]", *lines]))
        return path

    write_study.grid = GRID
    return write_study


@pytest.fixture
def wait_for_training():
    """wait_for_training(parent, out) returns the first descendant of `parent` that is training."""

    def find_process(parent, out):
        deadline = time.monotonic() + 300
        while time.monotonic() < deadline:
            for process in parent.children(recursive=True):
                with suppress(psutil.Error):
                    open_paths = [Path(file.path) for file in process.open_files()]
                    for name in (path.parent.name for path in open_paths if path.name == "log.txt"):
                        run = out / "work" / "runs" / name
                        is_training = (run / "metrics.jsonl").exists() and not (run / "agent").exists()
                        if is_training and run / ".lock" in open_paths:
                            return process
            time.sleep(0.02)
        raise TimeoutError("No run started within 300 seconds.")

    return find_process


@pytest.fixture(scope="session")
def csv_log(tmp_path_factory):
    """A Point-Robot step log in one CSV file, with no task table."""
    dataset = make_point_robot_dataset(tasks=4, episodes=4).split("train")
    lines = ["episode,instruction,obs_0,obs_1,action_0,action_1,reward"]
    for index, episode in enumerate(dataset.episodes):
        label = f'{index},"{dataset.tasks[episode.task].instruction}"'
        steps = zip(episode.observations, episode.actions, episode.rewards, strict=False)
        lines += [",".join(map(str, [label, *obs, *action, reward])) for obs, action, reward in steps]
    path = tmp_path_factory.mktemp("logs") / "log.csv"
    path.write_text("\n".join(lines))
    return path
