"""Rollouts are isolated from an environment that edits its action and reuses its observation buffer."""

import gymnasium as gym
import numpy as np
import pytest

from t2da.evaluation.rollouts import run_rollouts
from t2da.suites.gym_adapter import DefensiveCopy, GymSimulator


class InPlaceEnv(gym.Env):
    observation_space = action_space = gym.spaces.Box(-100.0, 100.0, (1,))
    buffer = np.zeros(1, np.float32)  # shared between instances

    def __init__(self, start=0):
        self.start = start

    def reset(self, *, seed=None, options=None):
        self.position = self.buffer[0] = self.start
        return self.buffer, {}

    def step(self, action):
        action *= 2
        self.position = self.buffer[0] = self.position + action[0]
        return self.buffer, 0.0, False, False, {}


@pytest.fixture
def simulator():
    gym.register("InPlace-v0", InPlaceEnv, max_episode_steps=3)
    yield GymSimulator("InPlace-v0")
    del gym.registry["InPlace-v0"]


def test_rollouts_keep_the_policy_actions_and_each_observation(simulator):
    rollouts = run_rollouts(lambda *_: np.ones((2, 1), np.float32), simulator, [{"start": 0}, {"start": 10}])
    assert [rollout.actions.ravel().tolist() for rollout in rollouts] == [[1, 1, 1]] * 2
    assert [rollout.observations.ravel().tolist() for rollout in rollouts] == [[0, 2, 4, 6], [10, 12, 14, 16]]


def test_defensive_copy_copies_dict_observations():
    env = DefensiveCopy(gym.wrappers.TransformObservation(InPlaceEnv(), lambda array: {"x": array}, None))
    first, _ = env.reset()
    second, *_ = env.step(np.ones(1))
    env.step(np.ones(1))
    assert (first["x"][0], second["x"][0]) == (0, 2)
