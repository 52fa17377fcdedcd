"""Meta-World's MT10 and MT50 from one camera and four state values, on LeRobot's protocol.

Every split has the same scenes and instructions. The splits differ in where objects and goals are placed.
"""

import copy
import threading
import zlib
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from t2da.data.tasks import SPLITS, Params, Task
from t2da.features import STATE, FeatureMetadata
from t2da.optional_dependencies import require_extra
from t2da.suites.base import (
    CollectorHooks,
    Defaults,
    EvaluationSpec,
    Expert,
    InstructionGenerator,
    Simulator,
    Suite,
    TaskSampler,
)
from t2da.suites.metaworld import SeededScene, get_scene_name, look_up_scene, make_scripted_policy
from t2da.suites.mujoco_common import require_mujoco
from t2da.suites.templates.metaworld_vision import INSTRUCTIONS, TIERS

if TYPE_CHECKING:
    from t2da.suites.mujoco_camera import CameraRenderer

CAMERA, CAMERA_POSITION = "corner2", (0.75, 0.075, 0.7)
CROP = (0.25, 0.2, 0.7)  # the table, without the robot's base and the background
# The robot's stand, nearly all of which is outside CROP.
HIDDEN_BODIES = ("controller_box", "pedestal_feet", "torso", "pedestal", "right_arm_base_link")
HIDDEN_GROUP = 5  # MuJoCo does not draw it, and groups do not affect the physics
IMAGE_SIZE, VIDEO_SIZE = 96, 384
STATE_SIZE = 4  # the hand's position and the gripper's opening
MAX_ACTION_NOISE = 0.4
FEATURES = FeatureMetadata(
    tuple(f"{STATE}_{index}" for index in range(STATE_SIZE)),
    tuple(f"action_{index}" for index in range(4)),
    action_low=(-1.0,) * 4,
    action_high=(1.0,) * 4,
    images=((CAMERA, (IMAGE_SIZE, IMAGE_SIZE)),),
)
MT10_SCENES = (
    "reach",
    "push",
    "pick-place",
    "door-open",
    "drawer-open",
    "drawer-close",
    "button-press-topdown",
    "peg-insert-side",
    "window-open",
    "window-close",
)


class CameraScene(gym.Wrapper):
    """Observes a frame and the hand. An episode ends at success, whose reward of 1 is the only one."""

    def __init__(self, params: Params, scene_class: type, render: bool) -> None:
        self.scene = _cache_compiled_model(scene_class)(render_mode="rgb_array" if render else None)
        super().__init__(SeededScene(self.scene))
        self.params = params
        self.observation_space = gym.spaces.Dict(
            {
                CAMERA: gym.spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8),
                STATE: gym.spaces.Box(-np.inf, np.inf, (STATE_SIZE,)),
            }
        )
        self.needs_frames = True  # while it is False, observations repeat the last frame
        self.full_observation = np.empty(0)  # with the objects' and the goal's positions, for the expert only
        self._frame = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        self._renderers: dict[int, CameraRenderer] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        import mujoco

        if seed is not None:  # the high bits keep the splits' seeds apart
            stream = f"{get_scene_name(self.params)}/{self.params.get('placements', 'test')}"
            seed += zlib.crc32(stream.encode()) << 64
        observation, info = self.env.reset(seed=seed)
        mujoco.mj_kinematics(self.scene.model, self.scene.data)  # or else the marker shows a discarded goal
        return self._observe_scene(observation), info

    def step(self, action: Any) -> tuple:
        observation, _, _, truncated, info = self.env.step(action)
        success = bool(info["success"])
        return self._observe_scene(observation), float(success), success, truncated, {"success": success}

    def render(self) -> Any:
        return self._render_frame(VIDEO_SIZE)

    def _observe_scene(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        self.full_observation = observation
        if self.needs_frames:
            self._frame = self._render_frame(IMAGE_SIZE)
        return {CAMERA: self._frame, STATE: observation[:STATE_SIZE].astype(np.float32)}

    def _render_frame(self, size: int) -> np.ndarray:
        if size not in self._renderers:
            self._renderers[size] = _get_renderer(self.scene.fullpath, size, threading.get_ident())
        return self._renderers[size].render_frame(self.scene.model, self.scene.data)


class MetaWorldVision(Simulator):
    renders = True

    def __init__(self, name: str) -> None:
        self.name = name

    def make_env(self, params: Params, render: bool = False) -> gym.Env:
        _require_rendering(self.name)
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS

        return CameraScene(params, look_up_scene(params, ALL_V3_ENVIRONMENTS), render)


@cache
def _require_rendering(suite_name: str) -> None:
    require_extra("metaworld", suite_name, "metaworld")
    require_mujoco(suite_name, render=True)


@lru_cache(maxsize=8)
def _compile_model(path: str) -> Any:
    import mujoco

    model = mujoco.MjModel.from_xml_path(path)
    model.cam(CAMERA).pos = CAMERA_POSITION
    for body in HIDDEN_BODIES:
        model.geom_group[model.geom_bodyid == model.body(body).id] = HIDDEN_GROUP
    model.geom("floor").group = HIDDEN_GROUP
    return model


@cache
def _cache_compiled_model(scene_class: type) -> type:
    """A subclass that copies its model. Compiling one takes as long as 100 steps.

    Every episode gets a new instance, because some scenes' `reset` depends on the previous episode.
    """
    import mujoco

    def initialize_simulation(scene: Any) -> tuple[Any, Any]:
        model = copy.copy(_compile_model(scene.fullpath))
        return model, mujoco.MjData(model)

    return type(scene_class.__name__, (scene_class,), {"_initialize_simulation": initialize_simulation})


@lru_cache(maxsize=8)
def _get_renderer(model_path: str, size: int, thread_id: int) -> "CameraRenderer":
    """Shared by a scene's environments, since uploading a model takes as long as 100 frames."""
    from t2da.suites.mujoco_camera import CameraRenderer

    return CameraRenderer(_compile_model(model_path), CAMERA, size, CROP)


def make_expert_policy(env: gym.Env) -> Callable[[], np.ndarray]:
    policy = make_scripted_policy(env.get_wrapper_attr("params"))
    return lambda: policy(env.get_wrapper_attr("full_observation"))


def build_suite(name: str, scenes: Sequence[str], steps: int, has_tiers: bool) -> Suite:
    tasks = [
        Task(
            scene if split == "train" else f"{scene}/{split}",
            split,
            (INSTRUCTIONS[scene],),
            {"scene": scene, "placements": split},
        )
        for split in SPLITS
        for scene in scenes
    ]
    tiers = {scene: tier for tier, members in TIERS.items() for scene in members}
    defaults: Defaults = {
        "all": {
            "collect": {"quality": "expert", "episodes": 50, "longest_episode": 250},
            "evaluation": {"episodes": 10, "fresh": 0, "rephrased": 0, "watched": 0},
        },
        "fast": {
            "world": {"steps": 200},
            "language": {"steps": 200, "suite_captions": 0},
            "transformer": {"steps": steps, "image_blobs": True, "optimizer": "muon"},
        },
    }

    def write_instruction(params: Params) -> str:
        return INSTRUCTIONS[get_scene_name(params)]

    return Suite(
        MetaWorldVision(name),
        TaskSampler(lambda rng: {"scene": rng.choice(scenes), "placements": "test"}, fixed_tasks=tasks),
        InstructionGenerator(
            write_instruction,
            lambda params, family, rng: write_instruction(params),
            {"train": ("standard",), "validation": (), "test": ()},
        ),
        EvaluationSpec(
            info_metrics={"success": max},
            has_one_scene=False,
            get_tier=lambda params: tiers[get_scene_name(params)] if has_tiers else None,
        ),
        CollectorHooks(expert=Expert(make_expert_policy, FEATURES, "success", MAX_ACTION_NOISE)),
        defaults,
    )


MT10 = build_suite("metaworld-mt10", MT10_SCENES, steps=8000, has_tiers=False)
MT50 = build_suite("metaworld-mt50", tuple(INSTRUCTIONS), steps=20_000, has_tiers=True)
