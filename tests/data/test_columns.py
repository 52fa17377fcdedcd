import math
from datetime import datetime, timedelta

import numpy as np
import pytest
from data.plant import FIXED, assert_same_episodes, build_rows, list_steps, read_rows, simulate_episodes
from data.samples import get_error_text, has_warning, save_parquet, save_text

from t2da.data import ReadOptions, from_arrays, read_dataset
from t2da.data.writer import write_dataset
from t2da.errors import UserError

EPISODES = simulate_episodes(FIXED)
STEPS = list_steps(EPISODES)


@pytest.mark.parametrize(
    "name",
    [
        *("obstacle_id", "Obstacle Distance", "observer", "obsolete", "obs_timestamp", "observation_id"),
        *(
            "action_timestamp",
            "action_time_ms",
            "action_required",
            "actionable",
            "action_log_prob",
            "action_sent_at",
        ),
    ],
)
def test_default_patterns_exclude_other_words_and_metadata(name, tmp_path):
    dataset = read_rows(tmp_path, build_rows(STEPS, "episode", **{name: lambda index, _: index % 2}))
    assert (dataset.signals.observations, dataset.signals.actions) == (
        ("obs_0", "obs_1", "obs_2"),
        ("action_0",),
    )
    assert has_warning(dataset, f"Columns left out: {name.lower().replace(' ', '_')}")


def test_default_patterns_keep_features_with_similar_names(tmp_path):
    path = save_text(
        tmp_path / "log.csv", "episode,instruction,obsX,obsY,obstacle,action_id\n1,Go,1,2,3,0.5\n"
    )
    assert read_dataset(path).signals.observations == ("obsx", "obsy")
    assert read_dataset(path, ReadOptions(observations="obst*")).signals.observations == ("obstacle",)


def test_epoch_values_under_wildcard_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"column action_sent: .*epoch.*data\.actions"):
        read_rows(tmp_path, build_rows(STEPS, "episode", action_sent=lambda index, _: 1.7e12 + 50 * index))


def write_values(directory, separator, values, other):
    rows = [
        ("episode", "instruction", "obs", "action"),
        *((1, "Go", f'"{value}"', f'"{other}"') for value in values),
    ]
    return save_text(directory / "log.csv", "".join(separator.join(map(str, row)) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("separator", "values", "other", "expected"),
    [
        (";", ["950", "1.100", "1.234"], "5", [950, 1100, 1234]),
        (";", ["950", "1,100", "1,234"], "5", [950, 1100, 1234]),
        (",", ["1,100", "1,234"], "0.5", [1100, 1234]),
        (";", ["1.100", "1.234"], "0,5", [1100, 1234]),
        (";", ["1.100", "1.234"], "0.5", [1.1, 1.234]),
        (",", ["1.100", "1.234"], "5", [1.1, 1.234]),
        (",", ["950.5", "1,000", "1,050.5"], "5", [950.5, 1000, 1050.5]),
        (";", ["1.234", "2.345.678"], "5", [1234, 2345678]),
        (";", ["1 234,5", "2\u202f000"], "5", [1234.5, 2000]),
        (",", ["(0.5)", "2.25-", "１２"], "5", [-0.5, -2.25, 12]),
        (";", ["1'234.5", "12"], "5", [1234.5, 12]),
    ],
)
def test_thousands_separators_are_inferred(separator, values, other, expected, tmp_path):
    dataset = read_dataset(write_values(tmp_path, separator, values, other))
    np.testing.assert_allclose(dataset.episodes.observations[:-1, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("values", [["1.234", "1.567"], ["1,234", "1,567"], ["951", "1.234"]])
def test_ambiguous_marks_are_refused(values, tmp_path):
    assert "decimals or thousands" in get_error_text(write_values(tmp_path, ";", values, "5"))


def test_row_of_units_below_header_is_skipped(tmp_path):
    rows = build_rows(STEPS, "episode")
    units = dict.fromkeys(rows[0], "-") | {"obs_0": "m", "obs_1": "m/s2", "action_0": "[N]"}
    assert_same_episodes(read_rows(tmp_path, [units, *rows]), EPISODES)


def format_time(start, pattern, period=5, shift_index=0, shift=0):
    def compute_cell(index, _):
        seconds = period * index + shift * (index >= shift_index)
        return (datetime.fromisoformat(start) + timedelta(seconds=seconds)).strftime(pattern)

    return compute_cell


TIMES = {
    "mm:ss": ("time", lambda _, step: f"{step['step'] // 12}:{5 * step['step'] % 60:02}", 5),
    "mm:ss past the hour": ("time", format_time("2025-01-01 00:59", "%M:%S.0"), 5),
    "hh:mm": ("time", format_time("2025-01-01 09:30", "%H:%M", 300), 300),
    "midnight": ("time", format_time("2025-01-01 23:59", "%H:%M:%S"), 5),
    "am and pm": ("time", format_time("2025-01-01 11:59", "%I:%M:%S %p"), 5),
    "day first": ("time", format_time("2025-02-01 23:59", "%d.%m.%Y %H:%M:%S"), 5),
    "month first": ("time", format_time("2025-02-01 23:59", "%m/%d/%Y %H:%M:%S"), 5),
    "month name": ("time", format_time("2025-01-31 23:59", "%d-%b-%y %H:%M:%S"), 5),
    "month name first": ("time", format_time("2025-01-31 23:59", "%B %d, %Y %I:%M:%S %p"), 5),
    "ctime": ("time", format_time("2025-01-31 23:59", "%a %b %d %H:%M:%S %Y"), 5),
    "zone name": ("time", format_time("2025-01-31 23:59", "%a, %d %b %Y %H:%M:%S CET"), 5),
    "colon before milliseconds": ("time", format_time("2025-01-31 09:00", "%H:%M:%S:000"), 5),
    "compact time": ("time", format_time("2025-01-31 23:59", "%Y%m%d%H%M%S"), 5),
    "compact date": ("time", format_time("2025-01-20", "%Y%m%d", 86400), 86400),
    "clocks go back to the first time": (
        "time",
        format_time("2025-11-02 01:00", "%F %T", 300, 12, -3600),
        300,
    ),
    "serial date": ("time", lambda index, _: round(45000.5 + 5 * index / 86400, 10), 5),
    "seconds since midnight": ("time", lambda index, _: 45000.5 + index / 100, 0.01),
    "offset": ("time", format_time("2025-02-01", "%FT%T+01:00"), 5),
    "clocks go back": ("time", format_time("2025-11-02 01:10", "%F %T", 300, 10, -3600), 300),
    "clocks go forward": ("time", format_time("2025-03-30 01:10", "%F %T", 300, 10, 3600), 300),
    "pandas timedelta": ("time", lambda index, _: f"0 days 0{timedelta(seconds=index / 2)}", 0.5),
    "ISO duration": ("time", lambda index, _: f"PT{index // 60}M{index % 60}S", 1),
    "unit in cell": ("time", lambda index, _: f"{20 * index} ms", 0.02),
    "unit in name": ("Time (ms)", lambda index, _: 20 * index, 0.02),
    "epoch ms": ("timestamp", lambda index, _: 1_650_000_000_000 + 20 * index, 0.02),
    "epoch ns": ("timestamp", lambda index, _: 1_650_000_000 * 10**9 + 20_000_000 * index, 0.02),
    "step durations": (
        "timestep",
        lambda index, _: (0.049, 0.051, 0.05, 0.0505, 0.0495)[index * 7 % 5],
        0.05,
    ),
    "constant duration": ("timestep", lambda *_: 0.05, 0.05),
    "time durations": ("time", lambda index, _: (0.049, 0.051, 0.05)[index % 3], 0.05),
}


@pytest.mark.parametrize("form", TIMES)
def test_time_forms_give_order_and_period(form, tmp_path):
    name, compute_cell, period = TIMES[form]
    rows = build_rows(STEPS, "episode", **{name: compute_cell})
    for dataset in (read_rows(tmp_path, rows), read_dataset(save_parquet(tmp_path / "log.parquet", rows))):
        assert_same_episodes(dataset, EPISODES)
        assert (dataset.signals.period, dataset.gaps) == (period, 0)


def build_long_rows(**replacements):
    """1,000 rows, where each keyword maps a column to the row indices and the value to put there."""
    rows = build_rows(list_steps(simulate_episodes(FIXED * 5)), "episode")
    for name, (indices, value) in replacements.items():
        for index in indices:
            rows[index][name] = value
    return rows


@pytest.mark.parametrize("column", ["obs_1", "action_0", "reward"])
@pytest.mark.parametrize(
    ("code", "interval"), [(-9999, 1000), (-999, 10), (999.9, 100), (65535, 10), (3.4e38, 1000), (-1e9, 100)]
)
def test_sentinel_steps_are_removed(column, code, interval, tmp_path):
    indices = range(7, 1000, interval)
    episodes = read_rows(tmp_path, build_long_rows(**{column: (indices, code)})).episodes
    assert len(episodes.actions) == 1000 - len(indices)
    assert (
        max(np.abs(values).max() for values in (episodes.observations, episodes.actions, episodes.rewards))
        < 30
    )
    changes = np.concatenate([np.diff(episode.observations[:, 0]) for episode in episodes])
    assert 0 < changes[episodes.next_observed()].min() < changes.max() < 0.6
    assert (len(episodes[0].actions), episodes[0].final_observed) == (7, column != "obs_1")


@pytest.mark.parametrize(
    "replacement",
    [
        {"obs_1": ([7, 8], 812.5)},
        {"obs_1": (range(7, 1000, 100), 1000)},
        {"reward": ([7, 90], -1000)},
        {"reward": ([24, 99], -999)},
        {"action_0": ([7], -1)},
    ],
)
def test_rare_real_values_are_kept(replacement, tmp_path):
    assert len(read_rows(tmp_path, build_long_rows(**replacement)).episodes.actions) == 1000


def test_repeated_negative_outlier_is_sentinel(tmp_path):
    assert len(read_rows(tmp_path, build_long_rows(obs_1=([7, 90], -5000))).episodes.actions) == 998


def test_missing_values_option_replaces_detection(tmp_path):
    rows = build_long_rows(obs_0=([3], -9999), obs_1=([5, 6], 77), reward=([40], None))
    assert len(read_rows(tmp_path, rows, missing_values="77, nan").episodes.actions) == 997
    with pytest.raises(UserError, match=r"obs_2 is -9999 in 700.*data\.missing_values"):
        read_rows(tmp_path, build_long_rows(obs_2=(range(700), -9999)))


def test_sentinel_in_final_observation_is_discarded():
    episodes = simulate_episodes(FIXED)
    episodes[0]["observations"][-1, 2] = -9999
    dataset = from_arrays(episodes)
    assert dataset.episodes.final_observed.tolist() == [False] + [True] * 7
    assert dataset.episodes.observations.min() > -30


def make_heading(low, period, speed=0.0):
    return lambda index, _: round(low + (period * (0.05 * math.sin(index / 3) + speed * index)) % period, 4)


@pytest.mark.parametrize(("low", "period"), [(-math.pi, math.tau), (0, math.tau), (-180, 360), (0, 360)])
@pytest.mark.parametrize("name", ["obs_a", "action_a"])
def test_wrapping_angles_get_cut_away_from_data(low, period, name, tmp_path):
    dataset = read_rows(tmp_path, build_rows(STEPS, "episode", **{name: make_heading(low, period)}))
    assert dataset.signals.angles == ((name, low, period, pytest.approx(low + period / 2, abs=period / 100)),)
    write_dataset(dataset, tmp_path / "copy")
    assert read_dataset(tmp_path / "copy").signals == dataset.signals


def test_switches_and_noise_are_not_angles(tmp_path):
    noise = np.random.default_rng(0).uniform(-math.pi, math.pi, len(STEPS))
    columns = {"action_a": lambda i, _: (3.1, -3.1)[i // 5 % 2], "action_heading": lambda i, _: noise[i]}
    assert read_rows(tmp_path, build_rows(STEPS, "episode", **columns)).signals.angles == ()


def test_action_around_full_circle_is_refused(tmp_path):
    rows = build_rows(STEPS, "episode", action_yaw=make_heading(0, 360, speed=0.02))
    with pytest.raises(UserError, match=r"column action_yaw: .*wraps.*data\.angles="):
        read_rows(tmp_path, rows)
    assert read_rows(tmp_path, rows, angles="").signals.angles == ()
