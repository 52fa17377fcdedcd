"""Stable-Baselines3's SAC on one Cheetah-Vel task."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

EPISODE_STEPS, EVAL_INTERVAL, EVAL_EPISODES = 200, 1000, 3


class CheetahVel(gym.Wrapper):
    """The suite's task, reimplemented because the peers' environment has no t2da."""

    def __init__(self, velocity: float, scales: list[float]) -> None:
        env = gym.make("HalfCheetah-v5", EPISODE_STEPS, forward_reward_weight=0, ctrl_cost_weight=0.05)
        super().__init__(gym.wrappers.TransformObservation(env, lambda obs: obs * scales, None))
        self.velocity = velocity

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, cost, terminated, truncated, info = self.env.step(action)
        return observation, cost - abs(info["x_velocity"] - self.velocity), terminated, truncated, info


def train_to_target(
    velocity: float, target: float, hyperparameters: dict[str, Any], timeout: float
) -> dict[str, float]:
    """CPU time of learning alone, until the mean action reaches `target`, with t2da's `hyperparameters`."""
    env, eval_env = (Monitor(CheetahVel(velocity, hyperparameters["scales"])) for _ in range(2))
    model = SAC(
        "MlpPolicy",
        env,
        learning_rate=hyperparameters["learning_rate"],
        learning_starts=EVAL_INTERVAL,
        gamma=hyperparameters["discount"],
        tau=hyperparameters["soft_update"],
        ent_coef=f"auto_{hyperparameters['entropy_weight']}",
        target_entropy=hyperparameters["target_entropy"] * env.action_space.shape[0],
        seed=0,
        device="cpu",
    )
    eval_env.reset(seed=0)
    seconds, best = 0.0, -np.inf
    while best < target and seconds < timeout:
        started = time.process_time()
        model.learn(EVAL_INTERVAL, reset_num_timesteps=False)
        seconds += time.process_time() - started
        best = max(best, evaluate_policy(model, eval_env, EVAL_EPISODES)[0])
        print(f"Stable-Baselines3: {best:.1f} of {target:.1f} after {seconds:.0f} s")
    return {"seconds": seconds, "steps": model.num_timesteps, "return": float(best)}
