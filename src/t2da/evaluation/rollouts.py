"""Roll out episodes of many tasks, computing all the actions of a step as one batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
import numpy as np

from t2da.agent import Actor, Agent
from t2da.data.tasks import Params, Task
from t2da.errors import UserError
from t2da.evaluation.env_batch import (
    EnvBatch,
    ImageShapes,
    StepResult,
    WorkerEnvBatch,
    Workers,
    partition_tasks,
)
from t2da.suites import Simulator, Suite

MAX_EPISODE_STEPS = 100_000

# (B, O) observations and, after the first step, (B,) rewards -> (B, A) actions
ActionFunction = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
# The same, after a step that ends the episodes in a (B,) mask
FinishCallback = Callable[[np.ndarray, np.ndarray, np.ndarray], None]


@dataclass(frozen=True)
class Rollout:
    observations: np.ndarray  # (T + 1, O)
    actions: np.ndarray  # (T, A)
    rewards: np.ndarray  # (T,)
    terminated: bool
    outcomes: dict[str, float] = field(default_factory=dict)  # what the environment reports, such as success


class ActorPolicy:
    """An actor as an ActionFunction. It holds the latest frames, which are black if `blank_frames`."""

    def __init__(self, agent: Agent, actor: Actor, blank_frames: bool = False) -> None:
        self._agent, self._actor, self._blank_frames = agent, actor, blank_frames
        self._cameras = dict(agent.signals.images)
        self._frame_interval = agent.replan_interval if agent.inference_model.can_skip_policy else 1
        self._frames: dict[str, np.ndarray] = {}

    def __call__(self, observations: np.ndarray, rewards: np.ndarray | None) -> np.ndarray:
        """An agent that needs no rewards is given none."""
        actions = self._actor.act(
            self._add_frames(observations), rewards if self._agent.needs_rewards else None
        )
        return actions.reshape(len(observations), -1).astype(np.float32, copy=False)

    def finish_episodes(self, observations: np.ndarray, rewards: np.ndarray, ended: np.ndarray) -> None:
        self._actor.finish(self._add_frames(observations), rewards, ended=ended)

    def get_cameras(self, step: int) -> ImageShapes:
        """The cameras that the actor reads at an episode's `step`: none while it executes a chunk."""
        return {} if self._blank_frames or step % self._frame_interval else self._cameras

    def update_frames(self, results: Mapping[int, StepResult], batch_size: int) -> None:
        for camera, size in self._cameras.items():
            if camera not in self._frames:
                self._frames[camera] = np.zeros((batch_size, *size, 3), np.uint8)
            for index, result in results.items():
                if result.frames:
                    self._frames[camera][index] = result.frames[camera]

    def _add_frames(self, observations: np.ndarray) -> np.ndarray | dict[str, np.ndarray]:
        if not self._cameras:
            return observations
        return dict(zip(self._agent.signals.observations, observations.T, strict=True)) | self._frames


def make_action_function(
    agent: Agent,
    instructions: Sequence[str],
    seed: int = 0,
    force: bool = True,
    goals: np.ndarray | None = None,
) -> ActionFunction:
    return ActorPolicy(agent, agent.instruct(list(instructions), seed, force=force, goal=goals))


def get_goals(agent: Agent, simulator: Simulator, tasks: Sequence[Params]) -> np.ndarray | None:
    """(B, F) for a "w/ goal" baseline. No other agent learns anything of a task's parameters."""
    if not agent.metadata.with_goal:
        return None
    if not isinstance(simulator, Suite):
        raise UserError("This agent needs its task's goal, which only a suite defines. Pass --suite.")
    return np.stack([simulator.get_task_features(params) for params in tasks])


def run_trial(
    agent: Agent,
    simulator: Simulator,
    tasks: Sequence[Task],
    episodes: int,
    seed: int,
    workers: Workers = (),
    blank_frames: bool = False,
) -> list[list[Rollout]]:
    """Consecutive episodes of each task, by an actor that starts with an empty memory and keeps it.

    An agent without cross-episode memory runs only the last, whose seed is the same for all agents.
    """
    params, instructions = [task.params for task in tasks], [task.instruction for task in tasks]
    actor = agent.instruct(instructions, seed, force=True, goal=get_goals(agent, simulator, params))
    policy, rollouts = ActorPolicy(agent, actor, blank_frames), []
    run_episodes = partial(run_rollouts, policy, simulator, params, workers=workers)
    for remaining in range(episodes - 1 if agent.remembers else 0, 0, -1):
        rollouts.append(run_episodes(seed + (remaining << 64), on_finish=policy.finish_episodes))
        actor.reset()
    return [*rollouts, run_episodes(seed)]


def make_control_policies(agent: Agent, seed: int = 0) -> dict[str, ActionFunction]:
    """Zero actions and random ones, within the agent's bounds, keyed by their metric names."""
    (low, high), rng = agent.action_bounds, np.random.default_rng(seed)
    still, action_codes = np.zeros(len(low), np.float32).clip(low, high), agent.action_codes
    for index, codes in action_codes.items():
        still[index] = min(codes, key=abs)

    def sample_actions(observations: np.ndarray, rewards: np.ndarray | None) -> np.ndarray:
        actions = rng.uniform(low, high, (len(observations), len(low))).astype(np.float32)
        for index, codes in action_codes.items():
            actions[:, index] = rng.choice(codes, len(observations))
        return actions

    return {"still_return": lambda rows, _: np.tile(still, (len(rows), 1)), "random_return": sample_actions}


def run_rollouts(
    policy: ActionFunction,
    simulator: Simulator,
    tasks: Sequence[Params],
    seed: int = 0,
    first_env: gym.Env | None = None,
    max_steps: int = MAX_EPISODE_STEPS,
    on_finish: FinishCallback | None = None,
    workers: Workers = (),
) -> list[Rollout]:
    """Each episode's seed derives from `seed` and its index.

    `first_env`, a Recorder, runs task 0. Without it, `workers` run the environments if there are any.
    """
    info_metrics, count = simulator.evaluation_spec.info_metrics, len(tasks)
    envs = (
        WorkerEnvBatch(simulator, tasks, workers)
        if workers and not first_env
        else EnvBatch(simulator, partition_tasks(tasks, 1)[0], first_env)
    )
    get_cameras = policy.get_cameras if isinstance(policy, ActorPolicy) else lambda step: {}
    with closing(envs):
        seeds = np.random.SeedSequence(seed).generate_state(count).tolist()
        results = envs.reset_envs(dict(enumerate(seeds)), get_cameras(0))
        current = np.stack([results[index].observation for index in range(count)])
        observations, actions, rewards = [current], list[np.ndarray](), list[np.ndarray]()
        lengths, terminated, active = [0] * count, [False] * count, list(range(count))
        infos: list[list[Sequence[float]]] = [[] for _ in tasks]
        while active:
            if len(actions) == max_steps:
                raise UserError(
                    f"An episode of {simulator.name} did not end in {max_steps:,} steps. "
                    "Register it with max_episode_steps."
                )
            if isinstance(policy, ActorPolicy):
                policy.update_frames(results, count)
            actions.append(policy(current, rewards[-1] if rewards else None))
            results = envs.step_envs(
                {index: actions[-1][index] for index in active}, get_cameras(len(actions))
            )
            current, step_rewards, ended = current.copy(), np.zeros(count), np.zeros(count, bool)
            for index, result in results.items():
                current[index], step_rewards[index] = result.observation, result.reward
                terminated[index], ended[index] = result.terminated, result.terminated or result.truncated
                lengths[index] += 1
                infos[index].append(result.info_values)
            observations.append(current)
            rewards.append(step_rewards)
            if on_finish and ended.any():
                on_finish(current, step_rewards, ended)
            active = [index for index in active if not ended[index]]
    all_observations, all_actions, all_rewards = (
        np.stack(observations, 1),
        np.stack(actions, 1),
        np.stack(rewards, 1),
    )
    outcomes = [
        {
            name: aggregate(values)
            for (name, aggregate), values in zip(info_metrics.items(), zip(*steps, strict=True), strict=True)
        }
        for steps in infos
    ]
    return [
        Rollout(
            all_observations[index, : steps + 1],
            all_actions[index, :steps],
            all_rewards[index, :steps],
            terminated[index],
            outcomes[index],
        )
        for index, steps in enumerate(lengths)
    ]
