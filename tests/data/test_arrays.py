import h5py
import numpy as np
import pytest
from data.samples import build_flat_arrays, get_error_text, has_warning, make_episodes, save_arrays
from hypothesis import given, settings
from hypothesis import strategies as st

from t2da.data import ReadOptions, from_arrays, limits, read_dataset
from t2da.errors import UserError
from t2da.feature_names import flatten_observation

OBSERVATIONS, ACTIONS = np.arange(7.0), np.linspace(0.1, 0.7, 7)


def build_seven_steps(options=None, **more):
    source = {"observations": OBSERVATIONS, "actions": ACTIONS, "rewards": -OBSERVATIONS, "instruction": "Go"}
    return from_arrays(source | more, options=ReadOptions(**options or {}))


def test_episodes_keep_any_length():
    episodes = make_episodes([1, 2, 5000], ["Go"])
    dataset = from_arrays(build_flat_arrays(episodes), instruction="Go")
    assert dataset.episodes.lengths.tolist() == [1, 2, 5000]
    np.testing.assert_allclose(
        dataset.episodes.compute_returns(), [e["rewards"].sum() for e in episodes], rtol=1e-5
    )


def test_timeouts_and_unflagged_tail_are_truncations():
    episodes = build_seven_steps(terminals=np.zeros(7), timeouts=[0, 0, 1, 0, 0, 1, 0]).episodes
    assert (episodes.lengths.tolist(), episodes.terminated.any()) == ([3, 3, 1], False)


def test_t_observations_mark_final_as_unobserved():
    dataset = build_seven_steps(terminals=[0, 0, 1, 0, 0, 0, 0], timeouts=np.zeros(7))
    episodes = dataset.episodes
    assert episodes.observations[:, 0].tolist() == [0, 1, 2, 2, 3, 4, 5, 6, 6]  # never another episode's
    assert episodes.compute_returns().tolist() == [-3, -18]
    assert episodes.terminated.tolist() == [True, False]
    assert dataset.split("train").episodes.next_observed().tolist() == [1, 1, 0, 1, 1, 1, 0]


def test_concatenated_t_plus_one_observations_give_finals():
    episodes = build_seven_steps(observations=np.arange(9.0), episode=[4, 4, 4, 9, 9, 9, 9]).episodes
    assert [episode.observations[:, 0].tolist() for episode in episodes] == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]
    assert episodes.next_observed().all()
    with pytest.raises(UserError, match="10 observations for 7 actions in 2 episodes"):
        build_seven_steps(observations=np.arange(10.0), episode=[4, 4, 4, 9, 9, 9, 9])


def test_missing_timeouts_require_episode_length():
    terminals = [0, 1, 0, 0, 0, 0, 0]
    with pytest.raises(UserError, match=r"data\.episode_length"):
        build_seven_steps(terminals=terminals)
    assert build_seven_steps({"episode_length": 3}, terminals=terminals).episodes.lengths.tolist() == [
        2,
        3,
        2,
    ]
    assert build_seven_steps({"episode": ""}).episodes.lengths.tolist() == [7]


def test_stacked_episodes_equal_episode_list(tmp_path):
    episodes = make_episodes([4, 4, 4])
    stacked = {key: np.array([episode[key] for episode in episodes]) for key in episodes[0]}
    assert (
        read_dataset(save_arrays(tmp_path / "a.npz", stacked)).compute_digest()
        == from_arrays(episodes).compute_digest()
    )


def test_many_one_step_episodes_give_warning():
    arrays = build_flat_arrays(make_episodes([30])) | {"terminals": np.arange(30) > 5}
    assert has_warning(from_arrays(arrays, instruction="Go"), "23 episodes have one step")


def test_dict_observations_ignore_key_order(tmp_path):
    steps = [{"speed": i, "arm": {"j2": [i, -i], "j10": [0.5]}} for i in range(7)]
    mixed = [dict(reversed(step.items())) if i % 2 else step for i, step in enumerate(steps)]
    dataset = build_seven_steps({"episode": ""}, observations=mixed)
    assert dataset.signals.observations == ("arm_j10", "arm_j2_0", "arm_j2_1", "speed")
    assert dict(
        zip(dataset.signals.observations, dataset.episodes.observations[3], strict=True)
    ) == flatten_observation(steps[3])
    flat_keys = {"observations/speed": OBSERVATIONS, "observations/arm/j2": np.outer(range(7), [1, -1])}
    flat_keys |= {
        "observations/arm/j10": np.full(7, 0.5),
        "actions": ACTIONS,
        "rewards": -OBSERVATIONS,
        "instruction": "Go",
    }
    for name in ("a.npz", "a.hdf5"):
        read = read_dataset(save_arrays(tmp_path / name, flat_keys), ReadOptions(episode=""))
        assert read.compute_digest() == dataset.compute_digest()


def test_extreme_scales_and_constants_are_unchanged():
    observations = np.column_stack([OBSERVATIONS * 1e9, OBSERVATIONS * 1e-9, np.full(7, 3)])
    actions = np.column_stack([OBSERVATIONS * 15, ACTIONS / 7, OBSERVATIONS > 3])
    dataset = build_seven_steps({"episode": ""}, observations=observations, actions=actions)
    np.testing.assert_array_equal(dataset.episodes.observations[:-1], observations.astype(np.float32))
    np.testing.assert_array_equal(dataset.episodes.actions, actions.astype(np.float32))
    assert has_warning(dataset, "never change in training: obs_2")
    assert has_warning(dataset, "language has no effect")


def test_one_episode_tasks_get_distinct_names():
    dataset = from_arrays(make_episodes([2] * 2000, [f"Go to {i}" for i in range(2000)]))
    assert dataset.episodes.tasks.tolist() == list(range(2000))
    assert len({task.name for task in dataset.tasks}) == 2000


def test_demonstrations_have_no_rewards():
    assert build_seven_steps({"episode": ""}, rewards=None).episodes.rewards is None
    assert build_seven_steps({"episode": "", "reward": ""}).episodes.rewards is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": [0, 1, np.nan, 3, 4, 5, 6]}, "row 2, column obs_0: The value is missing or NaN"),
        ({"actions": [0.5] * 6 + [np.inf]}, "row 6, column action_0: The value is infinite"),
        ({"rewards": [0] * 5 + [1e60, 0]}, "row 5, column rewards: .*too large for float32"),
        ({"rewards": [0] * 6 + [None]}, "'rewards' holds ragged rows or missing values"),
        ({"rewards": np.zeros(6)}, "'rewards' has the shape .6,., but there are 7 actions"),
        ({"rewards": np.zeros((7, 2))}, "one value per step"),
        ({"observations": [[0, 1]] * 4 + [[0]] * 3}, "'observations' is ragged.*row 4"),
        ({"actions": ["left"] * 7}, "'actions' .* categories"),
        (
            {"actions": [0, 1, 2, 3, 0, 1, 2]},
            "column action_0: .*data.categorical=action_0.*data.whole_actions",
        ),
        ({"observations": np.zeros((7, 64, 64, 5), np.uint8)}, "No observation can be used"),
        ({"terminals": [0, 0, 0, 2, 0, 0, 0]}, "row 3, column terminals"),
        ({"actions": None}, "no array of actions"),
        ({"instruction": None}, "no instruction"),
        ({"instruction": "a" * 1001}, "1,001 characters; the limit is 1,000"),
        ({"split": "test"}, "No task of the train split"),
    ],
)
def test_errors_name_location_and_cause(change, message):
    with pytest.raises(UserError, match=message):
        build_seven_steps({"episode": ""}, **change)


def test_whole_actions_may_be_declared_amounts():
    dataset = build_seven_steps({"episode": "", "whole_actions": True}, actions=[0, 1, 2, 3, 0, 1, 2])
    assert dataset.episodes.actions.max() == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.zeros((3, 5))}, "Episode 1: 'observations' is missing, or ragged"),
        ({"observations": np.zeros((5, 2))}, "Episode 1: 'observations' has the shape"),
        ({"rewards": [0, np.nan]}, "episode 1, row 1, column rewards"),
        ({"split": "test"}, "Episode 1: It has 'split', which episode 0 lacks"),
    ],
)
def test_error_names_later_episode(change, message):
    first, second = make_episodes([2, 2])
    with pytest.raises(UserError, match=message):
        from_arrays([first, second | change])


@pytest.mark.parametrize(
    ("steps", "width", "things"), [(10**9, 1, "steps"), (10**8, 30, "values"), (1, 5000, "features")]
)
def test_oversized_data_is_refused_before_reading(steps, width, things, tmp_path):
    with h5py.File(tmp_path / "big.hdf5", "w") as file:  # no values are stored
        file.create_dataset("observations", (steps, width), "f4")
        file.create_dataset("actions", (steps, 1), "f4")
    assert (
        things in get_error_text(tmp_path / "big.hdf5").partition("the limit is")[0].partition("at least")[2]
    )


def test_too_many_tasks_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TASKS", 2)
    with pytest.raises(UserError, match="3 tasks; the limit is 2"):
        from_arrays(make_episodes())


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.sampled_from(["flags", "breaks", "numbers"]))
def test_lengths_are_found_from_flags_breaks_or_ids(lengths, mark):
    episodes = make_episodes(lengths, ["Go"])
    arrays = build_flat_arrays(episodes)
    if mark != "flags":
        del arrays["timeouts"]
    if mark == "numbers":
        arrays["episode"] = np.repeat(np.arange(len(lengths)), lengths)
    assert from_arrays(arrays, instruction="Go").compute_digest() == from_arrays(episodes).compute_digest()
