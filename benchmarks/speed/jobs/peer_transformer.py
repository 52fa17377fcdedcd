"""d3rlpy's Decision Transformer at the paper's size: 3 x 128, one head, context 20, batch 128."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import d3rlpy
import numpy as np

from benchmarks.speed.jobs import time_action, time_steps
from benchmarks.speed.jobs.flops import count_flops
from benchmarks.speed.jobs.workload import EPISODE_STEPS, sample_episodes

CONTEXT, BATCH = 20, 128
WARMUP, EVAL_INTERVAL = 10, 10  # steps
TARGET_RETURNS = (-2.0, -4.0, -6.0, -8.0)


def _build_algorithm(
    observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray, rate: float = 1e-4
) -> tuple[Any, Callable[[], Any]]:
    """The algorithm for (E, T, size) episodes, and its training step."""
    terminals = np.zeros(rewards.shape)
    terminals[:, -1] = 1  # a termination: at a time limit, d3rlpy would leave the last step out
    flat = observations.reshape(-1, 4), actions.reshape(-1, 2), rewards.ravel(), terminals.ravel()
    dataset = d3rlpy.dataset.MDPDataset(*flat, action_space=d3rlpy.ActionSpace.CONTINUOUS)
    warmup = d3rlpy.optimizers.WarmupSchedulerFactory(warmup_steps=WARMUP)
    algorithm = d3rlpy.algos.DecisionTransformerConfig(
        batch_size=BATCH,
        context_size=CONTEXT,
        max_timestep=EPISODE_STEPS + 1,
        num_layers=3,
        num_heads=1,
        learning_rate=rate,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([128], exclude_last_activation=True),
        optim_factory=d3rlpy.optimizers.AdamWFactory(
            weight_decay=1e-4, clip_grad_norm=0.25, lr_scheduler_factory=warmup
        ),
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(flat[0].mean(0), flat[0].std(0)),
        reward_scaler=d3rlpy.preprocessing.MultiplyRewardScaler(0.1),
    ).create(device="cpu")
    algorithm.build_with_dataset(dataset)
    return algorithm, lambda: algorithm.update(dataset.sample_trajectory_batch(BATCH, CONTEXT))


def time_training_steps(steps: int) -> Iterator[dict[str, float]]:
    algorithm, step = _build_algorithm(*sample_episodes(EPISODE_STEPS))
    weights = sum(weight.numel() for weight in algorithm.impl.modules.transformer.parameters())
    work = {"flops": count_flops(step)[1], "weights": weights}
    while True:
        yield work | {"seconds": time_steps(step, steps)}


def time_actions() -> Iterator[float]:
    actor = _build_algorithm(*sample_episodes(EPISODE_STEPS))[0].as_stateful_wrapper(target_return=-5.0)
    act = partial(actor.predict, np.full(4, 0.1, np.float32), -0.5)
    while True:
        yield time_action(act, actor.reset, EPISODE_STEPS)


def train_to_target(episodes: str, rate: float, target: float, timeout: float) -> dict[str, float]:
    """CPU time, less evaluation, until one of TARGET_RETURNS gives `target` on the test goals."""
    d3rlpy.seed(0)
    data, eval_seconds = np.load(episodes), 0.0
    algorithm, step = _build_algorithm(data["observations"], data["actions"], data["rewards"], rate)
    for steps in count(EVAL_INTERVAL, EVAL_INTERVAL):
        for _ in range(EVAL_INTERVAL):
            step()
        seconds = time.process_time() - eval_seconds
        best = max(
            np.mean([_run_episode(algorithm, target_return, goal) for goal in data["goals"]])
            for target_return in TARGET_RETURNS
        )
        eval_seconds = time.process_time() - seconds
        print(f"d3rlpy: {best:.2f} after {steps} steps and {seconds:.0f} s")
        if best >= target or seconds > timeout:
            break
    return {"seconds": seconds, "steps": steps, "return": float(best)}


def _run_episode(algorithm: Any, target_return: float, goal: np.ndarray) -> float:
    """An episode of Point-Robot, reimplemented because the peers' environment has no t2da."""
    actor, position, rewards = algorithm.as_stateful_wrapper(target_return=target_return), np.zeros(2), [0.0]
    for _ in range(EPISODE_STEPS):
        position = position + 0.1 * actor.predict(np.float32([*position, *goal]), rewards[-1]).clip(-1, 1)
        rewards.append(-float(np.linalg.norm(position - goal)))
    return sum(rewards)
