"""CSRO and UNICORN."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from line_world import GOALS, STEPS, STRIDE, make_line_dataset, train_line_policy

from t2da.baselines.actor_critic import ActorCritic, compute_metric_loss
from t2da.baselines.csro import compute_club_bound
from t2da.baselines.sampling import sample_transitions
from t2da.data.episodes import Episode, Episodes
from t2da.policies.base import Step
from t2da.training.trainer import Trainer
from t2da.training.updaters import MultiOptimizerUpdater

BOTH_TASKS = torch.arange(2)
SMALL_SETTINGS = {"tasks": 4, "batch": 32, "context": 16, "encoder_width": 32, "learning_rate": 5e-3}


def make_noise_step(noise):
    return Step(None, None, None, None, None, noise)


def sample_both_tasks(buffer, count):
    """s, a, r and s', each (2, count, 1)."""
    return [each.view(2, count, 1) for each in sample_transitions(buffer, BOTH_TASKS, count).transitions]


def make_bandit_dataset(action_ranges, compute_reward):
    """One-step episodes, with a task for each action range."""
    data, rng = make_line_dataset(range(len(action_ranges)), episodes=1), np.random.default_rng(0)
    episodes = [
        Episode(
            rng.normal(size=(2, 1)),
            np.array([[action]]),
            np.array([compute_reward(task, action)]),
            True,
            task,
        )
        for task, bounds in enumerate(action_ranges)
        for action in rng.uniform(*bounds, 300)
    ]
    return replace(data, episodes=Episodes.concatenate_episodes(episodes))


def test_metric_loss_equals_its_formula():
    latents, tasks = torch.tensor([[0.0, 0.0], [0.2, 0.0], [1.0, 1.0]]), torch.tensor([4, 4, 7])
    expected = math.sqrt(0.02 + 0.001) + (1 / (1 + 0.1) + 1 / (0.82 + 0.1)) / 2
    assert compute_metric_loss(latents, tasks).item() == pytest.approx(expected)
    assert compute_metric_loss(latents[1:], tasks[1:]).item() == pytest.approx(1 / 0.92)  # no same-task pair


def test_club_bound_equals_its_mean_over_all_pairs():
    latents, mean, variance = torch.rand(3, 2, 5, 4, generator=torch.Generator().manual_seed(0)) + 0.1
    pairs = [
        ((latents[:, j] - mean[:, i]) ** 2 - (latents[:, i] - mean[:, i]) ** 2) / variance[:, i]
        for i, j in itertools.product(range(5), repeat=2)
    ]
    expected = torch.stack(pairs).mean().item()
    assert compute_club_bound(latents, mean, variance).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_actor_finds_the_best_action_unless_regularized_by_divergence_or_cloning():
    def learn_action(data, **settings):
        settings |= SMALL_SETTINGS | {"tasks": 1, "batch": 128}
        learner = train_line_policy("csro", data, steps=250, discount=0, **settings)
        batch = sample_transitions(learner.dataset.buffer, BOTH_TASKS[:1], 100)
        latent = learner.policy.encode_transitions(*batch.transitions).mean(0)
        memory = {"state": torch.zeros(1, 1), "task": None, "latent": latent, "episode_count": 3}
        return ActorCritic.compute_action(learner.policy, memory, make_noise_step(torch.ones(1, 1)))[0].item()

    peaked = make_bandit_dataset([(-1, 1)], lambda _, action: -abs(action - 0.4))
    assert learn_action(peaked, alpha=0) == pytest.approx(0.4, abs=0.1)
    narrow = make_bandit_dataset([(-0.6, -0.2)], lambda _, action: action)
    assert learn_action(narrow, alpha=0) > 0.5 > 0 > learn_action(narrow, alpha=1000)
    assert learn_action(narrow, alpha=0, cloning=200) == pytest.approx(-0.4, abs=0.05)  # the data's mean


def test_club_bound_reduces_the_latents_dependence_on_the_behavior_policy():
    """The tasks differ in their action ranges and in the means of their noisy rewards."""
    rng = np.random.default_rng(0)
    data = make_bandit_dataset([(-1, 0.4), (-0.4, 1)], lambda task, _: task + rng.normal())

    def measure_dependence(club):
        learner = train_line_policy("csro", data, trained=False, club=club, **SMALL_SETTINGS | {"tasks": 2})
        policy, buffer = learner.policy, learner.dataset.buffer

        def run_step(minimize):
            context = policy.sample_context(buffer, BOTH_TASKS)
            context.task_embeddings = learner.dataset.embeddings.primary[context.tasks]
            return policy.update_encoder(context, minimize)[1]

        components = {name: (each, policy.settings) for name, each in policy.get_encoder_components().items()}
        Trainer().run_updater("code", MultiOptimizerUpdater(components, run_step, {}), 300)
        state, action, *outcome = sample_both_tasks(buffer, 500)
        latents, swapped = (
            policy.encode_transitions(state, each, *outcome) for each in (action, action.flip(0))
        )
        bound = compute_club_bound(latents, *policy.predict_latents(state, action))
        means, swapped = latents.mean(1), swapped.mean(1)
        return bound.item(), ((means - swapped).norm(dim=1).mean() / (means[0] - means[1]).norm()).item()

    (bound, shift), (baseline_bound, baseline_shift) = measure_dependence(100), measure_dependence(0)
    assert bound < baseline_bound / 2
    assert shift < baseline_shift / 2


def test_csro_acts_randomly_only_at_the_start_of_its_first_episode():
    paths, other_paths = (
        train_line_policy("csro", make_line_dataset(), trained=False, width=width).run_episodes([1] * 500, 2)
        for width in (8, 16)
    )
    assert paths[0, :, : STEPS // 2].equal(other_paths[0, :, : STEPS // 2])
    assert (paths[0, :, STEPS // 2] != other_paths[0, :, STEPS // 2]).all()
    assert (paths[1, :, 0] != other_paths[1, :, 0]).all()
    assert (paths[0, :, 0] / STRIDE).std() == pytest.approx(3**-0.5, abs=0.03)  # uniform


def test_actions_are_sampled_only_in_the_gathering_episodes():
    learner = train_line_policy("unicorn", make_line_dataset(), trained=False, gathering=2)
    assert all(learner.run_episodes([1] * 8, 2)[:, :, 0].std(1) > STRIDE / 10)
    memory = learner.policy.layout.unpack_fields(learner.memory)
    noisy, mean = (learner.policy.compute_action(memory, make_noise_step(noise))[0] for noise in (1, 0))
    assert noisy.equal(mean)


@pytest.mark.parametrize("name", ["csro", "unicorn"])
def test_latent_is_the_mean_over_all_transitions(name):
    learner = train_line_policy(name, make_line_dataset(), trained=False)
    next_positions = learner.run_episodes([0.5], 2)[:, 0]
    positions = torch.nn.functional.pad(next_positions[:, :-1], (1, 0))
    reward = learner.dataset.buffer.normalizer.normalize_rewards(-(next_positions - 0.5).abs()).reshape(-1, 1)
    state, next_state = map(learner.normalize_positions, (positions, next_positions))
    action = (next_positions - positions).reshape(-1, 1) / STRIDE
    expected = learner.policy.encode_transitions(state, action, reward, next_state).mean(0)
    torch.testing.assert_close(learner.policy.layout.unpack_fields(learner.memory)["latent"][0], expected)


@pytest.mark.parametrize(("name", "settings"), [("csro", {}), ("unicorn", {"metric_weight": 0})])
def test_encoder_gets_a_gradient_only_from_its_own_loss(name, settings):
    learner, calls = train_line_policy(name, make_line_dataset(), trained=False, **settings), []

    def record_gradient(loss, component):
        weight = learner.policy.encoder[0].weight
        (gradient,) = torch.autograd.grad(loss, weight, allow_unused=True, retain_graph=True)
        calls.append((component, gradient is not None and bool(gradient.any())))

    learner.policy(learner.policy.sample_batch(learner.dataset), record_gradient)
    assert {component for component, _ in calls} >= {"encoder", "actor", "critics", "dual"}
    assert [component for component, has_gradient in calls if has_gradient] == ["encoder"]


def test_unicorn_predicts_held_out_rewards_from_the_matching_latent_and_reaches_both_goals():
    goals, settings = [-0.5, 1], SMALL_SETTINGS | {"steps": 300, "discount": 0.5, "gathering": 1}
    learner = train_line_policy("unicorn", make_line_dataset(goals), **settings)
    held_out = train_line_policy("unicorn", make_line_dataset(goals, seed=1), trained=False).dataset.buffer
    state, action, reward, _ = transitions = sample_both_tasks(held_out, 200)
    latents = learner.policy.encode_transitions(*transitions).mean(1, keepdim=True).expand(-1, 200, -1)
    matching_error, swapped_error = (
        (learner.policy.decoders["reward"](state, action, each) - reward).abs().mean()
        for each in (latents, latents.flip(0))
    )
    assert matching_error < swapped_error / 4
    assert learner.run_episodes(goals, 2)[-1, :, -1].tolist() == pytest.approx(goals, abs=0.4)


def test_first_action_moves_towards_a_given_goal():
    goals = torch.tensor([[-1.0], [1.0]])
    settings = {"steps": 200, "alpha": 0, "discount": 0.7, "gathering": 0, "with_goal": True}
    learner = train_line_policy("unicorn", make_line_dataset(), goals, **settings, **SMALL_SETTINGS)
    assert (learner.run_episodes(GOALS, task=goals)[0, :, :1] * goals > STRIDE / 2).all()
