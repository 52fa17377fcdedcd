"""Hidden state is detected where it exists, and a policy with memory then removes a steady offset."""

from random import Random

import numpy as np
import pytest
import torch

import t2da
from benchmarks.improvement import BEHAVIORS, create_controller, embed_tasks, run_episode
from t2da.data.dataset import Dataset
from t2da.data.episodes import Episodes
from t2da.data.processors import Normalizer
from t2da.data.tasks import Task
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.features import FeatureMetadata
from t2da.pipeline.policy_training import can_use_memory, extend_context
from t2da.pipeline.settings import resolve_settings
from t2da.policies.dataset import TaskEmbeddings
from t2da.policies.hidden_state import LONG_CONTEXT, detect_hidden_state
from tests.improvement.control_problems import Pusher
from tests.problems import Problem, Tank


class LoadedMotor(Problem):
    """Each episode has a load that is not observed. The controller is proportional-integral."""

    steps, columns, bounds, max_load = 60, ("speed",), (-1.0, 1.0), 0.5

    @staticmethod
    def sample_task(rng):
        setpoint = round(rng.uniform(-1, 1), 2)
        return f"Hold the speed at {setpoint}", {"setpoint": setpoint}

    def sample_state(self):
        self.load, self.integral = self.np_random.uniform(-self.max_load, self.max_load), 0
        return [self.np_random.uniform(-1, 1)]

    def apply_action(self, torque):
        self.state[0] += 0.3 * (torque[0] - self.load) - 0.1 * self.state[0] + self.np_random.normal(0, 0.01)
        error = self.task["setpoint"] - self.state[0]
        self.integral = np.clip(self.integral + error, -5, 5)
        return -abs(error)

    def compute_action(self):
        return [self.task["setpoint"] - self.state[0] + 0.15 * self.integral]


class NoisySensor(LoadedMotor):
    max_load = 0

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.float32(self.np_random.normal(0, 0.05)), *rest


class DelayedTurn(LoadedMotor):
    """The first observation shows the direction in which to move ten steps later."""

    steps, columns = 20, ("position", "cue", "time")

    def sample_state(self):
        self.direction = self.np_random.choice([-1, 1])
        return 0, self.direction, 0

    def apply_action(self, velocity):
        self.state += 0.2 * velocity[0], -self.state[1], 1
        return 0

    def compute_action(self):
        return [4 * (self.direction * (self.state[2] >= 10) - self.state[0])]


def collect_logs(problem, logs, episode_count):
    tasks, rng = [problem.sample_task(Random(index)) for index in range(20)], np.random.default_rng(0)
    episodes = [
        run_episode(problem(**params), BEHAVIORS[logs](rng), index * episode_count + repeat, index)
        for index, (_, params) in enumerate(tasks)
        for repeat in range(episode_count)
    ]
    table = tuple(
        Task(f"task_{index}", "train", (text,), params) for index, (text, params) in enumerate(tasks)
    )
    metadata = FeatureMetadata.from_sizes(len(problem.columns), problem.actions)
    return Dataset(table, Episodes.concatenate_episodes(episodes), metadata)


def detect_in_logs(problem, logs):
    data = collect_logs(problem, logs, 4)
    torch.manual_seed(0)
    embeddings = TaskEmbeddings.from_matrix(embed_tasks([task.params for task in data.tasks]))
    return detect_hidden_state(TrajectoryBuffer(data.episodes, Normalizer.from_dataset(data)), embeddings)


def test_estimated_disturbances_are_the_loads_although_the_controller_compensates_them():
    estimates, env, loads = detect_in_logs(LoadedMotor, "near-expert").disturbances.values, LoadedMotor(), []
    for seed in range(len(estimates)):
        env.reset(seed=seed)
        loads.append(env.load)
    assert np.corrcoef(estimates[:, 0], loads)[0, 1] < -0.98


def test_old_cue_is_detected():
    hidden = detect_in_logs(DelayedTurn, "near-expert")
    assert hidden.has_old_cues and hidden.disturbances is None


@pytest.mark.parametrize(
    ("problem", "logs"), [(NoisySensor, "mixed"), (Tank, "mixed"), (Pusher, "near-expert")]
)
def test_sensor_noise_task_dynamics_and_contacts_need_no_memory(problem, logs):
    assert not detect_in_logs(problem, logs).needs_memory


def test_chosen_context_and_other_presets_are_unchanged():
    default = resolve_settings()
    assert can_use_memory(default) and extend_context(default.policy).context == LONG_CONTEXT
    assert not can_use_memory(resolve_settings("small"))
    assert not can_use_memory(resolve_settings(overrides=[{"policy": {"context": 3}}]))
    assert extend_context(resolve_settings(overrides=[{"policy": {"context": 8}}]).policy).context == 8


@pytest.mark.slow
def test_default_agent_removes_the_offset_of_an_unmeasured_load(tmp_path):
    agent = t2da.train(collect_logs(LoadedMotor, "mixed", 20), tmp_path / "run")
    offsets = {"agent": [], "controller": []}
    for seed in range(20):
        actor, env = agent.instruct("Hold the speed at 0.25"), LoadedMotor(setpoint=0.25)
        controllers = {
            "agent": lambda env, time, actor=actor: actor.act(env.state),
            "controller": create_controller(np.random.default_rng(seed)),
        }
        for name, controller in controllers.items():
            offsets[name].append(-run_episode(env, controller, seed).rewards[-20:].mean())
    assert agent.metadata.policy_settings["context"] == LONG_CONTEXT and not agent.metadata.is_flagged
    assert np.mean(offsets["agent"]) < 2 * np.mean(offsets["controller"])
