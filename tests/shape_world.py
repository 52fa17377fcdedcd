"""A world that is observed only through a camera: move the white cursor to the object that is named.

A scene has two colors in two shapes each, so neither word alone, nor the scene, identifies the target.
Combinations that are held out of the instructions appear in training only as distractors.
"""

from itertools import product

import numpy as np

import t2da

COLORS = {
    "red": (220, 50, 50),
    "green": (50, 190, 70),
    "blue": (60, 90, 230),
    "yellow": (230, 210, 50),
    "purple": (170, 70, 200),
}
SHAPES = {  # masks over offsets from the center, in radii
    "square": lambda x, y: np.maximum(abs(x), abs(y)) <= 0.8,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.75) <= 0.25,
    "triangle": lambda x, y: (y <= 0.8) & (abs(x) <= 0.55 * (y + 1)),
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) <= 0.3) & (np.maximum(abs(x), abs(y)) <= 1),
}
COMBINATIONS = {
    "validation": [("red", "ring"), ("green", "triangle"), ("blue", "cross"), ("purple", "square")],
    "test": [("red", "triangle"), ("green", "cross"), ("blue", "square"), ("yellow", "ring")],
}
COMBINATIONS["train"] = [
    pair for pair in product(COLORS, SHAPES) if not any(pair in pairs for pairs in COMBINATIONS.values())
]
# In units of the frame's side.
RADIUS, CURSOR_RADIUS, MIN_SEPARATION, SPEED = 0.085, 0.035, 0.24, 0.08
EVALUATION_STEPS, SETTLING_STEPS, ACTION_NOISE = 20, 2, 0.15


class Scene:
    def __init__(self, target, rng, size=64):
        color, shape = target
        colors = color, rng.choice([other for other in COLORS if other != color])
        shapes = shape, rng.choice([other for other in SHAPES if other != shape])
        while True:
            centers = rng.uniform(RADIUS, 1 - RADIUS, (4, 2))
            if (
                np.linalg.norm(centers[:, None] - centers, axis=2)[np.triu_indices(4, 1)].min()
                > MIN_SEPARATION
            ):
                break
        self.goal, self.cursor = centers[0], rng.uniform(0, 1, 2)
        self.grid = (np.stack(np.meshgrid(range(size), range(size))) + 0.5) / size
        self.background = np.full((size, size, 3), 40, np.uint8)
        for center, (color, shape) in zip(centers, product(colors, shapes), strict=True):
            self.background[SHAPES[shape](*(self.grid - center[:, None, None]) / RADIUS)] = COLORS[color]

    def render_frame(self):
        frame = self.background.copy()
        frame[np.hypot(*(self.grid - self.cursor[:, None, None])) <= CURSOR_RADIUS] = 255
        return frame

    def apply_action(self, action):
        self.cursor = np.clip(self.cursor + SPEED * np.clip(action, -1, 1), 0, 1)

    def compute_expert_action(self):
        offset = (self.goal - self.cursor) / SPEED
        return offset / max(np.linalg.norm(offset), 1)

    @property
    def is_on_target(self):
        return np.linalg.norm(self.goal - self.cursor) <= RADIUS


def write_instruction(target):
    return "go to the {} {}".format(*target)


def make_episodes(count, targets=COMBINATIONS["train"], size=64, seed=0):
    """`count` noisy demonstrations of each target, in the form that `from_arrays` takes."""
    rng, episodes = np.random.default_rng(seed), []
    for target, _ in product(targets, range(count)):
        scene, frames, actions, settled_steps = Scene(target, rng, size), [], [], 0
        while settled_steps <= SETTLING_STEPS:
            frames.append(scene.render_frame())
            actions.append(np.clip(scene.compute_expert_action() + rng.normal(0, ACTION_NOISE, 2), -1, 1))
            scene.apply_action(actions[-1])
            settled_steps += scene.is_on_target
        observations = {"camera": np.stack([*frames, scene.render_frame()])}
        episodes.append(
            {
                "observations": observations,
                "actions": np.stack(actions),
                "instruction": write_instruction(target),
            }
        )
    return episodes


def make_dataset(count=200, **options):
    return t2da.from_arrays(make_episodes(count, **options))


def compute_success_rate(create_actor, split, count=200, seed=1000, size=64):
    """The fraction of `count` new scenes that end with the cursor on the target.

    `create_actor` takes a list of instructions, as `Agent.instruct` does.
    """
    rng, combinations = np.random.default_rng(seed), COMBINATIONS[split]
    targets = [combinations[index % len(combinations)] for index in range(count)]
    scenes = [Scene(target, rng, size) for target in targets]
    actor = create_actor([write_instruction(target) for target in targets])
    for _ in range(EVALUATION_STEPS):
        actions = actor.act({"camera": np.stack([scene.render_frame() for scene in scenes])})
        for scene, action in zip(scenes, actions, strict=True):
            scene.apply_action(action)
    return float(np.mean([scene.is_on_target for scene in scenes]))
