"""Logs of a simulated cart with smooth dynamics, so that resets differ from transitions."""

from itertools import pairwise

import numpy as np
from data.samples import save_csv

from t2da.data import ReadOptions, read_dataset

LIMIT = 25
VARIED = (25, 9, 14, 25, 6, 18, 25, 11)
FIXED = (25,) * 8


def simulate_episodes(lengths, instructions=("Push left", "Push right"), seed=0):
    """Episodes with T + 1 observations. Those shorter than LIMIT are terminated."""
    generator, episodes = np.random.default_rng(seed), []
    for index, length in enumerate(lengths):
        actions = generator.uniform(0.2, 1, (length, 1)).round(4)
        changes = actions * [0.5, 0.3, -0.2] + generator.normal(0, 0.02, (length, 3))
        observations = np.vstack([generator.normal(0, 0.2, (1, 3)), changes]).cumsum(axis=0).round(4)
        episodes.append(
            {
                "observations": observations,
                "actions": actions,
                "rewards": (-0.5 - np.abs(observations[1:, 0] - 4)).round(4),
                "terminated": length < LIMIT,
                "instruction": instructions[index % len(instructions)],
            }
        )
    return episodes


def list_steps(episodes):
    """One dict per step, with every field that a log may have."""
    return [
        {
            "episode": index,
            "step": step,
            "instruction": episode["instruction"],
            "obs": episode["observations"][step],
            "next_obs": episode["observations"][step + 1],
            "action": episode["actions"][step],
            "reward": episode["rewards"][step],
            "done": (done := step == len(episode["actions"]) - 1),
            "terminated": done and episode["terminated"],
            "truncated": done and not episode["terminated"],
        }
        for index, episode in enumerate(episodes)
        for step in range(len(episode["actions"]))
    ]


def add_reset_rows(steps, keep_id=False):
    result = steps[:1]
    for previous, step in pairwise(steps):
        if previous["done"]:
            labels = {key: previous[key] for key in ("episode", "instruction") if keep_id}
            result.append(
                step | labels | {"obs": previous["next_obs"], "next_obs": step["obs"], "reward": 0.0}
            )
        result.append(step)
    return result


def make_streams(count):
    lengths = [(25, 10, 15), (8, 25, 17), (20, 5, 25), (25, 12, 13)]
    return [simulate_episodes(lengths[index % 4], ["Push"], index) for index in range(count)]


def build_arrays(steps, *fields):
    return {name: np.array([step[name] for step in steps]) for name in ("obs", "action", "reward", *fields)}


def build_rows(steps, *fields, **columns):
    """CSV rows with `fields`, and with `columns` computed from each step's index and dict."""
    rows = []
    for index, step in enumerate(steps):
        row = {}
        for name in ("instruction", "obs", "action", "reward", *fields):
            is_vector = np.ndim(step[name])
            row |= (
                {f"{name}_{i}": v for i, v in enumerate(step[name].tolist())}
                if is_vector
                else {name: step[name]}
            )
        rows.append(row | {name: compute(index, step) for name, compute in columns.items()})
    return rows


def read_rows(directory, rows, **options):
    return read_dataset(save_csv(directory / "log.csv", rows), ReadOptions(**options))


def assert_same_episodes(dataset, expected, check_terminated=True):
    """In any order. A final observation is compared if the dataset marks it as observed."""
    actual = sorted(dataset.episodes, key=lambda episode: episode.observations[0].tolist())
    expected = sorted(expected, key=lambda episode: episode["observations"][0].tolist())
    assert [len(episode.actions) for episode in actual] == [len(episode["actions"]) for episode in expected]
    for episode, source in zip(actual, expected, strict=True):
        stop = None if episode.final_observed else -1
        np.testing.assert_allclose(episode.observations[:stop], source["observations"][:stop], atol=1e-5)
        np.testing.assert_allclose(episode.actions, source["actions"], atol=1e-5)
        np.testing.assert_allclose(episode.rewards, source["rewards"], atol=1e-5)
        assert dataset.tasks[episode.task].instruction == source["instruction"]
        assert not check_terminated or episode.terminated == source["terminated"]
