"""The format 1 fixtures' actions and fingerprints are tested in tests/test_format1.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from agent.builders import build_agent
from support import make_random_dataset
from torch import nn

import t2da
from t2da.agent.migrations import migrate_dynamics_weights, migrate_policy_weights
from t2da.agent.serialization import save_agent
from t2da.nn.transformer import Block, TransformerSize
from t2da.policies import find_policy

FORMAT1_AGENT = Path(__file__).parents[1] / "fixtures/format1/agents/dt"


def test_plugin_keeps_its_attribute_names_and_its_blocks_are_renamed():
    plugin = nn.ModuleDict({"into": nn.Linear(1, 1), "feed": Block(TransformerSize(), causal=True)})
    expected = {
        "into.weight": "into.weight",
        "feed.feed.0.bias": "feed.feed_forward.0.bias",
        "feed.attention.into.bias": "feed.attention.input_projection.bias",
    }
    assert list(migrate_policy_weights(plugin, dict.fromkeys(expected))) == list(expected.values())


@pytest.mark.parametrize("layers", [1, 2, 6])
def test_mlp_weights_keep_their_order(layers):
    agent = build_agent(find_policy("reflex"), make_random_dataset([9]), {"layers": layers})
    policy = agent.inference_model.policy
    keys = [f"network.{2 * layer}.{name}" for layer in range(layers + 1) for name in ("weight", "bias")]
    assert list(migrate_policy_weights(policy, dict.fromkeys(keys))) == list(policy.state_dict())


def test_dynamics_migration_is_idempotent():
    keys = ["ensemble/change.visible", "ensemble/change_scale", "ensemble/change_noise", "starts"]
    migrated = migrate_dynamics_weights(dict.fromkeys(keys))
    assert list(migrated) == [
        "ensemble/delta.input_mask",
        "ensemble/delta_scale",
        "ensemble/delta_noise",
        "starts",
    ]
    assert migrate_dynamics_weights(migrated) == migrated


def test_stored_fingerprint_survives_a_change_of_weight_keys(tmp_path):
    agent = build_agent(find_policy("reflex"), make_random_dataset([9]))
    save_agent(agent, tmp_path)
    loaded = t2da.load(tmp_path)
    loaded.inference_model.register_buffer("added_later", torch.ones(1))
    assert loaded.fingerprint == agent.fingerprint
    assert (
        build_agent(find_policy("reflex"), make_random_dataset([9], seed=1)).fingerprint != agent.fingerprint
    )


def test_format1_agent_keeps_its_fingerprint_when_saved_again(tmp_path):
    agent = t2da.load(FORMAT1_AGENT)
    save_agent(agent, tmp_path)
    assert json.loads((tmp_path / "agent.json").read_text())["format"] == 2
    assert t2da.load(tmp_path).fingerprint == agent.fingerprint


def test_format1_agent_is_verified_before_migration(tmp_path):
    path = shutil.copytree(FORMAT1_AGENT, tmp_path / "agent") / "agent.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sizes": None}))
    with pytest.raises(t2da.UserError, match="altered"):
        t2da.load(tmp_path)
