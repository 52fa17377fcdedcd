"""Export agents with cameras and action chunks."""

import numpy as np
import pytest
import torch
from agent.builders import build_agent
from policies.test_cameras_and_chunks import CAMERAS, make_dataset
from runtime_checks import assert_same_actions

from t2da.agent.torch_backend import _TRACES
from t2da.export import export_onnx
from t2da.policies import find_policy
from t2da.runtime import load_export


@pytest.mark.parametrize(
    ("policy", "state_size", "cameras"),
    [
        ("reflex", 0, {"observation": (9, 7)}),
        pytest.param("transformer", 2, CAMERAS, marks=pytest.mark.slow),
        pytest.param("diffuser", 2, {"top": (9, 7)}, marks=pytest.mark.slow),
    ],
)
def test_runtime_matches_an_agent_with_cameras_and_chunks(policy, state_size, cameras, tmp_path):
    settings = {"chunk": 4, "image_width": 8, "width": 8} | ({"levels": 2} if policy == "diffuser" else {})
    agent = build_agent(find_policy(policy), make_dataset(state_size, cameras), settings, policy=policy)
    for weight in agent.inference_model.parameters():
        weight.add_(0.05 * torch.randn_like(weight))  # some layers are initialized to zero
    export_onnx(agent, tmp_path)
    runtime = load_export(tmp_path)
    assert None not in _TRACES[agent.inference_model].values()
    assert ("observation" in runtime.metadata.inputs) == (state_size > 0)
    assert_same_actions(runtime, agent)
    observation = {key: np.full((20, 30, 3), 200, np.uint8) for key in cameras} | {"state": [0.1, 0.2]}
    actual, expected = (each.instruct("go").predict_chunk(observation) for each in (runtime, agent))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert actual.shape == (4, 2)
