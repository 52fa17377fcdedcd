from dataclasses import replace

import numpy as np
import pytest
import torch
from support import make_random_dataset

from t2da.data.processors import Normalizer


def test_observations_of_any_scale_are_standardized():
    data = make_random_dataset([500])
    data.episodes.observations[:] = data.episodes.observations * [1e-9, 1e6] + [0, 1e8]
    normalized = Normalizer.from_dataset(data).normalize_observations(
        torch.from_numpy(data.episodes.observations)
    )
    np.testing.assert_allclose(normalized.mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(normalized.std(0), 1, atol=1e-2)


def test_outlier_in_a_low_variance_column_is_flagged_and_clipped():
    data = make_random_dataset([500], observations=3)
    data.episodes.observations[:] = data.episodes.observations * [0, 1e-4, 1] + [7, 3, 0]
    normalizer, outliers = Normalizer.from_dataset(data), torch.tensor([[1e6, 3, 0], [7, 1e6, 0], [7, 3, 0]])
    normalized = normalizer.normalize_observations(outliers)
    assert normalized[0].equal(normalized[2])
    assert normalized[1].abs().max() < 6
    assert normalizer.is_out_of_range(outliers).tolist() == [True, True, False]


@pytest.mark.parametrize(("low", "high"), [(0.0, 100.0), (-0.1, 0.1)])
def test_actions_keep_their_units_and_bounds(low, high):
    data = make_random_dataset([50])
    data.episodes.actions[:] = low + (data.episodes.actions + 1) / 2 * (high - low)
    normalizer = Normalizer.from_dataset(
        replace(data, signals=replace(data.signals, action_low=(low,), action_high=(high,)))
    )
    raw = normalizer.denormalize_actions(torch.tensor([[-5.0], [-1], [0.5], [5]]))
    np.testing.assert_allclose(raw[:, 0], [low, low, low + 0.75 * (high - low), high], rtol=1e-6)
    assert normalizer.normalize_actions(raw[2]).item() == pytest.approx(0.5)


def test_two_valued_and_constant_actions_keep_their_values():
    data = make_random_dataset([50], actions=3)
    data.episodes.actions[:, 0] = np.where(data.episodes.actions[:, 0] > 0, 0.8, 0.2)
    data.episodes.actions[:, 1] = 4
    raw = Normalizer.from_dataset(data).denormalize_actions(torch.tensor([[0.1] * 3, [-0.1] * 3]))
    np.testing.assert_allclose(raw[:, :2], [[0.8, 4], [0.2, 4]])
    assert raw[:, 2].abs().max() < 0.2


def test_rare_large_observation_is_within_the_range():
    data = make_random_dataset([5000])
    data.episodes.observations[7, 0] = 500
    assert not Normalizer.from_dataset(data).is_out_of_range(torch.tensor([499.0, 0]))


@pytest.fixture
def angle_data():
    """The first observation and the first action lie within 0.5 of 180 degrees, on both sides."""
    data = make_random_dataset([500], actions=2)
    for values in (data.episodes.observations, data.episodes.actions):
        values[:, 0] = (values[:, 0] / np.abs(values[:, 0]).max() / 2) % 360 - 180
    angles = tuple((name, -180.0, 360.0, 0.0) for name in ("obs_0", "action_0"))
    bounds = {"action_low": (-180.0, -1.0), "action_high": (180.0, 1.0)}
    return replace(data, signals=replace(data.signals, angles=angles, **bounds))


def test_angles_are_continuous_across_the_wrap_and_round_trip(angle_data):
    normalizer, raw = Normalizer.from_dataset(angle_data), torch.tensor([[179.99, 0.5], [-179.99, 0.5]])
    states, actions = normalizer.normalize_observations(raw), normalizer.normalize_actions(raw)
    assert 0 < (states[1, 0] - states[0, 0]) < 0.3
    assert 0.03 < (actions[1, 0] - actions[0, 0]) < 0.05
    torch.testing.assert_close(normalizer.denormalize_observations(states), raw)
    torch.testing.assert_close(normalizer.denormalize_actions(actions), raw)
    assert not normalizer.is_out_of_range(raw).any()
    assert normalizer.is_out_of_range(torch.tensor([90.0, 0]))


def test_bounded_angle_is_clamped_to_the_nearest_bound_on_the_circle(angle_data):
    normalizer = Normalizer.from_dataset(angle_data)
    actions = normalizer.normalize_actions(torch.tensor([-179.75, 0.0]))
    assert normalizer.denormalize_actions(actions, normalizer.get_action_bounds())[0] == pytest.approx(
        -179.75
    )
    bounds = torch.tensor([0.0, -1]), torch.tensor([179.0, 1])
    assert normalizer.denormalize_actions(actions, bounds)[0] == 179
