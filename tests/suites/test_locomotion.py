"""Cheetah-Vel's, Ant-Dir's and Humanoid's environments and tasks."""

import math
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from t2da.errors import UserError
from t2da.suites import find_suite

pytest.importorskip("mujoco")

CHEETAH, ANT, HUMANOID = map(find_suite, ("cheetah-vel", "ant-dir", "humanoid"))
STEP_SECONDS = 0.05
for_each_suite = pytest.mark.parametrize("suite", [CHEETAH, ANT, HUMANOID], ids=lambda suite: suite.name)


def start_env(suite, params, seed=0):
    env = suite.make_env(params)
    env.reset(seed=seed)
    return env, env.unwrapped.data


def sample_actions(env, count):
    return np.random.default_rng(0).uniform(-1, 1, (count, *env.action_space.shape))


def test_cheetah_reward_matches_physics_state():
    env, state = start_env(CHEETAH, {"velocity": 0.3})
    excesses = []
    for action in sample_actions(env, 60):
        before = state.qpos[0]
        observation, reward, *_ = env.step(action)
        excesses.append((state.qpos[0] - before) / STEP_SECONDS - 0.3)
        assert reward == pytest.approx(-abs(excesses[-1]) - 0.05 * action @ action)
        assert observation.tolist() == [*state.qpos[1:], *state.qvel]
    assert min(excesses) < 0 < max(excesses)


def test_cheetah_make_env_emits_no_warning(tmp_path, monkeypatch, capfd, recwarn):
    monkeypatch.chdir(tmp_path)
    env, _ = start_env(CHEETAH, {"velocity": 0.3})
    assert env.unwrapped.model.body_mass.sum() == pytest.approx(14)
    assert (list(tmp_path.iterdir()), *capfd.readouterr(), recwarn.list) == ([], "", "", [])


def test_ant_reward_matches_physics_state():
    env, state = start_env(ANT, {"direction": 2.0})
    contact_costs = []
    for action in sample_actions(env, 60):
        before = state.body("torso").xpos.copy()
        observation, reward, *_ = env.step(action)
        x, y, _ = (state.body("torso").xpos - before) / STEP_SECONDS
        contact_costs.append(0.0005 * np.square(state.cfrc_ext.clip(-1, 1)).sum())
        progress = x * math.cos(2) + y * math.sin(2)
        assert reward == pytest.approx(progress + 1 - 0.5 * action @ action - contact_costs[-1])
        assert observation.tolist() == [*state.qpos[2:], *state.qvel]
    assert max(contact_costs) > 0


def test_humanoid_reward_matches_physics_state_until_termination():
    env, state = start_env(HUMANOID, {"velocity": 1.5})
    masses = env.unwrapped.model.body_mass
    for action in 0.4 * sample_actions(env, 200):
        before = np.average(state.xipos[:, 0], weights=masses)
        observation, reward, terminated, _, info = env.step(action)
        error = abs((np.average(state.xipos[:, 0], weights=masses) - before) / 0.015 - 1.5)
        assert terminated == (state.qpos[2] < 1) != info["upright"]
        assert reward == pytest.approx(3 * (not terminated) - error - 0.1 * action @ action)
        assert info["speed_error"] == pytest.approx(error)
        assert observation.tolist() == [*state.qpos[2:], *state.qvel]
        if terminated:
            return
    pytest.fail("A random humanoid stayed up.")


def test_ant_is_healthy_at_any_height():
    env, state = start_env(ANT, {"direction": 0.0})
    state.qpos[2] = 5
    _, _, terminated, _, info = env.step(np.zeros(8))
    assert (terminated, info["body_reward"]) == (False, 1)


@pytest.mark.parametrize(("suite", "observations", "actions"), [(CHEETAH, 17, 6), (ANT, 27, 8)])
def test_episode_is_truncated_after_200_steps(suite, observations, actions):
    env, _ = start_env(suite, suite.get_default_params())
    assert (env.observation_space.shape, env.action_space.shape) == ((observations,), (actions,))
    done_flags = [env.step(action)[2:4] for action in sample_actions(env, 200)]
    assert done_flags == [(False, False)] * 199 + [(False, True)]


@for_each_suite
def test_control_cost_uses_clipped_action(suite):
    (first, _), (second, _) = (start_env(suite, suite.get_default_params()) for _ in range(2))
    action = np.sign(sample_actions(first, 1)[0])
    assert first.step(action)[1] == second.step(9 * action)[1]


@for_each_suite
def test_relabeled_rewards_match_other_task_env(suite):
    source_task, other_task = suite.list_tasks()[:2]
    (source, _), (other, _) = start_env(suite, source_task.params), start_env(suite, other_task.params)
    actions = sample_actions(source, 20)
    observations, source_rewards, _, _, infos = zip(*map(source.step, actions), strict=True)
    info_values = np.array([[info[name] for name in suite.collector_hooks.info_keys] for info in infos])
    features = np.tile(suite.get_task_features(other_task.params), (20, 1))
    expected = [other.step(action)[1] for action in actions]
    assert suite.collector_hooks.relabel_rewards(
        features, np.array(observations), info_values
    ) == pytest.approx(expected)
    assert source_rewards != pytest.approx(expected)


def test_ant_shared_inputs_are_rotation_invariant():
    def compute_inputs(turn, direction):
        env, state = start_env(ANT, {"direction": direction})
        rotation = Rotation.from_euler("z", turn)
        positions, velocities = state.qpos.copy(), state.qvel.copy()
        positions[[4, 5, 6, 3]] = (rotation * Rotation.from_quat(positions[[4, 5, 6, 3]])).as_quat()
        positions[2], velocities[:3] = 2, rotation.apply([3, 1, 0])  # in the air: friction is not quite round
        env.unwrapped.set_state(positions, velocities)
        observation, *_ = env.step(sample_actions(env, 1)[0])
        return ANT.collector_hooks.build_shared_inputs(
            ANT.get_task_features({"direction": direction})[None], observation[None]
        )

    assert compute_inputs(1.2, 1.3) == pytest.approx(compute_inputs(0.0, 0.1), abs=1e-6)
    assert compute_inputs(1.2, 0.1) != pytest.approx(compute_inputs(0.0, 0.1), abs=0.5)


@pytest.mark.parametrize("side", [1, 2, 3])
def test_ant_permuted_actions_are_equivalent_for_each_leading_leg(side):
    def compute_inputs(direction):
        env, _ = start_env(ANT, {"direction": direction})
        env.unwrapped.set_state(env.unwrapped.init_qpos, env.unwrapped.init_qvel)
        features = ANT.get_task_features({"direction": direction})[None]
        for action in sample_actions(env, 8):
            observation, *_ = env.step(ANT.collector_hooks.get_action_permutations(features)[0] @ action)
        return ANT.collector_hooks.build_shared_inputs(features, observation[None])

    assert compute_inputs(0.3 + side * math.pi / 2) == pytest.approx(compute_inputs(0.3), abs=1e-4)


@pytest.mark.parametrize(
    ("suite", "name", "low", "high"), [(CHEETAH, "velocity", 0.075, 3), (ANT, "direction", 0, math.tau)]
)
def test_tasks_cover_paper_range(suite, name, low, high):
    tasks = suite.list_tasks()
    splits, values = [task.split for task in tasks], [task.params[name] for task in tasks]
    assert (splits.count("train"), splits.count("test")) == (45, 5)
    assert len(set(values)) == len(tasks)
    assert low <= min(values) < low + 0.3
    assert high - 0.3 < max(values) <= high
    with pytest.raises(UserError, match=name):
        suite.make_env({})


def test_missing_mujoco_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(UserError, match=r"t2da\[mujoco\]"):
        ANT.make_env({"direction": 0})


def test_suites_import_without_mujoco_or_torch():
    code = "import sys, t2da.suites; sys.exit('mujoco' in sys.modules or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
