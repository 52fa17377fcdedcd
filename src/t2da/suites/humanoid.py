"""Humanoid: a two-legged robot walks east at a target speed, in m/s, until it falls.

The paper does not name its HumanoidBench tasks, so this suite's returns are not comparable with the paper's.
"""

from statistics import fmean
from types import MappingProxyType
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.spatial.transform import Rotation

from t2da.data.tasks import Params
from t2da.suites import ant_dir
from t2da.suites.base import CollectorHooks, Defaults, EvaluationSpec, Suite, get_float_param
from t2da.suites.locomotion import TargetSpeed, make_speed_instructions
from t2da.suites.mujoco_common import COMMON, FAST, SHARED_COLLECT, SMALL

SPEED_RANGE = (0.4, 2.1)
UPRIGHT_REWARD = 3.0  # exceeds the typical speed error, so that falling never raises the return

# Indices into the 45 observations.
HEIGHT, ANGLES, VELOCITY, ANGULAR_VELOCITY = slice(0, 1), slice(5, 22), slice(22, 25), slice(25, 45)
ORIENTATION = [2, 3, 4, 1]  # a quaternion, in SciPy's order
EXCLUDED_OBSERVATIONS = ("cinert", "cvel", "qfrc_actuator", "cfrc_ext")

COLLECT = SHARED_COLLECT | {
    "episodes": 100,
    "steps": 160_000,
    "simulators": 8,
    "updates": 2,
    "warmup": 600,
    "capacity": 500_000,
    "checkpoints": 24,
    "learning_rate": 7e-4,
    "layer_norm": True,
    "discount": 0.985,
    "entropy_weight": 0.05,
    "target_entropy": -0.5,
}
DEFAULTS: Defaults = {
    "all": COMMON | {"collect": COLLECT},
    "fast": FAST,
    "small": SMALL,
    "paper": ant_dir.DEFAULTS["paper"],  # the paper gives no sizes for its humanoid
}


class WalkingMetrics(gym.Wrapper):
    """Adds `upright` and `speed_error` to a step's info."""

    def __init__(self, env: gym.Env, target_speed: float) -> None:
        super().__init__(env)
        self.target_speed = target_speed

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info |= {"upright": not terminated, "speed_error": abs(info["x_velocity"] - self.target_speed)}
        return observation, reward, terminated, truncated, info


class Humanoid(TargetSpeed):
    """The reward is 3 while upright - |v - target| - 0.1 |a|^2, for the center of mass's velocity v."""

    name = "humanoid"
    env_id = "Humanoid-v5"
    env_options = MappingProxyType(
        {"healthy_reward": UPRIGHT_REWARD, "contact_cost_weight": 0}
        | {f"include_{block}_in_observation": False for block in EXCLUDED_OBSERVATIONS}
    )

    def make_env(self, params: Params, render: bool = False) -> gym.Env:
        return WalkingMetrics(super().make_env(params, render), get_float_param(params, "velocity"))


def build_shared_inputs(features: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """Scale to about unit size, and replace the torso's quaternion with its rotation matrix."""
    axes = Rotation.from_quat(observations[:, ORIENTATION]).as_matrix().reshape(-1, 9) - np.eye(3).ravel()
    pose = 8 * (observations[:, HEIGHT] - 1.25), 2 * observations[:, ANGLES]
    angular, velocity = observations[:, ANGULAR_VELOCITY], observations[:, VELOCITY] - features * (1, 0, 0)
    return np.hstack([*pose, angular / 4, 2 * axes, 2 * velocity, 2 * features - sum(SPEED_RANGE)])


SIMULATOR = Humanoid()
SUITE = Suite(
    SIMULATOR,
    SIMULATOR.make_task_sampler(SPEED_RANGE),
    make_speed_instructions("humanoid", "walk"),
    EvaluationSpec(info_metrics={"upright": min, "speed_error": fmean}),
    CollectorHooks(
        SIMULATOR.info_keys,
        use_threads=True,
        relabel_rewards=SIMULATOR.relabel_rewards,
        build_shared_inputs=build_shared_inputs,
    ),
    DEFAULTS,
)
