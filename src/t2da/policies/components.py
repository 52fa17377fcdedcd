"""Observation encoders and action heads, selected by feature type."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from pydantic import Field
from torch import Tensor, nn

from t2da.data.batch import compute_masked_mean
from t2da.features import FeatureSchema, FeatureSpec, FeatureType
from t2da.policies.base import ChunkSettings, PolicyDimensions, concatenate_features
from t2da.policies.grid_encoder import GridEncoder


class IdentityEncoder(nn.Module):
    def __init__(self, spec: FeatureSpec, dimensions: PolicyDimensions | None) -> None:
        super().__init__()
        self.output_size = spec.size

    def forward(self, feature: Tensor, task_embeddings: Tensor | None) -> Tensor:
        return feature


def build_categorical_encoder(
    spec: FeatureSpec, dimensions: PolicyDimensions | None
) -> IdentityEncoder | GridEncoder:
    return (GridEncoder if len(spec.shape) > 1 else IdentityEncoder)(spec, dimensions)


class HeadSettings(ChunkSettings):
    loss: Literal["squared", "absolute"] = Field("squared", description="The error of continuous actions.")


class LinearHead(nn.Linear):
    """With a chunk of several actions, the outputs and the targets have an axis for it before the last."""

    def __init__(self, spec: FeatureSpec, width: int, settings: HeadSettings) -> None:
        super().__init__(width, settings.chunk * spec.size)
        self.chunk_size, self.is_absolute = settings.chunk, settings.loss == "absolute"

    def compute_outputs(self, hidden: Tensor) -> Tensor:
        outputs = super().forward(hidden)
        return outputs if self.chunk_size == 1 else outputs.unflatten(-1, (self.chunk_size, -1))

    def bound_outputs(self, outputs: Tensor) -> Tensor:
        # The absolute error's gradient never decays, so it would saturate a tanh.
        return outputs.clamp(-1, 1) if self.is_absolute else outputs.tanh()

    def compute_errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self.is_absolute:
            return (self.bound_outputs(outputs) - targets).square()
        return (outputs - targets).abs() * (self.bound_outputs(outputs) != targets)


class ContinuousHead(LinearHead):
    """Maps (..., W) hidden states to (..., A) actions in [-1, 1]."""

    def forward(self, hidden: Tensor) -> Tensor:
        return self.bound_outputs(self.compute_outputs(hidden))

    def compute_loss(self, hidden: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        return compute_masked_mean(self.compute_errors(self.compute_outputs(hidden), actions), mask)


class CategoricalHead(LinearHead):
    """Maps (..., W) hidden states to any continuous actions in [-1, 1], then probabilities of codes."""

    def __init__(self, spec: FeatureSpec, width: int, settings: HeadSettings) -> None:
        super().__init__(spec, width, settings)
        self.continuous_size, self.category_counts = spec.continuous_size, list(map(len, spec.categories))

    def forward(self, hidden: Tensor) -> Tensor:
        continuous, logits = self._split_columns(self.compute_outputs(hidden).float())
        probabilities = [each.softmax(-1) for each in logits]
        return concatenate_features([*map(self.bound_outputs, continuous), *probabilities])

    def compute_loss(self, hidden: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        """The mean over the action's values of the error or the cross-entropy."""
        continuous, logits = self._split_columns(self.compute_outputs(hidden).float())
        targets, one_hots = self._split_columns(actions)
        losses = [self.compute_errors(*pair) for pair in zip(continuous, targets, strict=True)]
        losses += [
            -(one_hot * each.log_softmax(-1)).sum(-1, keepdim=True)
            for each, one_hot in zip(logits, one_hots, strict=True)
        ]
        return compute_masked_mean(concatenate_features(losses), mask)

    def _split_columns(self, values: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The continuous columns as one tensor, if there are any, and a tensor for each categorical one."""
        size = self.continuous_size
        return [values[..., :size]] if size else [], list(values[..., size:].split(self.category_counts, -1))


type ActionHead = ContinuousHead | CategoricalHead


class Components(NamedTuple):
    encoder: Callable[[FeatureSpec, PolicyDimensions | None], IdentityEncoder | GridEncoder]
    head: Callable[[FeatureSpec, int, HeadSettings], ActionHead]  # given the trunk's width


COMPONENTS = {
    FeatureType.VECTOR: Components(IdentityEncoder, ContinuousHead),
    FeatureType.CATEGORICAL: Components(build_categorical_encoder, CategoricalHead),
}


class ObservationEncoder(nn.Module):
    def __init__(self, schema: FeatureSchema, dimensions: PolicyDimensions | None = None) -> None:
        """With `dimensions`, the encoders may read the task embeddings, which `forward` then needs."""
        super().__init__()
        encoders = [COMPONENTS[spec.type].encoder(spec, dimensions) for spec in schema.observations.values()]
        self.schema, self.encoders = schema, nn.ModuleList(encoders)
        self.output_size = sum(each.output_size for each in encoders) or 1

    def encode_states(self, states: Tensor, task_embeddings: Tensor) -> Tensor:
        """`forward` on concatenated features. Data with only cameras has one feature, which is zero."""
        if not self.encoders:
            return states.new_zeros(*states.shape[:-1], 1)
        return self(self.schema.split_state(states), task_embeddings)

    def forward(self, observations: dict[str, Tensor], task_embeddings: Tensor | None = None) -> Tensor:
        """(..., output_size) from the schema's features, in its order."""
        pairs = zip(self.encoders, observations.values(), strict=True)
        return concatenate_features([encoder(feature, task_embeddings) for encoder, feature in pairs])


def build_action_head(schema: FeatureSchema, width: int, settings: HeadSettings | None = None) -> ActionHead:
    return COMPONENTS[schema.action.type].head(schema.action, width, settings or HeadSettings())
