"""Each inference, on data that needs it and on similar data that must be read as logged."""

import json
import math
import pickle
from itertools import chain

import numpy as np
import pytest
from data.plant import (
    FIXED,
    LIMIT,
    VARIED,
    add_reset_rows,
    assert_same_episodes,
    build_arrays,
    build_rows,
    list_steps,
    make_streams,
    read_rows,
    simulate_episodes,
)
from data.samples import get_error_text, save_csv, save_text

from t2da.data import ReadOptions, from_arrays, read_dataset

FLAGS = ("terminated", "truncated")
EPISODES = simulate_episodes(FIXED, ["Push"])
STEPS = list_steps(EPISODES)
RANDOM, NOISE = np.random.default_rng(0).random((2, len(STEPS)))


def replace_rewards(episodes, compute_rewards):
    return [episode | {"rewards": compute_rewards(len(episode["actions"]))} for episode in episodes]


def stack_streams(streams, *fields):
    """(T, E, ...) arrays with next-step autoreset rows."""
    parts = [build_arrays(add_reset_rows(list_steps(stream)), *fields) for stream in streams]
    return {name: np.stack([part[name] for part in parts], 1) for name in parts[0]}


@pytest.mark.parametrize("reset_rows", [None, True])
@pytest.mark.parametrize("compute_rewards", [np.ones, lambda length: np.eye(length)[-1]])
def test_flags_on_reset_rows_are_found_with_constant_or_sparse_rewards(compute_rewards, reset_rows):
    streams = [replace_rewards(stream, compute_rewards) for stream in make_streams(4)]
    arrays = stack_streams(streams, "done")
    arrays["done"] = np.vstack([np.zeros((1, 4)), arrays["done"][:-1]])
    dataset = from_arrays(arrays, instruction="Push", options=ReadOptions(reset_rows=reset_rows))
    assert_same_episodes(dataset, list(chain(*streams)), check_terminated=False)


def test_reset_row_may_be_last_row_of_stream_with_episode_starts():
    arrays = stack_streams(make_streams(4), "done")
    arrays["episode_starts"] = np.vstack([np.ones((1, 4)), arrays.pop("done")[:-1]])
    dataset = from_arrays({name: values[:37] for name, values in arrays.items()}, instruction="Push")
    assert np.all(dataset.episodes.rewards != 0)
    assert len(dataset.episodes.rewards) == np.count_nonzero(arrays["reward"][:37])


@pytest.mark.parametrize("compute_rewards", [np.ones, lambda length: RANDOM[:length]])
def test_terminal_steps_with_zero_reward_are_kept(compute_rewards):
    episodes = replace_rewards(
        simulate_episodes([9, 14, 6, 18, 11], ["Push"]), lambda n: np.append(compute_rewards(n - 1), 0)
    )
    dataset = from_arrays(build_arrays(list_steps(episodes), "done"), instruction="Push")
    assert_same_episodes(dataset, episodes, check_terminated=False)


@pytest.mark.parametrize("count", [2, 8])
def test_flattened_parallel_buffer_is_separated(count):
    generator = np.random.default_rng(0)
    streams = make_streams(count)
    for episode in chain(*streams):
        episode["observations"] += generator.normal(0, 20, 3)
    arrays = {
        name: values.reshape(-1, *values.shape[2:]) for name, values in stack_streams(streams, *FLAGS).items()
    }
    assert_same_episodes(from_arrays(arrays, instruction="Push"), list(chain(*streams)))


def test_repeated_short_episodes_are_not_parallel_environments():
    episodes = simulate_episodes([4] * 40, ["Push"])
    dataset = from_arrays(build_arrays(list_steps(episodes), *FLAGS), instruction="Push")
    assert_same_episodes(dataset, episodes)


@pytest.mark.parametrize(
    "compute_cell", [lambda i, _: ("wet", "dry")[i // 7 % 2], lambda i, _: i * 7 % 30 // 3]
)
def test_environment_column_of_conditions_does_not_split_episodes(compute_cell, tmp_path):
    assert_same_episodes(read_rows(tmp_path, build_rows(STEPS, "episode", env=compute_cell)), EPISODES)


@pytest.mark.parametrize(("fields", "stop"), [(FLAGS, None), ((*FLAGS, "next_obs"), -3)])
def test_unfilled_rows_of_replay_buffer_are_removed(fields, stop):
    arrays = build_arrays(STEPS[:stop], *fields)
    arrays = {name: np.concatenate([values, np.zeros_like(values)]) for name, values in arrays.items()}
    assert len(from_arrays(arrays, instruction="Push").episodes.actions) == len(STEPS[:stop])


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("field", ["episode", "step", "next_obs"])
def test_shifted_flags_are_moved_when_resets_are_as_small_as_steps(shift, field):
    episodes, generator = simulate_episodes(VARIED, ["Push"]), np.random.default_rng(0)
    for episode in episodes:
        episode["observations"] = generator.normal(size=episode["observations"].shape)
    arrays = build_arrays(list_steps(episodes), *FLAGS, field)
    arrays |= {name: np.roll(np.append(arrays[name], False), shift)[:-1] for name in FLAGS}
    episodes[-1]["terminated"] &= shift < 0
    assert_same_episodes(from_arrays(arrays, instruction="Push"), episodes)


@pytest.mark.parametrize("shift", [-1, 1])
def test_single_terminal_before_small_reset_moves_with_timeouts(shift):
    episodes = simulate_episodes([25, 25, 4, 25, 25, 25], ["Push"])
    episodes[3]["observations"] += episodes[2]["observations"][-2] - episodes[3]["observations"][0] + 0.45
    arrays = build_arrays(list_steps(episodes), *FLAGS)
    arrays |= {name: np.roll(np.append(arrays[name], False), shift)[:-1] for name in FLAGS}
    assert_same_episodes(from_arrays(arrays, instruction="Push"), episodes)


@pytest.mark.parametrize("rows", [[50, 120], [30, 70, 110, 150, 190]])
def test_teleports_are_not_resets(rows):
    episodes = simulate_episodes([200], ["Push"])
    for row in rows:
        episodes[0]["observations"][row:] += 30
    assert_same_episodes(
        from_arrays(build_arrays(list_steps(episodes), *FLAGS), instruction="Push"), episodes
    )


CLOCKS = {
    "event-driven": ("time", -np.log(RANDOM).cumsum()),
    "delayed rows": ("time", np.arange(len(STEPS)) + 0.7 * (np.arange(len(STEPS)) % LIMIT == 9)),
    "two rates": ("time", np.where(np.arange(len(STEPS)) % LIMIT < 16, 1, 5).cumsum()),
    "random frame skip": ("step", (2 + 4 * RANDOM).astype(int).cumsum()),
}


@pytest.mark.parametrize("kind", CLOCKS)
def test_irregular_clocks_have_no_gaps(kind, tmp_path):
    name, values = CLOCKS[kind]
    dataset = read_rows(tmp_path, build_rows(STEPS, "episode", **{name: lambda index, _: values[index]}))
    assert_same_episodes(dataset, EPISODES, check_terminated=False)


COLUMNS = {
    "lower bound of -1": ("obs_0", np.where(RANDOM < 0.05, -1, 0.01 + NOISE / 10)),
    "symmetric switch": ("action_0", np.where(RANDOM < 0.4, -999, 999)),
    "joystick": ("action_0", np.array([-32768, 0, 32767])[(3 * RANDOM).astype(int)]),
    "levels": ("action_0", np.array([0, 100, 250, 999])[(4 * RANDOM).astype(int)]),
    "full scale": ("action_0", np.where(RANDOM < 0.3, 999, 700 * NOISE)),
    "rare reward": ("reward", np.where(RANDOM < 0.03, 999, NOISE)),
    "clipped at 180": ("action_0", np.clip(3000 * RANDOM - 1500, -180, 180)),
    "saturated at pi": ("action_0", math.pi * np.tanh(16 * RANDOM - 8)),
    "noisy switch": ("action_0", np.where(RANDOM < 0.5, -3, 3) + NOISE / 10),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_extreme_values_are_neither_sentinels_nor_angles(kind, tmp_path):
    name, values = COLUMNS[kind]
    dataset = read_rows(tmp_path, build_rows(STEPS, "episode", **{name: lambda index, _: values[index]}))
    assert (dataset.episodes.lengths.tolist(), dataset.signals.angles) == (list(FIXED), ())


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_data_frame_json_is_read(orient, tmp_path):
    rows = json.loads(json.dumps(build_rows(STEPS, "episode")))
    content = {
        "columns": {name: {index: row[name] for index, row in enumerate(rows)} for name in rows[0]},
        "index": dict(enumerate(rows)),
        "split": {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]},
        "table": {"schema": {}, "data": rows},
    }[orient]
    assert_same_episodes(read_dataset(save_text(tmp_path / "log.json", json.dumps(content))), EPISODES)


@pytest.mark.parametrize("format_vector", [str, lambda values: str(values.tolist())])
def test_csv_cells_may_hold_vectors(format_vector, tmp_path):
    rows = [
        {name: step[name] for name in ("episode", "instruction", "reward")}
        | {name: format_vector(step[name]) for name in ("obs", "next_obs", "action")}
        for step in STEPS
    ]
    assert_same_episodes(read_rows(tmp_path, rows), EPISODES)
    rows[5]["obs"] = "[1.0 ... 2.0]"
    error_text = get_error_text(save_csv(tmp_path / "log.csv", rows))
    assert "row 7, column obs: '[1.0 ... 2.0]' is not a list of 3 numbers" in error_text


def test_pickle_may_hold_list_of_episodes(tmp_path):
    path, names = tmp_path / "episodes.pkl", ("observations", "actions", "rewards")
    path.write_bytes(pickle.dumps([{name: episode[name] for name in names} for episode in EPISODES]))
    table = save_text(tmp_path / "tasks.csv", f"task,split,instruction,data\na,train,Push,{path.name}\n")
    assert_same_episodes(read_dataset(table), EPISODES)
