"""A key-value cache, so that a transformer reads each token once."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class KeyValueCache:
    """For one pass on L new tokens. Its inputs are not modified."""

    past: Tensor  # (B, layers, S, 2 W) the keys and values of S past tokens
    attention_mask: Tensor  # (B, L, S + L) which of all the tokens each new one may attend to
    present: list[Tensor] = field(default_factory=list)  # (B, S + L, 2 W) for each layer passed

    def append_layer(self, key_values: Tensor) -> Tensor:
        """The next layer's keys and values: the cached tokens', then these (B, L, 2 W)."""
        self.present.append(torch.cat([self.past[:, len(self.present)], key_values], 1))
        return self.present[-1]
