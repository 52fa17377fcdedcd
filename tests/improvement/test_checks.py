import pytest
import torch
from support import make_buffer, make_random_dataset

from t2da.improvement import checks
from t2da.improvement.rollouts import ModelRollouts


@pytest.mark.parametrize("scale", [0.01, 1.0, 100.0])
def test_gaussian_noise_has_no_tail_error(scale):
    errors = scale * torch.randn(10_000, 3, generator=torch.Generator().manual_seed(0))
    assert checks.compute_tail_error(errors, 0.0).tolist() == [0, 0, 0]


@pytest.mark.parametrize("event_count", [1, 10, 1000])
def test_an_unpredicted_switch_has_the_same_tail_error_at_any_frequency(event_count):
    deltas = (torch.arange(10_000) < event_count).float()
    errors = deltas / deltas.square().mean().sqrt()
    assert checks.compute_tail_error(errors, 0.0) == pytest.approx(1)
    assert checks.compute_tail_error(errors, errors.max()) == 0


@pytest.mark.parametrize(("excess", "expected"), [(-1.0, True), (0.0, True), (0.1, False)])
def test_predicted_rewards_are_bounded_by_the_highest_logged_reward(excess, expected):
    buffer = make_buffer(make_random_dataset([10] * 4))
    rewards = (buffer.normalizer.normalize_rewards(buffer.rewards.max()) + excess).expand(3, 4, 10)
    rollouts = ModelRollouts(torch.zeros(3, 4, 11, 2), torch.zeros(3, 4, 10, 1), rewards)
    assert checks.check_reward_bound(rollouts, buffer).passed is expected
