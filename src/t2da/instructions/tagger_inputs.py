"""Convert tokenized instructions to the tagger's index arrays."""

from collections.abc import Sequence

import numpy as np

from t2da.instructions.vocabulary import Token, TokenType

PADDING = 4  # boundary tokens after the longest instruction
_TYPE_INDICES = {type: index for index, type in enumerate(TokenType)}


def build_tagger_inputs(instructions: Sequence[Sequence[Token]]) -> tuple[list[str], np.ndarray]:
    """The distinct phrases, and (B, L + PADDING, 2) indices of each token's phrase and type.

    A boundary has the phrase index -1 and the type index `len(TokenType)`.
    """
    rows: dict[str, int] = {}
    length, boundary = max(map(len, instructions)), (-1, len(TokenType))
    indices = [
        [(rows.setdefault(_get_word(token), len(rows)), _TYPE_INDICES[token.type]) for token in tokens]
        + [boundary] * (length + PADDING - len(tokens))
        for tokens in instructions
    ]
    return list(rows), np.array(indices, np.int64)


def _get_word(token: Token) -> str:
    """All units look alike: the parser checks which one it is."""
    return "unit" if token.type is TokenType.UNIT else token.phrase
