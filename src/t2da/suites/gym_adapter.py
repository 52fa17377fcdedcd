"""Adapters for a user's Gymnasium environment."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from t2da.data.tasks import Params
from t2da.errors import UserError
from t2da.feature_names import flatten_mapping, flatten_observation, match_feature_name, strip_key_prefixes
from t2da.features import STATE
from t2da.runtime.images import convert_to_rgb, move_channels_last, resize_frame
from t2da.suites.base import Simulator
from t2da.suites.mujoco_common import preload_triton

BARE_IMAGE_KEY = "image"  # of an observation that is one image
VIDEO_HEIGHT = 384


class DefensiveCopy(gym.Wrapper):
    """Shares no array with the environment, which may edit its action or reuse its observation buffer."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return deepcopy(observation), info

    def step(self, action: Any) -> tuple:
        observation, *rest = self.env.step(deepcopy(action))
        return deepcopy(observation), *rest


def split_observation(observation: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The flat values of a Simulator's observation, and each camera's frame."""
    if not isinstance(observation, dict):
        return observation, {}
    frames = dict(observation)
    return frames.pop(STATE, np.empty(0, np.float32)), frames


def split_space(space: gym.Space) -> tuple[gym.Space, dict[str, gym.Space]]:
    """`split_observation` for an observation space."""
    if not isinstance(space, gym.spaces.Dict):
        return space, {}
    cameras = dict(space.spaces)
    return cameras.pop(STATE, gym.spaces.Box(0, 0, (0,))), cameras


def request_frames(env: gym.Env, needs_frames: bool) -> None:
    """Tell an environment that has the attribute `needs_frames` whether its next frames will be read."""
    if isinstance(env.observation_space, gym.spaces.Dict):
        env.set_wrapper_attr("needs_frames", needs_frames, force=False)


class GymSimulator(Simulator):
    """A task's parameters are the environment's keyword arguments."""

    def __init__(
        self, env_id: str, observation_names: Sequence[str] = (), cameras: Sequence[str] = ()
    ) -> None:
        """`env_id` may have Gymnasium's `module:ID` form. The other arguments are the data's, if known."""
        self.name, self.observation_names, self.cameras = env_id, tuple(observation_names), tuple(cameras)

    def __getstate__(self) -> tuple[dict[str, Any], EnvSpec | None]:
        """A worker process lacks the environments that this one registered."""
        return vars(self), gym.registry.get(self.name)

    def __setstate__(self, state: tuple[dict[str, Any], EnvSpec | None]) -> None:
        attributes, spec = state
        vars(self).update(attributes)
        if spec:
            gym.registry.setdefault(spec.id, spec)

    def make_env(self, params: Params, render: bool = False) -> gym.Env:
        """With cameras, `render` shows their frames."""
        if self.cameras:
            preload_triton()
        arguments = {**params, "render_mode": "rgb_array"} if render and not self.cameras else dict(params)
        try:
            env = gym.make(self.name, disable_env_checker=True, **arguments)  # type: ignore[arg-type]
        except Exception as error:  # the user's code can raise anything
            detail = f" with the task's parameters {dict(params)}" if params else ""
            raise UserError(f"Could not make the environment {self.name!r}{detail}: {error!r}") from error
        self.renders = bool(self.cameras) or "rgb_array" in env.metadata.get("render_modes", ())
        return FlattenSpaces(env, self.observation_names, self.cameras)


class FlattenSpaces(gym.ObservationWrapper):
    """The spaces of `Simulator.make_env`. A Dict is flattened as in the readers, to match the data."""

    def __init__(self, env: gym.Env, data_names: tuple[str, ...], data_cameras: tuple[str, ...] = ()) -> None:
        """With neither `data_names` nor `data_cameras`, every uint8 (H, W, 3) entry is a camera."""
        super().__init__(env)
        self.action_space = _flatten_action_space(env.action_space)
        sample = env.observation_space.sample()
        entries = _get_entries(sample)
        images = {key: value for key, value in entries.items() if _is_image(value)}
        if data_names or data_cameras:
            self.camera_keys = _match_cameras(data_cameras, images)
        else:
            self.camera_keys = {key: key for key, value in images.items() if value.shape[2:] == (3,)}
        self.names: tuple[str, ...] = ()
        if isinstance(sample, dict) and (data_names or not data_cameras):
            values = self._flatten_values(entries)
            env_names = tuple(name for name, value in values.items() if not isinstance(value, str))
            self.names = _order_names(env_names, data_names)
        vector, self.frames = split_observation(self.observation(sample))
        state_space = gym.spaces.Box(-np.inf, np.inf, vector.shape)
        frame_spaces = {
            key: gym.spaces.Box(0, 255, frame.shape, np.uint8) for key, frame in self.frames.items()
        }
        self.observation_space = (
            gym.spaces.Dict(frame_spaces | {STATE: state_space}) if self.frames else state_space
        )

    def observation(self, observation: object) -> np.ndarray | dict[str, np.ndarray]:
        if not self.camera_keys and not isinstance(observation, dict):
            return np.asarray(observation, dtype=np.float32).ravel()
        entries = _get_entries(observation)
        values = self._flatten_values(entries)
        vector = np.asarray([values[name] for name in self.names], dtype=np.float32)
        self.frames = {camera: _convert_frame(entries[key], key) for camera, key in self.camera_keys.items()}
        return self.frames | {STATE: vector} if self.frames else vector

    def render(self) -> Any:
        """Without a render mode, the cameras' last frames, side by side."""
        if self.render_mode == "rgb_array" or not self.frames:
            return self.env.render()
        sizes = [(VIDEO_HEIGHT, round(VIDEO_HEIGHT * f.shape[1] / f.shape[0])) for f in self.frames.values()]
        return np.hstack(list(map(resize_frame, self.frames.values(), sizes)))

    def _flatten_values(self, entries: Mapping[str, Any]) -> dict[str, float]:
        return flatten_observation({key: entries[key] for key in entries.keys() - self.camera_keys.values()})

    def step(self, action: np.ndarray) -> tuple:
        space = self.env.action_space
        values = np.array(action if np.issubdtype(space.dtype, np.floating) else np.rint(action), space.dtype)
        result = self.env.step(
            values.item() if isinstance(space, gym.spaces.Discrete) else values.reshape(space.shape or ())
        )
        if len(result) != 5:
            raise UserError(
                "The environment's step must return observation, reward, terminated, truncated and info, "
                f"but returned {len(result)} values."
            )
        return self.observation(result[0]), *result[1:]


def _get_entries(observation: object) -> dict[str, Any]:
    return flatten_mapping(observation) if isinstance(observation, dict) else {BARE_IMAGE_KEY: observation}


def _is_image(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and move_channels_last(value) is not None


def _convert_frame(value: object, key: str) -> np.ndarray:
    frame = np.asarray(value)
    if frame.dtype != np.uint8 or (channels_last := move_channels_last(frame)) is None:
        raise UserError(
            f"The environment's camera {key!r} gave {frame.dtype} {frame.shape}; expected a uint8 image."
        )
    return convert_to_rgb(channels_last)


def _match_cameras(data_cameras: Sequence[str], env_keys: Collection[str]) -> dict[str, str]:
    """The environment's key for each of the data's cameras. If both have only one, the names may differ."""
    if len(data_cameras) == len(env_keys) == 1:
        return dict(zip(data_cameras, env_keys, strict=True))
    matches = {}
    for camera in data_cameras:
        similar = [key for key in env_keys if strip_key_prefixes(key) == strip_key_prefixes(camera)]
        if camera not in env_keys and len(similar) != 1:
            raise UserError(
                f"The data has the camera {camera!r}, but the environment's uint8 images are: "
                f"{', '.join(env_keys) or 'none'}."
            )
        matches[camera] = camera if camera in env_keys else similar[0]
    return matches


def _flatten_action_space(space: gym.Space) -> gym.spaces.Box:
    """A discrete space becomes an integer Box."""
    match space:
        case gym.spaces.Box():
            low, high = space.low, space.high
        case gym.spaces.Discrete():
            low, high = space.start, space.start + space.n - 1
        case gym.spaces.MultiDiscrete():
            low, high = space.start, space.start + space.nvec - 1
        case gym.spaces.MultiBinary():
            low, high = np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype)
        case _:
            raise UserError(
                f"The action space is {space}; expected a Box, Discrete, MultiDiscrete or MultiBinary."
            )
    return gym.spaces.Box(np.ravel(low), np.ravel(high), dtype=np.dtype(space.dtype).type)


def _order_names(env_names: tuple[str, ...], data_names: tuple[str, ...]) -> tuple[str, ...]:
    """`env_names` in the data's order. `obs_speed` matches the key `speed`; `obs_0` matches by position."""
    keys = {match_feature_name(key, data_names): key for key in env_names}
    if data_names and keys.keys() >= set(data_names):
        return tuple(keys[name] for name in data_names)
    if any(not name[-1].isdecimal() for name in data_names):
        raise UserError(
            f"The environment observes {', '.join(env_names)}, but the data has {', '.join(data_names)}."
        )
    return env_names
