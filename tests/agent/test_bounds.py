import numpy as np
import pytest
from agent.builders import build_agent
from support import make_random_dataset

from t2da import UserError
from t2da.policies import find_policy


@pytest.fixture(scope="module")
def agent():
    """action_0 is either 0 or 100, and action_1 is continuous in [-1, 1]."""
    dataset = make_random_dataset([50], actions=2)
    dataset.episodes.actions[:, 0] = 100 * (dataset.episodes.actions[:, 0] > 0)
    return build_agent(find_policy("reflex"), dataset)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"low": {"action_0": 10}}, "action_0 is either 0 or 100.*at 100 permanently"),
        ({"low": {"action_0": 100}}, "at 100 permanently"),
        ({"high": 90}, "at 0 permanently"),
        ({"low": -0.5, "high": 0.5}, "at 0 permanently"),
        ({"low": {"action_0": 10}, "high": 90}, "leave action_0 no value"),
        ({"low": {"action_0": 50}, "high": {"action_0": 50}}, "leave action_0 no value"),
    ],
)
def test_bounds_that_exclude_an_on_off_value_raise(agent, bounds, message):
    with pytest.raises(UserError, match=message):
        agent.with_bounds(**bounds)


@pytest.mark.parametrize("value", [0, 100])
def test_equal_bounds_hold_an_on_off_action(agent, value):
    bounded = agent.with_bounds({"action_0": value}, {"action_0": value}).with_bounds(low={"action_1": 0})
    assert bounded.instruct("go").act([0, 0])[0] == value


def test_bounds_that_include_both_on_off_values_keep_them(agent):
    np.testing.assert_array_equal(agent.with_bounds(0, [200, 0.5]).action_bounds, [[0, 0], [100, 0.5]])
