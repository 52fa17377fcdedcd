"""Offline improvement against imitation, by true returns on unseen tasks.

python -m benchmarks.improvement AUTHORS_POINT_ROBOT_DATA [--runs DIRECTORY] [--seeds 0 1 2] [--only NAME ...]

No language stage is trained: a task's embedding is its standardized parameters.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch

from benchmarks.markdown import format_table
from benchmarks.results_table import BenchmarkTable, parse_arguments
from t2da.data import read_dataset
from t2da.data.dataset import Dataset, FeatureMetadata
from t2da.data.episodes import Episode, Episodes
from t2da.data.processors import Normalizer
from t2da.data.tasks import Params, Task
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.improvement.model_based import TARGET_RANK, improve_policy, train_bc_policy
from t2da.improvement.settings import ImproveSettings
from t2da.pipeline.collect import collect_data
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.policies.mlp import MlpPolicy
from t2da.policies.return_conditioning import RankSettings, ReturnConditions, compute_ranks
from t2da.training.device import DeviceSettings
from t2da.training.trainer import Trainer
from tests.improvement import control_problems as problems
from tests.problems import Cart, Mixer, Problem, Tank

TRAINING_TASKS, TEST_TASKS, EPISODES_PER_TASK, TEST_EPISODES_PER_TASK = 24, 16, 20, 8
# Each name is a problem and its logs. The checks and their limits were chosen on the first group only.
DEVELOPMENT = (
    "point-robot, authors",
    "point-robot, suite",
    "oven, proportional",
    "cart, mixed",
    "tank, mixed",
    "mixer, mixed",
    "cart, near-expert",
    "pusher, near-expert",
    "magnet, mixed",
    "gate, mixed",
    "breaker, near-expert",
    "traction, near-expert",
    "press, mixed",
)
HELD_OUT = (
    "gearbox, mixed",
    "shuttle, mixed",
    "valve, mixed",
    "pump, near-expert",
    "boom, near-expert",
)
COLUMNS = ["random", "controller", "imitation", "improvement", "gain_%", "failed_check"]

type Controller = Callable[[Problem, int], np.ndarray]  # from the environment and the time to an action
type Behavior = Callable[[np.random.Generator], Controller]  # samples one episode's controller


def create_controller(rng: np.random.Generator, skill: float = 1.0, noise: float = 0.0) -> Controller:
    """The scripted controller, blended with a random action that is held for 8 steps, plus noise."""
    held_actions: dict[int, np.ndarray] = {}

    def compute_action(env: Problem, time: int) -> np.ndarray:
        low, high = env.bounds
        held = held_actions.setdefault(time // 8, rng.uniform(low, high, env.actions))
        action = skill * np.clip(env.compute_action(), low, high) + (1 - skill) * held
        return action + noise * (high - low) * rng.normal(size=env.actions)

    return compute_action


def sample_mixed_controller(rng: np.random.Generator) -> Controller:
    skill = rng.uniform()
    return create_controller(rng, skill, 0.2 * (1 - skill))


def sample_near_expert_controller(rng: np.random.Generator) -> Controller:
    return create_controller(rng, noise=rng.uniform(0.02, 0.12))


def sample_proportional_controller(rng: np.random.Generator) -> Controller:
    """The oven's operators in docs/own-data.md."""
    gain = rng.uniform(0, 2)
    return lambda env, time: 40 + gain * (env.task["setpoint"] - env.state[:1]) + rng.normal(0, 15)


BEHAVIORS: dict[str, Behavior] = {
    "mixed": sample_mixed_controller,
    "near-expert": sample_near_expert_controller,
    "proportional": sample_proportional_controller,
}
PROBLEMS = {
    problem.__name__.lower(): problem
    for problem in (Cart, Tank, Mixer, *problems.SetpointProblem.__subclasses__())
}


def run_episode(env: Problem, controller: Controller, seed: int, task_index: int = 0) -> Episode:
    observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
    for time in range(env.steps):
        actions.append(np.clip(controller(env, time), *env.bounds))
        observation, reward, *_ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    return Episode(np.array(observations), np.array(actions), np.array(rewards), False, task_index)


def collect_dataset(
    problem: type[Problem], tasks: Sequence[Params], behavior: Behavior, seed: int
) -> Dataset:
    rng = np.random.default_rng(seed)
    episodes = [
        run_episode(problem(**params), behavior(rng), int(rng.integers(1 << 31)), index)
        for index, params in enumerate(tasks)
        for _ in range(EPISODES_PER_TASK)
    ]
    table = tuple(Task(f"task_{index}", "train", (str(params),)) for index, params in enumerate(tasks))
    metadata = FeatureMetadata.from_sizes(len(problem.columns), problem.actions)
    return Dataset(table, Episodes.concatenate_episodes(episodes), metadata)


def embed_tasks(tasks: Sequence[Params]) -> torch.Tensor:
    values = torch.tensor([list(params.values()) for params in tasks], dtype=torch.float32)
    return (values - values.mean(0)) / values.std(0)


@torch.no_grad()
def measure_policy_return(
    policy: MlpPolicy,
    normalizer: Normalizer,
    envs: Sequence[Problem],
    embeddings: torch.Tensor,
    condition: float,
) -> float:
    observations, total = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)], 0.0
    conditions = torch.full((len(envs), 1), condition)
    for _ in range(envs[0].steps):
        states = normalizer.normalize_observations(torch.from_numpy(np.array(observations)))
        actions = normalizer.denormalize_actions(policy.predict_actions(embeddings, states, conditions))
        transitions = [env.step(action) for env, action in zip(envs, actions.numpy(), strict=True)]
        observations, rewards, *_ = zip(*transitions, strict=True)
        total += float(np.mean(rewards))
    return total


def measure_controller_return(envs: Sequence[Problem], skill: float) -> float:
    rng = np.random.default_rng(0)
    episodes = [run_episode(env, create_controller(rng, skill), seed) for seed, env in enumerate(envs)]
    return float(np.mean([episode.rewards.sum() for episode in episodes]))


def load_problem(
    name: str, seed: int, authors_data: Path, output_directory: Path
) -> tuple[type[Problem], Dataset, list[Params]]:
    """The environment class, the training data, and the training and then the test tasks' parameters."""
    problem_name, logs = name.split(", ")
    if problem_name == "point-robot":
        data = (
            read_dataset(authors_data)
            if logs == "authors"
            else collect_data(problem_name, out=output_directory / "point-robot-data")
        )
        training = data.split("train")
        tasks = [*training.tasks, *(task for task in data.tasks if task.split == "test")]
        return problems.PointRobot, training, [task.params for task in tasks]
    problem, rng = PROBLEMS[problem_name], Random(seed)
    tasks = [problem.sample_task(rng)[1] for _ in range(TRAINING_TASKS + TEST_TASKS)]
    return problem, collect_dataset(problem, tasks[:TRAINING_TASKS], BEHAVIORS[logs], seed), tasks


def measure_improvement(
    problem: type[Problem], data: Dataset, tasks: Sequence[Params], trainer: Trainer
) -> dict[str, Any]:
    """The same MLP policy clones the logs, and the episodes that improvement generates, if any."""
    settings, task_count, values = ImproveSettings(), len(data.tasks), embed_tasks(tasks)
    normalizer, embeddings = Normalizer.from_dataset(data), TaskEmbeddings.from_matrix(values[:task_count])
    buffer = TrajectoryBuffer(data.episodes, normalizer)
    ranks = compute_ranks(buffer, embeddings, RankSettings(), (TARGET_RANK + 1) / 2, trainer)
    dataset = PolicyDataset(buffer, embeddings, ranks.values)
    envs = [problem(**params) for params in tasks[task_count:] * TEST_EPISODES_PER_TASK]
    test_values = values[task_count:].repeat(TEST_EPISODES_PER_TASK, 1)

    def measure_cloning(stage: str, dataset: PolicyDataset, condition: float) -> float:
        policy = train_bc_policy(stage, dataset, settings, trainer)
        return measure_policy_return(policy, normalizer, envs, test_values, condition)

    result = improve_policy(dataset, settings, trainer)
    imitation = improvement = measure_cloning("imitator", dataset, TARGET_RANK)
    if result.episodes and result.embeddings:
        generated = TrajectoryBuffer(result.episodes, normalizer)
        conditions = ReturnConditions.create_zeros(generated).values
        improvement = measure_cloning("policy", PolicyDataset(generated, result.embeddings, conditions), 0.0)
    random, controller = (measure_controller_return(envs, skill) for skill in (0, 1))
    gain = 100 * (improvement - imitation) / (max(controller, imitation, improvement) - random)
    failed_check = next((check.name for check in result.summary.checks if not check.passed), "")
    return dict(zip(COLUMNS, (random, controller, imitation, improvement, gain, failed_check), strict=True))


def format_results(table: BenchmarkTable, names: Sequence[str]) -> str:
    """Mean returns over seeds, the lowest gain, and the checks that rejected a model."""
    lines = []
    for name in names:
        if rows := table.select_rows(name):
            means = [f"{np.mean([float(row[column]) for row in rows]):.2f}" for column in COLUMNS[:4]]
            lowest_gain = min(float(row["gain_%"]) for row in rows)
            failed_checks = ", ".join(dict.fromkeys(row["failed_check"] or "none" for row in rows))
            lines.append([name, str(len(rows)), *means, f"{lowest_gain:.1f}", failed_checks])
    header = ["Problem, logs", "Seeds", *map(str.capitalize, COLUMNS[:4]), "Lowest gain %", "Failed check"]
    return format_table(header, lines)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, DEVELOPMENT + HELD_OUT, has_data=True)

    def measure_row(name: str, seed: int) -> dict[str, Any]:
        inputs = load_problem(name, seed, arguments.data, arguments.runs)
        return measure_improvement(*inputs, Trainer(DeviceSettings.detect_device("cpu"), seed))

    table = BenchmarkTable("improvement", COLUMNS)
    table.add_missing_rows(arguments.only, arguments.seeds, measure_row)
    print(format_results(table, DEVELOPMENT + HELD_OUT))
