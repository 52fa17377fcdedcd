"""Gymnasium's MuJoCo robots, with tasks that differ only in the velocity reward."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from t2da.data.tasks import Params
from t2da.suites.base import InstructionGenerator, Simulator, TaskSampler, get_float_param
from t2da.suites.mujoco_common import FRAME_SIZE, ignore_total_mass_warning, require_mujoco
from t2da.suites.templates import speed as templates


class VelocityReward(gym.Wrapper):
    """Adds a task's reward to the environment's, which stays in the step's info as `body_reward`."""

    def __init__(self, env: gym.Env, keys: tuple[str, ...], reward_fn: Callable[[np.ndarray], Any]) -> None:
        super().__init__(env)
        self.keys, self.reward_fn = keys, reward_fn
        self.max_action: np.ndarray = env.action_space.high  # type: ignore[attr-defined]

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        # The motors saturate, so the control cost uses the clipped action.
        clipped = np.minimum(np.maximum(action, -self.max_action), self.max_action)
        observation, body_reward, terminated, truncated, info = self.env.step(clipped)
        task_reward = float(self.reward_fn(np.array([info[key] for key in self.keys])))
        info["body_reward"] = float(body_reward)
        return observation, float(body_reward) + task_reward, terminated, truncated, info


class Locomotion(Simulator):
    episode_steps = 200
    renders = True
    info_keys: tuple[str, ...]  # "body_reward", then the V components of the velocity
    env_id: str
    env_options: Mapping[str, Any]  # they set the reward terms that all tasks share

    @abstractmethod
    def get_task_features(self, params: Params) -> np.ndarray: ...

    @abstractmethod
    def compute_velocity_reward(self, features: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        """(..., F) tasks and (..., V) mean velocities of the torso over a step -> (...)."""

    def make_env(self, params: Params, render: bool = False) -> gym.Env:
        reward_fn = partial(self.compute_velocity_reward, self.get_task_features(params))
        require_mujoco(self.name, render)
        camera = {"render_mode": "rgb_array", "camera_name": "track", **FRAME_SIZE} if render else {}
        options: dict[str, Any] = {"forward_reward_weight": 0, **self.env_options, **camera}
        with ignore_total_mass_warning():
            env = gym.make(self.env_id, self.episode_steps, disable_env_checker=True, **options)
        if render:
            self.configure_rendering(env.unwrapped.model)  # type: ignore[attr-defined]
        return VelocityReward(env, self.info_keys[1:], reward_fn)

    def configure_rendering(self, model: Any) -> None:
        """Change the MuJoCo model's appearance, but not its dynamics."""
        model.light_castshadow[:] = False  # shadows and reflections take most of the rendering time
        model.mat_reflectance[:] = 0
        model.geom("floor").size[:2] *= 3  # only the rendered floor is finite, and a fast robot leaves it

    def relabel_rewards(self, features: np.ndarray, _: np.ndarray, info_values: np.ndarray) -> np.ndarray:
        return info_values[:, 0] + self.compute_velocity_reward(features, info_values[:, 1:])


class TargetSpeed(Locomotion):
    """A task is a speed along x, in m/s."""

    info_keys = ("body_reward", "x_velocity")

    def get_task_features(self, params: Params) -> np.ndarray:
        return np.array([get_float_param(params, "velocity")])

    def compute_velocity_reward(self, features: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        return -abs(velocities[..., 0] - features[..., 0])

    def make_task_sampler(self, speed_range: tuple[float, float]) -> TaskSampler:
        return TaskSampler(lambda rng: {"velocity": rng.uniform(*speed_range)}, self.get_task_features)


def make_speed_instructions(robot: str, verb: str) -> InstructionGenerator:
    get_speed = partial(get_float_param, name="velocity")
    return InstructionGenerator(
        lambda params: f"Please {verb} at the target velocity of {get_speed(params):.2f}",
        lambda params, family, rng: templates.write_paraphrase(family, robot, get_speed(params), rng),
        templates.FAMILY_SPLITS,
    )
