"""Evaluate an agent on held-out logged episodes: its actions, and its return in the dynamics model."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from t2da.agent import Agent
from t2da.data.dataset import Dataset
from t2da.data.processors import Normalizer
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.evaluation.metrics import Metrics
from t2da.evaluation.model_rollouts import MAX_MODEL_STEPS, run_agent_in_model
from t2da.evaluation.rollouts import ActionFunction, make_action_function, make_control_policies
from t2da.features import FeatureMetadata
from t2da.improvement.checks import check_replay_error
from t2da.improvement.ensemble import DynamicsEnsemble
from t2da.improvement.rollouts import ModelRollouts, RolloutPolicy, replay_actions, run_model_rollouts
from t2da.policies.dataset import TaskEmbeddings
from t2da.policies.mlp import MlpPolicy

SWAP_COUNT, SWAP_POOL_SIZE = 6, 32  # other tasks' instructions to try on each task, and to choose them from
CAMERA_SWAP_COUNT = 2  # each one encodes every frame again
BEST_FRACTION = 0.25
MAX_CLONED_PATH_ERROR = 0.5  # relative to a constant action's


class HeldOutEvaluator:
    """B held-out episodes, up to their first T steps, in normalized units. It uses torch's generator."""

    def __init__(self, agent: Agent, data: Dataset, normalizer: Normalizer) -> None:
        """`normalizer` is that of the models that the agent is compared with."""
        self.agent, self.data, self.normalizer = agent, data, normalizer
        self.buffer = buffer = TrajectoryBuffer(data.episodes, self.normalizer)
        self.steps = min(buffer.max_length, MAX_MODEL_STEPS)
        self.batch = buffer.get_batch(buffer.starts, chunk=self.steps)
        # (steps,) of the unmasked ones: those of the better half of the episodes, or all without rewards.
        returns = (normalizer.denormalize_rewards(self.batch.rewards) * self.batch.mask).sum(1)
        is_better = (returns >= returns.median()) | (buffer.rewards is None)
        self.better_steps = is_better.repeat_interleave(self.batch.mask.sum(1))
        # Each row has an instruction for every task. The first row is correct, and the others are swapped.
        self.instructions = [[task.instruction for task in data.tasks], *self._sample_swapped_instructions()]
        self.embeddings = [self._embed_instructions(row) for row in self.instructions]

    def _sample_swapped_instructions(self) -> list[list[str]]:
        trained = list(dict.fromkeys(self.agent.metadata.instructions))
        pool = [trained[index] for index in torch.randperm(len(trained))[:SWAP_POOL_SIZE].tolist()]
        choices = [[text for text in pool if text not in task.captions] for task in self.data.tasks]
        if not all(choices):
            return []
        return [
            [texts[(task + shift) % len(texts)] for task, texts in enumerate(choices)]
            for shift in range(CAMERA_SWAP_COUNT if self.data.signals.images else SWAP_COUNT)
        ]

    def _embed_instructions(self, instructions: Sequence[str]) -> TaskEmbeddings:
        embeddings = torch.from_numpy(self.agent.embed(instructions, force=True))
        return TaskEmbeddings.from_matrix(embeddings.to(self.buffer.device))

    def _expand_to_episodes(self, instructions: Sequence[str]) -> list[str]:
        return [instructions[task] for task in self.data.episodes.tasks]

    @cached_property
    def actions(self) -> Tensor:
        """(1 + swaps, B, T, A) the agent's action at each logged step, given the logged history."""
        return torch.stack([self._replay_episodes(instructions) for instructions in self.instructions])

    def _replay_episodes(self, instructions: Sequence[str], swap_frames: bool = False) -> Tensor:
        """(B, T, A) actions. `swap_frames` exchanges frames between episodes, or reverses a single one."""
        buffer, batch, episodes = self.buffer, self.batch, self.data.episodes
        rows, logged = batch.observation_rows.cpu().numpy(), buffer.actions[batch.rows].cpu().numpy()
        swapped_rows = np.roll(rows, len(rows) // 2, 0) if len(rows) > 1 else rows[:, ::-1]
        frame_rows = swapped_rows if swap_frames else rows
        rewards = self.normalizer.denormalize_rewards(batch.rewards).cpu().numpy()
        actor, steps = self.agent.instruct(self._expand_to_episodes(instructions), force=True), []
        for time in range(self.steps):
            frames = {
                key: camera.gather_frames(frame_rows[:, time]) for key, camera in episodes.frames.items()
            }
            observation = build_observation(self.data.signals, episodes.observations[rows[:, time]], frames)
            reward, applied = (rewards[:, time - 1], logged[:, time - 1]) if time else (None, None)
            steps.append(actor.act(observation, reward, applied=applied))
        actions = np.stack(steps, 1, dtype=np.float32).reshape(logged.shape)
        return self.normalizer.normalize_actions(torch.from_numpy(actions).to(buffer.device))

    def compute_action_metrics(self) -> Metrics:
        logged, actions = self.batch.actions[self.batch.mask], self.actions[:, self.batch.mask]
        errors = (_shrink_actions(actions, logged) - logged).square().sum(-1)
        metrics = {
            "explained": self.compute_explained_variance(actions[0]),
            "swapped_explained": _compute_mean(list(map(self.compute_explained_variance, actions[1:]))),
            "own_advantage": self._compute_instruction_advantage(errors),
            "sampled": self.agent.inference_model.spec.noise_size > 0,
        }
        if self.agent.inference_model.spec.replan_interval > 1:
            metrics["open_loop"] = True
        if self.data.signals.images:
            swapped = self._replay_episodes(self.instructions[0], swap_frames=True)[self.batch.mask]
            metrics["swapped_frames_explained"] = self.compute_explained_variance(swapped)
        return metrics

    def compute_explained_variance(self, actions: Tensor) -> float:
        """Of the logged actions in the better episodes, from which a good agent departs least.

        `actions` is (steps, A), for the unmasked steps.
        """
        actions, logged = actions[self.better_steps], self.batch.actions[self.batch.mask][self.better_steps]
        variance = (logged - logged.mean(0)).square().sum()
        error = (_shrink_actions(actions[None], logged)[0] - logged).square().sum()
        return float(1 - error / variance) if variance > 0 else 0.0

    def _compute_instruction_advantage(self, errors: Tensor) -> float | None:
        """From (1 + swaps, steps) errors: the fraction of differences that favor the right instruction.

        It is 1 if no swapped instruction fits any task better, and 0.5 by chance. Synonyms weigh little.
        """
        if len(errors) == 1:
            return None
        tasks = self.batch.tasks[:, None].expand_as(self.batch.mask)[self.batch.mask]
        excess = errors.new_zeros(len(errors) - 1, self.buffer.task_count).index_add_(
            1, tasks, errors[1:] - errors[0]
        )
        return float(excess.clamp(min=0).sum() / excess.abs().sum()) if excess.any() else 0.5

    def compute_model_metrics(self, ensemble: DynamicsEnsemble, horizon: int) -> Metrics:
        """How well the model, given the agent's task embeddings, predicts these episodes."""
        buffer, batch, horizon = self.buffer, self.batch, min(horizon, self.steps)
        indices = (buffer.starts[:, None] + batch.times)[batch.mask].expand(ensemble.members, -1)
        errors = [ensemble.compute_errors(buffer, embeddings, indices) for embeddings in self.embeddings]
        reward_errors = torch.stack([reward.abs().mean(0) for reward, _ in errors])
        delta_errors = torch.stack([delta.abs().mean((0, 2)) for _, delta in errors])
        replayed = replay_actions(ensemble, batch, self.embeddings[0].primary[batch.tasks], horizon)
        drift = (replayed.states[:, :, 1:].mean(0) - batch.next_states[:, :horizon]).abs()
        return {
            "path_error": float(drift[batch.mask[:, :horizon]].mean()),
            "replay_error": check_replay_error(ensemble, buffer, self.embeddings[0], horizon).value,
            "own_advantage": self._compute_instruction_advantage(reward_errors + delta_errors),
            "reward_dependence": _compute_mean((reward_errors[1:] - reward_errors[0]).mean(1).tolist()),
        }

    def compute_path_match(self, ensemble: DynamicsEnsemble, bc_policy: MlpPolicy) -> float | None:
        """How near the agent stays to the logged paths in the model: 0 as a constant action, 1 as cloning.

        None if cloning does not follow them either.
        """
        batch, normalizer = self.batch, self.normalizer
        tasks = self.embeddings[0].primary[batch.tasks].expand(ensemble.members, -1, -1)
        start, mean_action = (batch.states[:, 0], tasks, self.steps), batch.actions[batch.mask].mean(0)

        def run_policy(policy: RolloutPolicy) -> ModelRollouts:
            return run_model_rollouts(ensemble, normalizer, policy, *start, stochastic=True)

        def compute_error(rollouts: ModelRollouts) -> float:
            return float((rollouts.states[:, :, 1:] - batch.next_states).abs()[:, batch.mask].mean())

        constant = compute_error(run_policy(lambda states, _: mean_action.expand(*states.shape[:2], -1)))
        conditions = torch.zeros_like(tasks[..., :1])
        cloned = compute_error(
            run_policy(lambda states, _: bc_policy.predict_actions(tasks, states, conditions))
        )
        if cloned >= MAX_CLONED_PATH_ERROR * constant:
            return None
        instructions = self._expand_to_episodes(self.instructions[0]) * ensemble.members
        rollouts = run_agent_in_model(
            make_action_function(self.agent, instructions), ensemble, normalizer, *start
        )
        return (constant - compute_error(rollouts)) / (constant - cloned)

    def estimate_returns(self, ensemble: DynamicsEnsemble, replay_error: float) -> Metrics:
        """Mean returns from these episodes' initial states, over each one's length, in the data's units."""
        agent, batch, normalizer = self.agent, self.batch, self.normalizer
        correct, *swaps = map(self._expand_to_episodes, self.instructions)
        policies: dict[str, ActionFunction] = {
            "mean_return": make_action_function(agent, correct * ensemble.members)
        }
        if swaps:
            swapped = [swaps[index % SWAP_COUNT][index] for index in range(len(correct))]
            policies["swapped_return"] = make_action_function(agent, swapped * ensemble.members)
        tasks = self.embeddings[0].primary[batch.tasks]
        rewards = {  # each (M, B, T)
            name: run_agent_in_model(
                policy, ensemble, normalizer, batch.states[:, 0], tasks, self.steps
            ).rewards
            for name, policy in (policies | make_control_policies(agent)).items()
        } | {"logged_return": batch.rewards[None]}
        returns = {
            name: (normalizer.denormalize_rewards(rewards[name]) * batch.mask).sum(-1) for name in rewards
        }
        member_returns = returns["mean_return"].mean(1)
        error = replay_error * float(normalizer.reward_scale * batch.mask.sum(1).float().mean())
        # The mean of mixed logs is a weak reference, so the agent is compared with the best episodes.
        control = max(returns["still_return"], returns["random_return"], key=Tensor.mean).mean(0)
        logged = returns["logged_return"][0]
        best = (logged - control).topk(math.ceil(BEST_FRACTION * len(logged))).indices
        return {name: float(returns[name].mean()) for name in returns} | {
            "spread": float((member_returns - member_returns.mean()).abs().max()) + error,
            "best_episodes": {
                "lowest_return": float(returns["mean_return"][:, best].mean(1).min()),
                "logged_return": float(logged[best].mean()),
                "blind_return": float(control[best].mean()),
            },
        }


def build_observation(signals: FeatureMetadata, vectors: np.ndarray, frames: Mapping[str, np.ndarray]) -> Any:
    """What a batched actor takes, from (B, O) `vectors` and each camera's (B, H, W, 3) frames."""
    return {**dict(zip(signals.observations, vectors.T, strict=True)), **frames} if frames else vectors


def _shrink_actions(actions: Tensor, logged: Tensor) -> Tensor:
    """Shrink (R, n, A) actions towards the mean of (n, A) `logged`, by the factor that best fits row 0.

    A good agent's actions are larger than those of mediocre logs, which is no error. The factor is at most 1.
    """
    mean = logged.mean(0)
    predicted, target = actions[0] - mean, logged - mean
    factor = ((predicted * target).sum() / predicted.square().sum().clamp(min=1e-12)).clamp(0, 1)
    return mean + factor * (actions - mean)


def _compute_mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if values else None
