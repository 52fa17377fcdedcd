from dataclasses import replace

import pytest
from support import make_point_robot_dataset

from t2da.errors import UserError
from t2da.pipeline.dataset_cache import ARRAYS_FILE, read_cached_dataset, write_cached_dataset


def test_cached_dataset_round_trips_and_corruption_is_detected(tmp_path):
    dataset = make_point_robot_dataset(tasks=2, episodes=2)
    tasks = tuple(replace(task, params={"a": 1, "b": 2.0, "c": True, "d": "3"}) for task in dataset.tasks)
    signals = replace(dataset.signals, categories=(("x", (0.0, 1.0)),), action_low=(-1.0, -1.0))
    dataset = replace(dataset, tasks=tasks, signals=signals, origin={"suite": "point-robot"})
    assert read_cached_dataset(tmp_path) is None
    write_cached_dataset(dataset, tmp_path)
    loaded = read_cached_dataset(tmp_path)
    assert (repr(loaded.tasks), loaded.signals, loaded.origin) == (repr(tasks), signals, dataset.origin)
    assert loaded.compute_digest() == dataset.compute_digest()
    (tmp_path / ARRAYS_FILE).write_bytes((tmp_path / ARRAYS_FILE).read_bytes()[:-9])
    with pytest.raises(UserError, match=ARRAYS_FILE):
        read_cached_dataset(tmp_path)
