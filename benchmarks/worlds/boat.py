"""A boat with inertia manoeuvres relative to one of three buoys, in a current.

The number is the distance from the buoy. The verb selects a station north of the buoy, a station on the line
from the buoy to the dock, or a counterclockwise orbit. Units are metres and steps; x is east and y is north.
"""

from typing import ClassVar

import numpy as np

from benchmarks.worlds.world import Task, Vector, World

TOLERANCE = 1.0  # m, at each of the last SCORED_STEP_COUNT steps
SCORED_STEP_COUNT = 10
DRAG = 0.4  # fraction of the velocity relative to the water that is lost in a step
THRUST = 3.0  # m/step² on each axis, at an action of 1
CRUISE_SPEED = 6.0  # m/step
ORBIT_SPEED = 3.0  # m/step; success requires a mean velocity error below half of it
COLOURS = ("red", "green", "yellow")


def compute_goal(task: Task, observation: Vector) -> tuple[Vector, Vector]:
    """Return the displacement from the boat to its station or orbit, and the required velocity there."""
    position, _, _, dock, *buoys = observation.reshape(-1, 2)
    buoy = buoys[task.object_index]
    direction = {"north": np.array([0.0, 1.0]), "guard": dock - buoy, "circle": position - buoy}[task.verb]
    direction = direction / np.hypot(*direction)
    speed = ORBIT_SPEED if task.verb == "circle" else 0.0
    return buoy + task.number * direction - position, speed * np.array([-direction[1], direction[0]])


class Boat(World):
    OBSERVATIONS = tuple(
        f"{name}_{axis}" for name in ("boat", "velocity", "current", "dock", *COLOURS) for axis in "xy"
    )
    ACTIONS = ("thrust_x", "thrust_y")
    ACTION_BOUNDS = (-1.0, 1.0)
    OBJECTS = COLOURS
    TEMPLATES: ClassVar = {
        "north": (
            "Wait {number} metres north of the {object} buoy",
            "Hold position {number} m due north of the {object} buoy",
            "Go to the {object} buoy's north side and stay {number} metres off",
            "Park the boat {number} m to the north of the {object} marker",
        ),
        "guard": (
            "Guard the {object} buoy from {number} metres away, on the dock side",
            "Get between the dock and the {object} buoy, {number} m from the buoy",
            "Shield the {object} marker from the dock at a distance of {number} metres",
            "Stand guard {number} m from the {object} buoy, towards the dock",
        ),
        "circle": (
            "Circle the {object} buoy at {number} metres",
            "Orbit the {object} buoy with a radius of {number} m",
            "Keep going around the {object} marker, {number} metres out",
            "At a distance of {number} m, sail laps around the {object} buoy",
        ),
    }
    HELD_OUT = (("circle", 0), ("north", 2))
    NUMBER_RANGE = (10.0, 40.0)
    STEP_COUNT = 50

    def reset_state(self, rng: np.random.Generator) -> None:
        self.position, self.velocity = rng.uniform(-40, 40, 2), np.zeros(2)
        self.current = rng.uniform(-0.5, 0.5, 2)
        bearing = rng.uniform(0, 2 * np.pi)
        self.dock = 100 * np.array([np.cos(bearing), np.sin(bearing)])
        self.buoys = rng.uniform(-40, 40, 2 * len(COLOURS))
        self.errors: list[tuple[float, float]] = []  # position and velocity errors at each step

    def get_observation(self) -> Vector:
        return np.concatenate([self.position, self.velocity, self.current, self.dock, self.buoys])

    def apply_action(self, action: Vector) -> float:
        self.velocity += THRUST * action - DRAG * (self.velocity - self.current)
        self.position += self.velocity
        displacement, velocity = compute_goal(self.task, self.get_observation())
        self.errors.append((np.hypot(*displacement), np.hypot(*(velocity - self.velocity))))
        return -sum(self.errors[-1]) / 10

    def is_successful(self) -> bool:
        position_errors, velocity_errors = np.transpose(self.errors[-SCORED_STEP_COUNT:])
        return bool(position_errors.max() < TOLERANCE and velocity_errors.mean() < ORBIT_SPEED / 2)

    @staticmethod
    def compute_operator_action(task: Task, observation: Vector) -> Vector:
        _, velocity, current, *_ = observation.reshape(-1, 2)
        displacement, goal_velocity = compute_goal(task, observation)
        # Rotate the tangent by half of a step's angle, so that the step is a chord of the orbit.
        angle = ORBIT_SPEED / task.number / 2
        goal_velocity = goal_velocity + angle * np.array([-goal_velocity[1], goal_velocity[0]])
        command = goal_velocity + 0.4 * displacement
        command *= CRUISE_SPEED / max(CRUISE_SPEED, np.hypot(*command))
        return np.asarray((command - velocity + DRAG * (velocity - current)) / THRUST)
