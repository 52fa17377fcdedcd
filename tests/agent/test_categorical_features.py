"""Categorical observations and discrete actions, from the normalizer to the export and the server."""

import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from agent.builders import build_agent
from fastapi.testclient import TestClient
from support import SMOKE_SETTINGS, make_random_dataset, merge_settings

import t2da
from t2da.data import ReadOptions, from_arrays
from t2da.data.processors import Normalizer
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.errors import UserError
from t2da.evaluation.rollouts import make_control_policies
from t2da.export import export_onnx
from t2da.features import FeatureMetadata, FeatureSchema
from t2da.pipeline.playing import Player
from t2da.policies import POLICIES
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.serve import create_app
from t2da.suites.gym_adapter import GymSimulator

COLORS, LENGTH, STEPS = {"red": 4, "blue": 9}, 4, 3
ACTION_CODES = (-1.0, 0.0, 5.0)


class Corridor(gym.Env):
    """Row 0 of the image has two colored objects, and row 1 the agent. In `mode` 1 the agent must wait."""

    action_space = gym.spaces.Discrete(3, start=-1)
    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 9, (2, LENGTH, 2), np.uint8),
        mode=gym.spaces.Discrete(2),
        noise=gym.spaces.Box(-1, 1, (1,)),
        mission=gym.spaces.Text(9),
    )

    def __init__(self, color="red"):
        self.color = color

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.objects = dict(zip(COLORS, self.np_random.permutation(LENGTH), strict=False))
        self.position, self.mode = self.np_random.integers(LENGTH), int(self.np_random.random() < 0.2)
        self.target = self.position if self.mode else self.objects[self.color]
        self.time = 0
        return self.get_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.position = np.clip(self.position + action, 0, LENGTH - 1)
        self.time += 1
        success = self.time == STEPS and self.position == self.target
        return self.get_observation(), float(success), False, self.time == STEPS, {}

    def get_observation(self):
        image = np.zeros((2, LENGTH, 2), np.uint8)
        image[1, self.position, 0] = 2
        for color, position in self.objects.items():
            image[0, position] = 1, COLORS[color]
        noise = self.np_random.uniform(-1, 1, 1)
        return {"image": image, "mode": self.mode, "noise": noise, "mission": f"go to {self.color}"}

    def select_expert_action(self, observation):
        return np.sign(self.target - self.position)


def run_episode(env, select_action, seed):
    observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
    for _ in range(STEPS):
        actions.append(select_action(observations[-1]))
        observation, reward, *_ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    stacked = {key: np.array([each[key] for each in observations]) for key in observations[0]}
    return {"observations": stacked, "actions": np.array(actions), "rewards": np.array(rewards)}


def compute_success_rate(agent, count=20):
    episodes = [
        run_episode(Corridor(color), agent.instruct(f"go to {color}", force=True).act, 10_000 + seed)
        for color in COLORS
        for seed in range(count)
    ]
    return np.mean([episode["rewards"].sum() for episode in episodes])


@pytest.fixture(scope="module")
def corridor_data():
    envs = [Corridor(color) for color in COLORS] * 300
    episodes = [run_episode(env, env.select_expert_action, seed) for seed, env in enumerate(envs)]
    return from_arrays(episodes, options=ReadOptions(categorical="image, mode, action"))


@pytest.fixture(scope="module")
def corridor_run(corridor_data, tiny_bert, tmp_path_factory):
    run = tmp_path_factory.mktemp("corridor")
    policy = {"steps": 250, "batch": 48, "width": 32, "context": 1, "learning_rate": 5e-3}
    t2da.train(
        corridor_data, run, text_encoder=tiny_bert, settings=merge_settings(SMOKE_SETTINGS, policy=policy)
    )
    return run


@pytest.fixture
def mixed_data():
    """obs_0 and action_0 are categorical, and precede a continuous column."""
    data = make_random_dataset([60], actions=2)
    data.episodes.observations[:, 0] = np.resize([2, 7], 61)
    data.episodes.actions[:, 0] = np.resize(ACTION_CODES[:2], 60)
    categories = (("obs_0", (2.0, 7.0)), ("action_0", ACTION_CODES))
    return replace(data, signals=replace(data.signals, categories=categories))


def test_mixed_columns_round_trip(mixed_data):
    normalizer = Normalizer.from_dataset(mixed_data)
    observations, actions = torch.tensor([[7.0, 0.3], [2, -0.2]]), torch.tensor([[5.0, 0.3], [-1, -0.2]])
    states, encoded = normalizer.normalize_observations(observations), normalizer.normalize_actions(actions)
    assert states[:, 1:].tolist() == [[0, 1], [1, 0]]
    assert encoded[:, 1:].tolist() == [[0, 0, 1], [1, 0, 0]]
    torch.testing.assert_close(normalizer.denormalize_observations(states), observations)
    torch.testing.assert_close(normalizer.denormalize_actions(encoded), actions)
    assert normalizer.denormalize_actions(torch.nan * encoded).isnan().all()


def test_unlisted_code_is_zeros_and_out_of_range(mixed_data):
    normalizer, observations = Normalizer.from_dataset(mixed_data), torch.tensor([[3.0, 0], [7, 0]])
    assert normalizer.normalize_observations(observations)[0, 1:].tolist() == [0, 0]
    assert normalizer.is_out_of_range(observations).tolist() == [True, False]


def test_grid_cells_share_the_codes_of_their_channel():
    names = tuple(f"map_{index}" for index in range(4))
    categories = tuple(zip(names, [(0.0,), (5.0,), (1.0,), (6.0, 7.0)], strict=True))
    metadata = FeatureMetadata(names, ("u",), categories=categories, shapes=(("map", (1, 2, 2)),))
    [grid] = FeatureSchema.from_metadata(metadata).observations.values()
    assert (grid.categories, grid.size) == (((0, 1), (5, 6, 7)) * 2, 10)


def test_bounds_select_the_most_probable_allowed_code(mixed_data):
    agent = build_agent(POLICIES["reflex"], mixed_data)
    agent.inference_model.policy.action_head.bias[1:] = torch.tensor([10.0, 0, 20])
    assert agent.instruct("go").act([2, 0])[0] == 5
    bounded = agent.with_bounds(high={"action_0": 4})
    assert bounded.instruct("go").act([2, 0])[0] == -1
    assert set(make_control_policies(bounded)["random_return"](np.zeros((50, 2)), None)[:, 0]) == {-1, 0}
    with pytest.raises(UserError, match="leave action_0 no value"):
        agent.with_bounds({"action_0": 1}, {"action_0": 4})
    with pytest.raises(UserError, match="hold it at 0 permanently"):
        agent.with_bounds(-0.5, 0.5)


@pytest.mark.parametrize("name", ["transformer", "reflex", "diffuser"])
def test_policy_learns_mixed_actions(name, mixed_data):
    observations, actions = mixed_data.episodes.observations, mixed_data.episodes.actions
    observations[:, 0] = np.random.default_rng(0).choice([2, 7], len(observations))
    actions[:] = np.c_[np.where(observations[:-1, 0] == 2, 5, -1), np.tanh(observations[:-1, 1])]
    settings = {"width": 32, "layers": 1, "batch": 32, "condition": "rank"}
    settings |= {"predict": "plan", "guidance": 1.0, "levels": 5} if name == "diffuser" else {}
    agent = build_agent(POLICIES[name], mixed_data, settings)
    policy = agent.inference_model.policy.requires_grad_()
    buffer = TrajectoryBuffer(mixed_data.episodes, agent.inference_model.normalizer)
    dataset = PolicyDataset(buffer, TaskEmbeddings.from_matrix(torch.zeros(1, 4)), torch.zeros(60))
    optimizer = torch.optim.Adam(policy.parameters(), 5e-3)
    for _ in range(150):
        optimizer.zero_grad()
        policy(policy.sample_batch(dataset))["loss"].backward()
        optimizer.step()
    predicted = agent.instruct(["go"] * 60).act(observations[:-1])
    assert predicted[:, 0].tolist() == actions[:, 0].tolist()
    assert np.abs(predicted[:, 1] - actions[:, 1]).mean() < 0.15


@pytest.mark.slow
def test_diffuser_learns_a_grid(corridor_data, tiny_bert, tmp_path):
    settings = merge_settings(
        SMOKE_SETTINGS,
        policy={"steps": 500, "batch": 64, "width": 64, "layers": 2},
        evaluation={"report": False},
    )
    agent = t2da.train(corridor_data, tmp_path, policy="diffuser", text_encoder=tiny_bert, settings=settings)
    assert compute_success_rate(agent) >= 0.9


def test_agent_follows_the_instruction_in_a_grid(corridor_run):
    assert compute_success_rate(t2da.load(corridor_run)) >= 0.9  # without the instruction, about 0.6
    trust = json.loads((corridor_run / "results.json").read_text())["trust"]
    assert "categorical" in trust["no_estimate"]
    assert trust["groups"]["known"]["actions"]["explained"] > 0.5
    assert (corridor_run / "report.html").is_file()


def test_actor_returns_integers_and_validates_nested_arrays(corridor_run):
    agent, observation = t2da.load(corridor_run), Corridor().reset(seed=0)[0]
    actor = agent.instruct("go to red", force=True)
    action = actor.act(observation)
    assert isinstance(action, np.int64)
    assert not actor.outside
    batch = {key: np.stack([value] * 2) for key, value in observation.items()}
    assert agent.instruct(["go to red"] * 2, force=True).act(batch).tolist() == [action] * 2
    actor.act(observation | {"mode": 3}, applied=action)
    assert actor.outside
    with pytest.raises(UserError, match=r"'image' has shape \(4, 2, 2\); expected \(2, 4, 2\)"):
        actor.act(observation | {"image": observation["image"].transpose(1, 0, 2)})


def test_play_runs_in_a_discrete_environment(corridor_run):
    gym.register("Corridor-v0", Corridor)
    try:
        result = Player(corridor_run, env="Corridor-v0").play("go to blue", {"color": "blue"}, force=True)
    finally:
        del gym.registry["Corridor-v0"]
    assert result.episode_return == 1


@pytest.mark.parametrize(
    ("space", "action"),
    [(gym.spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]), [2, -1]), (gym.spaces.MultiBinary(2), [0, 1])],
)
def test_adapter_restores_the_action_space(space, action, monkeypatch):
    env = Corridor()
    env.action_space = space
    env.step = lambda action: (env.get_observation(), space.contains(action), False, False, {})
    monkeypatch.setattr(gym, "make", lambda *_, **__: env)
    adapted = GymSimulator("any").make_env({})
    adapted.reset()
    assert adapted.action_space.contains(np.array(action, space.dtype))
    assert adapted.step(np.float32(action))[1]


def test_export_matches_the_agent(corridor_run, tmp_path):
    assert (
        export_onnx(t2da.load(corridor_run), tmp_path, force=True, policy_only=True).largest_difference == 0
    )
    metadata = json.loads((tmp_path / "policy.json").read_text())
    assert (metadata["categories"]["action_0"], metadata["shapes"]) == ([-1, 0, 1], {"image": [2, LENGTH, 2]})


def test_server_takes_nested_arrays(corridor_run):
    observation = {key: np.asarray(value).tolist() for key, value in Corridor().reset(seed=0)[0].items()}
    expected = t2da.load(corridor_run).instruct("go to red", force=True).act(observation)
    with TestClient(
        create_app(corridor_run, playground=False, force=True), base_url="http://127.0.0.1"
    ) as client:
        episode = client.post("/episodes", json={"instruction": "go to red", "force": True}).json()["episode"]
        [action] = client.post(f"/episodes/{episode}/act", json={"observation": observation}).json()["action"]
        invalid = client.post(f"/episodes/{episode}/act", json={"observation": observation | {"mode": "1"}})
    assert (action, type(action)) == (expected, int)
    assert "'mode' must be numeric" in invalid.text


def test_baseline_refuses_categorical_features_by_name(corridor_data, tmp_path):
    with pytest.raises(UserError, match="csro does not support the categorical feature 'action_0'"):
        t2da.train(corridor_data, tmp_path, policy="csro")
