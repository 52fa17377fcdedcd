"""The interface of a world, and the task sampling, rollouts and CSV logging that all worlds share."""

import csv
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Vector = NDArray[np.float64]
type Policy = Callable[[Vector], Vector]

SPLITS = ("trained", "held_out")
MAX_ACTION_NOISE = 0.06  # standard deviation, as a fraction of the upper action bound


class Task(NamedTuple):
    verb: str
    object_index: int
    number: float


class World(ABC):
    """One episode. The constructor samples the initial state, independently of the task."""

    OBSERVATIONS: ClassVar[tuple[str, ...]]
    ACTIONS: ClassVar[tuple[str, ...]]
    ACTION_BOUNDS: ClassVar[tuple[float, float]]
    OBJECTS: ClassVar[tuple[str, ...]]
    TEMPLATES: ClassVar[Mapping[str, tuple[str, ...]]]  # by verb
    HELD_OUT: ClassVar[tuple[tuple[str, int], ...]]  # (verb, object_index)
    NUMBER_RANGE: ClassVar[tuple[float, float]]
    STEP_COUNT: ClassVar[int]

    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        self.task = task
        self.reset_state(rng)

    @abstractmethod
    def reset_state(self, rng: np.random.Generator) -> None: ...

    @abstractmethod
    def get_observation(self) -> Vector: ...

    @abstractmethod
    def apply_action(self, action: Vector) -> float:
        """Advance one step with an `action` within ACTION_BOUNDS, and return the reward."""

    @abstractmethod
    def is_successful(self) -> bool:
        """Valid after the last step."""

    @staticmethod
    @abstractmethod
    def compute_operator_action(task: Task, observation: Vector) -> Vector:
        """The scripted operator, which is stateless."""


def sample_episodes(
    world_type: type[World], split: str, episode_count: int, rng: np.random.Generator
) -> Iterator[tuple[World, str]]:
    """Yield (world, instruction), cycling through the (verb, object) combinations of `split`."""
    combinations = [
        combination
        for combination in product(world_type.TEMPLATES, range(len(world_type.OBJECTS)))
        if (combination in world_type.HELD_OUT) == (split == "held_out")
    ]
    for index in range(episode_count):
        verb, object_index = combinations[index % len(combinations)]
        number = round(rng.uniform(*world_type.NUMBER_RANGE), 2)
        template = str(rng.choice(world_type.TEMPLATES[verb]))
        instruction = template.format(object=world_type.OBJECTS[object_index], number=f"{number:g}")
        yield world_type(Task(verb, object_index, number), rng), instruction


def create_operator(world_type: type[World], task: Task, rng: np.random.Generator) -> Policy:
    """The operator for `task`, with Gaussian action noise whose scale is sampled once."""
    low, high = world_type.ACTION_BOUNDS
    scale = high * rng.uniform(0, MAX_ACTION_NOISE)
    return lambda observation: rng.normal(
        np.clip(world_type.compute_operator_action(task, observation), low, high), scale
    )


def run_episode(world: World, policy: Policy) -> Vector:
    """Return one row a step: the observation, the clipped action and the reward."""
    rows = []
    for _ in range(world.STEP_COUNT):
        observation = world.get_observation()
        action = np.clip(policy(observation), *world.ACTION_BOUNDS)
        rows.append([*observation, *action, world.apply_action(action)])
    return np.array(rows)


def write_log(world_type: type[World], path: Path, episode_count: int = 1400) -> float:
    """Write operator episodes of the trained combinations as CSV, and return their success rate."""
    rng, success_count = np.random.default_rng(0), 0
    observations = [f"obs_{name}" for name in world_type.OBSERVATIONS]
    actions = [f"action_{name}" for name in world_type.ACTIONS]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["episode", "instruction", *observations, *actions, "reward"])
        for index, (world, instruction) in enumerate(
            sample_episodes(world_type, "trained", episode_count, rng)
        ):
            rows = run_episode(world, create_operator(world_type, world.task, rng))
            writer.writerows([index, instruction, *row] for row in rows.round(4).tolist())
            success_count += world.is_successful()
    return success_count / episode_count
