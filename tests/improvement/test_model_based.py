from dataclasses import replace

import numpy as np
import pytest
import torch
from support import make_buffer, make_random_dataset

from t2da.pipeline.policy_training import prepare_policy_data
from t2da.pipeline.settings import resolve_settings
from t2da.policies.dataset import TaskEmbeddings
from t2da.training.trainer import Trainer

GOALS = np.linspace(-1, 1, 8, dtype=np.float32)
SETTINGS = {"model_steps": 600, "actor_steps": 60, "width": 32, "horizon": 5, "imagined_steps": 3000}


def make_line_dataset(behavior):
    """A point on a line, which should be at its task's goal."""
    data = make_random_dataset([10] * 160, np.repeat(range(8), 20).tolist(), observations=1)
    for episode in data.episodes:
        position, goal = episode.observations[:, 0], GOALS[episode.task]
        position[0] = np.tanh(position[0])
        for time, noise in enumerate(episode.actions[:, 0].tolist()):
            episode.actions[time] = behavior(goal - position[time], noise)
            position[time + 1] = position[time] + 0.3 * episode.actions[time, 0]
        episode.rewards[:] = -abs(position[1:] - goal)
    return data


def prepare_data(data, **overrides):
    embeddings = TaskEmbeddings(torch.from_numpy(GOALS)[:, None], torch.arange(8))
    settings = resolve_settings(overrides=[{"rank": {"steps": 50}, "improve": SETTINGS | overrides}])
    return prepare_policy_data(data, make_buffer(data), embeddings, settings, Trainer())


def test_filtering_keeps_each_tasks_best_episodes():
    data = make_line_dataset(lambda error, noise: noise)
    prepared = prepare_data(data, model=False, keep=0.25)
    buffer, returns = prepared.dataset.buffer, data.episodes.compute_returns().reshape(8, 20)
    sampled = np.unique(buffer.get_batch(buffer.sample_indices(5000)).rows // 10)
    assert sampled.tolist() == np.flatnonzero(returns >= np.sort(returns)[:, [-5]]).tolist()
    assert (prepared.improvement.improved, prepared.improvement.kept) == (False, 0.25)
    assert len(prepare_data(data, enabled=False, keep=0.25).dataset.buffer.lengths) == 160


def test_random_logs_become_goal_reaching_episodes():
    prepared = prepare_data(make_line_dataset(lambda error, noise: noise))
    buffer, goals = prepared.dataset.buffer, prepared.dataset.embeddings.primary[:, 0]
    assert prepared.improvement.improved
    ends = buffer.observations.view(len(goals), -1)[:, -1]
    assert (ends - goals).abs().median() < 0.1


def add_hidden_reward(data):
    """The rewards depend on something that the logs do not show."""
    for episode, hidden in zip(data.episodes, np.random.default_rng(0).normal(size=160), strict=True):
        episode.rewards[:] += hidden
    return data


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: make_line_dataset(lambda error, noise: 0.3 * error), "vary too little"),
        (lambda: add_hidden_reward(make_line_dataset(lambda error, noise: noise)), "mispredicts"),
        (lambda: make_random_dataset([3] * 16, [*range(8)] * 2, terminated=[3]), "terminate"),
        (lambda: make_random_dataset([3] * 16, [*range(8)] * 2, rewards=False), "no rewards"),
    ],
)
def test_unsupported_data_falls_back_to_logged_episodes(make, reason, capsys):
    data = make()
    prepared = prepare_data(replace(data))
    assert not prepared.improvement.improved
    assert reason in prepared.improvement.reason
    assert reason in capsys.readouterr().err
    np.testing.assert_array_equal(prepared.dataset.buffer.actions, data.episodes.actions)


def make_contact_dataset():
    """A point on a line, which drags a crate towards the goal while it is within 0.3 of the crate."""
    data = make_random_dataset([10] * 160, np.repeat(range(8), 20).tolist())
    for episode in data.episodes:
        states = episode.observations
        states[0] *= 0.4
        for time, action in enumerate(episode.actions[:, 0]):
            in_contact = abs(states[time, 0] - states[time, 1]) < 0.3
            states[time + 1] = states[time] + 0.3 * action * np.array([1, in_contact])
        episode.rewards[:] = -abs(states[1:, 1] - GOALS[episode.task])
    return data


def add_rare_penalties(data):
    data.episodes.rewards[::100] -= 5
    return data


@pytest.mark.parametrize(
    ("make", "check", "trains_ensemble"),
    [
        (make_contact_dataset, "state tail error", False),
        (
            lambda: add_rare_penalties(make_line_dataset(lambda error, noise: noise)),
            "reward tail error",
            True,
        ),
        (
            lambda: make_line_dataset(lambda error, noise: np.clip(3 * error + 0.2 * noise, -1, 1)),
            "headroom",
            True,
        ),
    ],
)
def test_exploitable_models_are_rejected_before_the_actor_is_trained(make, check, trains_ensemble, capsys):
    summary = prepare_data(make()).improvement
    assert not summary.improved
    assert [result.name for result in summary.checks if not result.passed] == [check]
    stages = {line.split()[0] for line in capsys.readouterr().err.splitlines() if line.strip()}
    assert "race" in stages
    assert ("ensemble" in stages, "actor" in stages) == (trains_ensemble, False)
