"""The LSTM that replaces the text model, and the rule for when the world model is only plotted."""

import pytest
import torch

from t2da.language.corpus import needs_trajectory_embeddings
from t2da.language.recurrent import MAX_INSERTED_TOKENS, RecurrentEncoder, insert_random_tokens
from t2da.language.settings import LanguageSettings


def sample_mask(row_count, length):
    return (torch.arange(length) < torch.randint(2, length + 1, (row_count, 1))).long()


def test_hidden_states_ignore_padding_and_depend_on_later_tokens():
    torch.manual_seed(0)
    encoder, embeddings, mask = RecurrentEncoder(8).eval(), torch.randn(6, 7, 8), sample_mask(6, 7)
    hidden = encoder(embeddings, mask)
    for row, length in enumerate(mask.sum(1)):
        alone = encoder(embeddings[None, row, :length], mask[None, row, :length])
        torch.testing.assert_close(hidden[row, :length], alone[0])
    embeddings[:, 1] = torch.randn(6, 8)
    assert (encoder(embeddings, mask)[:, 0] != hidden[:, 0]).any(1).all()


def test_insertion_keeps_the_order_and_spans_of_the_tokens():
    torch.manual_seed(0)
    mask, positions = sample_mask(200, 9), torch.arange(9)
    tokens, spans = (100 + positions) * mask, torch.stack([positions, positions + 1], 1) * mask[..., None]
    new_tokens, new_mask, new_spans = insert_random_tokens(tokens, mask, spans, vocabulary_size=50)
    is_original = (new_tokens >= 100) & (new_mask > 0)
    assert new_tokens[is_original].equal(tokens[mask > 0])
    assert new_spans[is_original].equal(spans[mask > 0])
    assert not new_spans[~is_original].any()
    assert is_original[:, 0].all()
    assert set((new_mask.sum(1) - mask.sum(1)).tolist()) == set(range(MAX_INSERTED_TOKENS + 1))


@pytest.mark.parametrize(
    ("instructions", "generated", "expected"),
    [
        (["go to 1", "go to 2.5"], "walk two metres", False),
        (["go to 1", "go to 2.5"], "go home", True),
        (["go to 1", "run to 2"], "go to 3", True),
        (["go left", "go right"], "go to 3", True),
        (["head 10 degrees", "head 350 degrees"], "head 5", True),
    ],
)
def test_trajectory_embeddings_are_unneeded_only_for_one_aperiodic_template(
    instructions, generated, expected
):
    inputs = [[text] for text in instructions], [[generated], []]
    assert needs_trajectory_embeddings(*inputs, LanguageSettings(quantities=True)) == expected
    assert needs_trajectory_embeddings(*inputs, LanguageSettings(quantities=False))
