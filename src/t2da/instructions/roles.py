"""The inputs of the role classifier, and the slot values that its log-probabilities imply."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t2da.instructions.assignment import solve_assignment
from t2da.instructions.number_parser import MaskedInstruction
from t2da.instructions.slots import Role, Slots, SlotValues, fill_slots
from t2da.instructions.units import (
    IDENTITY,
    find_attached_units,
    find_mentioned_units,
    get_reference_conversion,
)


class NumberInputs(NamedTuple):
    """One row for each of the n numbers in a batch of instructions."""

    rows: np.ndarray  # (n,) the index of its instruction
    offsets: np.ndarray  # (n,) its character offset
    is_possible: np.ndarray  # (n, conversions) whether the instruction mentions the conversion's unit
    is_attached: np.ndarray  # (n, conversions) whether that unit directly follows the number


def build_number_inputs(instructions: Sequence[MaskedInstruction], slots: Slots) -> NumberInputs:
    references, rows, offsets, is_possible, is_attached = dict(slots.references), [], [], [], []
    for row, masked in enumerate(instructions):
        possible = {
            get_reference_conversion(unit, references) for unit in find_mentioned_units(masked.template)
        }
        for offset, unit in zip(masked.offsets, find_attached_units(masked.template), strict=True):
            attached = unit and get_reference_conversion(unit, references)
            rows.append(row)
            offsets.append(offset)
            is_possible.append([each == IDENTITY or each in possible for each in slots.conversions])
            is_attached.append([each == attached for each in slots.conversions])
    shape = len(rows), len(slots.conversions)
    return NumberInputs(
        np.array(rows, np.int64),
        np.array(offsets, np.int64),
        np.array(is_possible, bool).reshape(shape),
        np.array(is_attached, bool).reshape(shape),
    )


def assign_slots(
    masked: MaskedInstruction, slots: Slots, slot_scores: np.ndarray, conversion_scores: np.ndarray
) -> SlotValues:
    """The most likely roles that fill each slot at most once.

    `slot_scores` is (n, 2 slots + 1): each slot with each sign, then "no slot".
    """
    number_count, slot_count = len(masked.values), len(slots.required)
    signed = slot_scores[:, :-1].reshape(number_count, slot_count, 2)
    scores = np.hstack([signed.max(2), slot_scores[:, -1:].repeat(number_count, 1)])
    roles, confidences, slot_confidences = [], [], []
    for number, slot in enumerate(solve_assignment(-scores)):
        score = float(scores[number, slot])
        slot_confidences.append(math.exp(score))
        if slot < slot_count:
            index = conversion_scores[number].argmax()
            roles.append(Role(slot, -1 if signed[number, slot].argmax() else 1, slots.conversions[index]))
            score += float(conversion_scores[number, index])
        else:
            roles.append(Role(None))
        confidences.append(math.exp(score))
    values = fill_slots(roles, masked.values, slot_count)
    return SlotValues(values, tuple(roles), tuple(confidences), tuple(slot_confidences))
