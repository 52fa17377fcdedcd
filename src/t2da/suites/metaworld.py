"""Meta-World (Yu et al., 2019): a robot arm, and a different skill in each scene. The split is Table 4's."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from t2da.data.tasks import Params, Split, Task
from t2da.errors import UserError, make_unknown_name_error
from t2da.optional_dependencies import require_extra
from t2da.suites.base import (
    CollectorHooks,
    Defaults,
    EvaluationSpec,
    InstructionGenerator,
    Simulator,
    Suite,
    TaskSampler,
)
from t2da.suites.mujoco_common import COMMON, FAST, FRAME_SIZE, PAPER_COLLECT, SMALL, require_mujoco
from t2da.suites.templates import metaworld as templates
from t2da.suites.templates.metaworld import TEST, TRAINING, VALIDATION

# The 39 observations: the hand, its grip and two objects' poses; the same a step ago; and the goal.
HAND, GRIP, OBJECT, GOAL = slice(0, 3), slice(3, 4), slice(4, 7), slice(36, 39)
CURRENT_POSE, PREVIOUS_POSE = slice(0, 7), slice(18, 25)
TABLE_CENTER = np.array([0, 0.7, 0.1], dtype=np.float32)
TRANSFER = {
    "points": (HAND.start, OBJECT.start, GOAL.start),
    "observation_noise": 2.0,
    "offset_noise": 0.15,
    "word_dropout": 0.6,
}
SUCCESS_BONUS = 2.0  # the reward is already near its maximum just short of success

COLLECT = {
    "episodes": 100,
    "steps": 30_000,
    "warmup": 2000,
    "round_steps": 200,
    "checkpoints": 20,
    "spacing": 1.0,
    "evaluations": 2,
    "imitation": 30.0,
    "last_imitation": 0.01,
    "updates": 1,
    "width": 128,
    "learning_rate": 1e-3,
    "annealing": 0.3,
    "layer_norm": True,
    "bfloat16": True,
    "discount": 0.97,
    "target_entropy": -1.0,
}
EVALUATION = {"episodes": 10, "fresh": 12, "rephrased": 12, "watched": 0}
DEFAULTS: Defaults = {
    "all": COMMON | {"collect": COLLECT, "evaluation": EVALUATION},
    "fast": FAST
    | {
        "improve": FAST["improve"] | {"keep": 0.3},
        "language": {"steps": 300},
        "policy": TRANSFER,
        "transformer": {"optimizer": "adamw", "learning_rate": 3e-3},
    },
    "small": SMALL | {"baku": {"chunk": 10}},  # an arm moves smoothly enough
    "paper": {
        "collect": PAPER_COLLECT | {"steps": 1_000_000, "warmup": 5000, "learning_rate": 1e-3},
        "world": {"context": 200},
        "transformer": {"context": 50},
        "diffuser": {"horizon": 50, "learning_rate": 1e-4},
    },
}


class SeededScene(gym.Wrapper):
    """Observes the goal, randomizes each episode's layout, and obeys `reset(seed=)`, unlike Meta-World.

    The package offers these only through private fields, so its version is pinned and tests check them.
    """

    def __init__(self, scene: Any) -> None:
        scene._partially_observable = scene._freeze_rand_vec = False
        scene._set_task_called = scene.seeded_rand_vec = True
        del scene.sawyer_observation_space  # cached with the goal hidden, it would clip the goal to zero
        super().__init__(scene)
        self.scene = scene
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, scene.observation_space.shape, np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:
            self.scene.seed(seed)
        return self.scene.reset()

    def render(self) -> Any:
        return self.scene.render()[::-1, ::-1]  # the corner cameras are upside down


class MetaWorld(Simulator):
    """Rewards are the package's, from 0 to 10 per step. An episode succeeds if any of its steps does."""

    name = "metaworld"
    episode_steps = 200
    renders = True

    def make_env(self, params: Params, render: bool = False) -> gym.Env:
        require_extra("metaworld", self.name, "metaworld")
        require_mujoco(self.name, render)
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS

        camera = {"render_mode": "rgb_array", "camera_name": "corner4", **FRAME_SIZE} if render else {}
        scene = look_up_scene(params, ALL_V3_ENVIRONMENTS)(**camera)
        scene.model.light_castshadow[:] = False  # shadows take most of the rendering time
        return gym.wrappers.TimeLimit(SeededScene(scene), self.episode_steps)


def make_scripted_policy(params: Params) -> Callable[[np.ndarray], np.ndarray]:
    from metaworld.policies import ENV_POLICY_MAP

    policy = look_up_scene(params, ENV_POLICY_MAP)()

    def select_action(observation: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # it warns that its actions need clipping
            return policy.get_action(observation.copy()).clip(-1, 1)  # some policies edit their input

    return select_action


def build_independent_inputs(observations: np.ndarray) -> np.ndarray:
    """Offsets and velocities, scaled up because success depends on centimeters."""
    hand, object_position = observations[:, HAND], observations[:, OBJECT]
    offsets = np.hstack([object_position - hand, observations[:, GOAL] - object_position])
    velocities = np.tanh(100 * (observations[:, CURRENT_POSE] - observations[:, PREVIOUS_POSE]))
    grip = 2 * observations[:, GRIP] - 1
    return np.hstack([5 * (hand - TABLE_CENTER), grip, 8 * offsets, np.tanh(30 * offsets), velocities])


def get_scene_name(params: Params) -> str:
    if "scene" not in params:
        raise UserError("A Meta-World task needs a scene, such as door-open. Give it in the task table.")
    return str(params["scene"]).strip().lower().removesuffix("-v3")


def look_up_scene(params: Params, table: dict[str, Any]) -> Any:
    if (scene := f"{get_scene_name(params)}-v3") not in table:
        raise make_unknown_name_error(
            "scene", get_scene_name(params), [name.removesuffix("-v3") for name in table]
        )
    return table[scene]


SCENES: dict[Split, Iterable[str]] = {"train": TRAINING, "test": TEST, "validation": VALIDATION}
TASKS = [
    Task(scene, split, (templates.write_instruction(scene),), {"scene": scene})
    for split, scenes in SCENES.items()
    for scene in scenes
]
SUITE = Suite(
    MetaWorld(),
    TaskSampler(lambda rng: {"scene": rng.choice(list(TRAINING))}, fixed_tasks=TASKS),
    InstructionGenerator(
        lambda params: templates.write_instruction(get_scene_name(params)),
        lambda params, family, rng: templates.write_paraphrase(family, get_scene_name(params), rng),
        templates.FAMILY_SPLITS,
    ),
    EvaluationSpec(info_metrics={"success": max}, headline_tasks=tuple(TEST)[:4], has_one_scene=False),
    CollectorHooks(
        info_keys=("success",),
        make_scripted_policy=make_scripted_policy,
        build_independent_inputs=build_independent_inputs,
        compute_independent_bonus=lambda info_values: SUCCESS_BONUS * info_values[:, 0],
    ),
    DEFAULTS,
)
