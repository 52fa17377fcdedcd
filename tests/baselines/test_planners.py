"""DD and MetaDiffuser."""

from functools import partial

import torch
from line_world import STRIDE, make_line_dataset, move_towards_goal, train_line_policy
from support import make_random_dataset

SMALL_SETTINGS = {"layers": 1, "learning_rate": 1e-2, "batch": 96, "horizon": 2, "levels": 6}


def test_dd_plans_from_the_state_inverts_the_dynamics_and_follows_its_target_return():
    learner = train_line_policy("dd", make_line_dataset([1]), steps=400, inverse_width=32, **SMALL_SETTINGS)
    policy, states, actions = (
        learner.policy,
        learner.normalize_positions([0.2] * 3),
        torch.tensor([-0.4, 0, 0.7]),
    )
    context, noise = policy.condition(0 * states), torch.randn(3, policy.noise_size)
    plans = policy.planner.sample_plan(states, 0 * states, context, noise)
    assert plans.shape == (3, 2, 1) and plans[:, 0].equal(states)
    inferred = policy.infer_actions(states, learner.normalize_positions(0.2 + STRIDE * actions))[:, 0]
    torch.testing.assert_close(inferred, actions, atol=0.05, rtol=0)
    assert learner.compute_returns([1] * 16) > learner.compute_returns([1] * 16, target=-2.0) + 2


def build_meta_diffuser(episode_steps, dynamics_weight):
    data = make_random_dataset([episode_steps])
    return train_line_policy("meta-diffuser", data, trained=False, dynamics_weight=dynamics_weight).policy


def compute_objectives(policy, plans, latent):
    """The paper's reward J and dynamics error Z."""
    (states, actions), decoders = plans.split([2, 1], -1), policy.decoders
    latent = latent[:, None].expand(-1, plans.shape[1], -1)
    predicted = states + decoders.delta_scale * decoders.transition(states, actions, latent)
    return decoders.reward(states, actions, latent).sum(), (states[:, 1:] - predicted[:, :-1]).square().sum()


def test_meta_diffuser_gradient_equals_autograd():
    policy = build_meta_diffuser(9, 0.7)
    plans, latent = torch.randn(5, 3, 3, requires_grad=True), torch.randn(5, 16)
    reward, error = compute_objectives(policy, plans, latent)
    (expected,) = torch.autograd.grad(reward - 0.7 * error, plans)
    torch.testing.assert_close(policy.compute_gradient(plans, latent), expected)


@torch.no_grad()
def test_guidance_increases_reward_and_decreases_dynamics_error():
    generator = torch.Generator().manual_seed(0)
    states, latent, noise = (torch.randn(64, size, generator=generator) for size in (2, 16, 90))

    def evaluate_plans(scale, dynamics_weight):
        policy = build_meta_diffuser(99, dynamics_weight)
        planner = policy.planner
        # The exact noise model of standard normal plans.
        planner.forward = lambda plans, _, timesteps, __: (
            planner.scheduler.noise_scale[timesteps.long()] * plans
        )
        guide = None if scale is None else partial(policy.compute_guidance, latent, torch.tensor([[scale]]))
        plans = planner.sample_plan(states, 0 * states[:, :1], latent, noise, guide)
        return compute_objectives(policy, plans, latent)

    reward, error = evaluate_plans(None, 1)
    assert evaluate_plans(0.0, 1) == (reward, error)
    assert evaluate_plans(1.0, 0)[0] > reward
    assert evaluate_plans(1.0, 10)[1] < 0.8 * error


def move_after_random_start(goal, position, skill, rng):
    """The first action is random, so that it does not leak the task."""
    return rng.choice([-0.9, 0.9]) if position == 0 else move_towards_goal(goal, position, skill, rng)


def test_meta_diffuser_plans_unconditionally_at_first_and_then_towards_the_goal():
    settings = {"model_steps": 300, "model_rate": 1e-2, "model_width": 32, "model_batch": 16, "history": 2}
    settings |= {"windows": 2, "steering": 1, "steps": 300} | SMALL_SETTINGS
    learner = train_line_policy(
        "meta-diffuser", make_line_dataset(behavior=move_after_random_start), **settings
    )
    left, right = learner.run_episodes([-1] * 8, 2), learner.run_episodes([1] * 8, 2)
    assert left[0, :, :2].equal(right[0, :, :2])
    assert left[1, :, -1].median() < -0.5 < 0.5 < right[1, :, -1].median()
