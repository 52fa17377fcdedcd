"""Dropout that is cheap on a CPU, where sampling PyTorch's mask costs more than the matrix products."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.p and inputs.is_cpu):
            return super().forward(inputs)
        # Each 64-bit sample masks four values.
        random_bits = torch.empty(-(-inputs.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        samples = random_bits.view(torch.int16)[: inputs.numel()].view(inputs.shape)
        mask = samples >= min(round(self.p * 2**16), 2**16 - 1) - 2**15
        return inputs * mask.view(torch.uint8).to(inputs.dtype).mul_(1 / (1 - self.p))
