import pytest
import torch
from torch.nn import functional as F

from t2da.nn.dropout import Dropout
from t2da.nn.transformer import Transformer, TransformerSize, compute_attention


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def test_unfused_attention_equals_fused_attention():
    query, key, value = torch.randn(3, 4, 2, 12, 8)
    random_mask = (torch.rand(4, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    for mask in (random_mask, None):
        fused = F.scaled_dot_product_attention(query, key, value, mask)
        torch.testing.assert_close(compute_attention(query, key, value, mask), fused)


@pytest.mark.parametrize("length", [5, 40])
def test_causal_transformer_ignores_later_tokens_and_computes_only_the_queries(length):
    transformer, tokens = Transformer(TransformerSize(width=16), causal=True), torch.randn(3, length, 16)
    expected = transformer(tokens)
    torch.testing.assert_close(transformer(tokens[:, :-2]), expected[:, :-2])
    torch.testing.assert_close(transformer(tokens, queries=slice(2, None, 3)), expected[:, 2::3])


def test_dropout_zeroes_its_fraction_of_every_column_and_preserves_the_mean():
    dropout, ones = Dropout(0.1), torch.ones(20_001, 4)
    dropped = dropout(ones)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([0.1] * 4, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.005)
    assert dropout.eval()(ones).equal(ones)


@pytest.mark.parametrize("heads", [1, 4])
def test_folded_attention_equals_the_training_pass(heads):
    torch.manual_seed(0)
    model, tokens = Transformer(TransformerSize(width=16, heads=heads), causal=True), torch.randn(3, 20, 16)
    mask = (torch.rand(3, 20) > 0.3) | (torch.arange(20) == 0)
    for queries in (slice(None), slice(-1, None)):
        expected = model.train()(tokens, mask, queries=queries)
        torch.testing.assert_close(model.eval()(tokens, mask, queries=queries), expected)
