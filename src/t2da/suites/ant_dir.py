"""Ant-Dir: a four-legged robot runs in a direction, in radians anticlockwise from east (the +x axis)."""

import math
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation

from t2da.data.tasks import Params
from t2da.suites.base import (
    CollectorHooks,
    Defaults,
    InstructionGenerator,
    Suite,
    TaskSampler,
    get_float_param,
)
from t2da.suites.locomotion import Locomotion
from t2da.suites.mujoco_common import COMMON, FAST, PAPER_COLLECT, SHARED_COLLECT, SMALL
from t2da.suites.templates import ant_dir as templates

# Indices into the 27 observations. Only these two are in the world's frame.
ORIENTATION = [2, 3, 4, 1]  # a quaternion, in SciPy's order
VELOCITY = slice(13, 16)
# The rest: height, 8 joint angles, 3 torso and 8 joint angular velocities. Then approximate statistics.
BODY_FRAME = [0, *range(5, 13), *range(16, 27)]
MEANS = np.array([0.6, 0, 0.87, 0, -0.87, 0, -0.87, 0, 0.87, *[0] * 11], dtype=np.float32)
STDS = np.array([0.2, *[0.4] * 8, *[2] * 3, *[4] * 8], dtype=np.float32)

# For each of the 4 legs as the first, matrices from the permuted axes or joints (columns) to the real ones.
QUARTER_TURNS = Rotation.from_rotvec([(0, 0, leg * math.pi / 2) for leg in range(4)]).as_matrix().round()
_JOINT_SIGNS = np.diag([1, 1, 1, -1, 1, -1, 1, 1])  # hip and ankle of each leg; two ankles are mirrored
JOINTS_BY_LEG = np.array(
    [_JOINT_SIGNS @ np.roll(_JOINT_SIGNS, 2 * leg, axis=0) for leg in range(4)], np.float32
)
BODY_FRAME_BY_LEG = np.array(
    [block_diag(1, joints, turn, joints) for joints, turn in zip(JOINTS_BY_LEG, QUARTER_TURNS, strict=True)],
    np.float32,
)

FIRST_LEG, FACING_BONUS = np.array([1, 1, 0]) / math.sqrt(2), 1.0
MAX_TILT = math.radians(70)

COLLECT = SHARED_COLLECT | {
    "episodes": 80,
    "steps": 130_000,
    "simulators": 8,
    "learning_rate": 7e-4,
    "updates": 2,
    "capacity": 500_000,
    "warmup": 400,
    "checkpoints": 26,
    "annealing": 0.4,
    "rescoring_radius": 0.3,
    "discount": 0.98,
    "entropy_weight": 0.1,
    "target_entropy": -1.0,
}
DEFAULTS: Defaults = {
    "all": COMMON | {"collect": COLLECT},
    "fast": FAST,
    # A small noise predictor, sampled almost without noise, averages all headings and stands still.
    "small": SMALL | {"meta-diffuser": {"predict": "plan", "noise_scale": 0.5, "steering": 0.3}},
    "paper": {
        "collect": PAPER_COLLECT,
        "world": {"context": 200},
        "transformer": {"context": 40, "steps": 100_000, "learning_rate": 1e-4},
        "diffuser": {"layers": 8, "width": 256, "horizon": 40, "steps": 100_000, "learning_rate": 1e-4},
    },
}

get_direction = partial(get_float_param, name="direction")


class AntDir(Locomotion):
    """The reward is the velocity along the direction + 1 - 0.5 |a|^2 - 0.0005 |clipped contact forces|^2."""

    name = "ant-dir"
    info_keys = ("body_reward", "x_velocity", "y_velocity")
    env_id = "Ant-v5"
    # Every height counts as healthy, so the reward always includes the 1 and no episode terminates.
    env_options = MappingProxyType(
        {"include_cfrc_ext_in_observation": False, "healthy_z_range": (-math.inf, math.inf)}
    )

    def get_task_features(self, params: Params) -> np.ndarray:
        return np.array([math.cos(get_direction(params)), math.sin(get_direction(params))])

    def compute_velocity_reward(self, features: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        return np.vecdot(features, velocities)

    def configure_rendering(self, model: Any) -> None:
        """Look down from the south, so that north is up and east is right."""
        super().configure_rendering(model)
        tilt, camera = Rotation.from_euler("x", 35, degrees=True), model.camera("track").id
        model.cam_mat0[camera] = tilt.as_matrix().ravel()
        model.cam_poscom0[camera] = tilt.apply([0, 0, 6])


def build_shared_inputs(features: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """The state in the task's frame, with the leading leg first, so that one gait serves every direction."""
    frames, legs = _compute_task_frames(features), _find_leading_legs(features)
    velocity = np.einsum("bkw,bw->bk", frames, observations[:, VELOCITY])
    torso = (frames @ _compute_torso_axes(observations) @ QUARTER_TURNS[legs]).reshape(-1, 9)
    body_state = np.einsum("bw,bwn->bn", observations[:, BODY_FRAME], BODY_FRAME_BY_LEG[legs])
    return np.hstack([(body_state - MEANS) / STDS, 2 * torso, velocity / 2])


def get_action_permutations(features: np.ndarray) -> np.ndarray:
    return np.roll(JOINTS_BY_LEG, 2, axis=1)[_find_leading_legs(features)]  # the motors start at the last leg


def shape_rewards(features: np.ndarray, next_observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without shaping, SAC can converge to a slow, spinning gait that often flips the ant over."""
    axes = _compute_torso_axes(next_observations) @ QUARTER_TURNS[_find_leading_legs(features)]
    facing = np.vecdot(features, axes[:, :2] @ FIRST_LEG)  # a cosine
    return FACING_BONUS * facing, axes[:, 2, 2] < math.cos(MAX_TILT)


def _find_leading_legs(features: np.ndarray) -> np.ndarray:
    """(B, 2) -> (B,) the leg that starts nearest to each direction, anticlockwise from the north-east one."""
    return (np.arctan2(features[:, 1], features[:, 0]) // (math.pi / 2)).astype(int) % 4


def _compute_torso_axes(observations: np.ndarray) -> np.ndarray:
    """(B, 27) -> (B, 3, 3), whose columns are the torso's axes in the world."""
    return Rotation.from_quat(observations[:, ORIENTATION]).as_matrix()


def _compute_task_frames(features: np.ndarray) -> np.ndarray:
    """(B, 2) -> (B, 3, 3), whose rows are ahead, left and up."""
    frames = np.zeros((len(features), 3, 3))
    frames[:, 0, :2], frames[:, 1, :2], frames[:, 2, 2] = features, features[:, ::-1] * (-1, 1), 1
    return frames


SIMULATOR = AntDir()
SUITE = Suite(
    SIMULATOR,
    TaskSampler(lambda rng: {"direction": rng.uniform(0, math.tau)}, SIMULATOR.get_task_features),
    InstructionGenerator(
        lambda params: f"Please walk toward the target direction of {get_direction(params):.2f}",
        lambda params, family, rng: templates.write_paraphrase(family, get_direction(params), rng),
        templates.FAMILY_SPLITS,
    ),
    collector_hooks=CollectorHooks(
        SIMULATOR.info_keys,
        use_threads=True,
        relabel_rewards=SIMULATOR.relabel_rewards,
        build_shared_inputs=build_shared_inputs,
        get_action_permutations=get_action_permutations,
        shape_shared_rewards=shape_rewards,
    ),
    defaults=DEFAULTS,
)
