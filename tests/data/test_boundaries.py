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
from data.samples import has_warning, save_csv
from hypothesis import given, settings
from hypothesis import strategies as st

from t2da.data import ReadOptions, from_arrays, read_dataset
from t2da.errors import UserError

FLAGS = ("terminated", "truncated")
PUSH = ["Push"]


def read_steps(steps, *fields, options=None, **arrays):
    return from_arrays(build_arrays(steps, *fields) | arrays, instruction="Push", options=options)


def make_sparse(episodes):
    return [episode | {"rewards": 1.0 * (episode["observations"][1:, 0] > 2)} for episode in episodes]


@pytest.mark.parametrize("fields", [FLAGS, (*FLAGS, "next_obs"), (*FLAGS, "episode"), ("done",)])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("keep_id", [False, True])
def test_autoreset_rows_become_final_observations(fields, is_sparse, keep_id, tmp_path):
    episodes = make_sparse(simulate_episodes(VARIED)) if is_sparse else simulate_episodes(VARIED)
    dataset = read_rows(tmp_path, build_rows(add_reset_rows(list_steps(episodes), keep_id), *fields))
    assert_same_episodes(dataset, episodes)
    assert dataset.episodes.next_observed().sum() >= sum(VARIED) - 1


def test_reset_rows_option_overrides_detection():
    steps = add_reset_rows(list_steps(simulate_episodes(VARIED)))
    assert len(read_steps(steps, *FLAGS, options=ReadOptions(reset_rows=False)).episodes.actions) == len(
        steps
    )


def test_same_step_autoreset_hides_copied_final_observations():
    episodes = simulate_episodes(VARIED, PUSH)
    steps = list_steps(episodes)
    copied = np.array([step["obs"] for step in steps[1:]] + [steps[-1]["next_obs"]])
    dataset = read_steps(steps, *FLAGS, next_obs=copied)
    assert_same_episodes(dataset, episodes)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(1, LIMIT), min_size=1, max_size=10),
    st.sampled_from([FLAGS, (*FLAGS, "episode"), (*FLAGS, "next_obs"), (*FLAGS, "step")]),
    st.booleans(),
    st.integers(0, 99),
)
def test_correct_logs_are_not_repaired(lengths, fields, is_sparse, seed):
    episodes = simulate_episodes(lengths, PUSH, seed)
    episodes = make_sparse(episodes) if is_sparse else episodes
    assert_same_episodes(read_steps(list_steps(episodes), *fields), episodes)


@pytest.mark.parametrize("count", [2, 4, 64])
@pytest.mark.parametrize("layout", ["flags", "episode_starts", "shifted dones", "environment-major"])
def test_parallel_buffers_are_read_along_time(count, layout):
    streams = make_streams(count)
    parts = [
        build_arrays(list_steps(stream), *(FLAGS if layout == "flags" else ["done"])) for stream in streams
    ]
    arrays = {
        name: np.stack([part[name] for part in parts], int(layout != "environment-major"))
        for name in parts[0]
    }
    if layout in ("episode_starts", "shifted dones"):
        first_row = np.full((1, count), layout == "episode_starts")
        arrays[layout.removeprefix("shifted ")] = np.vstack([first_row, arrays.pop("done")[:-1]])
    expected = list(chain(*streams))
    assert_same_episodes(
        from_arrays(arrays, instruction="Push"), expected, check_terminated=layout == "flags"
    )


def test_buffer_with_flags_on_reset_rows_drops_them():
    streams = make_streams(4)
    parts = [build_arrays(add_reset_rows(list_steps(stream)), "done") for stream in streams]
    arrays = {name: np.stack([part[name] for part in parts], 1) for name in parts[0]}
    arrays["done"] = np.vstack([np.zeros((1, 4)), arrays["done"][:-1]])
    assert_same_episodes(
        from_arrays(arrays, instruction="Push"), list(chain(*streams)), check_terminated=False
    )


def test_stacked_episodes_without_flags_are_not_transposed():
    episodes = simulate_episodes(FIXED * 5, PUSH)
    arrays = {
        name: values.reshape(40, LIMIT, -1) for name, values in build_arrays(list_steps(episodes)).items()
    }
    assert_same_episodes(from_arrays(arrays, instruction="Push"), episodes)


def test_ambiguous_axes_need_time_axis():
    generator = np.random.default_rng(0)
    arrays = {name: generator.normal(size=(30, 4, 1)) for name in ("obs", "action", "reward")}
    arrays |= {"truncated": generator.random((30, 4)) < 0.1, "instruction": "Push"}
    with pytest.raises(UserError, match=r"data\.time_axis"):
        from_arrays(arrays)
    first = from_arrays(arrays, options=ReadOptions(time_axis=0)).episodes[0]
    np.testing.assert_allclose(first.actions, arrays["action"][: len(first.actions), 0], rtol=1e-6)


def test_zero_padding_is_removed():
    episodes = simulate_episodes(VARIED, PUSH)
    parts = [build_arrays(list_steps([episode]), *FLAGS) for episode in episodes]
    arrays = {name: np.zeros((len(parts), LIMIT, *values.shape[1:])) for name, values in parts[0].items()}
    for index, part in enumerate(parts):
        for name, values in part.items():
            arrays[name][index, : len(values)] = values
    assert_same_episodes(from_arrays(arrays, instruction="Push"), episodes)


@pytest.mark.parametrize("fields", [FLAGS, (*FLAGS, "episode")])
def test_interleaved_environments_are_separated(fields, tmp_path):
    streams = make_streams(3)
    logs = [
        [row | {"env_id": index} for row in build_rows(add_reset_rows(list_steps(stream)), *fields)]
        for index, stream in enumerate(streams)
    ]
    dataset = read_rows(tmp_path, [row for rows in zip(*logs, strict=True) for row in rows])
    assert_same_episodes(dataset, list(chain(*streams)))


@pytest.mark.parametrize("fields", [("done",), ("done", "episode"), ("done", "truncated")])
def test_early_done_is_terminated(fields, tmp_path):
    episodes = simulate_episodes(VARIED)
    assert_same_episodes(read_rows(tmp_path, build_rows(list_steps(episodes), *fields)), episodes)


def test_time_limit_is_shared_by_files_and_may_differ_by_task(tmp_path):
    episodes = simulate_episodes(VARIED)
    episodes += [
        episode | {"terminated": False} for episode in simulate_episodes([10, 10, 10], ["Wait"], seed=1)
    ]
    for index, episode in enumerate(episodes):
        save_csv(tmp_path / f"{index}.csv", build_rows(list_steps([episode]), "done"))
    assert_same_episodes(read_dataset(tmp_path), episodes)
    assert not read_dataset(tmp_path, ReadOptions(truncated="done")).episodes.terminated.any()


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("fields", [(), ("episode",)])
def test_shifted_flags_are_moved_to_resets(shift, fields):
    episodes = simulate_episodes(VARIED, PUSH)
    arrays = build_arrays(list_steps(episodes), *FLAGS, *fields)
    for name in FLAGS:
        arrays[name] = np.roll(np.append(arrays[name], False), shift)[:-1]
    episodes[-1]["terminated"] &= shift < 0
    assert_same_episodes(from_arrays(arrays, instruction="Push"), episodes)


@pytest.mark.parametrize("flag_period", [LIMIT - 1, LIMIT + 1, 40])
def test_timeouts_with_wrong_period_are_replaced(flag_period):
    episodes = simulate_episodes(FIXED, PUSH)
    timeouts = np.arange(sum(FIXED)) % flag_period == flag_period - 1
    assert_same_episodes(read_steps(list_steps(episodes), timeouts=timeouts), episodes)


def test_unflagged_time_limits_among_terminals_end_episodes():
    episodes = simulate_episodes(VARIED, PUSH)
    assert_same_episodes(read_steps(list_steps(episodes), "terminated"), episodes)


def test_continuous_log_keeps_its_timeouts_and_impacts():
    steps = list_steps(simulate_episodes([300], PUSH))
    observations = build_arrays(steps)["obs"]
    observations[50::60, 1] += 40
    dataset = read_steps(steps, obs=observations, timeouts=np.arange(300) % 100 == 99)
    assert dataset.episodes.lengths.tolist() == [100] * 3


@pytest.mark.parametrize("fields", [("truncated",), ("episode",), ("truncated", "next_obs")])
def test_repeated_terminals_end_one_episode(fields):
    episodes = simulate_episodes(FIXED, PUSH)
    steps = list_steps(episodes)
    dataset = read_steps(
        steps, *fields, terminals=[step["step"] > 17 and step["episode"] < 3 for step in steps]
    )
    assert_same_episodes(dataset, [episode | {"terminated": i < 3} for i, episode in enumerate(episodes)])


@pytest.mark.parametrize("clock", ["step", "time"])
def test_no_transition_crosses_missing_rows(clock, tmp_path):
    steps = [step for step in list_steps(simulate_episodes(FIXED)) if step["step"] not in (5, 12, 13)]
    jitter = np.random.default_rng(0).uniform(-0.05, 0.05, len(steps)) * (clock == "time")
    dataset = read_rows(
        tmp_path, build_rows(steps, "episode", **{clock: lambda i, step: step["step"] + jitter[i]})
    )
    assert dataset.episodes.lengths.tolist() == [5, 6, 11] * 8
    assert (dataset.gaps, dataset.episodes.final_observed.any()) == (16, False)


def test_irregular_sampling_is_not_split_unless_max_gap_is_given(tmp_path):
    times = np.random.default_rng(0).uniform(0.3, 1.7, sum(FIXED)).cumsum()
    rows = build_rows(list_steps(simulate_episodes(FIXED)), "episode", time=lambda index, _: times[index])
    assert len(read_rows(tmp_path, rows).episodes) == 8
    assert read_rows(tmp_path, rows, max_gap=1.5).gaps > 10


@pytest.mark.parametrize(
    "columns",
    [
        {"episode": lambda _, step: step["episode"] % 2},
        {"episode": lambda _, step: step["episode"] % 2, "time": lambda index, _: index / 10},
        {"episode": lambda _, step: step["episode"] % 3, "step": lambda _, step: step["step"]},
        {"episode": lambda *_: 1, "time": lambda index, step: step["step"] + index % 7 / 100},
        {"episode": lambda *_: 1},
        {"episode": lambda index, step: ("{}", "{}.0", "{:.2e}")[index % 3].format(step["episode"])},
        {"step": lambda _, step: step["step"]},
    ],
)
def test_reused_and_respelled_ids_give_true_episodes(columns, tmp_path):
    episodes = simulate_episodes(VARIED)
    dataset = read_rows(tmp_path, build_rows(list_steps(episodes), **columns))
    assert_same_episodes(dataset, episodes, check_terminated=False)


def test_alternating_ids_without_clock_are_parallel_episodes(tmp_path):
    episodes = simulate_episodes(FIXED)
    steps = sorted(list_steps(episodes), key=lambda step: step["step"])
    assert_same_episodes(read_rows(tmp_path, build_rows(steps, "episode")), episodes)


def test_duplicated_and_swapped_rows_are_repaired(tmp_path):
    episodes = simulate_episodes(FIXED)
    rows = build_rows(list_steps(episodes), "episode", "step")
    dataset = read_rows(tmp_path, [*rows[:4], rows[3], rows[5], rows[4], *rows[6:]])
    assert_same_episodes(dataset, episodes)
    assert has_warning(dataset, "1 duplicated rows")


@pytest.mark.parametrize("marker", ["", "NA", "n/a", "None", "null", "NaN", "-"])
def test_steps_without_instruction_are_left_out(marker, tmp_path):
    def annotate(_, step):
        return step["instruction"] if step["episode"] < 6 and not 5 <= step["step"] < 10 else marker

    dataset = read_rows(
        tmp_path, build_rows(list_steps(simulate_episodes(FIXED)), "episode", instruction=annotate)
    )
    assert [task.instruction for task in dataset.tasks] == ["Push left", "Push right"]
    assert dataset.episodes.lengths.tolist() == [5, 15] * 6
    assert has_warning(dataset, "80 steps are left out")


def test_instruction_on_first_row_applies_to_episode(tmp_path):
    episodes = simulate_episodes(FIXED)
    rows = build_rows(
        list_steps(episodes), "episode", instruction=lambda _, s: s["instruction"] * (s["step"] == 0)
    )
    assert_same_episodes(read_rows(tmp_path, rows), episodes)
