"""Point-Robot: walk from the origin to a goal in the plane. The unit is the meter."""

import math
from random import Random
from typing import Any

import gymnasium as gym
import numpy as np

from t2da.data.tasks import Params
from t2da.suites.base import (
    CollectorHooks,
    EvaluationSpec,
    InstructionGenerator,
    Simulator,
    Suite,
    TaskSampler,
    get_float_param,
)
from t2da.suites.templates import point_robot as templates

INSTRUCTION = "Please navigate to the goal position of ({:.2f}, {:.2f})"
ENV_ID = "t2da/PointRobot-v0"
EPISODE_STEPS = 20
STEP_LENGTH = 0.1

_NARROW = {"width": 64, "bfloat16": False}
_PROMPTED = _NARROW | {"steps": 2000, "context": 1, "prompt_episodes": 0}
_ACTOR_CRITIC = {"width": 64, "steps": 3000, "discount": 0.8}
SMALL: dict[str, dict[str, Any]] = {
    # The position is the whole state. With history, behavior cloning copies its last action, good or bad.
    "transformer": {"context": 1, "batch": 256, "steps": 1500, "target": 0.8},
    "csro": _ACTOR_CRITIC | {"context": 256, "code": 20, "exploration": 1.0},
    "unicorn": _ACTOR_CRITIC | {"discount": 0.5},
    "ad": _NARROW | {"steps": 1500},
    "bc-z": _NARROW | {"steps": 2000, "width": 128},
    "baku": _NARROW | {"steps": 2500, "chunk": 4},
    "prompt-dt": _PROMPTED | {"prompt": 20, "batch": 48, "target": 0.5},
    "meta-dt": _PROMPTED
    | {"batch": 160, "target": 0.3, "model_steps": 12_000}
    | {"model_rate": 1e-2, "model_batch": 192},
    "meta-diffuser": _NARROW | {"steps": 1500, "model_steps": 1500},
    "dt": _NARROW | {"steps": 1500, "context": 3},
    "dd": _NARROW | {"steps": 2000},
}
_PAPER_CRITIC = {"tasks": 16, "discount": 0.9, "reward_scale": 100, "alpha": 0}
PAPER: dict[str, dict[str, Any]] = {
    "csro": _PAPER_CRITIC | {"steps": 65_000, "context": 1024, "club": 25},
    "unicorn": _PAPER_CRITIC,
    "ad": {"width": 128, "batch": 32},
    "meta-dt": {"steps": 100_000},
    "meta-diffuser": {"history": 4, "horizon": 4, "guidance": 1.2, "condition_dropout": 0.3}
    | {"dynamics_weight": 0.5},
}


class PointRobotEnv(gym.Env):
    """An action moves each axis by up to 0.1. The reward is minus the new position's distance to the goal."""

    def __init__(self, goal_x: float = 0.0, goal_y: float = 0.0) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (2,), np.float32)
        self.goal = np.array([goal_x, goal_y], dtype=float)
        self.position = np.zeros(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = np.zeros(2)
        return self.position.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.position = self.position + STEP_LENGTH * np.minimum(np.maximum(action, -1, dtype=float), 1)
        distance = math.dist(self.position.tolist(), self.goal.tolist())
        return self.position.astype(np.float32), -distance, False, False, {}


gym.register(ENV_ID, entry_point=f"{__name__}:PointRobotEnv", max_episode_steps=EPISODE_STEPS)


class PointRobot(Simulator):
    name = "point-robot"
    episode_steps = EPISODE_STEPS

    def make_env(self, params: Params, render: bool = False) -> gym.Env:
        goal_x, goal_y = get_goal(params)
        return gym.make(ENV_ID, goal_x=goal_x, goal_y=goal_y, disable_env_checker=True)


def get_goal(params: Params) -> tuple[float, float]:
    return get_float_param(params, "goal_x"), get_float_param(params, "goal_y")


def compute_optimal_return(params: Params) -> float:
    """Each axis moves at full speed until it arrives."""
    traveled = STEP_LENGTH * np.arange(1, EPISODE_STEPS + 1)[:, None]  # (T, 1)
    remaining = np.maximum(np.abs(get_goal(params)) - traveled, 0)  # (T, 2)
    return -float(np.linalg.norm(remaining, axis=1).sum())


def write_unpaired_instructions(count: int, rng: Random) -> list[list[str]]:
    """No training goal is on an axis, so these show that an omitted coordinate is zero."""
    goals = [rng.sample([rng.choice((1, -1)) * rng.randint(5, 100) / 100, 0.0], 2) for _ in range(count // 4)]
    groups = [[INSTRUCTION.format(x, y), templates.write_single_axis(x, y, rng)] for x, y in goals]
    return [*groups, [INSTRUCTION.format(0, 0), *templates.list_origin_instructions()]]


SUITE = Suite(
    PointRobot(),
    TaskSampler(
        # The paper's text says [-0.5, 0.5], but its authors' data and its returns have [-1, 1].
        lambda rng: {"goal_x": rng.uniform(-1, 1), "goal_y": rng.uniform(-1, 1)},
        lambda params: np.array(get_goal(params), dtype=np.float32),
    ),
    InstructionGenerator(
        lambda params: INSTRUCTION.format(*get_goal(params)),
        lambda params, family, rng: templates.write_paraphrase(family, *get_goal(params), rng),
        templates.FAMILY_SPLITS,
        write_unpaired_instructions,
    ),
    EvaluationSpec(
        compute_optimal_return=compute_optimal_return, path_axes=(0, 1), get_goal_position=get_goal
    ),
    CollectorHooks(relabel_rewards=lambda goals, positions, _: -np.linalg.norm(positions - goals, axis=-1)),
    {"small": SMALL, "paper": PAPER},
)
