import numpy as np
import pytest
from data.samples import (
    INSTRUCTIONS,
    get_error_text,
    has_warning,
    make_key_filter,
    save_lerobot,
    save_parquet,
    save_text,
)

from t2da.data import ReadOptions, read_dataset
from t2da.data.summary import summarize_dataset


def build_frames(tasks_by_episode):
    return [
        {
            "observation.state": [episode + 0.5, float(frame)],
            "action": frame / 10,
            "timestamp": float(np.float32(frame / 30)),
            "frame_index": frame,
            "episode_index": episode,
            "index": 0,
            "task_index": task,
        }
        for episode, tasks in enumerate(tasks_by_episode)
        for frame, task in enumerate(tasks)
    ]


@pytest.mark.parametrize("text_column", ["task", "__index_level_0__"])
def test_lerobot_splits_where_the_task_changes(text_column, tmp_path):
    features = {
        "observation.state": {"dtype": "float32", "shape": [2], "names": {"motors": ["Pan", "Lift"]}},
        "observation.images.top": {"dtype": "video", "shape": [480, 640, 3]},
    }
    tasks = [[0, 0, 1, 1, 1, 0, 0, 0], [1, 1]]
    dataset = read_dataset(
        save_lerobot(tmp_path, build_frames(tasks), ["Pick", "Place"], features, text_column),
        ReadOptions(image_size=0),
    )
    assert [task.instruction for task in dataset.tasks] == ["Pick", "Place"]
    assert dataset.episodes.lengths.tolist() == [2, 3, 3, 2]
    assert dataset.episodes.tasks.tolist() == [0, 0, 1, 1]
    np.testing.assert_allclose(dataset.episodes[1].actions[:, 0], [0.5, 0.6, 0.7])
    assert (dataset.signals.observations, dataset.signals.actions) == (("Pan", "Lift"), ("action_0",))
    assert (dataset.signals.period, dataset.gaps, dataset.episodes.rewards) == (0.03333, 0, None)
    assert not has_warning(dataset, "Columns left out")


def test_lerobot_is_the_same_as_a_timed_log(tmp_path):
    rows = [frame | {"next.reward": -frame["action"]} for frame in build_frames([[0, 0, 0], [1, 1, 1, 1]])]
    log = [
        {
            "episode": r["episode_index"],
            "instruction": INSTRUCTIONS[r["task_index"]],
            "time": r["frame_index"] / 30,
        }
        | {"obs": r["observation.state"], "action": r["action"], "reward": r["next.reward"]}
        for r in rows
    ]
    expected = read_dataset(save_parquet(tmp_path / "log.parquet", log))
    actual = read_dataset(save_lerobot(tmp_path / "robot", rows, INSTRUCTIONS))
    assert (actual.compute_digest(), summarize_dataset(actual)) == (
        expected.compute_digest(),
        summarize_dataset(expected),
    )


def test_invalid_lerobot_dataset_is_refused(tmp_path):
    path = save_lerobot(tmp_path / "a", build_frames([[0, 0], [0, 5]]), ["Pick"])
    assert "task_index 5" in get_error_text(path)
    next(path.glob("data/*/*")).unlink()
    assert "hold 2 frames" in get_error_text(path)
    save_text(path / "meta" / "info.json", '{"codebase_version": "v1.6"}')
    assert "v1.6" in get_error_text(path)
    blind = [make_key_filter("observation.state")(frame) for frame in build_frames([[0, 0]])]
    features = {"observation.images.top": {"dtype": "video"}}
    assert "only observations are images" in get_error_text(
        save_lerobot(tmp_path / "b", blind, ["Pick"], features), image_size=0
    )
