"""With default settings and only a camera, an instruction selects an object by color and shape."""

import pytest
import shape_world

import t2da

pytestmark = pytest.mark.slow


def test_agent_follows_trained_and_held_out_combinations(tmp_path):
    agent = t2da.train(shape_world.make_dataset(), tmp_path)
    assert agent.metadata.verdict.outcome == "partly checked"
    assert shape_world.compute_success_rate(agent.instruct, "train") >= 0.95
    assert shape_world.compute_success_rate(agent.instruct, "test") >= 0.85
