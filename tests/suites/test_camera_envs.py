"""Environments with cameras: the adapter, the checker, rollouts in worker processes, and collection."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from support import SMOKE_SETTINGS, merge_settings

import t2da
from t2da.collect import CollectSettings, collect_dataset, demonstrations
from t2da.collect.demonstrations import collect_demonstrations
from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.evaluation.env_batch import partition_tasks, start_workers
from t2da.evaluation.env_checker import check_data
from t2da.evaluation.rollouts import ActorPolicy, run_rollouts
from t2da.features import FeatureMetadata
from t2da.pipeline.evaluate import evaluate
from t2da.pipeline.playing import Player
from t2da.serve.rollout_view import compute_rollout_view
from t2da.suites import CollectorHooks, Expert, InstructionGenerator, Suite, TaskSampler
from t2da.suites.gym_adapter import GymSimulator
from t2da.training.trainer import Trainer

ENV_ID, HEIGHT, WIDTH = "CameraDot-v0", 12, 16
FEATURES = FeatureMetadata(("position",), ("action_0",), images=(("top", (HEIGHT, WIDTH)),))
TASKS = [Task(side, "train", (f"go {side}",), {"goal": goal}) for side, goal in (("left", 1), ("right", 14))]
CHANGES = {
    "none": lambda frame: frame,
    "channels_first": lambda frame: frame.transpose(2, 0, 1),
    "doubled": lambda frame: frame.repeat(2, 0).repeat(2, 1),
    "flipped": lambda frame: frame[::-1],
    "bgr": lambda frame: frame[..., ::-1],
    "square": lambda frame: frame[:, :HEIGHT],
}


@pytest.fixture(autouse=True)
def register_env():
    changes, height, width = CHANGES.copy(), HEIGHT, WIDTH

    class DotEnv(gym.Env):  # local, so that a worker receives it by value, as from a user's script
        action_space = gym.spaces.Box(-1.0, 1.0, (1,))

        def __init__(self, goal=1, change="none", bare=False, fault=None):
            self.goal, self.change, self.bare, self.fault = goal, changes[change], bare, fault
            self.needs_frames, self.position = True, 0.0
            image = gym.spaces.Box(0, 255, self.draw_frame().shape, np.uint8)
            position = gym.spaces.Box(0, width, (1,))
            self.observation_space = image if bare else gym.spaces.Dict(pixels=image, position=position)

        def draw_frame(self):
            frame = np.zeros((height, width, 3), np.uint8)
            frame[: height // 2, :, 0] = 200
            frame[-1, round(self.position), 1] = 255
            return self.change(frame)

        def observe_dot(self):
            if self.needs_frames:
                self.frame = self.draw_frame()
            frame = getattr(self, "frame", None)
            return frame if self.bare else {"pixels": frame, "position": np.float32([self.position])}

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.position, self.frame = self.np_random.uniform(4, 11), self.draw_frame()
            return self.observe_dot(), {}

        def step(self, action):
            if self.fault == "exit":
                os._exit(1)
            if self.fault:
                raise ValueError(self.fault)
            self.position = float(np.clip(self.position + action[0], 0, width - 1))
            success = abs(self.position - self.goal) < 1
            return self.observe_dot(), float(success), success, False, {"success": success}

    gym.register(ENV_ID, DotEnv, max_episode_steps=20)
    yield
    del gym.registry[ENV_ID]


def make_simulator():
    return GymSimulator(ENV_ID, FEATURES.observations, ("top",))


def collect_dots(directory=None, episodes=3, worker_count=1):
    def make_policy(env):
        return lambda: np.float32([np.sign(env.unwrapped.goal - env.unwrapped.position)])

    expert = Expert(make_policy, FEATURES, "success", max_action_noise=0.5)
    suite = Suite(
        make_simulator(),
        TaskSampler(lambda rng: {}, fixed_tasks=TASKS),
        InstructionGenerator(str, str, {}),
        collector_hooks=CollectorHooks(expert=expert),
    )
    settings = CollectSettings(quality="expert", episodes=episodes)
    return collect_demonstrations(suite, expert, TASKS, settings, 0, worker_count, directory)


def make_policy(replan_interval=1, blank_frames=False):
    """Steers the dot in the frame to column 1. Also returns the columns that it saw."""
    columns = []

    def act(observation, reward):
        columns.append(observation["top"][:, -1, :, 1].argmax(1))
        return np.sign(1.0 - columns[-1])

    model = SimpleNamespace(can_skip_policy=replan_interval > 1)
    agent = SimpleNamespace(
        signals=FEATURES, needs_rewards=False, replan_interval=replan_interval, inference_model=model
    )
    return ActorPolicy(agent, SimpleNamespace(act=act), blank_frames), columns


@pytest.mark.parametrize("change", ["none", "channels_first", "doubled"])
def test_policy_receives_each_frame_at_the_stored_size(change):
    policy, columns = make_policy()
    (rollout,) = run_rollouts(policy, make_simulator(), [{"change": change}])
    assert rollout.terminated
    assert np.ravel(columns).tolist() == rollout.observations[:-1, 0].round().tolist()


def test_frames_are_requested_only_when_the_policy_replans():
    policy, columns = make_policy(replan_interval=3)
    (rollout,) = run_rollouts(policy, make_simulator(), [{"goal": 14}])
    expected = rollout.observations[:-1:3, 0].round().repeat(3)[: len(columns)]
    assert len(columns) > 3 and np.ravel(columns).tolist() == expected.tolist()


def test_blank_frames_are_black():
    policy, columns = make_policy(blank_frames=True)
    (rollout,) = run_rollouts(policy, make_simulator(), [{}])
    assert not rollout.terminated and not np.any(columns)


def test_bare_image_is_a_camera_without_a_state():
    env = GymSimulator(ENV_ID, (), ("top",)).make_env({"bare": True}, render=True)
    observation, _ = env.reset(seed=0)
    assert {key: value.shape for key, value in observation.items()} == {"top": (12, 16, 3), "state": (0,)}
    assert env.render().shape == (384, 512, 3)


def test_workers_give_the_same_rollouts_and_report_errors():
    tasks, simulator = [{"goal": goal} for goal in (1, 3, 14, 1, 1)], make_simulator()
    expected = run_rollouts(make_policy()[0], simulator, tasks, seed=3)
    with start_workers(2) as workers:
        actual = run_rollouts(make_policy()[0], simulator, tasks, seed=3, workers=workers)
        with pytest.raises(ValueError, match="jammed"):
            run_rollouts(make_policy()[0], simulator, [{"fault": "jammed"}], workers=workers)
        with pytest.raises(UserError, match="worker process exited"):
            run_rollouts(make_policy()[0], simulator, [{"fault": "exit"}], workers=workers)
    assert len({len(rollout.actions) for rollout in expected}) > 1
    for left, right in zip(expected, actual, strict=True):
        np.testing.assert_equal(vars(left), vars(right))


def test_partition_assigns_every_task_once():
    rng = np.random.default_rng(0)
    for task_count, group_count, share_count in rng.integers(1, 20, (50, 3)).tolist():
        tasks = [{"scene": index % group_count} for index in range(task_count)]
        shares = partition_tasks(tasks, share_count)
        assert len(shares) == share_count
        assert sorted(item for share in shares for item in share.items()) == list(enumerate(tasks))


def test_demonstrations_have_clean_actions_and_matching_frames():
    episodes = collect_dots().episodes
    assert episodes.tasks.tolist() == [0, 0, 0, 1, 1, 1]
    assert set(episodes.actions.ravel()) == {-1, 1}
    assert abs(np.diff(episodes[0].observations[:, 0]) - episodes[0].actions[:, 0]).max() > 1e-3
    columns = episodes.frames["top"].gather_frames(slice(None))[:, -1, :, 1].argmax(1)
    assert columns.tolist() == episodes.observations[:, 0].round().tolist()


def test_collection_resumes_and_ignores_the_worker_count(tmp_path, monkeypatch):
    expected = collect_dots(tmp_path, episodes=12).compute_digest()
    assert collect_dots(episodes=12, worker_count=2).compute_digest() == expected
    (tmp_path / "0.npz").write_bytes((tmp_path / "0.npz").read_bytes()[:100])
    (tmp_path / "3.npz").unlink()
    recorded, record_part = [], demonstrations._record_part

    def spy_on_part(*arguments):
        recorded.append(arguments[3])
        record_part(*arguments)

    monkeypatch.setattr(demonstrations, "_record_part", spy_on_part)
    assert collect_dots(tmp_path, episodes=12).compute_digest() == expected
    assert recorded == [range(10), range(10, 12)]


@pytest.mark.parametrize(
    ("change", "message"),
    [("flipped", "upside down"), ("bgr", "reversed channel order"), ("square", "aspect ratio is 12:16")],
)
def test_checker_compares_cameras_with_the_data(change, message):
    data = collect_dots()
    check_data(make_simulator(), [replace(TASKS[0], params={"change": "doubled"})], data)
    with pytest.raises(UserError, match=message):
        check_data(make_simulator(), [replace(TASKS[0], params={"change": change})], data)


def test_missing_camera_is_named():
    with pytest.raises(UserError, match=r"camera 'wrist'.*images are: pixels"):
        GymSimulator(ENV_ID, ("position",), ("observation.pixels", "wrist")).make_env({})


def test_sac_learns_from_the_state_and_records_the_camera():
    settings = CollectSettings(steps=20, warmup=10, checkpoints=1, evaluations=1, episodes=2, batch=4)
    data = collect_dataset(GymSimulator(ENV_ID), TASKS, settings, Trainer())
    assert data.signals.images == (("pixels", (HEIGHT, WIDTH)),)
    columns = data.episodes.frames["pixels"].gather_frames(slice(None))[:, -1, :, 1].argmax(1)
    assert columns.tolist() == data.episodes.observations[:, 0].round().tolist()
    with pytest.raises(UserError, match="observes only images"):
        collect_dataset(GymSimulator(ENV_ID), [replace(TASKS[0], params={"bare": True})], settings, Trainer())


@pytest.mark.parametrize("has_state", [pytest.param(True, marks=pytest.mark.slow), False])
def test_run_is_scored_and_played_in_a_camera_env(has_state, tmp_path, tiny_bert):
    data = collect_dots()
    if not has_state:
        data = replace(
            data,
            tasks=tuple(replace(task, params={**task.params, "bare": True}) for task in data.tasks),
            signals=replace(data.signals, observations=()),
            episodes=replace(data.episodes, observations=data.episodes.observations[:, :0]),
        )
    settings = merge_settings(
        SMOKE_SETTINGS,
        policy={"batch": 4, "chunk": 4, "image_width": 8},
        language={"refusal": False, "rewordings": False},
        evaluation={"report": True},
    )
    t2da.train(data, tmp_path, env=ENV_ID, text_encoder=tiny_bert, settings=settings)
    scores = json.loads((tmp_path / "results.json").read_text())["scores"]
    assert {"blank_return", "swapped_return"} <= scores.keys()
    assert "Blank images" in (tmp_path / "report.html").read_text()
    metrics = evaluate(tmp_path, split="train", controls=False)
    assert metrics["tasks"] == scores["tasks"] and "blank_return" not in metrics
    Player(tmp_path).play("go left", data.tasks[0].params, video=tmp_path / "episode.gif")
    with Image.open(tmp_path / "episode.gif") as video:
        assert video.size == (512, 384)
    view = compute_rollout_view(Player(tmp_path), "go left", data.tasks[0].params, 0)
    assert [series.name for series in view.series] == [*data.signals.observations, "action_0", "reward"]
