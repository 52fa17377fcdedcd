"""The typed features that a policy observes and outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from operator import not_
from typing import Annotated, Any

from pydantic import Field

STATE = "state"  # the feature that holds all continuous observations
CATEGORIES = "categories"  # the one that holds all categorical observations outside a grid

Codes = tuple[float, ...]  # the sorted values of a categorical column


# A feature's name, then `low`, `period` and `cut`. It wraps within [low, low + period], and is continuous
# over the training data as `cut + (value - cut) % period`.
Angle = tuple[str, float, float, float]
OMITTED_IF_EMPTY = Field(exclude_if=not_)  # so that digests and files that lack the field stay valid


@dataclass(frozen=True)
class FeatureMetadata:
    observations: tuple[str, ...]  # without the images; it may be empty
    actions: tuple[str, ...]
    period: float | None = None  # seconds between steps, if known
    # The bounds that the source declares. Without them, the range of the training data is used.
    action_low: tuple[float, ...] | None = None
    action_high: tuple[float, ...] | None = None
    # The sorted codes of each categorical observation or action.
    categories: Annotated[tuple[tuple[str, Codes], ...], OMITTED_IF_EMPTY] = ()
    # The shape of each observation entry with two or more axes, whose features are `key_0`, ... in C order.
    shapes: Annotated[tuple[tuple[str, tuple[int, ...]], ...], OMITTED_IF_EMPTY] = ()
    angles: Annotated[tuple[Angle, ...], OMITTED_IF_EMPTY] = ()
    # The key and the stored (height, width) of each camera.
    images: Annotated[tuple[tuple[str, tuple[int, int]], ...], OMITTED_IF_EMPTY] = ()

    @classmethod
    def from_sizes(cls, observations: int, actions: int) -> "FeatureMetadata":
        return cls(
            tuple(f"obs_{i}" for i in range(observations)), tuple(f"action_{i}" for i in range(actions))
        )

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != () or name == "observations"}


class FeatureType(StrEnum):
    VECTOR = "vector"
    CATEGORICAL = "categorical"
    IMAGE = "image"


@dataclass(frozen=True)
class FeatureSpec:
    """Preprocessing yields the continuous values, then a one-hot vector for each categorical one."""

    type: FeatureType  # of an action: CATEGORICAL if any of its values is
    shape: tuple[int, ...]
    names: tuple[str, ...]  # one for each value, in C order; none for an image
    categories: tuple[Codes, ...] = ()  # of the last len(categories) names

    @classmethod
    def from_names(cls, names: Sequence[str], categories: Mapping[str, Codes] | None = None) -> "FeatureSpec":
        categories = categories or {}
        ordered = tuple(sorted(names, key=lambda name: name in categories))
        codes = tuple(categories[name] for name in ordered if name in categories)
        return cls(FeatureType.CATEGORICAL if codes else FeatureType.VECTOR, (len(names),), ordered, codes)

    @property
    def continuous_size(self) -> int:
        return len(self.names) - len(self.categories)

    @property
    def codes(self) -> dict[str, Codes]:
        """`categories` by name."""
        return dict(zip(self.names[self.continuous_size :], self.categories, strict=True))

    @cached_property
    def size(self) -> int:
        """The number of values after preprocessing."""
        return self.continuous_size + sum(map(len, self.categories))


@dataclass(frozen=True)
class FeatureSchema:
    observations: Mapping[str, FeatureSpec]
    action: FeatureSpec
    images: Mapping[str, FeatureSpec] = field(default_factory=dict)  # each has the shape (H, W, 3)

    @classmethod
    def from_metadata(cls, metadata: FeatureMetadata) -> "FeatureSchema":
        """The continuous observations, the flat categorical ones, then each grid."""
        categories = dict(metadata.categories)
        grids = _find_grids(metadata)
        in_grids = {name for spec in grids.values() for name in spec.names}
        groups = {
            STATE: [name for name in metadata.observations if name not in categories],
            CATEGORIES: [
                name for name in metadata.observations if name in categories and name not in in_grids
            ],
        }
        flat = {key: FeatureSpec.from_names(names, categories) for key, names in groups.items() if names}
        images = {key: FeatureSpec(FeatureType.IMAGE, (*size, 3), ()) for key, size in metadata.images}
        return cls(flat | grids, FeatureSpec.from_names(metadata.actions, categories), images)

    @property
    def observation_codes(self) -> dict[str, Codes]:
        """By name, in the order of their one-hot vectors."""
        return {name: codes for spec in self.observations.values() for name, codes in spec.codes.items()}

    @property
    def has_categories(self) -> bool:
        return any(spec.categories for spec in (*self.observations.values(), self.action))

    @property
    def state_size(self) -> int:
        """The size of all preprocessed observation features, concatenated."""
        return sum(spec.size for spec in self.observations.values())

    def split_state(self, state: Any) -> dict[str, Any]:
        """Views of each feature in a (..., state_size) array or tensor."""
        features, start = {}, 0
        for name, spec in self.observations.items():
            features[name], start = state[..., start : start + spec.size], start + spec.size
        return features


def _find_grids(metadata: FeatureMetadata) -> dict[str, FeatureSpec]:
    """The categorical (H, W) and (H, W, C) entries. All cells share the union of a channel's codes."""
    categories, grids = dict(metadata.categories), {}
    for key, shape in metadata.shapes:
        names, channel_count = (
            tuple(f"{key}_{index}" for index in range(math.prod(shape))),
            math.prod(shape[2:]),
        )
        if len(shape) <= 3 and categories.keys() >= set(names):
            cell_codes = tuple(
                tuple(sorted({code for name in names[channel::channel_count] for code in categories[name]}))
                for channel in range(channel_count)
            )
            codes = cell_codes * math.prod(shape[:2])
            grids[f"grid/{key}"] = FeatureSpec(FeatureType.CATEGORICAL, shape, names, codes)
    return grids
