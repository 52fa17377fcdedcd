"""One environment per task, stepped in lockstep for whole episodes.

Gymnasium's vector environments are not used, because their autoreset step would be stored as a transition.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np

from t2da.data.episodes import Episode
from t2da.data.frame_cache import store_frames
from t2da.data.options import ReadOptions
from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.features import FeatureMetadata
from t2da.runtime.images import compute_frame_size, resize_frame
from t2da.suites.base import Simulator
from t2da.suites.gym_adapter import DefensiveCopy, request_frames, split_observation, split_space

# (L, O) observations and (L, A) standard normal noise -> (L, A) actions in [-1, 1], for L tasks at once.
Policy = Callable[[np.ndarray, np.ndarray], np.ndarray]
NOISE_STEPS = 32  # sampled at once


@dataclass(frozen=True)
class EpisodeWithInfo(Episode):
    info_values: np.ndarray = field(kw_only=True)  # (T, N) entries of each step's info


class ActionBounds:
    """Converts between the networks' [-1, 1] and the environment's units."""

    def __init__(self, space: gym.spaces.Box) -> None:
        low, high = space.low.astype(np.float32), space.high.astype(np.float32)
        # Actions are stored in float32, which could round a float64 bound outwards.
        self.low = np.where(low < space.low, np.nextafter(low, high), low)
        self.high = np.where(high > space.high, np.nextafter(high, low), high)
        self.center, self.radius = (high + low) / 2, (high - low) / 2

    def denormalize_actions(self, actions: np.ndarray) -> np.ndarray:
        return (self.center + self.radius * actions).astype(np.float32).clip(self.low, self.high)

    def normalize_actions(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self.center) / np.where(self.radius > 0, self.radius, 1)


class VectorEnv:
    def __init__(
        self, simulator: Simulator, tasks: Sequence[Task], max_steps: int, threads: int, stack: ExitStack
    ) -> None:
        """Closing `stack` closes the environments and joins the threads."""
        self.simulator, self.tasks, self.max_steps = simulator, tasks, max_steps
        self.envs = [stack.enter_context(DefensiveCopy(simulator.make_env(task.params))) for task in tasks]
        self.info_keys = simulator.collector_hooks.info_keys
        self.worker_count = threads if simulator.collector_hooks.use_threads else 1
        self.pool = stack.enter_context(ThreadPoolExecutor(self.worker_count))  # starts threads lazily
        self.image_sizes = {
            camera: compute_frame_size(space.shape or (), ReadOptions().image_size)
            for camera, space in split_space(self.envs[0].observation_space)[1].items()
        }
        self.records_frames = False  # whether episodes hold their cameras' frames
        observation_space, self.action_space = _get_common_spaces(tasks, self.envs)
        self.observation_size, self.action_size = observation_space.shape[0], self.action_space.shape[0]
        self.bounds = ActionBounds(self.action_space)

    def get_feature_metadata(self) -> FeatureMetadata:
        return replace(
            FeatureMetadata.from_sizes(self.observation_size, self.action_size),
            action_low=tuple(self.action_space.low.tolist()),
            action_high=tuple(self.action_space.high.tolist()),
            images=tuple(self.image_sizes.items()),
        )

    def run_episodes(self, tasks: np.ndarray, policy: Policy, seed: Sequence[int]) -> list[EpisodeWithInfo]:
        """One episode for each of (L,) distinct task indices, independent of all other episodes."""
        generators = [np.random.default_rng([*seed, task]) for task in tasks]
        envs = [self.envs[task] for task in tasks]
        observations = np.zeros((len(tasks), self.observation_size), np.float32)
        frame_logs: list[dict[str, list[np.ndarray]]] = [{} for _ in tasks]
        for index, env in enumerate(envs):
            request_frames(env, self.records_frames)
            observation, _ = env.reset(seed=int(generators[index].integers(2**31)))
            observations[index] = self._log_frames(observation, frame_logs[index])
        # Each entry is (L, ...). The rows of a finished episode are never read.
        observation_log = [observations.copy()]
        action_log, reward_log, info_log = (list[np.ndarray]() for _ in range(3))
        episodes: dict[int, EpisodeWithInfo] = {}
        while len(episodes) < len(tasks):
            running = [index for index in range(len(tasks)) if index not in episodes]
            if len(action_log) == self.max_steps:
                raise UserError(
                    f"An episode of task {self.tasks[tasks[running[0]]].name!r} had not ended after "
                    f"{self.max_steps} steps. Give it a time limit, or raise collect.longest_episode."
                )
            if not (offset := len(action_log) % NOISE_STEPS):
                shape = NOISE_STEPS, self.action_size
                noise = np.stack([rng.standard_normal(shape, np.float32) for rng in generators], 1)
            actions = self.bounds.denormalize_actions(policy(observations, noise[offset]))
            env_actions = actions.astype(self.action_space.dtype)
            rewards = np.zeros(len(tasks), np.float32)
            info_values = np.zeros((len(tasks), len(self.info_keys)), np.float32)
            terminations = {}
            results = self._step_envs([(envs[index], env_actions[index]) for index in running])
            for index, result in zip(running, results, strict=True):
                observation, rewards[index], terminated, truncated, info = result
                observations[index] = self._log_frames(observation, frame_logs[index])
                if self.info_keys:
                    info_values[index] = [info[key] for key in self.info_keys]
                if terminated or truncated:
                    terminations[index] = bool(terminated)
            self._check_finite(tasks, observations, rewards)
            observation_log.append(observations.copy())
            action_log.append(actions)
            reward_log.append(rewards)
            info_log.append(info_values)
            if not terminations:
                continue
            logs, ended = (observation_log, action_log, reward_log, info_log), np.array([*terminations])
            stacked = [np.stack([step[ended] for step in log], 1) for log in logs]
            for (index, terminated), *arrays, episode_info in zip(
                terminations.items(), *stacked, strict=True
            ):
                episodes[index] = EpisodeWithInfo(
                    arrays[0],
                    arrays[1],
                    arrays[2],
                    terminated,
                    int(tasks[index]),
                    frames={camera: store_frames(log) for camera, log in frame_logs[index].items()},
                    info_values=episode_info,
                )
        return [episodes[index] for index in range(len(tasks))]

    def _log_frames(self, observation: Any, frame_log: dict[str, list[np.ndarray]]) -> np.ndarray:
        """Returns the observation's flat values, which are all that SAC sees."""
        values, frames = split_observation(observation)
        if self.records_frames:
            for camera, frame in frames.items():
                frame_log.setdefault(camera, []).append(resize_frame(frame, self.image_sizes[camera]))
        return values

    def _step_envs(self, pairs: list[tuple[gym.Env, np.ndarray]]) -> list[tuple[Any, ...]]:
        """Each environment's step result, in order. The calling thread is one of the workers."""

        def step_chunk(worker: int) -> list[tuple[Any, ...]]:
            start, stop = (len(pairs) * edge // self.worker_count for edge in (worker, worker + 1))
            return [env.step(action) for env, action in pairs[start:stop]]

        futures = [self.pool.submit(step_chunk, worker) for worker in range(1, self.worker_count)]
        return step_chunk(0) + [result for future in futures for result in future.result()]

    def _check_finite(self, tasks: np.ndarray, observations: np.ndarray, rewards: np.ndarray) -> None:
        finite = np.isfinite(observations).all(axis=1) & np.isfinite(rewards)
        if not finite.all():
            name = self.tasks[tasks[finite.argmin()]].name
            raise UserError(f"Task {name!r} gave an observation or reward that is NaN or infinite.")


@contextmanager
def open_vector_env(
    simulator: Simulator, tasks: Sequence[Task], max_steps: int, threads: int
) -> Iterator[VectorEnv]:
    with ExitStack() as stack:
        yield VectorEnv(simulator, tasks, max_steps, threads, stack)


def _get_common_spaces(
    tasks: Sequence[Task], envs: Sequence[gym.Env]
) -> tuple[gym.spaces.Box, gym.spaces.Box]:
    observation_space = _require_flat_box(split_space(envs[0].observation_space)[0], "observation")
    if observation_space.shape == (0,):
        raise UserError(
            "SAC learns from a state, but the environment observes only images. Add a state entry."
        )
    action_space = _require_flat_box(envs[0].action_space, "action")
    if not action_space.is_bounded() or not np.issubdtype(action_space.dtype, np.floating):
        raise UserError(f"SAC needs continuous actions with finite bounds, not {action_space}.")
    for task, env in zip(tasks, envs, strict=True):
        if (
            split_space(env.observation_space)[0].shape != observation_space.shape
            or env.action_space != action_space
        ):
            raise UserError(
                f"Tasks {tasks[0].name!r} and {task.name!r} differ in their observation size or action "
                "space. The tasks of one dataset must share both."
            )
    return observation_space, action_space


def _require_flat_box(space: gym.Space, name: str) -> gym.spaces.Box:
    if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
        raise UserError(f"Collecting needs a one-dimensional Box as the {name} space, not {space}.")
    return space
