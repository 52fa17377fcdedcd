"""Collecting from the MuJoCo suites, in short episodes."""

import threading
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

from t2da.collect import CollectSettings, collect_dataset
from t2da.collect.sac_training import SacUpdater
from t2da.collect.task_sharing import build_task_sharing
from t2da.collect.vector_env import open_vector_env
from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.suites import CollectorHooks, find_suite
from t2da.suites.ant_dir import FACING_BONUS
from t2da.training.device import DeviceSettings
from t2da.training.trainer import Trainer

pytest.importorskip("metaworld")

MUJOCO_SUITES = ["cheetah-vel", "ant-dir", "metaworld", "humanoid"]
STEPS = 10
TINY = {
    "steps": 30,
    "warmup": 10,
    "round_steps": STEPS,
    "episodes": 3,
    "checkpoints": 2,
    "width": 8,
    "batch": 16,
}


def make_short_suite(name):
    simulator = type(find_suite(name).simulator)()
    simulator.episode_steps = STEPS
    return replace(find_suite(name), simulator=simulator)


def make_settings(suite, **overrides):
    return CollectSettings(**suite.defaults["all"]["collect"] | TINY | overrides)


def run_first_round(suite, tasks, **overrides):
    torch.manual_seed(0)
    settings = make_settings(suite, **overrides)
    with open_vector_env(suite, tasks, STEPS, threads=1) as envs:
        updater = SacUpdater(envs, build_task_sharing(envs, settings), settings, DeviceSettings())
        updater.update(0)
    return updater


def make_unshaped_ant():
    suite = make_short_suite("ant-dir")
    suite.collector_hooks = replace(
        suite.collector_hooks, shape_shared_rewards=CollectorHooks.shape_shared_rewards
    )
    return suite


def make_direction_tasks(*angles):
    return [Task(str(angle), "train", ("Walk",), {"direction": angle}) for angle in angles]


@pytest.mark.parametrize("name", MUJOCO_SUITES)
def test_dataset_is_independent_of_thread_count(name, monkeypatch):
    suite, threads = make_short_suite(name), set()
    suite.collector_hooks = replace(suite.collector_hooks, use_threads=True)
    make_env = suite.make_env

    def record_thread(reward):
        threads.add(threading.get_ident())
        return reward

    monkeypatch.setattr(
        suite, "make_env", lambda params: gym.wrappers.TransformReward(make_env(params), record_thread)
    )

    def collect_digest(seed, workers):
        threads.clear()
        trainer = Trainer(DeviceSettings(threads=workers), seed)
        dataset = collect_dataset(suite, suite.list_tasks()[:3], make_settings(suite), trainer)
        assert (len(threads) > 1) == (workers > 1)
        return dataset.compute_digest()

    assert collect_digest(0, workers=1) == collect_digest(0, workers=2) != collect_digest(1, workers=2)


@pytest.mark.parametrize("name", MUJOCO_SUITES)
def test_recorded_episode_matches_env_replay(name, monkeypatch):
    suite, seeds = make_short_suite(name), []
    tasks, make_env = suite.list_tasks()[:2], suite.make_env

    class SeedRecorder(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    monkeypatch.setattr(suite, "make_env", lambda params: SeedRecorder(make_env(params)))
    dataset = collect_dataset(suite, tasks, make_settings(suite), Trainer(DeviceSettings()))
    episode, env = dataset.episodes[len(dataset.episodes) - 1], make_env(tasks[-1].params)
    first, _ = env.reset(seed=seeds[-1])
    observations, rewards, *_ = zip(*map(env.step, episode.actions), strict=True)
    assert np.array_equal(episode.observations, np.float32([first, *observations]))
    assert np.array_equal(episode.rewards, np.float32(rewards))


def test_relabeling_uses_velocity_from_step_info():
    updater = run_first_round(make_unshaped_ant(), make_direction_tasks(0, np.pi), rescoring_radius=None)
    batch = updater.replay.sample_batch(400)
    original, relabeled = batch.rewards.flatten(), updater.sharing.prepare_batch(batch).rewards.flatten()
    opposite = (
        2 * batch.info_values[0, :, 0] - original
    )  # body_reward is unchanged, and the velocity term changes sign
    unchanged = torch.isclose(relabeled, original, atol=1e-5)
    assert (unchanged | torch.isclose(relabeled, opposite, atol=1e-5)).all()
    assert 0.4 < unchanged.float().mean() < 0.6


def test_rescoring_radius_limits_relabeling_to_nearby_tasks():
    suite, tasks = make_unshaped_ant(), make_direction_tasks(0.05, 6.25, 3.0)  # the first two are neighbours
    updater = run_first_round(suite, tasks)
    batch = updater.replay.sample_batch(400)
    relabeled, info_values = (
        updater.sharing.prepare_batch(batch).rewards.flatten().numpy(),
        batch.info_values[0].numpy(),
    )
    candidates = [
        info_values[:, 0] + info_values[:, 1:] @ suite.get_task_features(task.params) for task in tasks
    ]
    relabel_tasks = np.abs(np.array(candidates) - relabeled).argmin(axis=0)
    pairs = set(zip(batch.tasks.flatten().tolist(), relabel_tasks.tolist(), strict=True))
    assert pairs == {(0, 0), (0, 1), (1, 0), (1, 1), (2, 2)}


def test_ant_batch_inverts_action_permutation():
    updater = run_first_round(make_short_suite("ant-dir"), make_direction_tasks(1.6))
    batch, tasks = updater.replay.sample_batch(5), np.zeros(5, dtype=int)
    actor_actions = updater.sharing.prepare_batch(batch).actions[0].numpy()
    assert not np.array_equal(actor_actions, batch.actions[0])
    assert np.array_equal(updater.sharing.permute_actions(actor_actions, tasks), batch.actions[0])


def test_ant_reward_shaping_rewards_heading_and_terminates_on_tilt():
    updater = run_first_round(make_short_suite("ant-dir"), make_direction_tasks(3 * np.pi / 4))
    batch = updater.replay.sample_batch(3)
    # Quaternions: as the ant starts; turned about; and rolled onto its back.
    batch.next_observations[0, :, 1:5] = torch.tensor([[1, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0]])
    shaped = updater.sharing.prepare_batch(batch)
    bonuses = (shaped.rewards - batch.rewards).flatten() / FACING_BONUS
    assert bonuses.tolist() == pytest.approx([1, -1, 0], abs=1e-5)
    assert shaped.terminated.flatten().tolist() == [0, 0, 1]


def test_humanoid_fall_is_recorded_as_termination():
    suite = find_suite("humanoid")
    episodes = collect_dataset(
        suite, suite.list_tasks()[:2], make_settings(suite), Trainer(DeviceSettings())
    ).episodes
    assert episodes.terminated.all()
    assert all(episode.observations[-1, 0] < 1 < episode.observations[-2, 0] for episode in episodes)


@pytest.mark.slow
def test_imitation_outperforms_plain_sac():
    suite = find_suite("metaworld")
    drawer = [task for task in suite.list_tasks() if task.name == "drawer-open"]
    sizes = {"steps": 600, "warmup": 200, "round_steps": 200, "width": 32, "batch": 64, "learning_rate": 1e-2}

    def compute_expert_return(**overrides):
        settings = make_settings(suite, episodes=1, checkpoints=1, evaluations=1, **sizes, **overrides)
        dataset = collect_dataset(suite, drawer, settings, Trainer(DeviceSettings()))
        return dataset.origin["expert_returns"]["drawer-open"]

    assert compute_expert_return(last_imitation=1) > 500 > compute_expert_return(imitation=0)


def test_imitation_requires_scripted_policy():
    with pytest.raises(UserError, match="no scripted policy"):
        run_first_round(make_short_suite("ant-dir"), make_direction_tasks(0), imitation=1)


def test_actor_every_sets_actor_update_count():
    updater = run_first_round(
        make_short_suite("ant-dir"), make_direction_tasks(0), warmup=0, updates=3, actor_every=2
    )
    state = updater.sac.get_state()
    assert (state["critic/0.step"], state["actor/0.step"]) == (3 * STEPS, 3 * STEPS / 2)


@pytest.mark.parametrize("name", MUJOCO_SUITES)
def test_paper_preset_overrides_suite_defaults(name):
    defaults = find_suite(name).defaults
    paper = CollectSettings(**defaults["all"]["collect"] | defaults["paper"]["collect"])
    assert (paper.mode, paper.episodes, paper.checkpoints) == ("independent", 200, 50)
    assert (paper.updates, paper.actor_every, paper.compute_learning_rate(paper.steps - 1)) == (
        1,
        1,
        paper.learning_rate,
    )
    assert not paper.imitation
    assert not paper.layer_norm
