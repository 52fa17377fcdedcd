"""Transformer blocks, independent of any token layout."""

import math
from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.nn.dropout import Dropout
from t2da.nn.kv_cache import KeyValueCache
from t2da.schema import StrictModel

ALL = slice(None)
# For this many queries, explicit matrix products beat the CPU's fused attention, above all in backward.
UNFUSED_LENGTHS = range(8, 257)
MIN_FOLDED_LENGTH = 16  # tokens; with fewer, the projections that folding saves are negligible


class TransformerSize(StrictModel):
    layers: PositiveInt = Field(2, description="Transformer blocks.")
    width: PositiveInt = Field(64, description="Size of a token.")
    heads: PositiveInt = Field(2, description="Attention heads.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout in the blocks.")

    @model_validator(mode="after")
    def _validate_width(self) -> Self:
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"width {self.width} must be even and a multiple of heads, {self.heads}")
        return self


def compute_attention(query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None) -> Tensor:
    """(B, heads, L, D) queries on (B, heads, S, D) keys. `attention_mask` broadcasts to (B, heads, L, S)."""
    if not (query.is_cpu and query.shape[2] in UNFUSED_LENGTHS):
        return F.scaled_dot_product_attention(query, key, value, attention_mask)
    scores = query.contiguous() @ key.contiguous().mT * query.shape[-1] ** -0.5
    if attention_mask is not None:  # finite, so that a query with no key gives no NaN
        scores = scores + torch.where(attention_mask, 0.0, -1e30).to(scores.dtype)
    return scores.softmax(-1) @ value.contiguous()


class Attention(nn.Module):
    def __init__(self, size: TransformerSize, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.causal = size.heads, causal
        self.input_projection = nn.Linear(size.width, 3 * size.width)
        self.out = nn.Linear(size.width, size.width)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        queries: slice = ALL,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """(B, L, W) -> (B, queries, W). `mask` (B, L) says which tokens may be attended to."""
        length, width = tokens.shape[1:]
        attention_mask = None if mask is None else mask[:, None, None]
        if cache:
            attention_mask = cache.attention_mask[:, None, queries]
        elif self.causal:
            causal_mask = torch.ones(length, length, dtype=torch.bool, device=tokens.device).tril()[queries]
            attention_mask = causal_mask if attention_mask is None else attention_mask & causal_mask
            is_cheaper = (self.heads - 1) * len(causal_mask) < length
            if not self.training and length >= MIN_FOLDED_LENGTH and is_cheaper:
                return self._attend_folded(tokens, queries, attention_mask)
        query, key_values = self.input_projection(tokens).split([width, 2 * width], -1)
        if cache:
            key_values = cache.append_layer(key_values)
        query, key, value = (
            tensor.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for tensor in (query[:, queries], *key_values.chunk(2, -1))
        )
        return self.out(compute_attention(query, key, value, attention_mask).transpose(1, 2).flatten(2))

    def _attend_folded(self, tokens: Tensor, queries: slice, attention_mask: Tensor) -> Tensor:
        """`forward` with the key weights folded into the query's, and the value weights into the output's.

        The tokens are then their own keys and values, and only the queries are projected, once for each head.
        The products of weights are constants of a trace. The key's bias cancels in the softmax.
        """
        heads, width = self.heads, tokens.shape[2]
        query, key, value = self.input_projection.weight.view(3, heads, -1, width)
        query_bias, _, value_bias = self.input_projection.bias.view(3, heads, -1, 1)
        key = heads**0.5 * key.mT  # `compute_attention` scales by the width, and not by a head's size
        folded = F.linear(tokens[:, queries], (key @ query).flatten(0, 1), (key @ query_bias).flatten())
        keys = tokens[:, None].expand(-1, heads, -1, -1)
        attended = compute_attention(
            folded.unflatten(2, (heads, -1)).transpose(1, 2), keys, keys, attention_mask
        )
        weight = self.out.weight.view(width, heads, -1).transpose(0, 1) @ value
        return F.linear(
            attended.transpose(1, 2).flatten(2),
            weight.transpose(0, 1).flatten(1),
            self.out(value_bias.flatten()),
        )


def build_feed_forward(width: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width))


class Block(nn.Module):
    def __init__(self, size: TransformerSize, causal: bool) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(size.width), Attention(size, causal)
        self.feed_forward_norm, self.feed_forward = (
            nn.LayerNorm(size.width),
            build_feed_forward(size.width, nn.ReLU()),
        )
        self.dropout = Dropout(size.dropout)

    def forward(
        self, tokens: Tensor, mask: Tensor | None, queries: slice = ALL, cache: KeyValueCache | None = None
    ) -> Tensor:
        attended = self.attention(self.attention_norm(tokens), mask, queries, cache)
        tokens = tokens[:, queries] + self.dropout(attended)
        return tokens + self.dropout(self.feed_forward(self.feed_forward_norm(tokens)))


class Transformer(nn.Module):
    """Pre-norm blocks."""

    def __init__(self, size: TransformerSize, causal: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(size, causal) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        *,
        queries: slice = ALL,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """(B, L, W) -> (B, queries, W). The last block computes only the tokens in `queries`."""
        for block in self.blocks:
            tokens = block(tokens, mask, queries if block is self.blocks[-1] else ALL, cache)
        return self.norm(tokens)


def build_position_embedding(positions: int, width: int) -> nn.Embedding:
    """The initial values are small, so that they do not dominate the tokens they are added to."""
    table = nn.Embedding(positions, width)
    nn.init.normal_(table.weight, std=0.1)
    return table


def embed_sinusoidal(positions: Tensor, width: int) -> Tensor:
    """(...,) -> (..., width)."""
    half = width // 2
    frequencies = torch.exp(-math.log(1000) / half * torch.arange(half, device=positions.device))
    angles = positions[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)
