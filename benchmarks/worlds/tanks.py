"""Three water tanks, each with an inlet and a gravity drain. Each valve has a lag, a deadband and a meter.

The number is in litres. The verb selects adding that volume, draining down to it, or flushing it through the
tank with no net change in volume. The other tanks must keep their volumes.
"""

from typing import ClassVar

import numpy as np

from benchmarks.worlds.world import Task, Vector, World

TOLERANCE = 2.5  # L, on each tank's final volume and inlet meter
CAPACITY = 300.0  # L
DEADBAND = 0.15  # commands below it close the valve
VALVE_RESPONSE = 0.6  # fraction of the opening error that is removed in a step
MAX_FLOW = 8.0  # L/step, for an inlet at a relative pressure of 1 and for the drain of a half-full tank
NAMES = ("north", "middle", "south")
VALVES = tuple(f"{name}_{valve}" for valve in ("inlet", "drain") for name in NAMES)


class Tanks(World):
    OBSERVATIONS = (
        *(f"{name}_volume" for name in NAMES),
        *(f"{valve}_meter" for valve in VALVES),
        *(f"{valve}_opening" for valve in VALVES),
        "pressure",
    )
    ACTIONS = VALVES
    ACTION_BOUNDS = (0.0, 1.0)
    OBJECTS = NAMES
    TEMPLATES: ClassVar = {
        "add": (
            "Add {number} litres to the {object} tank",
            "Put another {number} L into the {object} tank",
            "Top up the {object} tank with {number} litres",
            "The {object} tank needs {number} L more water",
        ),
        "drain": (
            "Drain the {object} tank down to {number} litres",
            "Lower the {object} tank to {number} L",
            "Leave only {number} litres in the {object} tank",
            "Let water out of the {object} tank until {number} L remain",
        ),
        "flush": (
            "Flush the {object} tank with {number} litres",
            "Run {number} L of fresh water through the {object} tank",
            "Rinse the {object} tank using {number} litres",
            "Replace {number} L of the water in the {object} tank",
        ),
    }
    HELD_OUT = (("add", 1), ("flush", 2))
    NUMBER_RANGE = (20.0, 100.0)
    STEP_COUNT = 40

    def reset_state(self, rng: np.random.Generator) -> None:
        self.volumes = rng.uniform(110, 180, len(NAMES))
        self.pressure = rng.uniform(0.7, 1.3)
        self.meters, self.openings = np.zeros((2, 2, len(NAMES)))  # each has rows for inlets and drains
        verb, index, number = self.task
        self.goal = np.array([self.volumes, self.meters[0]])
        self.goal[:, index] = {
            "add": (self.volumes[index] + number, number),
            "drain": (number, 0.0),
            "flush": (self.volumes[index], number),
        }[verb]

    def get_observation(self) -> Vector:
        return np.concatenate([self.volumes, *self.meters, *self.openings, [self.pressure]])

    def apply_action(self, action: Vector) -> float:
        commands = np.maximum(action.reshape(2, -1) - DEADBAND, 0) / (1 - DEADBAND)
        self.openings += VALVE_RESPONSE * (commands - self.openings)
        inflow = MAX_FLOW * self.openings[0] * np.sqrt(self.pressure)
        outflow = np.minimum(MAX_FLOW * self.openings[1] * np.sqrt(2 * self.volumes / CAPACITY), self.volumes)
        self.volumes = np.minimum(self.volumes + inflow - outflow, CAPACITY)
        self.meters += [inflow, outflow]
        return -float(self.compute_errors().sum()) / 100

    def compute_errors(self) -> Vector:
        return np.abs(np.array([self.volumes, self.meters[0]]) - self.goal)

    def is_successful(self) -> bool:
        return bool(self.compute_errors().max() < TOLERANCE)

    @staticmethod
    def compute_operator_action(task: Task, observation: Vector) -> Vector:
        verb, index, number = task
        volume, supplied, drained, *openings = observation[:-1].reshape(-1, len(NAMES))[:, index]
        # The litres that still have to pass the inlet and the drain; -inf closes the valve.
        remaining = {
            "add": (number - supplied, -np.inf),
            "drain": (-np.inf, volume - number),
            "flush": (number - supplied, number - drained),
        }[verb]
        action = np.zeros((2, len(NAMES)))
        action[:, index] = DEADBAND + 0.08 * np.array(remaining) - 0.6 * np.array(openings)
        return np.clip(action.ravel(), 0, 1)
