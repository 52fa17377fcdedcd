"""Control problems with contacts, switches and saturation, on which a learned model can mislead an actor."""

import numpy as np

from t2da.suites.point_robot import EPISODE_STEPS, STEP_LENGTH, PointRobotEnv
from tests.problems import Problem


class PointRobot(PointRobotEnv):
    """The suite's environment, with its optimal controller."""

    steps, bounds, actions = EPISODE_STEPS, (-1.0, 1.0), 2

    def compute_action(self):
        return (self.goal - self.position) / STEP_LENGTH


class SetpointProblem(Problem):
    """A task is one number, the setpoint. It has no instruction, because no language stage is trained."""

    steps, bounds = 40, (-1.0, 1.0)
    setpoint_range: tuple[float, float]

    @classmethod
    def sample_task(cls, rng):
        return "", {"setpoint": rng.uniform(*cls.setpoint_range)}

    @property
    def setpoint(self):
        return self.task["setpoint"]


class Oven(SetpointProblem):
    """The oven of docs/own-data.md."""

    steps, columns, bounds, setpoint_range = 50, ("air", "element"), (0.0, 100.0), (101, 234)

    def sample_state(self):
        return [self.np_random.uniform(80, 200)] * 2

    def apply_action(self, power):
        self.state[1] += 0.5 * power[0] - 0.3 * (self.state[1] - self.state[0])
        self.state[0] += 0.15 * (self.state[1] - self.state[0]) - 0.06 * (self.state[0] - 20)
        return -abs(self.state[0] - self.setpoint)

    def compute_action(self):
        air, element = self.state
        target = air + (self.setpoint - air + 0.06 * (air - 20)) / 0.15
        return [2 * (target - element + 0.3 * (element - air))]


class Pusher(SetpointProblem):
    """Contact: a finger pushes a crate along a rail to the setpoint, and cannot pull it back."""

    columns, setpoint_range = ("finger", "crate"), (0.5, 1.5)

    def sample_state(self):
        return self.np_random.uniform(-0.8, -0.3), self.np_random.uniform(-0.2, 0.2)

    def apply_action(self, velocity):
        self.state[0] += 0.15 * velocity[0]
        self.state[1] = self.state.max()
        return -abs(self.state[1] - self.setpoint)

    def compute_action(self):
        return [4 * (self.setpoint - 0.05 - self.state[0])]


class Magnet(SetpointProblem):
    """Contact: a trolley's electromagnet drags a load while it is on and within 0.15."""

    columns, actions, setpoint_range = ("trolley", "load"), 2, (-1, 1)

    def sample_state(self):
        return self.np_random.uniform(-1, 1, 2)

    def apply_action(self, action):
        attached = action[1] > 0 and abs(self.state[0] - self.state[1]) < 0.15
        self.state += 0.15 * action[0] * np.array([1, attached])
        return -abs(self.state[1] - self.setpoint)

    def compute_action(self):
        trolley, load = self.state
        return [5 * (self.setpoint - load), 1] if abs(trolley - load) < 0.15 else [5 * (load - trolley), -1]


class Gate(SetpointProblem):
    """Switch: a button at -0.8 opens a gate at 0, behind which lies the setpoint."""

    columns, setpoint_range = ("position", "gate_open"), (0.3, 1.2)

    def sample_state(self):
        return self.np_random.uniform(-0.6, -0.1), 0

    def apply_action(self, velocity):
        self.state[0] = np.clip(self.state[0] + 0.15 * velocity[0], -1, 2 * self.state[1])
        self.state[1] = self.state[1] or self.state[0] < -0.8
        return -abs(self.state[0] - self.setpoint)

    def compute_action(self):
        return [5 * (self.setpoint - self.state[0]) if self.state[1] else -1]


class Breaker(SetpointProblem):
    """Switch: a motor's thermal breaker trips for the rest of the episode when its temperature exceeds 1."""

    columns, bounds, setpoint_range = ("speed", "temperature", "tripped"), (0.0, 1.0), (0.5, 1.0)

    def sample_state(self):
        return self.np_random.uniform(0, 0.2), self.np_random.uniform(0, 0.5), 0

    def apply_action(self, current):
        current = current[0] * (1 - self.state[2])
        self.state[0] += 0.15 * current - 0.08 * self.state[0]
        self.state[1] += 0.2 * (2 * current**2 - self.state[1])
        self.state[2] = self.state[2] or self.state[1] > 1
        return -abs(self.state[0] - self.setpoint)

    def compute_action(self):
        limit = np.sqrt(max(0.85 - 0.8 * self.state[1], 0) / 0.4)
        return [min(0.53 * self.setpoint + 3 * (self.setpoint - self.state[0]), limit)]


class Traction(SetpointProblem):
    """Saturation: above a torque of 0.6 a wheel slips, and transmits a force of only 0.1."""

    columns, setpoint_range = ("speed",), (0.5, 1.5)

    def sample_state(self):
        return [self.np_random.uniform(0, 0.3)]

    def apply_action(self, torque):
        force = torque[0] if abs(torque[0]) < 0.6 else 0.1 * np.sign(torque[0])
        self.state[0] += 0.15 * force - 0.03 * self.state[0]
        return -abs(self.state[0] - self.setpoint)

    def compute_action(self):
        return [np.clip(0.2 * self.setpoint + 4 * (self.setpoint - self.state[0]), -0.45, 0.45)]


class Press(SetpointProblem):
    """Rare penalties: output grows with the feed rate, as does the probability of a costly jam."""

    columns, bounds, setpoint_range = ("feed_rate",), (0.0, 1.0), (0.3, 0.6)

    def sample_state(self):
        return [self.np_random.uniform(0, 0.5)]

    def apply_action(self, command):
        self.state[0] += 0.5 * (command[0] - self.state[0])
        jammed = self.np_random.random() < 0.4 * (self.state[0] - self.setpoint)
        return self.state[0] - 5 * jammed

    def compute_action(self):
        return [2 * self.setpoint - self.state[0]]


class Gearbox(SetpointProblem):
    """Contact: a motor turns a shaft through gears with a backlash of 0.1 to each side."""

    columns, setpoint_range = ("motor_angle", "shaft_angle"), (-1, 1)

    def sample_state(self):
        return [self.np_random.uniform(-1, 1)] * 2

    def apply_action(self, velocity):
        self.state[0] += 0.15 * velocity[0]
        self.state[1] = np.clip(self.state[1], self.state[0] - 0.1, self.state[0] + 0.1)
        return -abs(self.state[1] - self.setpoint)

    def compute_action(self):
        error = self.setpoint - self.state[1]
        return [5 * (self.setpoint + 0.1 * np.tanh(50 * error) - self.state[0])]


class Shuttle(SetpointProblem):
    """Contact: a shuttle with inertia parks near an end stop at 1, from which it rebounds."""

    columns, setpoint_range = ("position", "speed"), (0.4, 0.95)

    def sample_state(self):
        return self.np_random.uniform(-1, 0), 0

    def apply_action(self, force):
        self.state[1] += 0.2 * force[0] - 0.05 * self.state[1]
        self.state[0] += 0.2 * self.state[1]
        if self.state[0] > 1:
            self.state[:] = 1, -0.8 * self.state[1]
        return -abs(self.state[0] - self.setpoint)

    def compute_action(self):
        return [5 * (self.setpoint - self.state[0]) - 3.5 * self.state[1]]


class Valve(SetpointProblem):
    """Saturation: a valve has a rate limit, passes nothing below 20% and no more above 80%."""

    columns, bounds, setpoint_range = ("opening", "pressure"), (0.0, 1.0), (0.2, 0.9)

    def sample_state(self):
        return self.np_random.uniform(0, 1, 2)

    def apply_action(self, command):
        self.state[0] += np.clip(command[0] - self.state[0], -0.12, 0.12)
        self.state[1] += 0.15 * (np.clip((self.state[0] - 0.2) / 0.6, 0, 1) - self.state[1])
        return -abs(self.state[1] - self.setpoint)

    def compute_action(self):
        return [np.clip(0.2 + 0.6 * self.setpoint + 1.2 * (self.setpoint - self.state[1]), 0.2, 0.8)]


class Pump(SetpointProblem):
    """Unobserved switch: a pump loses its prime, and stops delivering, once its sump falls below 0.2."""

    columns, bounds, setpoint_range = ("sump_level", "tank_level"), (0.0, 1.0), (0.8, 1.6)

    def sample_state(self):
        self.primed = True
        return self.np_random.uniform(0.6, 1), self.np_random.uniform(0, 0.3)

    def apply_action(self, speed):
        flow = 0.12 * speed[0] * self.primed
        self.state += 0.08 * (1 - self.state[0]) - flow, flow - 0.02 * self.state[1]
        self.primed &= self.state[0] > 0.2
        return -abs(self.state[1] - self.setpoint)

    def compute_action(self):
        demand = self.setpoint / 6 + 4 * (self.setpoint - self.state[1])
        return [min(demand, 0.47 + 3 * (self.state[0] - 0.3))]


class Boom(SetpointProblem):
    """Saturation: a motor that is too weak to hold a boom level lifts it to the setpoint's angle."""

    columns, setpoint_range = ("angle", "angular_speed"), (-0.8, 0.8)

    def sample_state(self):
        return self.np_random.uniform(-1, 1), 0

    def apply_action(self, torque):
        self.state[1] += 0.2 * (0.85 * torque[0] - np.sin(self.state[0]) - 0.1 * self.state[1])
        self.state[0] += 0.2 * self.state[1]
        return -abs(self.state[0] - self.setpoint)

    def compute_action(self):
        return [np.sin(self.setpoint) / 0.85 + 3 * (self.setpoint - self.state[0]) - 3 * self.state[1]]
