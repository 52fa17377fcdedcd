"""Small control problems that are none of the suites, with logs as an engineer might have them."""

import csv
from random import Random

import gymnasium as gym
import numpy as np


class Problem(gym.Env):
    """A subclass says how it moves, what its tasks are, and how a good controller acts."""

    steps: int
    columns: tuple[str, ...]
    bounds: tuple[float, float]
    actions = 1

    def __init__(self, **task):
        self.task = task
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(self.columns),))
        self.action_space = gym.spaces.Box(*self.bounds, (self.actions,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array(self.sample_state(), dtype=float)
        return self.state.astype(np.float32), {}

    def step(self, action):
        reward = self.apply_action(np.clip(action, *self.bounds))
        return self.state.astype(np.float32), float(reward), False, False, {}


class Cart(Problem):
    """Inertia: a force moves a cart, which must stop at a mark."""

    steps, columns, bounds = 60, ("position", "speed"), (-5.0, 5.0)

    @staticmethod
    def sample_task(rng):
        mark = round(rng.uniform(-2, 2), 2)
        return f"Park the cart at {mark} m", {"mark": mark}

    def sample_state(self):
        return self.np_random.uniform(-1, 1), 0

    def apply_action(self, force):
        self.state[1] += 0.1 * (force[0] / 2 - 0.1 * self.state[1])
        self.state[0] += 0.1 * self.state[1]
        return -abs(self.state[0] - self.task["mark"]) - 0.002 * force[0] ** 2

    def compute_action(self):
        return [12 * (self.task["mark"] - self.state[0]) - 8 * self.state[1]]


class Tank(Problem):
    """Tasks differ in dynamics alone: the reward is always for a level of 500 mm, and the drain varies."""

    steps, columns, bounds = 80, ("level_mm", "inflow"), (0.0, 100.0)

    @staticmethod
    def sample_task(rng):
        drain = rng.randrange(10, 90)
        return f"Keep the tank half full with the drain valve {drain} percent open", {"drain": drain}

    def sample_state(self):
        return self.np_random.uniform(250, 750), 0

    def compute_outflow(self):
        return 0.0018 * self.task["drain"] / 100 * np.sqrt(self.state[0] / 500)

    def apply_action(self, pump):
        self.state[1] += 0.4 * (0.00002 * pump[0] - self.state[1])  # the pump lags
        level = (
            self.state[0] + 15_000 * (self.state[1] - self.compute_outflow()) + self.np_random.normal(0, 1)
        )
        self.state[0] = np.clip(level, 0, 1000)
        return -abs(self.state[0] - 500) / 100

    def compute_action(self):
        return [self.compute_outflow() / 0.00002 + 0.9 * (500 - self.state[0])]


class Mixer(Problem):
    """Instructions of words alone: a hot and a cold valve set a rinse line's flow and temperature."""

    steps, columns, bounds = 50, ("flow_lpm", "temperature_c", "hot_valve", "cold_valve"), (0.0, 1.0)
    actions = 2
    capacity, mains = 12.0, 10.0  # litres a minute through an open valve; the cold supply in Celsius
    flows = (("feeble", 3), ("gentle", 5), ("steady", 7), ("strong", 9), ("powerful", 11))
    temperatures = (("cold", 15), ("cool", 23), ("lukewarm", 31), ("warm", 39), ("hot", 47))
    supplies = (("solar collector", 55), ("gas boiler", 75))

    @classmethod
    def sample_task(cls, rng):
        words, values = zip(*map(rng.choice, (cls.flows, cls.temperatures, cls.supplies)), strict=True)
        instruction = "Rinse with a {} stream of {} water, heated by the {}".format(*words)
        return instruction, dict(zip(("flow", "temperature", "supply"), values, strict=True))

    def sample_state(self):
        valves = self.np_random.uniform(0.1, 0.6, 2)
        return self.capacity * valves.sum(), self.np_random.uniform(15, 45), *valves

    def apply_action(self, valves):
        self.state[2:] += 0.4 * (valves - self.state[2:])  # the valves' motors lag
        hot, cold = self.capacity * self.state[2:]
        heat = hot * (self.task["supply"] - self.state[1]) + cold * (self.mains - self.state[1])
        self.state[0] = hot + cold + self.np_random.normal(0, 0.05)
        self.state[1] += heat / 30 + self.np_random.normal(0, 0.1)  # a stirred chamber: slow at low flow
        return (
            -abs(self.state[0] - self.task["flow"]) / 4 - abs(self.state[1] - self.task["temperature"]) / 15
        )

    def compute_action(self):
        aim = self.task["temperature"] + 1.5 * (self.task["temperature"] - self.state[1])
        hot = np.clip((aim - self.mains) / (self.task["supply"] - self.mains), 0, 1)
        valves = self.task["flow"] / self.capacity * np.array([hot, 1 - hot])
        return valves + 0.8 * (valves - self.state[2:])


PROBLEMS = {"cart": Cart, "tank": Tank, "mixer": Mixer}
for _name, _problem in PROBLEMS.items():
    gym.register(f"{_name}-v0", entry_point=_problem, max_episode_steps=_problem.steps)


def sample_tasks(name, train=24, validation=8, test=8):
    """(split, instruction, parameters), with no instruction twice."""
    rng, tasks = Random(name), {}
    while len(tasks) < train + validation + test:
        instruction, params = PROBLEMS[name].sample_task(rng)
        tasks.setdefault(instruction, params)
    splits = ["train"] * train + ["validation"] * validation + ["test"] * test
    return [(split, *task) for split, task in zip(splits, tasks.items(), strict=True)]


def run_episode(name, params, seed, skill=1.0, noise=0.0):
    """One episode of the good controller, blended with a random action and disturbed by noise."""
    env, rng = PROBLEMS[name](**params), np.random.default_rng(seed)
    low, high = env.bounds
    observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
    for step in range(env.steps):
        if step % 8 == 0:
            random_action = rng.uniform(low, high, env.actions)
        action = skill * np.clip(env.compute_action(), low, high) + (1 - skill) * random_action
        actions.append(np.clip(action + noise * (high - low) * rng.normal(size=env.actions), low, high))
        observation, reward, *_ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    return np.array(observations), np.array(actions), np.array(rewards)


def write_logs(name, directory, quality="mixed", episodes=20, rewards=True, **sizes):
    """A task table and a CSV step log for each training task.

    `quality` is "mixed" (from random to good), "expert" (good, slightly noisy) or "deterministic".
    """
    directory.mkdir(parents=True, exist_ok=True)
    problem, tasks = PROBLEMS[name], sample_tasks(name, **sizes)
    table = [["task", "split", "instruction", "data", *tasks[0][2]]]
    for index, (split, instruction, params) in enumerate(tasks):
        file = f"log_{index}.csv" if split == "train" else ""
        table.append([f"task_{index}", split, instruction, file, *params.values()])
        header = [
            "episode",
            *(f"obs_{c}" for c in problem.columns),
            *(f"action_{i}" for i in range(problem.actions)),
        ]
        rows = [header + ["reward"] * rewards]
        for episode, skill in enumerate(np.linspace(0, 1, episodes) if file else ()):
            styles = {"mixed": (skill, 0.2 * (1 - skill)), "expert": (1, 0.02), "deterministic": (1, 0)}
            rollout = run_episode(name, params, 1000 * index + episode, *styles[quality])
            rows += [
                [episode, *observation, *action] + [reward] * rewards
                for observation, action, reward in zip(*rollout, strict=False)
            ]
        if file:
            _write_csv(directory / file, rows)
    _write_csv(directory / "tasks.csv", table)
    return directory


def _write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
