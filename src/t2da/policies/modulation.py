"""The path by which an instruction's words reach a policy."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.policies.base import PolicyDimensions
from t2da.training.updaters import Losses

EXTRA_OUTPUTS, MAX_OUTPUTS = 8, 128
# Of the group lasso: a fraction of the action loss, so that it biases a policy of precise logs less.
RELATIVE_SPARSITY_WEIGHT, SPARSITY_WEIGHT_RANGE = 0.1, (5e-4, 5e-3)
ALIGNED_PENALTY_FACTOR = 4  # it can identify a combination of words, so it is used only where they fall short


class WordModulation(nn.Module):
    """A linear map of the observation and the quantities, whose matrix is a sum with a term for each word.

    The trunk gets the observation and the text only through this map. A group lasso removes the inputs that a
    word does not need, so "red" selects the red block and hides the others, and the trunk cannot memorize the
    trained combinations of words. Without word features, this is the identity.
    """

    text_scale: Tensor
    value_mask: Tensor
    penalty_factors: Tensor

    def __init__(self, dimensions: PolicyDimensions, feature_size: int, output_size: int = 0) -> None:
        """With an `output_size`, the text is the words or, if there are none, the aligned embedding."""
        super().__init__()
        aligned_size, word_count = dimensions.aligned_size, dimensions.word_count
        self.text_size, self.output_size = (
            (word_count or output_size) and aligned_size + word_count,
            feature_size,
        )
        if self.text_size:
            value_count = dimensions.task_size - self.text_size
            self.output_size = output_size or min(feature_size + value_count + EXTRA_OUTPUTS, MAX_OUTPUTS)
            self.shared = nn.Linear(feature_size + value_count, self.output_size)
            self.weight = nn.Parameter(
                torch.zeros(self.text_size, feature_size + value_count + 1, self.output_size)
            )
            # The aligned embedding counts as one more word, of unit length.
            aligned_scale = 0.0 if output_size and word_count else max(aligned_size, 1) ** -0.5
            scale = F.pad(torch.ones(word_count), (aligned_size, 0), value=aligned_scale)
            self.register_buffer("text_scale", scale, persistent=False)
            factors = F.pad(
                torch.ones(word_count), (aligned_size, 0), value=ALIGNED_PENALTY_FACTOR if word_count else 1
            )
            self.register_buffer("penalty_factors", factors, persistent=False)
            self.register_buffer("value_mask", F.pad(torch.ones(value_count), (0, self.text_size)), False)

    def forward(self, features: Tensor, task_embeddings: Tensor) -> Tensor:
        """(..., O) or (..., L, O) `features` and (..., D) `task_embeddings` -> `output_size` features."""
        if not self.text_size:
            return features
        is_sequence = features.dim() > task_embeddings.dim()
        inputs = features if is_sequence else features[..., None, :]
        values, text = task_embeddings[..., None, : -self.text_size], task_embeddings[..., -self.text_size :]
        inputs = (
            torch.cat([inputs, values.expand(*inputs.shape[:-1], -1)], -1) if values.shape[-1] else inputs
        )
        matrices = ((text * self.text_scale) @ self.weight.flatten(1)).unflatten(-1, (-1, self.output_size))
        weight, bias = matrices.split([inputs.shape[-1], 1], -2)
        outputs = inputs @ (weight + self.shared.weight.T) + (bias + self.shared.bias)
        return outputs if is_sequence else outputs[..., 0, :]

    def mask_text(self, task_embeddings: Tensor) -> Tensor:
        """What the trunk gets directly: the quantities, with zeros in place of the text."""
        return task_embeddings * self.value_mask if self.text_size else task_embeddings

    def compute_penalty(self, task_embeddings: Tensor) -> Tensor:
        """Each word's penalty is weighted by its frequency, so that rare words are not erased."""
        frequencies = (task_embeddings[:, -self.text_size :] * self.text_scale).abs().mean(0)
        word_norms = torch.linalg.vector_norm(self.weight, dim=2).sum(1)
        return (frequencies * self.penalty_factors) @ word_norms + torch.linalg.vector_norm(
            self.shared.weight, dim=0
        ).sum()


def add_sparsity_penalty(policy: nn.Module, action_loss: Tensor, task_embeddings: Tensor) -> Losses:
    """The losses of a policy, with the group lasso of each of its modulations."""
    modulations = [each for each in policy.modules() if isinstance(each, WordModulation) and each.text_size]
    if not modulations:
        return {"loss": action_loss}
    penalty = sum(each.compute_penalty(task_embeddings) for each in modulations)
    weight = (RELATIVE_SPARSITY_WEIGHT * action_loss.detach()).clamp(*SPARSITY_WEIGHT_RANGE)
    return {"loss": action_loss + weight * penalty, "action": action_loss}
