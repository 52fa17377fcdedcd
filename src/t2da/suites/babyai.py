"""BabyAI (Chevalier-Boisvert et al., 2019): minigrid's levels, with demonstrations by its bot.

A level draws its mission at each reset. A task is therefore one seed of a level, with its mission.
"""

import math
from collections.abc import Callable
from contextlib import closing
from random import Random
from typing import Any

import gymnasium as gym

from t2da.data.tasks import Params
from t2da.errors import UserError
from t2da.features import FeatureMetadata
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
from t2da.suites.gym_adapter import FlattenSpaces

HELD_OUT = ("green ball", "yellow box", "purple key")  # only test missions name these
SEED_BITS = 48  # so that the splits share no seed, and a float64 holds one exactly
BATCH_STEPS = 512
IMAGE_SHAPE = (7, 7, 3)
# Objects (unseen, empty, wall, door, key, ball, box), colors, and door states.
CELL_CODES = ((0.0, 1.0, 2.0, 4.0, 5.0, 6.0, 7.0), tuple(map(float, range(6))), (0.0, 1.0, 2.0))
IMAGE_CODES = {f"image_{index}": CELL_CODES[index % 3] for index in range(math.prod(IMAGE_SHAPE))}
FEATURES = FeatureMetadata(
    ("direction", *IMAGE_CODES),
    ("action_0",),
    categories=(
        ("direction", tuple(map(float, range(4)))),
        *IMAGE_CODES.items(),
        ("action_0", tuple(map(float, range(7)))),
    ),
    shapes=(("image", IMAGE_SHAPE),),
)


class SeededLevel(gym.Wrapper):
    """Every reset starts the episode of `level_seed`. A step's info reports `success`."""

    def __init__(self, env: gym.Env, level_seed: int) -> None:
        super().__init__(env)
        self.level_seed = level_seed

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=self.level_seed, options=options)

    def step(self, action: Any) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {"success": float(reward) > 0}


class BabyAI(Simulator):
    renders = True

    def __init__(self, name: str, level: str) -> None:
        self.name, self.level = name, level

    def make_env(self, params: Params, render: bool = False) -> gym.Env:
        return FlattenSpaces(self._make_level(params, render), FEATURES.observations)

    def sample_params(self, rng: Random) -> Params:
        seed = rng.getrandbits(SEED_BITS)
        return {"seed": seed, "mission": self.get_mission({"seed": seed})}

    def get_mission(self, params: Params) -> str:
        if "mission" in params:
            return str(params["mission"])
        with closing(self._make_level(params)) as env:
            return env.reset()[0]["mission"]

    def _make_level(self, params: Params, render: bool = False) -> gym.Env:
        require_extra("babyai", self.name, "minigrid")
        if not isinstance(seed := params.get("seed"), int) or seed < 0:
            raise UserError(f"A task of {self.name} needs a seed that is an integer >= 0, not {seed!r}.")
        mode = "rgb_array" if render else None
        env = gym.make(f"minigrid:BabyAI-{self.level}-v0", render_mode=mode, disable_env_checker=True)
        return SeededLevel(env, seed)


def is_in_split(params: Params, purpose: str) -> bool:
    """Fresh tasks have any mission. Validation tasks are new seeds of trained combinations."""
    is_held_out = any(combination in str(params["mission"]) for combination in HELD_OUT)
    return purpose == "fresh" or is_held_out == (purpose == "test")


def make_bot(env: gym.Env) -> Callable[[], list[int] | None]:
    from minigrid.utils.baby_ai_bot import BabyAIBot, DisappearedBoxError

    bot = BabyAIBot(env)

    def select_action() -> list[int] | None:
        try:
            return [int(bot.replan())]
        except (AssertionError, DisappearedBoxError):  # how the bot reports a mission that it cannot plan
            return None

    return select_action


def build_suite(name: str, level: str, demonstrations: int, context: int, steps: int) -> Suite:
    simulator = BabyAI(name, level)
    defaults: Defaults = {
        "all": {
            "collect": {"quality": "expert", "demonstrations": demonstrations},
            "evaluation": {"episodes": 1, "fresh": 500, "rephrased": 0, "watched": 20},
        },
        "fast": {
            "world": {"steps": 200},
            "language": {"steps": 200, "suite_captions": 0},
            "transformer": {"context": context, "batch": BATCH_STEPS // context, "steps": steps},
        },
    }
    return Suite(
        simulator,
        TaskSampler(
            simulator.sample_params, is_in_split=is_in_split, counts={"validation": 200, "test": 200}
        ),
        InstructionGenerator(
            simulator.get_mission,
            lambda params, family, rng: simulator.get_mission(params),
            {"train": ("standard",), "validation": (), "test": ()},
        ),
        EvaluationSpec(info_metrics={"success": max}, has_one_scene=False),
        CollectorHooks(expert=Expert(make_bot, FEATURES, "success")),
        defaults,
    )


GOTO_LOCAL = build_suite("babyai-goto-local", "GoToLocal", 50_000, context=8, steps=1000)
PICKUP_LOC = build_suite("babyai-pickup-loc", "PickupLoc", 50_000, context=8, steps=2000)
PUT_NEXT_LOCAL = build_suite("babyai-put-next-local", "PutNextLocal", 50_000, context=8, steps=2500)
BOSS = build_suite("babyai-boss", "BossLevel", 20_000, context=32, steps=20_000)
