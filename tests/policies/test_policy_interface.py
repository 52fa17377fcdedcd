"""The contract of `Policy`, for every built-in policy."""

import pytest
import torch
from line_world import make_line_dataset, train_line_policy

from t2da.baselines.adaptive import AdaptivePolicy
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.policies import BUILT_IN, Policy
from t2da.policies.dataset import TaskEmbeddings

# Their losses use random numbers: diffusion noise, or sampled actions.
STOCHASTIC = {"diffuser", "dd", "meta-diffuser", "csro", "unicorn"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_forward_is_deterministic_and_samples_no_data(name, monkeypatch):
    settings = {"steps": 1, "batch": 4} | ({"model_steps": 1} if name.startswith("meta") else {})
    learner = train_line_policy(name, make_line_dataset(episodes=4), torch.eye(2), **settings)
    policy, batch = learner.policy, learner.policy.sample_batch(learner.dataset)
    monkeypatch.delattr(TrajectoryBuffer, "sample_indices")
    monkeypatch.delattr(TrajectoryBuffer, "sample_task_indices")
    monkeypatch.delattr(TaskEmbeddings, "sample_embeddings")
    weights = {key: value.clone() for key, value in policy.state_dict().items()}
    rng_state, expected = torch.get_rng_state(), policy(batch)
    assert torch.get_rng_state().equal(rng_state) == (name not in STOCHASTIC)
    torch.set_rng_state(rng_state)
    torch.testing.assert_close(policy(batch), expected, atol=0, rtol=0)
    torch.testing.assert_close(policy.state_dict(), weights, atol=0, rtol=0)
    assert expected and all(loss.shape == () and loss.isfinite() for loss in expected.values())


@pytest.mark.parametrize(
    ("base", "hook"),
    [(Policy, hook) for hook in ("prepare", "fit", "loss", "step", "finish", "sized_like")]
    + [(AdaptivePolicy, hook) for hook in ("observe", "act", "carry", "keep", "prepare")],
)
def test_overriding_a_removed_hook_raises_and_names_its_replacement(base, hook):
    replacement = base.removed_hooks[hook]
    assert hasattr(base, replacement)
    with pytest.raises(TypeError, match=rf"Outdated\.{hook} is no longer used; define {replacement}"):
        type("Outdated", (base,), {hook: lambda self: None})
