"""Cheetah-Vel: a planar cheetah runs at a target speed, in m/s."""

from types import MappingProxyType

import numpy as np

from t2da.suites.base import CollectorHooks, Defaults, Suite
from t2da.suites.locomotion import TargetSpeed, make_speed_instructions
from t2da.suites.mujoco_common import COMMON, FAST, PAPER_COLLECT, SHARED_COLLECT, SMALL

SPEED_RANGE = (0.075, 3.0)
FORWARD_SPEED = 8  # observation index
# Approximate inverse scales of: height and pitch, 6 joint angles, 3 torso velocities, 6 joint velocities.
SCALES = np.array([5, 2, *[2] * 6, 0.5, 1, 0.5, *[0.15] * 6], dtype=np.float32)

RETURN_CONDITIONED = ("policy", "dt", "dd", "prompt-dt", "meta-dt")
COLLECT = SHARED_COLLECT | {
    "steps": 12_000,
    "warmup": 200,
    "simulators": 24,
    "checkpoints": 24,
    "discount": 0.96,
    "target_entropy": -1.5,
}
DEFAULTS: Defaults = {
    "all": COMMON | {"collect": COLLECT},
    "fast": FAST,
    # Slow tasks have the best returns, so a high target return slows a policy down.
    "small": SMALL
    | {name: SMALL.get(name, {}) | {"target": 0.05} for name in RETURN_CONDITIONED}
    | {"diffuser": {"target": 0.0}},
    "paper": {
        "collect": PAPER_COLLECT,
        "world": {"context": 200},
        "transformer": {"context": 200, "steps": 70_000, "learning_rate": 2e-4},
        "diffuser": {"layers": 4, "width": 128, "horizon": 50, "steps": 70_000, "learning_rate": 1e-4},
        "csro": {"steps": 105_000, "tasks": 16, "context": 100, "club": 10, "alpha": 50},
        "unicorn": {"alpha": 50},
        "meta-dt": {"steps": 200_000},
        "meta-diffuser": {"horizon": 16, "guidance": 1.6, "condition_dropout": 0.3},
    },
}


class CheetahVel(TargetSpeed):
    """The reward is -|v - target| - 0.05 |a|^2."""

    name = "cheetah-vel"
    env_id = "HalfCheetah-v5"
    env_options = MappingProxyType({"ctrl_cost_weight": 0.05})


def build_shared_inputs(features: np.ndarray, observations: np.ndarray) -> np.ndarray:
    excess_speed = observations[:, [FORWARD_SPEED]] - features
    return np.hstack([observations * SCALES, features - sum(SPEED_RANGE) / 2, np.tanh(2 * excess_speed)])


SIMULATOR = CheetahVel()
SUITE = Suite(
    SIMULATOR,
    SIMULATOR.make_task_sampler(SPEED_RANGE),
    make_speed_instructions("cheetah", "run"),
    collector_hooks=CollectorHooks(
        SIMULATOR.info_keys,
        relabel_rewards=SIMULATOR.relabel_rewards,
        build_shared_inputs=build_shared_inputs,
    ),
    defaults=DEFAULTS,
)
