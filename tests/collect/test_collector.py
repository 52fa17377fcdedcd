"""What a dataset depends on, and collecting from a user's own environment."""

import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

from t2da.collect import CollectSettings, collect_dataset
from t2da.collect.vector_env import ActionBounds
from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.suites import CollectorHooks, Simulator, find_suite
from t2da.training import trainer as trainer_module
from t2da.training.device import DeviceSettings
from t2da.training.trainer import Trainer

SUITE = find_suite("point-robot")
GOALS = SUITE.list_tasks()[:3]
TINY = {"steps": 80, "warmup": 40, "episodes": 6, "checkpoints": 3, "evaluations": 1, "width": 8, "batch": 8}
LOW, HIGH = np.array([0.1, -300.0, 2.0]), np.array([0.3, -100.0, 2.0])  # float32 holds neither 0.1 nor 0.3
TIME_LIMIT = 12


class ThresholdEnv(gym.Env):
    """Each step returns `reward`. The episode terminates when the first action exceeds 0.2."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(LOW, HIGH, dtype=np.float64)

    def __init__(self, reward):
        self.reward, self.observation = reward, np.zeros(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation[:] = self.np_random.random()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        terminated = action[0] > 0.2
        self.observation[:] = (
            -1 if terminated else self.np_random.random()
        )  # in place, as some environments do
        action[:] = 0
        return self.observation, self.reward, terminated, False, {}


class ThresholdSimulator(Simulator):
    name = "Threshold-v0"

    def __init__(self, limit=TIME_LIMIT, **attributes):
        self.limit, self.attributes = limit, attributes

    def make_env(self, params):
        env = ThresholdEnv(params["reward"])
        vars(env).update(self.attributes)
        return gym.wrappers.TimeLimit(env, self.limit)


def make_tasks(*rewards):
    return [
        Task(f"task_{i}", "train", (f"Earn {reward}",), {"reward": reward})
        for i, reward in enumerate(rewards)
    ]


def run_collector(simulator, tasks, seed=0, directory=None, **settings):
    return collect_dataset(
        simulator, tasks, CollectSettings(**TINY | settings), Trainer(DeviceSettings(), seed, directory)
    )


class Interrupted(Exception):
    pass


class StepCounter:
    """Counts environment steps, and raises `Interrupted` at `failing_step`."""

    def __init__(self, monkeypatch, simulator):
        self.steps, self.failing_step = 0, None
        make_env = simulator.make_env
        monkeypatch.setattr(
            simulator,
            "make_env",
            lambda params: gym.wrappers.TransformReward(make_env(params), self.count_step),
        )

    def count_step(self, reward):
        self.steps += 1
        if self.steps == self.failing_step:
            raise Interrupted
        return reward


@pytest.mark.parametrize("mode", ["shared", "independent"])
def test_dataset_is_determined_by_seed(mode):
    first, again, other = (run_collector(SUITE, GOALS, seed, mode=mode) for seed in (1, 1, 2))
    assert first.compute_digest() == again.compute_digest() != other.compute_digest()
    assert first.origin == again.origin


@pytest.mark.parametrize("mode", ["shared", "independent"])
def test_held_out_tasks_are_listed_but_not_simulated(mode):
    validation, test = (Task(split, split, ("No goal to read",)) for split in ("validation", "test"))
    tasks = (test, GOALS[0], validation, *GOALS[1:])
    dataset = run_collector(SUITE, tasks, mode=mode)
    assert dataset.tasks == tasks
    assert np.bincount(dataset.episodes.tasks).tolist() == [0, 6, 0, 6, 6]
    assert dataset.split("train").compute_digest() == run_collector(SUITE, GOALS, mode=mode).compute_digest()


def test_recorded_rewards_match_episode_task():
    dataset = run_collector(SUITE, GOALS, simulators=2)
    for episode in dataset.episodes:
        positions = np.cumsum(0.1 * episode.actions, axis=0)
        assert episode.observations == pytest.approx(np.vstack([[0, 0], positions]), abs=1e-6)
        distances = np.linalg.norm(
            positions - SUITE.evaluation_spec.get_goal_position(dataset.tasks[episode.task].params), axis=1
        )
        assert episode.rewards == pytest.approx(-distances, abs=1e-6)


def test_independent_learners_do_not_influence_each_other():
    first, second = (
        run_collector(ThresholdSimulator(), make_tasks(1, reward), steps=200, learning_rate=0.02).episodes
        for reward in (50, -50)
    )
    for one, other in zip(first, second, strict=True):
        if one.task == 0:
            assert np.array_equal(one.actions, other.actions)
    assert first.lengths[-1] != second.lengths[-1]


@pytest.mark.parametrize(("simulator", "tasks"), [(SUITE, GOALS), (ThresholdSimulator(), make_tasks(1, -1))])
def test_interrupted_collection_resumes_to_same_dataset(simulator, tasks, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "CHECKPOINT_SECONDS", 0)
    settings = {"steps": 120, "round_steps": 10, "capacity": 50, "simulators": 2}
    counter = StepCounter(monkeypatch, simulator)
    expected = run_collector(simulator, tasks, **settings)
    total = counter.steps

    for failing_step in (total // 3 + 1, total // 2 + 1, total - 1):  # twice while learning, then recording
        directory = tmp_path / str(failing_step)
        counter.steps, counter.failing_step = 0, failing_step
        with pytest.raises(Interrupted):
            run_collector(simulator, tasks, directory=directory, **settings)
        counter.steps, counter.failing_step = 0, None
        resumed = run_collector(simulator, tasks, directory=directory, **settings)
        assert counter.steps < total
        assert (resumed.compute_digest(), resumed.origin) == (expected.compute_digest(), expected.origin)

    counter.steps = 0
    assert (
        run_collector(simulator, tasks, directory=directory, **settings).compute_digest()
        == expected.compute_digest()
    )
    assert counter.steps == 0


def test_checkpoints_are_not_reused_for_other_tasks_or_settings(tmp_path):
    moved = [replace(GOALS[0], params={"goal_x": 0.1, "goal_y": 0.2}), *GOALS[1:]]
    for tasks, settings in [(GOALS, {}), (moved, {}), (moved, {"quality": "expert"}), (moved, {"batch": 4})]:
        stored = run_collector(SUITE, tasks, directory=tmp_path, **settings)
        assert stored.compute_digest() == run_collector(SUITE, tasks, **settings).compute_digest()


def test_origin_records_source_seed_and_settings():
    origin = run_collector(SUITE, GOALS, seed=7).origin
    assert json.loads(json.dumps(origin)) == origin
    assert (origin["suite"], origin["seed"]) == ("point-robot", 7)
    assert CollectSettings(**origin["settings"]) == CollectSettings(**TINY, mode="shared")
    assert list(origin["learning_curves"]["returns"]) == [task.name for task in GOALS]

    origin = run_collector(ThresholdSimulator(), make_tasks(1)).origin
    assert (origin["env"], origin["settings"]["mode"]) == ("Threshold-v0", "independent")
    assert "suite" not in origin


def test_terminations_and_asymmetric_action_bounds_are_preserved():
    dataset = run_collector(ThresholdSimulator(limit=3), make_tasks(1, -1), episodes=40)
    episodes = dataset.episodes
    assert (dataset.signals.action_low, dataset.signals.action_high) == (tuple(LOW), tuple(HIGH))
    assert ((episodes.actions >= LOW) & (episodes.actions <= HIGH)).all()
    assert np.ptp(episodes.actions[:, 1]) > 150
    assert set(zip(episodes.lengths, episodes.terminated, strict=True)) == {
        (1, True),
        (2, True),
        (3, True),
        (3, False),
    }
    for episode in episodes:
        terminations = [False] * (len(episode.actions) - 1) + [episode.terminated]
        assert (episode.actions[:, 0] > 0.2).tolist() == terminations
        assert (episode.observations[1:, 0] == -1).tolist() == terminations


def test_saturated_actions_stay_inside_float64_bounds():
    bounds, extremes = (
        ActionBounds(ThresholdEnv.action_space),
        np.array([[-1.0, -1, 0], [1, 1, 0]], np.float32),
    )
    actions = bounds.denormalize_actions(extremes)
    assert ((actions >= LOW) & (actions <= HIGH)).all()
    assert actions == pytest.approx(np.array([LOW, HIGH]))
    assert bounds.normalize_actions(actions) == pytest.approx(extremes, abs=1e-6)


def test_sac_avoids_or_seeks_termination_by_reward_sign():
    settings = {"steps": 400, "width": 32, "batch": 64, "learning_rate": 5e-3, "evaluations": 8}
    episodes = run_collector(
        ThresholdSimulator(), make_tasks(1, -3), quality="expert", episodes=20, **settings
    ).episodes
    positive_length, negative_length = episodes.lengths.reshape(2, -1).mean(axis=1)
    assert positive_length > 0.75 * TIME_LIMIT  # a random policy lasts 2 steps
    assert negative_length < 1.3


def test_sac_bootstraps_at_truncation():
    """Every episode lasts one step, so only bootstrapping makes truncation better than termination."""
    settings = {"steps": 400, "width": 32, "batch": 64, "learning_rate": 5e-3, "checkpoints": 1}
    episodes = run_collector(ThresholdSimulator(limit=1), make_tasks(1), episodes=100, **settings).episodes
    untrained, trained = episodes.terminated.reshape(2, -1).mean(axis=1)
    assert trained < 0.1 < 0.25 < untrained


@pytest.mark.parametrize(
    ("simulator", "tasks", "settings", "message"),
    [
        (SUITE, [replace(GOALS[0], split="test")], {}, "no task is in the train split"),
        (ThresholdSimulator(), make_tasks(1), {"mode": "shared"}, "collect.mode=independent"),
        (
            ThresholdSimulator(action_space=gym.spaces.Discrete(2)),
            make_tasks(1),
            {},
            "Box as the action space",
        ),
        (
            ThresholdSimulator(observation_space=gym.spaces.Box(0, 1, (2, 2))),
            make_tasks(1),
            {},
            "Box as the observation",
        ),
        (
            ThresholdSimulator(action_space=gym.spaces.Box(0, np.inf, (3,))),
            make_tasks(1),
            {},
            "finite bounds",
        ),
        (
            ThresholdSimulator(),
            make_tasks(1, float("nan")),
            {},
            "'task_1' gave an observation or reward that is NaN",
        ),
        (SUITE, GOALS, {"longest_episode": 19}, "had not ended after 19 steps"),
        (SUITE, GOALS, {"learning_rate": 1e30}, "diverged"),
    ],
)
def test_invalid_input_raises_user_error(simulator, tasks, settings, message):
    with pytest.raises(UserError, match=message):
        run_collector(simulator, tasks, **settings)


def test_tasks_with_different_spaces_are_refused():
    class MismatchedSimulator(ThresholdSimulator):
        def make_env(self, params):
            return ThresholdSimulator(action_space=gym.spaces.Box(0, params["reward"], (3,))).make_env(params)

    with pytest.raises(UserError, match="'task_0' and 'task_1' differ"):
        run_collector(MismatchedSimulator(), make_tasks(1, 2))


def test_dataset_is_unaffected_by_an_observation_buffer_shared_between_envs():
    shared = run_collector(ThresholdSimulator(observation=np.zeros(1)), make_tasks(1, -1))
    assert shared.compute_digest() == run_collector(ThresholdSimulator(), make_tasks(1, -1)).compute_digest()


def test_dataset_is_unaffected_by_a_scripted_policy_that_edits_its_arrays():
    def collect_digest(in_place):
        buffer = np.zeros(3)

        def select_action(observation):
            buffer[:] = LOW + (HIGH - LOW) * abs(observation[0])
            if in_place:
                observation[:] = 7
            return buffer if in_place else buffer.copy()

        simulator = ThresholdSimulator()
        simulator.collector_hooks = CollectorHooks(make_scripted_policy=lambda params: select_action)
        return run_collector(simulator, make_tasks(1, -1), imitation=1).compute_digest()

    assert collect_digest(in_place=True) == collect_digest(in_place=False)
