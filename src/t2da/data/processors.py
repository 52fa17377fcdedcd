"""Conversion between the data's units and the normalized units that networks use."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from t2da.data.dataset import Dataset
from t2da.features import Codes, FeatureMetadata, FeatureSchema

# Observations are clipped this fraction of their range past it, so that one outlier cannot dominate.
CLIP_MARGIN = 0.25
# An observation is out of range when it lies this fraction of its range past it.
OUTSIDE_MARGIN = 0.05
# A column that varies by less than this fraction of its magnitude holds only float32 rounding.
RESOLUTION = 1e-6
CHUNK_ROWS = 1 << 16


class AngleWrapper(nn.Module):
    """Moves the discontinuity of each column that is an angle. Other columns pass through unchanged."""

    low: Tensor
    period: Tensor  # 0 for a column that is no angle
    cut: Tensor

    def __init__(self, names: Sequence[str], metadata: FeatureMetadata) -> None:
        super().__init__()
        angles = {name: values for name, *values in metadata.angles}
        self.mask = np.array([name in angles for name in names], bool)
        self.has_angles = bool(self.mask.any())
        table = torch.tensor([angles.get(name, [0.0] * 3) for name in names], dtype=torch.float32)
        table = table.view(len(names), 3)
        for name, values in zip(("low", "period", "cut"), table.T, strict=True):
            self.register_buffer(name, values.clone(), persistent=False)

    def unwrap_values(self, raw: Tensor) -> Tensor:
        """From [low, low + period] to [cut, cut + period), where the training data is continuous."""
        return torch.where(raw < self.cut, raw + self.period, raw) if self.has_angles else raw

    def unwrap_rows(self, rows: np.ndarray) -> np.ndarray:
        return self.unwrap_values(torch.tensor(rows)).numpy() if self.has_angles else rows

    def wrap_values(self, values: Tensor, bounds: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """The equivalent angles that are nearest to `bounds`, which default to the logged interval."""
        if not self.has_angles:
            return values
        center = self.low + self.period / 2 if bounds is None else (bounds[0] + bounds[1]) / 2
        return values - self.period * ((values - center) * _invert_scale(self.period)).round()

    def wrap_bounds(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on wrapped values: the whole interval for an angle."""
        is_angle = self.period > 0
        return torch.where(is_angle, self.low, low), torch.where(is_angle, self.low + self.period, high)


class OneHotEncoder(nn.Module):
    """Between (..., len(names)) columns, and the continuous ones followed by one-hot vectors."""

    continuous_columns: Tensor
    code_columns: Tensor  # the column and the code of each one-hot entry
    codes: Tensor
    is_categorical: Tensor  # (columns,)
    entry_table: Tensor  # (columns, K) each column's encoded entries, padded with its last
    code_table: Tensor  # (columns, K) their codes

    def __init__(self, names: Sequence[str], categories: Mapping[str, Codes]) -> None:
        super().__init__()
        self.categorical_count = len(categories)
        columns = {name: column for column, name in enumerate(names)}
        continuous = [columns[name] for name in names if name not in categories]
        code_columns = [columns[name] for name, codes in categories.items() for _ in codes]
        entry_codes = torch.tensor(
            [0.0] * len(continuous) + [c for codes in categories.values() for c in codes]
        )
        entry_columns = torch.tensor(continuous + code_columns, dtype=torch.long)
        counts = entry_columns.bincount()
        offsets = torch.minimum(torch.arange(max(counts.tolist(), default=1)), counts[:, None] - 1)
        entry_table = entry_columns.argsort(stable=True)[(counts.cumsum(0) - counts)[:, None] + offsets]
        buffers = {
            "continuous_columns": entry_columns[: len(continuous)],
            "code_columns": entry_columns[len(continuous) :],
            "codes": entry_codes[len(continuous) :],
            "is_categorical": torch.tensor([name in categories for name in names], dtype=torch.bool),
            "entry_table": entry_table,
            "code_table": entry_codes[entry_table],
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.clone(), persistent=False)

    def encode_columns(self, scaled: Tensor, raw: Tensor) -> Tensor:
        """Continuous values come from `scaled`, and codes from `raw`. An unlisted code gives zeros."""
        if not self.categorical_count:
            return scaled
        one_hot = self._match_codes(raw)
        if not len(self.continuous_columns):
            return one_hot
        return torch.cat([scaled.index_select(-1, self.continuous_columns), one_hot], -1)

    def has_unlisted_code(self, raw: Tensor) -> Tensor:
        return self._match_codes(raw).sum(-1) < self.categorical_count

    def select_continuous(self, encoded: Tensor) -> Tensor:
        """(..., columns) for `decode_columns`, which replaces the categorical ones."""
        return encoded.index_select(-1, self.entry_table[:, 0]) if self.categorical_count else encoded

    def decode_columns(
        self, raw: Tensor, encoded: Tensor, bounds: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """`raw`, with the highest-scoring code within `bounds` in each categorical column. NaN stays NaN."""
        if not self.categorical_count:
            return raw
        table = self.code_table
        scores = encoded.index_select(-1, self.entry_table.flatten()).unflatten(-1, table.shape)
        if bounds is not None:
            scores = scores.masked_fill(
                (table < bounds[0][:, None]) | (table > bounds[1][:, None]), -torch.inf
            )
        codes = table.expand_as(scores).gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
        return torch.where(self.is_categorical & ~raw.isnan(), codes, raw)

    def _match_codes(self, raw: Tensor) -> Tensor:
        rows = raw.reshape(-1, raw.shape[-1])  # with more axes, index_select is ten times slower
        matches = rows.index_select(1, self.code_columns) == self.codes
        return matches.to(raw.dtype).view(*raw.shape[:-1], -1)


class Normalizer(nn.Module):
    """Observations and rewards are standardized, actions mapped to [-1, 1], and categories one-hot encoded.

    The statistics have one value for each raw column. Those of an angle are of its unwrapped values.
    """

    observation_mean: Tensor
    observation_scale: Tensor
    observation_low: Tensor
    observation_high: Tensor
    action_low: Tensor
    action_high: Tensor
    two_valued: Tensor  # 1 for an action that only ever takes its two bounds, such as a gripper
    reward_mean: Tensor
    reward_scale: Tensor

    def __init__(self, metadata: FeatureMetadata) -> None:
        super().__init__()
        self.schema = FeatureSchema.from_metadata(metadata)
        self.observation_angles = AngleWrapper(metadata.observations, metadata)
        self.action_angles = AngleWrapper(metadata.actions, metadata)
        self.observation_one_hot = OneHotEncoder(metadata.observations, self.schema.observation_codes)
        self.action_one_hot = OneHotEncoder(metadata.actions, self.schema.action.codes)
        for name in ("observation_mean", "observation_scale", "observation_low", "observation_high"):
            self.register_buffer(name, torch.zeros(len(metadata.observations)))
        for name in ("action_low", "action_high", "two_valued"):
            self.register_buffer(name, torch.zeros(len(metadata.actions)))
        self.register_buffer("reward_mean", torch.zeros(()))
        self.register_buffer("reward_scale", torch.ones(()))

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "Normalizer":
        episodes, metadata = dataset.episodes, dataset.signals
        normalizer = cls(metadata)
        observations = normalizer.observation_angles.unwrap_rows(episodes.observations)
        actions = normalizer.action_angles.unwrap_rows(episodes.actions)
        low, high = observations.min(0), observations.max(0)
        mean, deviation = _compute_moments(observations)
        # The floor keeps a rare spike in a low-variance column from becoming hundreds of deviations.
        scale = np.maximum(deviation, (high - low) / 20)
        constant = high - low <= RESOLUTION * np.maximum(abs(low), abs(high))
        action_min, action_max = actions.min(0), actions.max(0)
        two_valued = ((actions == action_min) | (actions == action_max)).all(0)
        two_valued &= ~normalizer.action_one_hot.is_categorical.numpy()
        uses_data_range = two_valued | normalizer.action_angles.mask
        values = {
            "observation_mean": mean,
            "observation_scale": np.where(constant, 0, scale),
            "observation_low": low,
            "observation_high": high,
            "action_low": np.where(uses_data_range, action_min, metadata.action_low or action_min),
            "action_high": np.where(uses_data_range, action_max, metadata.action_high or action_max),
            "two_valued": two_valued,
        }
        if episodes.rewards is not None:
            reward_mean, reward_deviation = _compute_moments(episodes.rewards)
            values |= {"reward_mean": reward_mean, "reward_scale": reward_deviation or 1.0}
        for name, value in values.items():
            normalizer.get_buffer(name).copy_(torch.as_tensor(value))
        for encoder, lows, highs in (
            (normalizer.observation_one_hot, normalizer.observation_low, normalizer.observation_high),
            (normalizer.action_one_hot, normalizer.action_low, normalizer.action_high),
        ):  # a listed code need not occur in the data
            mask = encoder.is_categorical
            lows[mask], highs[mask] = encoder.code_table[mask, 0], encoder.code_table[mask, -1]
        return normalizer

    def normalize_observations(self, raw: Tensor) -> Tensor:
        margin = CLIP_MARGIN * (self.observation_high - self.observation_low)
        raw = self.observation_angles.unwrap_values(raw)
        clipped = raw.clamp(self.observation_low - margin, self.observation_high + margin)
        scaled = (clipped - self.observation_mean) * _invert_scale(self.observation_scale)
        return self.observation_one_hot.encode_columns(scaled, raw)

    def denormalize_observations(self, observations: Tensor) -> Tensor:
        one_hot = self.observation_one_hot
        raw = one_hot.select_continuous(observations) * self.observation_scale + self.observation_mean
        return one_hot.decode_columns(self.observation_angles.wrap_values(raw), observations)

    def is_out_of_range(self, raw: Tensor) -> Tensor:
        """(...,) bool: whether any value of a (..., O) observation lies past the training data's range,
        or is an unlisted code.
        """
        low, high = self.observation_low, self.observation_high
        margin = OUTSIDE_MARGIN * (high - low) + RESOLUTION * high.abs()
        raw = self.observation_angles.unwrap_values(raw)
        outside, one_hot = ((raw < low - margin) | (raw > high + margin)).any(-1), self.observation_one_hot
        return outside | one_hot.has_unlisted_code(raw) if one_hot.categorical_count else outside

    def normalize_actions(self, raw: Tensor) -> Tensor:
        raw, span = self.action_angles.unwrap_values(raw), self.action_high - self.action_low
        scaled = ((2 * (raw - self.action_low) - span) * _invert_scale(span)).clamp(-1, 1)
        return self.action_one_hot.encode_columns(scaled, raw)

    def get_action_bounds(self) -> tuple[Tensor, Tensor]:
        """(A,) bounds on the result of `denormalize_actions`."""
        return self.action_angles.wrap_bounds(self.action_low, self.action_high)

    def denormalize_actions(self, actions: Tensor, bounds: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """With `bounds`, in the data's units, the nearest action within them."""
        low, high, values = self.action_low, self.action_high, self.action_one_hot.select_continuous(actions)
        continuous = (low + (values + 1) / 2 * (high - low)).clamp(low, high)
        raw = torch.where(self.two_valued > 0, torch.where(values > 0, high, low), continuous)
        raw = self.action_one_hot.decode_columns(self.action_angles.wrap_values(raw, bounds), actions, bounds)
        return raw if bounds is None else raw.clamp(*bounds)

    def normalize_rewards(self, raw: Tensor) -> Tensor:
        return (raw - self.reward_mean) / self.reward_scale

    def denormalize_rewards(self, rewards: Tensor) -> Tensor:
        return rewards * self.reward_scale + self.reward_mean


def _invert_scale(scale: Tensor) -> Tensor:
    """A column that was constant in training is normalized to 0, whatever its later values."""
    return torch.where(scale > 0, 1 / scale, 0)


def _compute_moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and deviation in float64, without a copy of all rows."""
    chunks = [rows[start : start + CHUNK_ROWS] for start in range(0, len(rows), CHUNK_ROWS)]
    mean = sum(chunk.sum(0, dtype=np.float64) for chunk in chunks) / len(rows)
    return np.asarray(mean), np.sqrt(sum(np.square(chunk - mean).sum(0) for chunk in chunks) / len(rows))
