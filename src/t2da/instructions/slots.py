"""Slots, the quantities of a task, and the roles by which an instruction's numbers fill them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from t2da.instructions.units import IDENTITY, Conversion
from t2da.schema import StrictModel


@dataclass(frozen=True)
class Role:
    slot: int | None  # None: the number is irrelevant to the task
    sign: int = 1
    conversion: Conversion = IDENTITY

    def convert_value(self, value: float) -> float:
        return self.sign * (value * self.conversion[0] + self.conversion[1])

    def invert_value(self, value: float) -> float:
        """The number that `convert_value` maps to the slot's `value`."""
        return (self.sign * value - self.conversion[1]) / self.conversion[0] + 0.0


def fill_slots(roles: Sequence[Role | None], numbers: Sequence[float], slot_count: int) -> np.ndarray:
    """(slot_count,) values, NaN where no number has the slot's role."""
    values = np.full(slot_count, np.nan)
    for role, number in zip(roles, numbers, strict=True):
        if role and role.slot is not None:
            values[role.slot] = role.convert_value(number) + 0.0  # not -0.0
    return values


class Slots(StrictModel):
    """The result of slot labeling. Each of the first three tuples has an entry for each slot."""

    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    required: tuple[bool, ...] = ()  # every training instruction gives it
    references: tuple[tuple[str, str], ...] = ()  # the unit of each family's values
    conversions: tuple[Conversion, ...] = (IDENTITY,)
    turns: tuple[tuple[int, float], ...] = ()  # the periodic slots, each with its period

    @property
    def size(self) -> int:
        return len(self.required) + self.required.count(False) + len(self.turns)

    @property
    def default_names(self) -> list[str]:
        return [f"value_{slot + 1}" for slot in range(len(self.required))]

    @property
    def ranges(self) -> list[tuple[float, float]]:
        """Each slot's trained range. A periodic slot has one period on each side of zero."""
        periodic = {slot: (-period, period) for slot, period in self.turns}
        return [periodic.get(slot, ends) for slot, ends in enumerate(zip(self.low, self.high, strict=True))]

    def find_omitted(self, roles: Sequence[Role | None]) -> set[int]:
        """The required slots that `roles` certainly do not fill."""
        required = {slot for slot, is_required in enumerate(self.required) if is_required}
        return set() if None in roles else required - {role.slot for role in roles if role}

    def compute_features(self, values: np.ndarray) -> np.ndarray:
        """(B, slots), NaN where absent -> (B, size): each range scaled to [-1.7, 1.7], then a presence
        flag for each optional slot. A periodic slot is its cosine, with its sine appended.
        """
        low, high = np.array(self.low), np.array(self.high)
        # A uniform distribution then has unit variance. Clipping only affects refused instructions.
        standardized = (values - (low + high) / 2) * 12**0.5 / np.where(high > low, high - low, np.inf)
        is_present = ~np.isnan(values)[:, ~np.array(self.required, dtype=bool)]
        periodic_slots = [slot for slot, _ in self.turns]
        angles = 2 * np.pi * values[:, periodic_slots] / [period for _, period in self.turns]
        standardized[:, periodic_slots] = 2**0.5 * np.cos(angles)
        features = np.hstack([standardized, 2.0 * is_present - 1, 2**0.5 * np.sin(angles)])
        return np.nan_to_num(features).clip(-100, 100)


def find_range_error(
    values: np.ndarray, ranges: Sequence[tuple[float, float]], margin: float, names: Sequence[str]
) -> str | None:
    """Describe a value that is outside its range by more than `margin` of that range."""
    for value, (low, high), name in zip(values, ranges, names, strict=True):
        tolerance = margin * (high - low) + 1e-6 * abs(high)
        if value < low - tolerance or value > high + tolerance:
            return f"{name} = {value:g} is far outside the trained range of {low:g} to {high:g}"
    return None


@dataclass(frozen=True)
class SlotValues:
    values: np.ndarray  # (slots,), NaN where the instruction gives none
    # These have an entry for each of its numbers.
    roles: tuple[Role, ...] = ()
    confidences: tuple[float, ...] = ()  # in the slot, the sign and the conversion
    slot_confidences: tuple[float, ...] = ()  # in the slot and the sign
