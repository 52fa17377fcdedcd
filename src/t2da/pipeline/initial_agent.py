"""The saved agent that a run starts from: what the run inherits, and which data and settings fit it."""

import copy
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from t2da.agent import Agent
from t2da.agent.serialization import AGENT_DIRECTORY, TEXT_MODEL_DIRECTORY, find_agent_directory, load
from t2da.data.dataset import Dataset
from t2da.data.episodes import Episodes
from t2da.data.frames import Frames
from t2da.data.processors import Normalizer
from t2da.errors import UserError
from t2da.features import FeatureMetadata
from t2da.files import write_atomically
from t2da.pipeline.presets import Overrides
from t2da.pipeline.run_directory import RunDirectory
from t2da.pipeline.settings import SECTIONS, Settings
from t2da.training.updaters import TrainingSettings

PERIOD_TOLERANCE = 0.05
ACTION_RANGE_TOLERANCE = 0.01  # of the range; a smaller excess is clipped


def load_initial_agent(path: Path, run: Path, policy: str | None, device: str) -> Agent:
    if find_agent_directory(path).resolve() == (run / AGENT_DIRECTORY).resolve():
        raise UserError(f"--initial-agent {path} is the agent of --out {run}. Pass a new --out.")
    agent = load(path, device)
    if policy not in (None, agent.metadata.policy):
        raise UserError(
            f"--policy {policy} cannot be used with --initial-agent, whose policy is {agent.metadata.policy}."
        )
    return agent


def copy_bundled_text_model(path: Path, run: Path) -> None:
    """If the initial agent at `path` bundles its text model, the original may be unavailable."""
    source, target = (find_agent_directory(each) / TEXT_MODEL_DIRECTORY for each in (path, run))
    if source.is_dir() and not target.exists():
        with write_atomically(target) as temporary_path:
            shutil.copytree(source, temporary_path)


def get_inherited_settings(agent: Agent, path: Path) -> Overrides:
    """The agent's image size, language and policy settings, and its run's `rank` and `improve`."""
    manifest = RunDirectory(find_agent_directory(path).parent).read_manifest()
    stored = manifest.settings if manifest else {}
    inherited = {
        stage: {
            key: stored[name] for key in SECTIONS[stage].model_fields if (name := f"{stage}.{key}") in stored
        }
        for stage in ("rank", "improve")
    }
    images = agent.signals.images
    follows_data = {"steps"} if images else None
    return inherited | {
        "data": {"image_size": max((max(size) for _, size in images), default=0)},
        "language": agent.metadata.language.model_dump(),
        "policy": agent.inference_model.policy.settings.model_dump(exclude=follows_data),
    }


def require_same_networks(agent: Agent, settings: Settings) -> None:
    """Only the settings of the policy's optimization may differ from the agent's."""
    stages = (
        ("language", agent.metadata.language, settings.language, ()),
        ("policy", agent.inference_model.policy.settings, settings.policy, TrainingSettings.model_fields),
    )
    for stage, stored, requested, mutable in stages:
        for key, value in stored:
            if key not in mutable and getattr(requested, key) != value:
                raise UserError(
                    f"{stage}.{key}={getattr(requested, key)} cannot be used with --initial-agent, "
                    f"which has {value}."
                )
    if settings.joint.stages != "none":
        raise UserError(f"joint.stages={settings.joint.stages} cannot be used with --initial-agent.")


def match_features(agent: Agent, data: Dataset) -> Dataset:
    """`data` with the agent's feature metadata. Raises UserError, naming the features that do not fit."""
    expected, actual, episodes = agent.signals, data.signals, data.episodes
    for kind, names, actual_names, rows in (
        ("observations", expected.observations, actual.observations, episodes.observations),
        ("actions", expected.actions, actual.actions, episodes.actions),
    ):
        differences = {
            "the data lacks": [name for name in names if name not in actual_names],
            "the agent lacks": [name for name in actual_names if name not in names],
        }
        if details := [f"{label} {', '.join(items)}" for label, items in differences.items() if items]:
            raise UserError(f"The data's {kind} differ from the initial agent's: {'; '.join(details)}.")
        for name, codes in expected.categories:
            if name in names and len(
                unknown := np.setdiff1d(rows[:, actual_names.index(name)], np.float32(codes))
            ):
                raise UserError(f"{name} has the category {unknown[0]:g}, which the initial agent lacks.")
    if (
        expected.period
        and actual.period
        and not math.isclose(expected.period, actual.period, rel_tol=PERIOD_TOLERANCE)
    ):
        raise UserError(
            f"The data's period is {actual.period:g} s, and the initial agent's is {expected.period:g} s."
        )
    if agent.needs_rewards and episodes.rewards is None:
        raise UserError("The initial agent is conditioned on rewards, and this data has none.")
    if (actual.observations, actual.actions) != (expected.observations, expected.actions):
        episodes = replace(
            episodes,
            observations=episodes.observations.take(
                list(map(actual.observations.index, expected.observations)), 1
            ),
            actions=episodes.actions.take(list(map(actual.actions.index, expected.actions)), 1),
        )
    episodes = replace(episodes, frames=_match_cameras(expected, episodes))
    return replace(data, episodes=episodes, signals=expected)


def _match_cameras(expected: FeatureMetadata, episodes: Episodes) -> dict[str, Frames]:
    """The frames of the agent's cameras. Other cameras are dropped."""
    for key, size in expected.images:
        if key not in episodes.frames:
            raise UserError(f"The data lacks the initial agent's camera {key!r}.")
        if episodes.frames[key].size != size:
            raise UserError(
                f"The camera {key!r} has the size {episodes.frames[key].size}, and the initial agent's has "
                f"{size}. Read frames of that aspect ratio with image_size={max(size)}."
            )
    return {key: episodes.frames[key] for key, _ in expected.images}


def extend_normalizer(initial: Normalizer, data: Dataset) -> Normalizer:
    """`initial`, with its ranges widened to cover `data`. Observations retain their mean and scale."""
    result = copy.deepcopy(initial)
    undeclared = replace(data.signals, action_low=None, action_high=None)
    fitted = Normalizer.from_dataset(replace(data, signals=undeclared)).to(initial.action_low.device)
    result.observation_low = torch.minimum(initial.observation_low, fitted.observation_low)
    result.observation_high = torch.maximum(initial.observation_high, fitted.observation_high)
    was_constant = initial.observation_scale == 0
    result.observation_scale = torch.where(was_constant, fitted.observation_scale, initial.observation_scale)
    tolerance = ACTION_RANGE_TOLERANCE * (initial.action_high - initial.action_low)
    is_lower = fitted.action_low < initial.action_low - tolerance
    is_higher = fitted.action_high > initial.action_high + tolerance
    result.action_low = torch.where(is_lower, fitted.action_low, initial.action_low)
    result.action_high = torch.where(is_higher, fitted.action_high, initial.action_high)
    bounds = torch.stack([initial.action_low, initial.action_high])
    has_same_values = (bounds == fitted.action_low).any(0) & (bounds == fitted.action_high).any(0)
    result.two_valued = initial.two_valued * fitted.two_valued * has_same_values
    return result
