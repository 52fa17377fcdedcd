"""A user's environment with fault injection: `goal_x` selects the fault."""

import os
from pathlib import Path

import gymnasium as gym

from t2da.suites.point_robot import PointRobotEnv

HANG, RAISE, CRASH, OVERFLOW = 101, 102, 103, 104


class FaultyEnv(PointRobotEnv):
    def step(self, action):
        fault, flag_directory = self.goal[0], Path.cwd()
        if fault == HANG:
            (flag_directory / "hanging").touch()
            while not (flag_directory / "released").exists():
                sum(range(100_000))
        if fault == RAISE:
            raise RuntimeError("a secret")
        if fault == CRASH:
            os._exit(1)
        observation, reward, *rest = super().step(action)
        return observation, float("-inf") if fault == OVERFLOW else reward, *rest


gym.register("Faulty-v0", FaultyEnv, max_episode_steps=1000)
