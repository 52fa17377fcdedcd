"""A diffusion transformer, conditioned through adaptive layer normalization (adaLN-Zero)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.nn.dropout import Dropout
from t2da.nn.mlp import build_mlp
from t2da.nn.transformer import Attention, TransformerSize, build_feed_forward, embed_sinusoidal


def _build_zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _modulate_tokens(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(tokens, tokens.shape[-1:]), 1 + scale)


class DiTBlock(nn.Module):
    def __init__(self, size: TransformerSize) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(size), build_feed_forward(size.width, nn.GELU())
        self.modulation = _build_zero_linear(size.width, 6 * size.width)
        self.dropout = Dropout(size.dropout)

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        shift, scale, gate, feed_shift, feed_scale, feed_gate = self.modulation(context).chunk(6, -1)
        tokens = tokens + gate * self.dropout(self.attention(_modulate_tokens(tokens, shift, scale)))
        return tokens + feed_gate * self.dropout(
            self.feed_forward(_modulate_tokens(tokens, feed_shift, feed_scale))
        )


class DiT(nn.Module):
    def __init__(self, size: TransformerSize, channels: int, condition_size: int) -> None:
        super().__init__()
        self.width = width = size.width
        self.input_projection = nn.Linear(channels, width)
        self.timestep_embedding = build_mlp(width, width, width, layers=1, activation=nn.SiLU)
        self.context = nn.Sequential(nn.Linear(width + condition_size, width), nn.SiLU())
        self.blocks = nn.ModuleList(DiTBlock(size) for _ in range(size.layers))
        self.modulation = _build_zero_linear(width, 2 * width)
        self.out = _build_zero_linear(width, channels)

    def forward(self, plans: Tensor, times: Tensor, timesteps: Tensor, condition: Tensor) -> Tensor:
        """Plans (B, H, C), `times` (B, H), diffusion `timesteps` (B,), a condition (B, D) -> (B, H, C)."""
        context = self.context(
            torch.cat([self.timestep_embedding(embed_sinusoidal(timesteps, self.width)), condition], -1)
        )[:, None]
        tokens = self.input_projection(plans) + embed_sinusoidal(times, self.width)
        for block in self.blocks:
            tokens = block(tokens, context)
        return self.out(_modulate_tokens(tokens, *self.modulation(context).chunk(2, -1)))
