"""Check, before any training, that an environment matches the data."""

from collections.abc import Mapping, Sequence
from contextlib import closing

import gymnasium as gym
import numpy as np

from t2da.data.dataset import Dataset
from t2da.data.frames import Frames
from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.evaluation.rollouts import run_rollouts
from t2da.features import FeatureMetadata
from t2da.runtime.images import resize_frame
from t2da.suites import Simulator
from t2da.suites.gym_adapter import split_space

MAX_DISTANCE = 3.0  # times the data's range
MAX_ASPECT_ERROR = 1.5  # pixels at the stored size, which is rounded
SAMPLED_FRAME_COUNT = 256
FRAME_CORRECTIONS = {
    "upside down": np.s_[::-1],
    "mirrored": np.s_[:, ::-1],
    "rotated by 180 degrees": np.s_[::-1, ::-1],
    "in reversed channel order (BGR)": np.s_[..., ::-1],
}


def check_spaces(simulator: Simulator, tasks: Sequence[Task], signals: FeatureMetadata) -> gym.spaces.Box:
    """Every task must make an environment of the data's sizes and cameras. Returns the action space."""
    for params in {tuple(task.params.items()): task.params for task in tasks}.values():
        with closing(simulator.make_env(params)) as env:
            state_space, camera_spaces = split_space(env.observation_space)
            spaces = {"observation": state_space, "action": env.action_space}
        _check_camera_spaces(simulator, camera_spaces, signals)
        for (role, space), names in zip(spaces.items(), (signals.observations, signals.actions), strict=True):
            if space.shape != (len(names),):
                raise UserError(
                    f"{simulator.name} has {role}s of shape {space.shape}, but the data's have "
                    f"{len(names)} values."
                )
    assert isinstance(spaces["action"], gym.spaces.Box)
    return spaces["action"]


def check_data(simulator: Simulator, tasks: Sequence[Task], data: Dataset) -> None:
    """`data` is the training split."""
    box, episodes, signals = check_spaces(simulator, tasks, data.signals), data.episodes, data.signals
    action_min, action_max = episodes.actions.min(0), episodes.actions.max(0)
    tolerance = 0.01 * (action_max - action_min) + 1e-6
    for index in np.flatnonzero((action_min < box.low - tolerance) | (action_max > box.high + tolerance)):
        raise UserError(
            f"The data's {signals.actions[index]} runs from {action_min[index]:g} to "
            f"{action_max[index]:g}, but {simulator.name} takes {box.low[index]:g} to {box.high[index]:g}. "
            "Are they in the same units, and was the log clipped?"
        )
    # One rollout with a logged action checks that episodes end, and gives an initial observation.
    max_steps = max(20 * int(episodes.lengths.max()), 2000)
    rollout = run_rollouts(
        lambda *_: episodes.actions[:1], simulator, [tasks[0].params], max_steps=max_steps
    )[0]
    initial, low, high = rollout.observations[0], episodes.observations.min(0), episodes.observations.max(0)
    margin = MAX_DISTANCE * (high - low)
    for index in np.flatnonzero((margin > 0) & ((initial < low - margin) | (initial > high + margin))):
        raise UserError(
            f"{simulator.name} starts {signals.observations[index]} at {initial[index]:g}, but in the data "
            f"it runs from {low[index]:g} to {high[index]:g}. Do the observations' order and units match?"
        )
    if episodes.frames:
        with closing(simulator.make_env(tasks[0].params)) as env:
            observation = env.reset(seed=0)[0]
        for camera, frames in episodes.frames.items():
            if mismatch := _find_frame_mismatch(resize_frame(observation[camera], frames.size), frames):
                raise UserError(
                    f"The camera {camera!r} of {simulator.name} is {mismatch}, compared with the data."
                )


def _check_camera_spaces(
    simulator: Simulator, spaces: Mapping[str, gym.Space], signals: FeatureMetadata
) -> None:
    """A frame of any resolution is resized, but another aspect ratio would distort it."""
    for camera, (height, width) in signals.images:
        if camera not in spaces:
            raise UserError(
                f"The data has the camera {camera!r}, but the cameras of {simulator.name} are: "
                f"{', '.join(spaces) or 'none'}."
            )
        env_height, env_width, *_ = spaces[camera].shape or ()
        scale = max(height, width) / max(env_height, env_width)
        if max(abs(env_height * scale - height), abs(env_width * scale - width)) > MAX_ASPECT_ERROR:
            raise UserError(
                f"The camera {camera!r} of {simulator.name} has height {env_height} and width {env_width}, "
                f"but the data's aspect ratio is {height}:{width}."
            )


def _find_frame_mismatch(frame: np.ndarray, frames: Frames) -> str | None:
    """If `frame` is an outlier of the data's, a key of FRAME_CORRECTIONS that makes it an inlier."""
    samples = frames.gather_frames(np.linspace(0, len(frames) - 1, SAMPLED_FRAME_COUNT).astype(int))
    mean = samples.mean(0, dtype=np.float32)
    radius = max(np.abs(sample - mean).mean() for sample in samples)
    if np.abs(frame - mean).mean() <= 2 * radius:
        return None
    distances = {name: np.abs(frame[index] - mean).mean() for name, index in FRAME_CORRECTIONS.items()}
    nearest = min(distances, key=distances.__getitem__)
    return nearest if distances[nearest] <= radius else None
