import json

import gymnasium as gym
import numpy as np
import pytest
from data.samples import (
    get_error_text,
    has_warning,
    make_episodes,
    make_key_filter,
    save_minari,
    save_text,
)

from t2da.data import ReadOptions, from_arrays, read_dataset

EPISODES = make_episodes()


def test_minari_never_builds_the_environment(tmp_path, monkeypatch):
    path = save_minari(tmp_path / "set", EPISODES)
    save_text(tmp_path / "their_simulator.py", "raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    file = path / "data" / "metadata.json"
    metadata = make_key_filter("observation_space", "action_space")(json.loads(file.read_text()))
    spec = gym.envs.registration.EnvSpec("Theirs-v0", "their_simulator:Env")
    file.write_text(json.dumps(metadata | {"env_spec": spec.to_json()}))
    assert read_dataset(path).compute_digest() == from_arrays(EPISODES).compute_digest()


def test_minari_accepts_shared_instruction_and_t_observations(tmp_path):
    episodes = [
        make_key_filter("instruction")(e) | {"observations": e["observations"][:-1]} for e in EPISODES
    ]
    path = save_minari(tmp_path / "set", episodes)
    assert "no instruction" in get_error_text(path)
    file = path / "data" / "metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"description": "Hop"}))
    dataset = read_dataset(path, ReadOptions(instruction="description"))
    assert [task.captions for task in dataset.tasks] == [("Hop",)]
    assert len(dataset.episodes.actions) == 30
    assert not dataset.episodes.final_observed.any()


@pytest.mark.parametrize("kind", ["hdf5", "arrow"])
def test_minari_dict_observations_are_sorted(kind, tmp_path):
    camera = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    space = gym.spaces.Dict(
        [("speed", gym.spaces.Box(-9, 9, (1,))), ("camera", camera), ("arm", gym.spaces.Box(-9, 9, (2,)))]
    )
    (episode,) = make_episodes([2], ["Go"])
    arm, frames = episode["observations"].astype(np.float32), np.zeros((3, 32, 32, 3), np.uint8)
    observations = {"speed": np.float32([[1], [2], [3]]), "camera": frames, "arm": arm}
    dataset = read_dataset(
        save_minari(tmp_path / "a", [episode | {"observations": observations}], kind, space)
    )
    assert dataset.signals.observations == ("arm_0", "arm_1", "speed")
    np.testing.assert_array_equal(dataset.episodes.observations, np.column_stack([arm, [1, 2, 3]]))
    assert dataset.signals.images == (("camera", (32, 32)),)


def test_minari_action_space_gives_bounds(tmp_path):
    half_open = gym.spaces.Box(np.array([-2, -np.inf]), np.array([2, 1e38]), dtype=np.float64)
    dataset = read_dataset(save_minari(tmp_path / "a", EPISODES, actions=half_open))
    second = dataset.episodes.actions[:, 1]
    assert (dataset.signals.action_low, dataset.signals.action_high) == (
        (-2, second.min()),
        (2, second.max()),
    )
    narrow = gym.spaces.Box(-0.1, 0.1, (2,), np.float64)
    assert has_warning(
        read_dataset(save_minari(tmp_path / "b", EPISODES, actions=narrow)), "outside their declared"
    )
