"""The inputs that an actor gives a policy that reads rewards and learns across episodes."""

import numpy as np
import pytest
from agent.builders import build_agent
from support import make_random_dataset

from t2da import UserError
from t2da.policies.base import Policy, PolicySettings


class RewardSumPolicy(Policy):
    """Its action is the sum of all its rewards on the task, divided by 100."""

    Settings, memory_size, reads_rewards, remembers = PolicySettings, 1, True, True

    def select_action(self, step, memory):
        return (memory + step.reward) / 100, memory + step.reward

    def finish_episode(self, memory, state, last_action, reward):
        return memory + reward


def create_actor(instruction):
    """Rewards are normalized as (r - 1) / 2, and actions are unchanged."""
    agent = build_agent(RewardSumPolicy, make_random_dataset([50], observations=1))
    for name, value in {"reward_mean": 1, "reward_scale": 2, "action_low": -1, "action_high": 1}.items():
        agent.inference_model.normalizer.get_buffer(name).fill_(value)
    return agent.instruct(instruction)


def decode_sum(action):
    return np.round(100 * action[..., 0], 3).tolist()


def test_finished_episodes_are_remembered_until_the_task_changes():
    actor = create_actor("go")
    assert decode_sum(actor.act([0], 99)) == 0  # no step came before this reward
    assert decode_sum(actor.act([0], 5)) == 2
    actor.finish([0], 7)
    actor.reset()
    actor.finish([0], 99)  # nor before this one
    actor.reset()
    assert decode_sum(actor.act([0])) == 5
    assert decode_sum(actor.act([0], 3)) == 6
    actor.reset()  # this episode was not finished
    assert decode_sum(actor.act([0])) == 5
    actor.instruct("another task")
    assert decode_sum(actor.act([0])) == 0


def test_batched_episodes_can_end_at_different_steps():
    actor, observations = create_actor(["go", "go"]), [[0], [0]]
    actor.act(observations)
    actor.finish(observations, [3, 3], ended=[True, False])
    actor.act(observations, [3, 3])
    actor.finish(observations, [9, 9], ended=[False, True])
    actor.reset()
    assert decode_sum(actor.act(observations)) == [1, 5]


def test_policy_that_reads_rewards_raises_without_them():
    actor = create_actor("go")
    actor.act([0])
    for method in (actor.act, actor.finish):
        with pytest.raises(UserError, match="needs each step's reward"):
            method([0])
