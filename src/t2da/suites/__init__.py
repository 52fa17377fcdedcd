"""One file per suite: its environment, tasks, instructions and defaults. Imports no optional package."""

from typing import Any

from t2da.registry import Registry
from t2da.suites import ant_dir, babyai, cheetah_vel, humanoid, metaworld, metaworld_vision, point_robot
from t2da.suites.base import (
    CollectorHooks,
    EvaluationSpec,
    Expert,
    InstructionGenerator,
    Simulator,
    Suite,
    TaskSampler,
    get_float_param,
)

BUILT_IN = {
    module.SUITE.name: f"{module.__name__}:SUITE"
    for module in (point_robot, cheetah_vel, ant_dir, metaworld, humanoid)
} | {
    getattr(module, variant).name: f"{module.__name__}:{variant}"
    for module, variants in (
        (babyai, ("GOTO_LOCAL", "PICKUP_LOC", "PUT_NEXT_LOCAL", "BOSS")),
        (metaworld_vision, ("MT10", "MT50")),
    )
    for variant in variants
}


def _validate_suite(name: str, suite: Any) -> Suite:
    if not isinstance(suite, Suite):
        raise TypeError(f"expected an instance of t2da.suites.Suite, but got {suite!r}")
    if suite.name != name:  # runs and datasets find their suite by its name
        raise TypeError(f"its name is {suite.name!r}")
    return suite


SUITES = Registry("suite", "t2da.suites", BUILT_IN, _validate_suite)
find_suite = SUITES.find_entry

__all__ = [
    "SUITES",
    "CollectorHooks",
    "EvaluationSpec",
    "Expert",
    "InstructionGenerator",
    "Simulator",
    "Suite",
    "TaskSampler",
    "find_suite",
    "get_float_param",
]
