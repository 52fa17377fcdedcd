import math

import numpy as np
import pytest
import torch
from scipy.stats import norm

from t2da.collect import CollectSettings
from t2da.collect.replay_buffer import ReplayBuffer, Transitions
from t2da.collect.sac import Sac
from t2da.training.device import DeviceSettings

CPU = torch.device("cpu")
SETTINGS = CollectSettings(width=4, layers=1, discount=0.8, entropy_weight=0.3, target_entropy=-1.5)
MEMBERS, BATCH, OBSERVATIONS, ACTIONS = 3, 6, 3, 2


def make_sac(**overrides):
    torch.manual_seed(0)
    return Sac(
        MEMBERS, OBSERVATIONS, ACTIONS, SETTINGS.model_copy(update=overrides), DeviceSettings(bfloat16=True)
    )


def make_random_batch():
    def sample_field(width):
        return torch.randn(MEMBERS, BATCH, width)

    return Transitions(
        sample_field(OBSERVATIONS),
        sample_field(ACTIONS).tanh(),
        sample_field(1),
        sample_field(OBSERVATIONS),
        (sample_field(1) > 0).float(),
        sample_field(1),
        sample_field(0),
        sample_field(ACTIONS).tanh(),
    )


def run_numpy_network(module, member, inputs):
    first, first_bias, last, last_bias = (weight[member].detach().numpy() for weight in module.parameters())
    return np.maximum(inputs @ first + first_bias, 0) @ last + last_bias


def compute_numpy_values(critic, member, observations, actions):
    inputs = np.hstack([observations, actions])
    return np.array([run_numpy_network(critic, twin, inputs)[:, 0] for twin in (member, member + MEMBERS)])


def sample_numpy_actions(actor, member, observations, noise):
    mean, log_std = np.hsplit(run_numpy_network(actor, member, observations), 2)
    unsquashed = mean + np.exp(log_std) * noise
    density = norm.pdf(unsquashed, mean, np.exp(log_std)) * np.cosh(unsquashed) ** 2
    return np.tanh(unsquashed), np.log(density.prod(axis=1))


@pytest.mark.parametrize("member", range(MEMBERS))
def test_losses_match_numpy_reference(member):
    sac = make_sac(learning_rate=0.1, learn_entropy_weight=False)
    sac.update_critic(make_random_batch())  # so that the target critic differs from the critic
    batch, noise = make_random_batch(), torch.randn(MEMBERS, BATCH, ACTIONS)
    observations, actions, rewards, next_observations, terminated, *_ = (
        field[member].numpy() for field in batch
    )

    sampled, log_density = sample_numpy_actions(sac.actor, member, next_observations, noise[member].numpy())
    future = (
        compute_numpy_values(sac.target_critic, member, next_observations, sampled).min(axis=0)
        - 0.3 * log_density
    )
    targets = rewards[:, 0] + np.where(terminated[:, 0], 0, 0.8 * future)
    expected = np.mean((compute_numpy_values(sac.critic, member, observations, actions) - targets) ** 2)
    assert sac.compute_critic_loss(batch, noise)[member].item() == pytest.approx(expected, rel=1e-4)

    sampled, log_density = sample_numpy_actions(sac.actor, member, observations, noise[member].numpy())
    expected = np.mean(
        0.3 * log_density - compute_numpy_values(sac.critic, member, observations, sampled).min(axis=0)
    )
    actor_loss, entropy_loss = sac.compute_actor_losses(batch, noise)
    assert actor_loss[member].item() == pytest.approx(expected, rel=1e-4)
    expected += 2 * np.mean(np.sum((sampled - batch.scripted_actions[member].numpy()) ** 2, axis=1))
    assert sac.compute_actor_losses(batch, noise, imitation=2)[0][member].item() == pytest.approx(
        expected, rel=1e-4
    )
    expected = -math.log(0.3) * (log_density.mean() - 1.5 * ACTIONS)
    assert entropy_loss[member].item() == pytest.approx(expected, rel=1e-4)


def test_target_critic_follows_polyak_update():
    sac = make_sac(learning_rate=0.1, soft_update=0.25)
    before = next(sac.target_critic.parameters()).clone()
    sac.update_critic(make_random_batch())
    expected = 0.75 * before + 0.25 * next(sac.critic.parameters())
    torch.testing.assert_close(next(sac.target_critic.parameters()), expected)


@pytest.mark.parametrize("learned", [False, True])
def test_excess_entropy_lowers_only_a_learned_weight(learned):
    sac = make_sac(learn_entropy_weight=learned)
    before = sac.entropy_weight
    sac.update_actor(make_random_batch())
    assert (sac.entropy_weight < before if learned else sac.entropy_weight == before).all()


def test_bfloat16_changes_the_hidden_layers_but_does_not_round_large_values():
    batch, losses = make_random_batch(), []
    for bfloat16 in (False, True):
        sac = make_sac(bfloat16=bfloat16, discount=1.0)
        with torch.no_grad():
            for critic in (sac.critic, sac.target_critic):
                critic.network[-1].bias += 1000  # where bfloat16 has a resolution of 4
        losses.append(
            sac.update_critic(batch._replace(terminated=0 * batch.terminated))["critic_loss"].item()
        )
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_learning_rate_decays_over_annealing_fraction():
    settings = CollectSettings(steps=1000, learning_rate=0.1, annealing=0.4)
    assert [settings.compute_learning_rate(step) for step in (0, 600, 800, 1000)] == pytest.approx(
        [0.1, 0.1, 0.05, 0]
    )
    assert CollectSettings(steps=1000, learning_rate=0.1).compute_learning_rate(999) == 0.1


def test_replay_buffer_keeps_latest_transitions_per_member():
    replay = ReplayBuffer(2, 4, [1] * 8, CPU)
    for member, values in [(0, [1, 2, 3]), (1, [-1, -2]), (0, [4, 5, 6])]:
        column = torch.tensor(values, dtype=torch.float32)[:, None]
        replay.add_transitions(member, Transitions(*(column * scale for scale in range(1, 9))))
    batch = replay.sample_batch(200)
    assert [row.unique().tolist() for row in batch.observations] == [[3, 4, 5, 6], [-2, -1]]
    assert torch.equal(batch.next_observations, 4 * batch.observations)
