"""t2da's training step and action, at Point-Robot's sizes. Their time is independent of the weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import t2da
from benchmarks.speed.jobs import time_action, time_steps
from benchmarks.speed.jobs.flops import count_flops
from benchmarks.speed.jobs.workload import EPISODE_STEPS, sample_episodes
from t2da.agent.inference_model import InferenceModel
from t2da.data.dataset import Dataset
from t2da.data.episodes import Episode, Episodes
from t2da.data.processors import Normalizer
from t2da.data.tasks import Task
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.export import export_onnx
from t2da.features import FeatureMetadata
from t2da.pipeline.settings import resolve_settings
from t2da.policies import find_policy
from t2da.policies.base import PolicyDimensions
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.training.device import DeviceSettings
from t2da.training.heap import retain_freed_memory
from t2da.training.updaters import GradientUpdater

AgentConfigs = Mapping[str, Sequence[Any]]  # the arguments of `_build_agent`, by name


def time_training_steps(count: int, precision: str) -> Iterator[dict[str, float]]:
    """As in the trainer: sampling a batch, the gradient, clipping and AdamW."""
    episodes = Episodes.concatenate_episodes(
        [Episode(*parts, False, 0) for parts in zip(*sample_episodes(EPISODE_STEPS + 1), strict=True)]
    )
    data = Dataset((Task("task", "train", ("go",)),), episodes, FeatureMetadata.from_sizes(4, 2))
    buffer = TrajectoryBuffer(episodes, Normalizer.from_dataset(data))
    policy_dataset = PolicyDataset(
        buffer, TaskEmbeddings(torch.ones(1, 2), torch.zeros(1, dtype=torch.long)), buffer.rewards
    )
    settings = resolve_settings("paper", overrides=[{"policy": {"bfloat16": precision == "bfloat16"}}]).policy
    policy = find_policy("transformer")(settings, PolicyDimensions.from_dataset(policy_dataset))
    hardware = DeviceSettings.detect_device("cpu")
    updater = GradientUpdater(policy, lambda: policy(policy.sample_batch(policy_dataset)), settings, hardware)
    step = partial(updater.update, 0)
    with hardware.fork_rng(0), retain_freed_memory():
        work = {
            "flops": count_flops(step)[1],
            "weights": sum(weight.numel() for weight in policy.parameters()),
        }
        while True:
            yield work | {"seconds": time_steps(step, count)}


def _build_agent(
    base: t2da.Agent, preset: str, name: str, overrides: dict[str, Any], steps: int
) -> t2da.Agent:
    settings = resolve_settings(preset, name, overrides=[{"policy": overrides}]).policy
    policy = find_policy(name)(settings, replace(base.metadata.dimensions, episode_steps=steps)).eval()
    # The paper's agent lowers its target by each reward.
    metadata = base.metadata.model_copy(update={"condition_per_reward": 0.1 * (preset != "fast")})
    return t2da.Agent(
        InferenceModel(metadata, base.inference_model.normalizer, policy), base.instruction_processor
    )


def time_actions(run: str, configs: AgentConfigs, batch: int) -> Iterator[dict[str, dict[str, float]]]:
    base = t2da.load(run)
    instruction = base.metadata.instructions[0]
    agents = {name: _build_agent(base, *config) for name, config in configs.items()}

    def time_agent(agent: t2da.Agent, instruction: Any, shape: tuple[int, ...], count: int) -> float:
        actor, observation = agent.instruct(instruction, force=True), np.full((*shape, 2), 0.1, np.float32)
        act = partial(actor.act, observation, np.full(shape, -0.5) if agent.needs_rewards else None)
        return time_action(act, actor.reset, agent.inference_model.policy.dimensions.episode_steps, count)

    while True:
        yield {
            name: {
                "alone": time_agent(agent, instruction, (), 200),
                "batch": time_agent(agent, [instruction] * batch, (batch,), 5),
            }
            for name, agent in agents.items()
        }


def time_onnx_steps(run: str, configs: AgentConfigs) -> dict[str, float]:
    base = t2da.load(run)
    with TemporaryDirectory() as directory:
        return {
            name: export_onnx(_build_agent(base, *configs[name]), directory, policy_only=True).median_seconds
            for name in configs
        }
