import pytest
import torch
from support import make_buffer, make_random_dataset

from t2da.errors import UserError
from t2da.policies.base import PolicyDimensions
from t2da.policies.transfer import TransferEncoder, TransferSettings


def build_encoder(**settings):
    """Its task embeddings have 1 value, 2 aligned columns and 3 words."""
    buffer = make_buffer(make_random_dataset([50], observations=8))
    encoder = TransferEncoder(TransferSettings(**settings), PolicyDimensions(buffer.schema, 6, 50, 2, 3))
    encoder.fit_offsets(buffer.normalizer)
    torch.manual_seed(0)
    return encoder, buffer


def test_offsets_are_proportional_to_differences_in_the_units_of_the_data():
    encoder, buffer = build_encoder(points=(0, 4), observation_noise=1, offset_noise=1)
    raw, scale = buffer.observations, buffer.normalizer.observation_scale[[0, 1, 2, 4, 5, 6]].mean()
    states = buffer.normalizer.normalize_observations(raw)
    expected = torch.cat([states, (raw[:, 4:7] - raw[:, :3]) / scale], 1)
    torch.testing.assert_close(encoder.eval().encode_states(states, None), expected, atol=1e-4, rtol=0)


def test_training_noise_of_observations_does_not_reach_the_offsets():
    encoder, _ = build_encoder(points=(0, 4), observation_noise=2, offset_noise=0.1)
    deviations = encoder.encode_states(torch.zeros(4000, 8), None).std(0)
    torch.testing.assert_close(deviations, torch.tensor([2] * 8 + [0.1] * 3), atol=0, rtol=0.1)


def test_word_dropout_spares_quantities_and_acting():
    encoder, embeddings = build_encoder(word_dropout=0.6)[0], torch.ones(4000, 6)
    dropped = encoder.drop_words(embeddings)
    torch.testing.assert_close(dropped.mean(0), torch.tensor([1] + [0.4] * 5), atol=0.03, rtol=0)
    assert torch.equal(dropped[:, 1], dropped[:, 2])
    assert torch.equal(encoder.eval().drop_words(embeddings), embeddings)


@pytest.mark.parametrize("points", [(0,), (0, 6)])
def test_invalid_points_are_named(points):
    with pytest.raises(UserError, match=r"policy\.points"):
        build_encoder(points=points)
