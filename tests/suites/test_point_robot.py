import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from t2da.errors import UserError
from t2da.suites import find_suite

SUITE = find_suite("point-robot")
GOALS = [(0.0, 0.0), (0.03, -0.07), (0.35, 0.35), (-1.0, 0.25), (1.0, -1.0)]


def make_params(goal):
    return {"goal_x": goal[0], "goal_y": goal[1]}


def compute_return(goal, policy):
    env = SUITE.make_env(make_params(goal))
    position, _ = env.reset()
    total, truncated = 0.0, False
    while not truncated:
        position, reward, _, truncated, _ = env.step(policy(position))
        total += reward
    return total


def make_greedy_policy(goal):
    return lambda position: np.clip((np.array(goal) - position) / 0.1, -1, 1)


@pytest.mark.filterwarnings("ignore:.*infinity")  # the plane has no edge
def test_registered_env_passes_gymnasium_checker():
    check_env(gym.make("t2da/PointRobot-v0", goal_x=0.3, goal_y=-0.4).unwrapped)


def test_reward_is_negative_distance_from_next_position():
    env = SUITE.make_env(make_params((0.4, 0.35)))
    assert env.reset()[0].tolist() == [0, 0]
    position, reward, *_ = env.step(np.array([1.0, -0.5]))
    assert position == pytest.approx([0.1, -0.05])
    assert reward == pytest.approx(-0.5)  # a 3-4-5 triangle


def test_oversized_actions_are_clipped_on_each_axis():
    env = SUITE.make_env(make_params((0, 0)))
    env.reset()
    assert env.step(np.array([7.0, -0.5]))[0] == pytest.approx([0.1, -0.05])


def test_episode_is_truncated_after_20_steps_even_at_goal():
    env = SUITE.make_env(make_params((0, 0)))
    env.reset()
    done_flags = [env.step(np.zeros(2))[2:4] for _ in range(20)]
    assert done_flags == [(False, False)] * 19 + [(False, True)]


def test_relabeled_rewards_match_other_task_env():
    actions = np.random.default_rng(0).uniform(-1, 1, (20, 2))
    source, other = SUITE.make_env(make_params((0.9, 0.1))), SUITE.make_env(make_params((-0.2, 0.6)))
    source.reset()
    other.reset()
    positions = np.array([source.step(action)[0] for action in actions])
    features = np.tile(SUITE.get_task_features(make_params((-0.2, 0.6))), (20, 1))
    expected = [other.step(action)[1] for action in actions]
    assert SUITE.collector_hooks.relabel_rewards(features, positions, np.zeros((20, 0))) == pytest.approx(
        expected, abs=1e-6
    )


def test_optimal_return_matches_closed_form():
    assert SUITE.evaluation_spec.compute_optimal_return(make_params((0.3, -0.2))) == pytest.approx(
        -math.hypot(0.2, 0.1) - 0.1
    )


@pytest.mark.parametrize("goal", GOALS)
def test_greedy_policy_achieves_optimal_return(goal):
    assert compute_return(goal, make_greedy_policy(goal)) == pytest.approx(
        SUITE.evaluation_spec.compute_optimal_return(make_params(goal)), abs=1e-5
    )


@pytest.mark.parametrize("goal", GOALS)
def test_noisy_greedy_policy_never_exceeds_optimal_return(goal):
    rng = np.random.default_rng(0)

    def make_noisy_policy(scale):
        return lambda position: make_greedy_policy(goal)(position) + rng.normal(0, scale, 2)

    returns = [compute_return(goal, make_noisy_policy(scale)) for scale in np.geomspace(1e-3, 10, 50)]
    assert max(returns) <= SUITE.evaluation_spec.compute_optimal_return(make_params(goal))


def test_tasks_are_seeded_and_unique():
    tasks = SUITE.list_tasks()
    assert tasks == SUITE.list_tasks()
    splits = [task.split for task in tasks]
    assert (splits.count("train"), splits.count("test")) == (45, 5)
    assert "validation" in splits
    goals = [SUITE.evaluation_spec.get_goal_position(task.params) for task in tasks]
    assert len({task.name for task in tasks}) == len(tasks)
    assert len({task.instruction for task in tasks}) == len(set(goals)) == len(tasks)
    assert 0.5 < np.abs(goals).max() <= 1


@pytest.mark.parametrize("rest", [{}, {"goal_y": "north"}, {"goal_y": math.nan}])
def test_invalid_goal_error_names_parameter(rest):
    with pytest.raises(UserError, match="goal_y"):
        SUITE.make_env({"goal_x": 0.5} | rest)


def test_instructions_match_paper_format():
    assert (
        SUITE.instruction_generator.write_instruction(make_params((-0.746, 0.9334)))
        == "Please navigate to the goal position of (-0.75, 0.93)"
    )
