import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from data.samples import get_error_text, make_episodes, save_minari, save_text
from pydantic import TypeAdapter

from t2da.data import ReadOptions, from_arrays, read_dataset
from t2da.data.writer import write_dataset
from t2da.errors import UserError
from t2da.features import FeatureMetadata

LOG = """\
episode,split,instruction,obs_x,obs_color,action_mode,action_power
1,train,Go,0.5,7,-1,0.5
1,train,Go,0.25,2,0,0.25
1,train,Go,0.75,2,1,0.75
2,test,Stop,0.5,9,5,0.5
"""


def make_grid_episodes(count, side=7):
    rng = np.random.default_rng(0)
    return [
        {
            "observations": {
                "image": rng.integers(0, 5, (4, side, side, 3), np.uint8),
                "direction": np.array([0, 1, 3, 1]),
                "mission": [f"go to ball {index}"] * 4,
            },
            "actions": np.array([0, 2, 5]),
        }
        for index in range(count)
    ]


@pytest.mark.parametrize("names", ["obs_color, action_mode", "color, *mode"])
def test_named_columns_list_their_training_codes(names, tmp_path):
    dataset = read_dataset(save_text(tmp_path / "log.csv", LOG), ReadOptions(categorical=names))
    assert dataset.signals.categories == (("obs_color", (2, 7)), ("action_mode", (-1, 0, 1)))
    assert dataset.episodes.actions[:, 0].tolist() == [-1, 0, 1, 5]


def test_undeclared_codes_are_refused_with_both_options(tmp_path):
    path = save_text(tmp_path / "log.csv", LOG)
    assert "data.categorical=action_mode" in get_error_text(path)
    assert "data.whole_actions" in get_error_text(path)
    assert read_dataset(path, ReadOptions(whole_actions=True)).signals.categories == ()


def test_invalid_declarations_are_refused(tmp_path):
    path = save_text(tmp_path / "log.csv", LOG)
    assert "Did you mean 'obs_color'" in get_error_text(path, categorical="obs_colour")
    assert "column obs_x: data.categorical needs integers" in get_error_text(path, categorical="obs_x")
    with pytest.raises(UserError, match=r"'observations/mission' holds .* code categories as integers"):
        from_arrays(make_grid_episodes(1), options=ReadOptions(observations="observations/mission"))


@pytest.mark.parametrize("side", [7, 20])
def test_dict_entry_is_flattened_in_c_order_and_round_trips(side, tmp_path):
    episodes = make_grid_episodes(3, side)
    dataset = from_arrays(episodes, options=ReadOptions(categorical="image, direction, action"))
    metadata, categories = dataset.signals, dict(dataset.signals.categories)
    assert metadata.observations == ("direction", *(f"image_{i}" for i in range(3 * side**2)))
    assert metadata.shapes == (("image", (side, side, 3)),)
    assert list(categories) == [*metadata.observations, "action_0"]
    assert (categories["direction"], categories["action_0"]) == ((0, 1, 3), (0, 2, 5))
    assert [task.instruction for task in dataset.tasks] == [f"go to ball {index}" for index in range(3)]
    expected = episodes[1]["observations"]["image"].reshape(4, -1)
    np.testing.assert_array_equal(dataset.episodes[1].observations[:, 1:], expected)
    write_dataset(dataset, tmp_path)
    for options in (ReadOptions(), ReadOptions(categorical="image, direction, action")):
        restored = read_dataset(tmp_path, options)
        assert (restored.signals, restored.compute_digest()) == (metadata, dataset.compute_digest())
    subset = read_dataset(tmp_path, ReadOptions(observations="direction")).signals
    assert (subset.shapes, list(dict(subset.categories))) == ((), ["direction", "action_0"])


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_spaces_declare_categories_and_instruction(data_format, tmp_path):
    observation_space = gym.spaces.Dict(
        cell=gym.spaces.MultiDiscrete([2, 3]),
        mission=gym.spaces.Text(20, charset="go lefrih"),
        speed=gym.spaces.Box(-9, 9, (2,), np.float64),
    )
    episodes = [
        {
            "observations": {"cell": np.ones((3, 2), int), "mission": [text] * 3, "speed": e["observations"]},
            "actions": np.array([-1, 1]),
            "rewards": e["rewards"],
            "terminated": False,
        }
        for e, text in zip(make_episodes([2, 2]), ("go left", "go right"), strict=True)
    ]
    action_space = gym.spaces.Discrete(4, start=-1)
    path = save_minari(tmp_path / "set", episodes, data_format, observation_space, action_space)
    dataset = read_dataset(path)
    assert [task.instruction for task in dataset.tasks] == ["go left", "go right"]
    assert dataset.signals.categories == (
        ("cell_0", (0, 1)),
        ("cell_1", (0, 1, 2)),
        ("action_0", (-1, 0, 1, 2)),
    )
    for name, expected in (("speed", 2), ("observations/speed", 2), ("speed_1, cell", 3)):
        assert len(read_dataset(path, ReadOptions(observations=name)).signals.observations) == expected


def test_empty_fields_are_omitted_from_stored_json():
    adapter, metadata = TypeAdapter(FeatureMetadata), FeatureMetadata(("x",), ("u",))
    expected = ["observations", "actions", "period", "action_low", "action_high"]
    assert list(json.loads(adapter.dump_json(metadata))) == list(metadata.to_dict()) == expected
    metadata = replace(metadata, categories=(("u", (0.0, 2.0)),))
    assert adapter.validate_json(adapter.dump_json(metadata)) == metadata
