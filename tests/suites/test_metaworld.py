"""Meta-World's scenes, which rest on private fields of its package, and their instructions."""

import re
from random import Random

import numpy as np
import pytest

from t2da.errors import UserError
from t2da.evaluation.rollouts import run_rollouts
from t2da.suites import find_suite

pytest.importorskip("metaworld")

SUITE = find_suite("metaworld")


def collect_observations(env, seed, count=3):
    first, _ = env.reset(seed=seed)
    actions = np.random.default_rng(0).uniform(-1, 1, (count, 4))
    return np.array([first, *(env.step(action)[0] for action in actions)])


def test_task_split_matches_paper():
    splits = {task.name: task.split for task in SUITE.list_tasks()}
    assert list(splits.values()) == ["train"] * 18 + ["test"] * 6 + ["validation"] * 26
    assert SUITE.evaluation_spec.headline_tasks == (
        "faucet-open",
        "drawer-close",
        "reach-wall",
        "handle-press-side",
    )
    assert all(
        splits[task.params["scene"]] == "validation" for task in SUITE.sample_tasks("x", "validation", 30)
    )


@pytest.mark.parametrize("task", SUITE.list_tasks()[:24], ids=lambda task: task.name)
def test_reset_is_seeded_and_goal_is_observable(task):
    env = SUITE.make_env(task.params)
    first, other, again = (collect_observations(env, seed) for seed in (1, 2, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first[0], other[0])
    assert again[0, 36:].tolist() == env.unwrapped._target_pos.tolist()
    assert np.linalg.norm(again[:, 36:], axis=1).min() > 0.3


def test_reward_matches_physics_state():
    """Reaching pays 10 near the goal, and falls off with a long tail to 1 at the hand's first distance."""
    params = {"scene": "reach"}
    env, script = SUITE.make_env(params), SUITE.collector_hooks.make_scripted_policy(params)
    observation, _ = env.reset(seed=0)
    goal, state, rewards = observation[36:], env.unwrapped.data, []
    margin = np.linalg.norm(np.array([0, 0.6, 0.2]) - goal)
    for _ in range(80):
        observation, reward, _, _, info = env.step(script(observation))
        fingers = (state.site("rightEndEffector").xpos + state.site("leftEndEffector").xpos) / 2
        beyond = max(np.linalg.norm(fingers - goal) - 0.05, 0)
        assert reward == pytest.approx(10 / (1 + 9 * (beyond / margin) ** 2))
        assert info["success"] == (beyond == 0)
        rewards.append(reward)
    assert rewards[0] < 2 < rewards[-1] == 10


def test_episode_has_200_steps_and_succeeds_if_any_step_does():
    params = {"scene": "Door-Open-v3"}
    script = SUITE.collector_hooks.make_scripted_policy(params)
    acts = (lambda observations, _: script(observations[0])[None]), (lambda *_: np.zeros((1, 4)))
    scripted, zero_action = (run_rollouts(act, SUITE, [params])[0] for act in acts)
    assert (scripted.outcomes, zero_action.outcomes) == ({"success": 1}, {"success": 0})
    assert (len(scripted.rewards), scripted.terminated) == (200, False)
    assert np.abs(scripted.actions).max() == 1


@pytest.mark.parametrize(("params", "message"), [({}, "needs a scene"), ({"scene": "dor-open"}, "door-open")])
def test_invalid_scene_raises_user_error(params, message):
    with pytest.raises(UserError, match=message):
        SUITE.make_env(params)


def test_training_paraphrases_exclude_test_instructions():
    rng = Random(0)
    held_out = [task.instruction.lower() for task in SUITE.list_tasks() if task.split == "test"]
    for task in SUITE.list_tasks()[:18]:
        instructions = {
            SUITE.instruction_generator.write_paraphrase(task.params, "order", rng) for _ in range(100)
        }
        assert len(instructions) > 50
        assert not any(
            re.search("|".join(["[{|}@]", *held_out]), instruction) for instruction in instructions
        )
