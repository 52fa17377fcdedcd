"""The BabyAI suites: their tasks, their expert's datasets, and a run on one."""

import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from support import SMOKE_SETTINGS, merge_settings

import t2da
from t2da.collect import CollectSettings
from t2da.collect.demonstrations import collect_demonstrations
from t2da.errors import UserError
from t2da.feature_names import flatten_observation
from t2da.pipeline.collect import collect_data
from t2da.pipeline.playing import Player
from t2da.suites import SUITES, babyai

pytest.importorskip("minigrid")

NAMES = ["babyai-goto-local", "babyai-pickup-loc", "babyai-put-next-local", "babyai-boss"]


def collect_episodes(suite, count, tasks=(), seed=0, **settings):
    settings = CollectSettings(**{"quality": "expert", "demonstrations": count} | settings)
    return collect_demonstrations(suite, suite.collector_hooks.expert, tasks, settings, seed)


def is_held_out(task):
    return any(combination in task.instruction for combination in babyai.HELD_OUT)


@pytest.fixture
def suite(monkeypatch):
    """GoToLocal, with few evaluation tasks."""
    suite = SUITES[NAMES[0]]
    monkeypatch.setattr(
        suite, "task_sampler", replace(suite.task_sampler, counts={"validation": 2, "test": 2})
    )
    return suite


@pytest.mark.parametrize("name", NAMES)
def test_demonstrations_solve_the_unchanged_level(name):
    suite = SUITES[name]
    data, categories = collect_episodes(suite, 2), dict(babyai.FEATURES.categories)
    task, episode = data.tasks[0], data.episodes[0]
    env = gym.make(f"BabyAI-{suite.simulator.level}-v0")
    observations = [env.reset(seed=task.params["seed"])[0]]
    for action in episode.actions:
        observation, reward, *_ = env.step(int(action[0]))
        observations.append(observation)
    assert reward > 0
    assert observations[0]["mission"] == task.instruction
    rows = [
        [values[key] for key in data.signals.observations]
        for values in map(flatten_observation, observations)
    ]
    np.testing.assert_array_equal(episode.observations, rows)
    for key, column in zip(data.signals.observations, data.episodes.observations.T, strict=True):
        assert set(column) <= set(categories[key])


def test_only_test_and_fresh_tasks_name_held_out_combinations(suite):
    data = collect_episodes(suite, 30)
    assert len(data.episodes) == 30 > len(data.tasks) == len({task.instruction for task in data.tasks})
    assert not any(map(is_held_out, [*data.tasks, *suite.sample_tasks("validation", "validation", 20)]))
    assert all(map(is_held_out, suite.sample_tasks("test", "test", 5)))
    assert set(map(is_held_out, suite.sample_tasks("fresh", "test", 30))) == {True, False}


def test_collection_is_seeded_and_takes_listed_tasks(suite):
    first, repeated, other = (collect_episodes(suite, 3, seed=seed).compute_digest() for seed in (0, 0, 1))
    assert first == repeated != other
    tasks = suite.sample_tasks("listed", "train", 1)
    assert collect_episodes(suite, 3, tasks).tasks == tuple(tasks)


def test_failed_episodes_are_discarded_and_counted(suite):
    data = collect_episodes(suite, 12, longest_episode=4)
    assert 0 < data.origin["failed"] == 12 - len(data.episodes)


def test_babyai_suites_have_an_expert():
    assert {name for name in SUITES if SUITES[name].collector_hooks.expert} >= set(NAMES)


def test_invalid_quality_and_seed_are_refused(suite):
    with pytest.raises(UserError, match=r"collect\.quality is 'mixed'"):
        collect_episodes(suite, 1, quality="mixed")
    with pytest.raises(UserError, match="needs a seed that is an integer >= 0, not -1"):
        suite.make_env({"seed": -1})


def test_collected_directory_is_reused_only_with_the_same_settings(suite, tmp_path):
    first, second = (
        collect_data(suite.name, out=tmp_path, settings={"collect.demonstrations": 4}) for _ in "12"
    )
    assert (first.signals, first.compute_digest()) == (second.signals, second.compute_digest())
    with pytest.raises(UserError, match="differs in demonstrations"):
        collect_data(suite.name, out=tmp_path, settings={"collect.demonstrations": 5})


def test_run_reports_success_and_acts_on_the_level_observation(suite, tiny_bert, tmp_path):
    settings = merge_settings(SMOKE_SETTINGS, collect={"demonstrations": 12}, policy={"batch": 4})
    agent = t2da.train(suite.name, tmp_path, text_encoder=tiny_bert, settings=settings)
    assert 0 <= json.loads((tmp_path / "results.json").read_text())["scores"]["success"] <= 1
    assert "successful episodes of the expert" in (tmp_path / "report.html").read_text()
    env = gym.make("BabyAI-GoToLocal-v0")
    observation, _ = env.reset(seed=3)
    actor = agent.instruct(observation["mission"], force=True)
    action = actor.act(observation)
    assert env.action_space.contains(action)
    assert not actor.outside
    played = Player(tmp_path).play(observation["mission"], {"seed": 3}, force=True)
    assert played.rollout.actions[0] == action
