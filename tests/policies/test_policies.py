"""T2DA's policies and their return conditions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import make_buffer, make_random_dataset

from t2da.features import STATE, FeatureMetadata, FeatureSchema
from t2da.nn.noise_scheduler import NoiseScheduler
from t2da.pipeline.policy_training import train_policy
from t2da.policies import POLICIES
from t2da.policies.base import PolicyDimensions, Step
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.policies.return_conditioning import RankSettings, compute_ranks, compute_returns_to_go
from t2da.training.trainer import Trainer

EMBEDDINGS = TaskEmbeddings.from_matrix(torch.tensor([[-1.0], [1.0]]))
VARIANTS = [
    ("reflex", {}),
    ("transformer", {"context": 2}),
    ("transformer", {"context": 2, "tokens_per_step": 3}),
    ("diffuser", {"horizon": 2, "steps": 700, "guidance": 1.05}),
    ("diffuser", {"horizon": 2, "predict": "plan", "guidance": 1, "levels": 3, "condition_dropout": 0}),
]


def make_policy(name, action_size, task_size, episode_steps, **settings):
    schema = FeatureSchema.from_metadata(FeatureMetadata.from_sizes(2, action_size))
    dimensions = PolicyDimensions(schema, task_size, episode_steps)
    return POLICIES[name](POLICIES[name].Settings(**settings), dimensions).eval()


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_policy_learns_to_use_its_task_state_and_condition(name, options):
    data = make_random_dataset([1, 2, *[6] * 198], [0] * 100 + [1] * 100, observations=1)
    buffer, conditions = make_buffer(data), torch.from_numpy(np.resize(np.float32([1, -1, -1, 1, 1]), 1191))

    def compute_target(task, state, condition):
        return 0.35 * task + 0.15 * state.clamp(-2, 2) + 0.3 * condition

    batch = buffer.get_batch(torch.arange(buffer.step_count))
    targets = compute_target(EMBEDDINGS.primary[batch.tasks], batch.states[:, 0], conditions[:, None])
    buffer.actions = buffer.normalizer.denormalize_actions(targets)
    defaults = {"steps": 300, "width": 32, "layers": 1, "batch": 64, "learning_rate": 1e-2}
    settings = POLICIES[name].Settings(**defaults | options)
    policy = train_policy(POLICIES[name], settings, PolicyDataset(buffer, EMBEDDINGS, conditions), Trainer())
    torch.manual_seed(0)
    task, state = torch.randn(64, 1).sign(), torch.randn(64, 1).clamp(-1, 1)
    condition, noise = torch.randn(64, 1).sign(), torch.randn(64, policy.noise_size)
    step = Step({STATE: state}, task, torch.zeros(64, 1), None, condition, noise)
    action, _ = policy.select_action(step, torch.zeros(64, policy.memory_size))
    assert (action - compute_target(task, state, condition)).abs().mean() < 0.07


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("condition", ["return", "rank"])
@pytest.mark.parametrize("context", [1, 3, 6])  # the last spans an episode, so its keys and values are cached
def test_transformer_step_equals_the_forward_pass_on_the_latest_window(tokens, condition, context):
    torch.manual_seed(0)
    settings = {"context": context, "width": 16, "tokens_per_step": tokens, "condition": condition}
    policy = make_policy("transformer", 2, 4, 6, **settings)
    task, conditions, states, actions = torch.randn(5, 4), *torch.randn(5, 32, 5).split([1, 2, 2], -1)
    memory, times = torch.zeros(5, policy.memory_size), torch.arange(32).expand(5, -1)
    for time in range(26):  # far past both the context and the longest episode
        step = Step({STATE: states[:, time]}, task, actions[:, time - 1], None, conditions[:, time], None)
        action, memory = policy.select_action(step, memory)
        start = time - time % 6 if context == 6 else max(time - context + 1, 0)
        window = np.s_[:, start : start + context]  # includes this step's action, and later steps
        batch = SimpleNamespace(task_embeddings=task, states=states[window])
        batch.conditions, batch.actions, batch.times = conditions[window], actions[window], times[window]
        expected = policy.action_head(policy.compute_hidden(batch))[:, time - start]
        torch.testing.assert_close(action, expected, atol=1e-5, rtol=0)


def test_diffuser_fixes_its_first_state_and_applies_the_guidance_of_algorithm_5():
    policy = make_policy("diffuser", 1, 1, 9, predict="plan", guidance=1.5, levels=4, horizon=3)
    first_states = []

    def predict_constant(plans, times, timesteps, context):
        """0.3 if conditional, and otherwise 0.1."""
        first_states.append(plans[:, 0, :2])
        return (0.1 + 0.2 * context.any(1)[:, None, None]).expand_as(plans)

    policy.planner.network.forward = predict_constant
    state, one = torch.tensor([[5.0, -7.0]]), torch.ones(1, 1)
    step = Step({STATE: state}, one, one, None, one, torch.randn(1, policy.noise_size))
    assert policy.select_action(step, 0 * one)[0].item() == pytest.approx(0.1 + 1.5 * (0.3 - 0.1))
    assert len(first_states) == 4
    assert all(each.eq(state).all() for each in first_states)


def test_sampler_recovers_a_gaussian_from_its_exact_denoiser():
    scheduler, mean, variance = NoiseScheduler(200), 2.0, 0.25

    def denoise_sample(noisy, timestep):
        alpha_bar = scheduler.alpha_bar[timestep]
        gain = variance * alpha_bar**0.5 / (alpha_bar * variance + 1 - alpha_bar)
        return mean + gain * (noisy - alpha_bar**0.5 * mean)

    torch.manual_seed(0)
    samples = scheduler.sample_plan(denoise_sample, torch.randn(200, 4000, 1, 1))
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((2, 0.5), abs=0.03)


def test_returns_to_go_and_their_target_are_standardized():
    data = make_random_dataset([2, 1, 2], [0, 0, 1])
    data.episodes.rewards[:] = [1, 2, 5, -1, -1]
    conditions, to_go = compute_returns_to_go(data.episodes, 0.5, "cpu"), np.array([3, 2, 5, -2, -1])
    np.testing.assert_allclose(conditions.values, (to_go - to_go.mean()) / to_go.std(), rtol=1e-6)
    assert conditions.start == pytest.approx(((5 - 2) / 2 - to_go.mean()) / to_go.std())
    assert conditions.per_reward == pytest.approx(1 / to_go.std())


def rank_steps(data, lookahead):
    settings = RankSettings(steps=200, lookahead=lookahead)
    return compute_ranks(make_buffer(data), EMBEDDINGS, settings, 0.9, Trainer()).values.numpy()


def test_ranks_depend_on_the_action_and_not_on_the_state_task_or_reward_units():
    data = make_random_dataset([1] * 400, [0] * 200 + [1] * 200, observations=1)
    episodes = data.episodes
    episodes.rewards[:] = episodes.actions[:, 0] + 3 * episodes.observations[::2, 0] + 10 * episodes.tasks
    ranks = rank_steps(data, 1)
    assert np.corrcoef(ranks, episodes.actions[:, 0])[0, 1] > 0.95
    episodes.rewards[:] = 1000 * episodes.rewards - 1e5
    np.testing.assert_allclose(rank_steps(data, 1), ranks, atol=0.03)


def test_termination_ranks_below_truncation():
    data = make_random_dataset([3] * 100, [0] * 50 + [1] * 50, terminated=range(0, 100, 2))
    data.episodes.rewards[:] = 1
    terminated, truncated = rank_steps(data, 10).reshape(50, 2, 3).mean((0, 2))
    assert terminated < -0.4 < 0.4 < truncated
