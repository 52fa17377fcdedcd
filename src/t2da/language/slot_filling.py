"""The network that classifies each number's role from the encoder's hidden state."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.instructions.number_parser import MaskedInstruction
from t2da.instructions.roles import build_number_inputs
from t2da.instructions.slots import Role, Slots
from t2da.language.backbone import BackboneOutput

if TYPE_CHECKING:  # it imports SciPy, which loading an agent does not need
    from t2da.language.slot_labeling import LabeledInstruction

IGNORE_INDEX = -100
CAUSAL_STATE_COUNT = 6  # the number's own, and those of the tokens after it


class RoleClassifier(nn.Module):
    """Classification, unlike regression, gives exact values and a confidence for each."""

    def __init__(self, width: int, slots: Slots, causal: bool) -> None:
        """A `causal` encoder, such as CLIP, has not yet seen "left" when it reads the number in "3 left"."""
        super().__init__()
        self.slots, self.slot_count = slots, len(slots.required)
        self.state_count = CAUSAL_STATE_COUNT if causal else 1
        # Each slot with each sign, and "no slot"; then the conversion.
        self.class_counts = [2 * self.slot_count + 1, len(slots.conversions)]
        self.head = nn.Sequential(
            nn.Linear(self.state_count * width, 256), nn.GELU(), nn.Linear(256, sum(self.class_counts))
        )
        self.attached_weight = nn.Parameter(torch.tensor(8.0))  # the evidence of a unit right after a number

    def forward(
        self, encoded: BackboneOutput, instructions: Sequence[MaskedInstruction]
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities for all n numbers of `instructions`: (n, 2 slots + 1) and (n, conversions)."""
        inputs = build_number_inputs(instructions, self.slots)
        return self.score_numbers(
            encoded, *(torch.from_numpy(each).to(encoded.hidden.device) for each in inputs)
        )

    def score_numbers(
        self, encoded: BackboneOutput, rows: Tensor, offsets: Tensor, is_possible: Tensor, is_attached: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`forward` on the fields of `NumberInputs`. The ONNX export traces it."""
        ends = encoded.spans[rows, :, 1]  # (n, L)
        tokens = (ends > offsets[:, None]).int().argmax(1)
        tokens = torch.minimum(
            tokens[:, None] + torch.arange(self.state_count, device=rows.device), ends.argmax(1)[:, None]
        )
        slot_scores, conversion = (
            self.head(encoded.hidden[rows[:, None], tokens].flatten(1)).float().split(self.class_counts, 1)
        )
        conversion = (conversion + self.attached_weight * is_attached).masked_fill(~is_possible, -1e4)
        return slot_scores.log_softmax(1), conversion.log_softmax(1)

    def compute_loss(self, encoded: BackboneOutput, instructions: Sequence["LabeledInstruction"]) -> Tensor:
        predicted = self(encoded, [instruction.masked for instruction in instructions])
        labels = [self._get_targets(role) for instruction in instructions for role in instruction.roles]
        expected = torch.tensor(labels, dtype=torch.long, device=encoded.hidden.device).view(-1, 2).T
        slot_scores, conversion = (
            F.nll_loss(p, w, reduction="sum") for p, w in zip(predicted, expected, strict=True)
        )
        return (slot_scores + conversion) / max(len(labels), 1)

    def _get_targets(self, role: Role | None) -> tuple[int, int]:
        if role is None:
            return IGNORE_INDEX, IGNORE_INDEX
        if role.slot is None:
            return 2 * self.slot_count, IGNORE_INDEX
        return 2 * role.slot + (role.sign < 0), self.slots.conversions.index(role.conversion)
