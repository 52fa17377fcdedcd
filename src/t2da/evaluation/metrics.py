"""Zero-shot returns on a set of tasks, and those of control policies."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
import torch

from t2da.agent import Agent
from t2da.data.tasks import Split, Task
from t2da.evaluation.env_batch import Workers, start_workers
from t2da.evaluation.rollouts import Rollout, make_control_policies, run_rollouts, run_trial
from t2da.evaluation.settings import TRIAL
from t2da.suites import Simulator, Suite

MAX_OPEN_ENVS = 256  # open at once
MIN_WORKER_EPISODES = 8  # fewer do not repay a worker's start

Metrics = dict[str, Any]  # JSON values; docs/reports.md lists the keys


def run_trials(
    agent: Agent,
    simulator: Simulator,
    tasks: Sequence[Task],
    seed: int = 0,
    trial: int = TRIAL,
    workers: Workers = (),
    blank_frames: bool = False,
) -> list[tuple[Rollout, ...]]:
    """Each task's episodes under the aligned zero-shot protocol. A refused instruction is run too."""
    trials: list[tuple[Rollout, ...]] = []
    for start in range(0, len(tasks), MAX_OPEN_ENVS):
        chunk = tasks[start : start + MAX_OPEN_ENVS]
        trials += zip(
            *run_trial(agent, simulator, chunk, trial, seed + start, workers, blank_frames), strict=True
        )
    return trials


def run_tasks(
    agent: Agent, simulator: Simulator, tasks: Sequence[Task], seed: int = 0, trial: int = TRIAL
) -> list[Rollout]:
    """The episode of each task that is scored: its last."""
    return [episodes[-1] for episodes in run_trials(agent, simulator, tasks, seed, trial)]


def list_extra_inputs(agent: Agent) -> dict[str, bool]:
    """What an agent has beyond observations and its tasks' dataset instructions."""
    metadata = agent.metadata
    return {
        "rewards": agent.needs_rewards,
        "extra_captions": metadata.extra_instructions,
        "numbers_as_values": metadata.layout.slots.size > 0,
        "goal": metadata.with_goal,
    }


def compute_mean_return(rollouts: Sequence[Rollout]) -> float:
    return float(np.mean([rollout.rewards.sum() for rollout in rollouts]))


def compute_mean_outcomes(rollouts: Sequence[Rollout]) -> dict[str, float]:
    return {
        name: float(np.mean([rollout.outcomes[name] for rollout in rollouts]))
        for name in rollouts[0].outcomes
    }


def evaluate_tasks(
    agent: Agent,
    simulator: Simulator,
    tasks: Sequence[Task],
    episodes: int = 1,
    seed: int = 0,
    controls: bool = True,
    trial: int = TRIAL,
) -> Metrics:
    """`episodes` counts independent repeats, and `trial` their episodes for an agent that `remembers`."""
    repeated = list(tasks) * episodes
    # Rendering dominates with cameras. Other environments step faster than a worker is messaged.
    worker_count = min(torch.get_num_threads(), len(repeated) // MIN_WORKER_EPISODES)
    with start_workers(worker_count if agent.signals.images else 1) as workers:
        trials = run_trials(agent, simulator, repeated, seed, trial, workers)
        control_metrics = (
            _evaluate_controls(agent, simulator, tasks, episodes, seed, trial, workers) if controls else {}
        )
    trial_returns = np.reshape(
        [[rollout.rewards.sum() for rollout in episodes] for episodes in trials], (episodes, len(tasks), -1)
    )
    rollouts, returns = [episodes[-1] for episodes in trials], trial_returns[..., -1]
    refusal_reasons: list[str | None] = [None] * len(tasks)
    if agent.metadata.language.enabled:
        interpretations = agent.instruction_processor.interpret([task.instruction for task in tasks])
        refusal_reasons = [interpretation.refusal_reason for interpretation in interpretations]
    spec = simulator.evaluation_spec
    optima = [spec.compute_optimal_return(task.params) for task in tasks]
    known_optima = [optimum for optimum in optima if optimum is not None]
    optimum = float(np.mean(known_optima)) if len(known_optima) == len(tasks) else None
    metrics: Metrics = {
        "mean_return": float(returns.mean()),
        "first_episode_return": float(trial_returns[..., 0].mean()),
        "optimum": optimum,
        "mean_regret": None if optimum is None else optimum - float(returns.mean()),
        "refused": sum(reason is not None for reason in refusal_reasons),
        "episodes": episodes,
        "trial": trial_returns.shape[2],
        "given": list_extra_inputs(agent),
    }
    if spec.info_metrics:
        metrics |= {"reported": list(spec.info_metrics)} | compute_mean_outcomes(rollouts)
    by_name = dict(zip((task.name for task in tasks), returns.mean(0).tolist(), strict=True))
    if spec.headline_tasks and by_name.keys() >= set(spec.headline_tasks):
        metrics["headline_return"] = float(np.mean([by_name[name] for name in spec.headline_tasks]))
    metrics |= (
        _average_tiers([spec.get_tier(task.params) for task in tasks], returns.mean(0)) | control_metrics
    )
    rows = zip(tasks, returns.T, optima, refusal_reasons, strict=True)
    metrics["tasks"] = [
        {
            "task": task.name,
            "instruction": task.instruction,
            "return": float(task_returns.mean()),
            "returns": task_returns.tolist(),
            "trial_returns": trial_returns[:, index].tolist(),
            "optimum": task_optimum,
            "refusal": reason,
        }
        | compute_mean_outcomes(rollouts[index :: len(tasks)])
        for index, (task, task_returns, task_optimum, reason) in enumerate(rows)
    ]
    return metrics


def _average_tiers(tiers: Sequence[str | None], task_returns: np.ndarray) -> Metrics:
    """Each tier's mean return, and the unweighted mean of those. Empty unless every task has a tier."""
    if None in tiers:
        return {}
    means = {tier: float(task_returns[np.array(tiers) == tier].mean()) for tier in dict.fromkeys(tiers)}
    return {"tier_returns": means, "tier_mean_return": float(np.mean(list(means.values())))}


def _evaluate_controls(
    agent: Agent,
    simulator: Simulator,
    tasks: Sequence[Task],
    episodes: int,
    seed: int,
    trial: int,
    workers: Workers,
) -> Metrics:
    """The same episodes with another task's instruction, black frames, and zero or random actions."""

    def score_agent(repeated: Sequence[Task], blank_frames: bool = False) -> float:
        trials = run_trials(agent, simulator, repeated, seed, trial, workers, blank_frames)
        return compute_mean_return([episodes[-1] for episodes in trials])

    count = len(tasks)
    swapped = [  # each repeat moves the instructions one task further on
        replace(task, captions=tasks[(i + 1 + repeat % max(count - 1, 1)) % count].captions)
        for repeat in range(episodes)
        for i, task in enumerate(tasks)
    ]
    params = [task.params for task in swapped[:MAX_OPEN_ENVS]]
    policies = make_control_policies(agent, seed)
    metrics: Metrics = {
        name: compute_mean_return(run_rollouts(policy, simulator, params, seed, workers=workers))
        for name, policy in policies.items()
    }
    if agent.signals.images:
        metrics["blank_return"] = score_agent(list(tasks) * episodes, blank_frames=True)
    can_swap = count > 1 and agent.metadata.language.enabled
    return {"swapped_return": score_agent(swapped) if can_swap else None} | metrics


def evaluate_paraphrases(
    agent: Agent, suite: Suite, tasks: Sequence[Task], split: Split, seed: int = 0, trial: int = TRIAL
) -> dict[str, Metrics]:
    """The tasks again, in each template family that the suite holds out of training for this split."""
    metrics = {}
    generator, style = suite.instruction_generator, agent.metadata.language.caption_style
    for family in (name for name in generator.families[split] if name != style):
        rng = Random(f"{family}/{seed}")
        paraphrased = [
            replace(task, captions=(generator.write_paraphrase(task.params, family, rng),)) for task in tasks
        ]
        metrics[family] = evaluate_tasks(agent, suite, paraphrased, seed=seed, controls=False, trial=trial)
    return metrics
