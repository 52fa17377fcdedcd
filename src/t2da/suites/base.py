"""A suite and its components. Shapes: B batch, O observation, A action, F task features, N info values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import Random
from types import MappingProxyType
from typing import Any

import gymnasium as gym
import numpy as np
from numpy import ndarray

from t2da.data.tasks import Params, Split, Task
from t2da.errors import UserError
from t2da.features import FeatureMetadata
from t2da.suites.removed_hooks import REPLACEMENTS, SIMULATOR_HOOKS, describe_replacements

# {"all" or a preset: {stage: {key: value}}}. A policy's stage is its name.
type Defaults = Mapping[str, Mapping[str, Mapping[str, Any]]]


def get_float_param(params: Params, name: str) -> float:
    """A task's parameter, which may come from a user's task table."""
    if name not in params:
        raise UserError(f"A task has no {name}, which the environment needs. Give it in the task table.")
    value = params[name]
    with suppress(ValueError):
        if math.isfinite(float(value)):
            return float(value)
    raise UserError(f"A task's {name} must be a finite number, not {value!r}.")


@dataclass(frozen=True)
class TaskSampler:
    sample_params: Callable[[Random], Params]
    # The task as an (F,) vector, for a shared collector and the "w/ goal" baselines only.
    get_task_features: Callable[[Params], ndarray] | None = None
    fixed_tasks: Sequence[Task] = ()  # a finite benchmark, used instead of sampled tasks
    # Whether sampled parameters may serve a purpose: a split's name, or "fresh". Others are resampled.
    is_in_split: Callable[[Params, str], bool] = lambda params, purpose: True
    counts: Mapping[Split, int] = field(default_factory=lambda: {"train": 45, "validation": 40, "test": 5})


@dataclass(frozen=True)
class InstructionGenerator:
    write_instruction: Callable[[Params], str]  # the canonical instruction
    write_paraphrase: Callable[[Params, str, Random], str]  # in the named template family
    families: Mapping[Split, tuple[str, ...]]  # only those under "train" are trained on
    # Given the number of paraphrases: groups of equivalent instructions that need no trajectories, each with
    # the canonical one first. They teach an agent named points, and which quantities are zero if omitted.
    write_unpaired: Callable[[int, Random], list[list[str]]] = lambda count, rng: []


@dataclass(frozen=True)
class EvaluationSpec:
    # Keys of a step's info to report beside the return, and each one's reduction over an episode.
    info_metrics: Mapping[str, Callable[[Sequence[float]], float]] = field(default_factory=dict)
    headline_tasks: tuple[str, ...] = ()  # their mean return is also reported, to compare with a paper
    compute_optimal_return: Callable[[Params], float | None] = lambda params: None
    path_axes: tuple[int, int] | None = None  # the observation indices of a path plot
    get_goal_position: Callable[[Params], tuple[float, float] | None] = lambda params: None  # on that plot
    has_one_scene: bool = True  # False if tasks differ in their objects, so that a rollout must name one
    # A task's difficulty tier. The mean return of each tier is reported, and the mean of those.
    get_tier: Callable[[Params], str | None] = lambda params: None


@dataclass(frozen=True)
class Expert:
    """A planner that reads the environment's own state. A suite that has one is collected without SAC."""

    # An environment that was just reset -> a function that returns its next action, or None to give up.
    make_policy: Callable[[gym.Env], Callable[[], Any]]
    features: FeatureMetadata  # of the environment's flat observations and actions
    success_key: str  # the entry of a step's info that ends a successful episode
    # Gaussian noise is added to the executed actions, while the recorded ones stay clean, so that the data
    # shows how to correct errors. Each episode draws its standard deviation uniformly, up to this value.
    max_action_noise: float = 0.0


@dataclass(frozen=True)
class CollectorHooks:
    """Privileged knowledge that speeds up SAC. Datasets keep the true observations, rewards and flags."""

    info_keys: tuple[str, ...] = ()  # the N entries of a step's info that the hooks receive
    use_threads: bool = False  # faster if `step` mostly runs outside the GIL
    # A task's policy, from one observation to an action, for `collect.imitation`.
    make_scripted_policy: Callable[[Params], Callable[[ndarray], ndarray]] | None = None

    # For independent learners: (B, O) -> network inputs, and (B, N) -> (B,) reward bonus.
    build_independent_inputs: Callable[[ndarray], ndarray] = lambda observations: observations
    compute_independent_bonus: Callable[[ndarray], ndarray] = lambda values: np.zeros(len(values))

    # (B, F), (B, O) next observations and (B, N) -> (B,) rewards. It enables a shared learner.
    relabel_rewards: Callable[[ndarray, ndarray, ndarray], ndarray] | None = None
    # (B, F) and (B, O) -> network inputs.
    build_shared_inputs: Callable[[ndarray, ndarray], ndarray] = lambda task, state: np.hstack([state, task])
    # (B, F) -> (B, A, A) signed permutations from the networks' actions to the environment's.
    get_action_permutations: Callable[[ndarray], ndarray | None] = lambda features: None
    # (B, F) and (B, O) next observations -> (B,) reward bonus, and (B,) steps to treat as terminal.
    shape_shared_rewards: Callable[[ndarray, ndarray], tuple[ndarray, ndarray]] = lambda features, _: (
        np.zeros(len(features)),
        np.zeros(len(features), dtype=bool),
    )

    expert: Expert | None = None  # replaces SAC and all other hooks


class Simulator(ABC):
    """An environment for each task: enough to collect data and to evaluate an agent."""

    name: str
    renders: bool = False  # whether `make_env` supports `render`
    evaluation_spec: EvaluationSpec = EvaluationSpec()
    collector_hooks: CollectorHooks = CollectorHooks()
    defaults: Defaults = MappingProxyType({})

    def __init_subclass__(cls) -> None:
        if hooks := [hook for hook in SIMULATOR_HOOKS if hasattr(cls, hook)]:
            raise TypeError(f"{cls.__name__} overrides removed hooks: {describe_replacements(hooks)}")

    @abstractmethod
    def make_env(self, params: Params, render: bool = False) -> gym.Env:
        """An environment with flat Box spaces and finite episodes. With `render`, it renders RGB arrays.

        With cameras it observes a Dict: each camera's (H, W, 3) uint8 frame, and the flat values as "state".
        If it has the attribute `needs_frames`, that is set to False for steps whose frames are not read.
        """

    def get_default_params(self) -> Params:
        """Any task's parameters, for a rollout whose rewards are not used."""
        return {}


@dataclass(eq=False)
class Suite(Simulator):
    """A benchmark: a simulator with tasks and instructions. An omitted component is the simulator's."""

    simulator: Simulator
    task_sampler: TaskSampler
    instruction_generator: InstructionGenerator
    evaluation_spec: EvaluationSpec = Simulator.evaluation_spec
    collector_hooks: CollectorHooks = Simulator.collector_hooks
    defaults: Defaults = Simulator.defaults

    def __init_subclass__(cls) -> None:
        hooks = describe_replacements(hook for hook in REPLACEMENTS if hook in vars(cls))
        raise TypeError(f"{cls.__name__} subclasses Suite, which is built from components: {hooks}")

    def __post_init__(self) -> None:
        if not isinstance(self.simulator, Simulator):
            raise TypeError(f"simulator must be an instance of Simulator, not {self.simulator!r}")
        self.name, self.renders = self.simulator.name, self.simulator.renders
        for component in ("evaluation_spec", "collector_hooks", "defaults"):
            if getattr(self, component) is getattr(Simulator, component):
                setattr(self, component, getattr(self.simulator, component))

    def make_env(self, params: Params, render: bool = False) -> gym.Env:
        return self.simulator.make_env(params, render)

    def get_default_params(self) -> Params:
        return self.task_sampler.sample_params(Random(0))

    def get_task_features(self, params: Params) -> ndarray:
        if self.task_sampler.get_task_features is None:
            raise UserError(f"The tasks of {self.name} have no goal vector: get_task_features is None.")
        return self.task_sampler.get_task_features(params)

    def sample_tasks(self, purpose: str, split: Split, count: int) -> list[Task]:
        """`purpose` seeds the tasks, so a larger `count` extends a smaller. Fixed tasks repeat in order."""
        if fixed := self.task_sampler.fixed_tasks:
            pool = [task for task in fixed if task.split == split]
            pool = pool or [task for task in fixed if task.split == "train"]
            return [replace(pool[i % len(pool)], name=f"{purpose}_{i}", split=split) for i in range(count)]
        return list(self.iterate_tasks(purpose, split, count))

    def iterate_tasks(self, purpose: str, split: Split, count: int, seed: int = 0) -> Iterator[Task]:
        """Sampled tasks, lazily. Seed 0 gives those of `sample_tasks`."""
        sampler, rng = self.task_sampler, Random(f"{self.name}/{purpose}{f'/{seed}' if seed else ''}")
        for index in range(count):
            while not sampler.is_in_split(params := sampler.sample_params(rng), purpose):
                pass
            yield Task(
                f"{purpose}_{index}", split, (self.instruction_generator.write_instruction(params),), params
            )

    def list_tasks(self) -> list[Task]:
        """The fixed tasks, or as many sampled ones in each split as the sampler's `counts` say."""
        counts = self.task_sampler.counts
        sampled = (task for split, count in counts.items() for task in self.sample_tasks(split, split, count))
        return list(self.task_sampler.fixed_tasks or sampled)
