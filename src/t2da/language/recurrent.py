"""A small bidirectional LSTM over frozen word embeddings, which is enough to find the roles of numbers."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.nn.dropout import Dropout

WIDTH, LAYER_COUNT, DROPOUT = 48, 2, 0.15
# Random tokens in training make the roles independent of names and other unknown words.
INSERTION_PROBABILITY, PREFIX_PROBABILITY, MAX_INSERTED_TOKENS = 0.25, 0.6, 4


class RecurrentEncoder(nn.Module):
    """Each direction is its own LSTM, so that padding never precedes a token and no packing is needed."""

    output_size = 2 * WIDTH

    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.projection, self.dropout = nn.Linear(text_width, WIDTH), Dropout(DROPOUT)
        sizes = [WIDTH] + [self.output_size] * (LAYER_COUNT - 1)
        self.left_to_right, self.right_to_left = (
            nn.ModuleList(nn.LSTM(size, WIDTH, batch_first=True) for size in sizes) for _ in range(2)
        )

    def forward(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        """(B, L, W) word embeddings, padded on the right where `mask` is 0 -> (B, L, output_size)."""
        positions = torch.arange(mask.shape[1], device=mask.device)
        mirrored = torch.where(mask > 0, mask.sum(1, keepdim=True) - 1 - positions, positions)[..., None]

        def reverse_tokens(values: Tensor) -> Tensor:
            return values.gather(1, mirrored.expand(-1, -1, values.shape[2]))

        hidden = self.dropout(self.projection(F.layer_norm(embeddings, embeddings.shape[-1:])))
        for first, second in zip(self.left_to_right, self.right_to_left, strict=True):
            hidden = torch.cat([first(hidden)[0], reverse_tokens(second(reverse_tokens(hidden))[0])], 2)
        return hidden


def insert_random_tokens(
    tokens: Tensor, mask: Tensor, spans: Tensor, vocabulary_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Insert a run of tokens with empty spans into some rows of (B, L) `tokens`. Others keep their spans."""
    draws = torch.rand(4, len(tokens), 1, device=tokens.device)
    lengths = mask.sum(1, keepdim=True)
    counts = (draws[0] < INSERTION_PROBABILITY) * (1 + (MAX_INSERTED_TOKENS * draws[1]).long())
    starts = 1 + (draws[2] >= PREFIX_PROBABILITY) * ((lengths - 1) * draws[3]).long()
    positions = torch.arange(int((lengths + counts).max()), device=tokens.device)
    is_inserted = (positions >= starts) & (positions < starts + counts)
    sources = (positions - counts * (positions >= starts)).clamp(0, tokens.shape[1] - 1)
    is_present = positions < lengths + counts
    return (
        torch.where(is_inserted, torch.randint_like(sources, vocabulary_size), tokens.gather(1, sources)),
        is_present.to(mask.dtype),
        spans.gather(1, sources[..., None].expand(-1, -1, 2)) * (is_present & ~is_inserted)[..., None],
    )
