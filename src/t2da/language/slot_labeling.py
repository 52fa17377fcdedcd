"""Infer the role of each number in each training instruction, from the training data alone.

A task has a few *slots*, such as a goal's x and y, whose values come from one *anchor* instruction. For each
anchor template, the selected roles are those under which the slots best predict the trajectory embeddings.
The numbers of other instructions are matched against the task's values. These roles supervise the encoder.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np
from scipy.spatial.distance import cdist

from t2da.errors import UserError
from t2da.instructions.number_parser import MaskedInstruction
from t2da.instructions.slots import Role
from t2da.instructions.units import (
    IDENTITY,
    find_attached_units,
    find_mentioned_units,
    get_reference_conversion,
)

MAX_SLOTS = 32
MAX_SEARCH_SLOTS = 3  # n slots have n! 2^n role assignments
MAX_SEARCH_TEMPLATES = 40
MIN_REFERENCE_TASKS = 8  # to label a template that only one task uses
MAX_MAGNITUDE_RATIO = 4.0
MAX_COMPARED_TASKS = 200
MAX_ERROR_RATIO = 0.75
MAX_UNEXPLAINED_VARIANCE = 0.25
PERIODS, MIN_PERIOD_COVERAGE = (2 * np.pi, 360.0), 0.8
MAX_ENDPOINT_DISTANCE = 0.6  # relative to the distance from a range's endpoints to its middle
TOLERANCE = 0.004  # of a slot's range: instructions round their numbers


@dataclass(frozen=True)
class LabeledInstruction:
    task: int
    masked: MaskedInstruction
    roles: tuple[Role | None, ...]  # None where ambiguous, as for the 1s of "(1, 1)"


def select_anchors(instructions: Sequence[Sequence[MaskedInstruction]]) -> list[MaskedInstruction]:
    """For each task, its instruction with numbers whose template the most tasks have."""
    counts = Counter(template for items in instructions for template in {item.template for item in items})
    return [max(items, key=lambda item: (bool(item.values), counts[item.template])) for items in instructions]


def find_period(span: float) -> float | None:
    """The full turn, in radians or degrees, that a range of this `span` nearly covers."""
    return next((period for period in PERIODS if MIN_PERIOD_COVERAGE * period < span <= 1.01 * period), None)


class SlotLabeler:
    def __init__(
        self, instructions: Sequence[Sequence[MaskedInstruction]], trajectory_embeddings: np.ndarray
    ) -> None:
        """Both arguments have one entry per task. `trajectory_embeddings` is (tasks, Z)."""
        self.trajectory_embeddings = trajectory_embeddings
        self.anchors = select_anchors(instructions)
        self.values = np.empty((len(instructions), 0))  # (tasks, slots); NaN: the task has no such number
        self.families: list[str | None] = []  # of each slot's unit
        self.references: dict[str, str] = {}
        self.roles: dict[str, tuple[Role, ...]] = {}
        groups: dict[str, list[int]] = {}
        for task, anchor in enumerate(self.anchors):
            groups.setdefault(anchor.template, []).append(task)
        reference_tasks: list[int] = []
        for rank, (template, tasks) in enumerate(sorted(groups.items(), key=lambda group: -len(group[1]))):
            has_references = len(reference_tasks) >= (2 if len(tasks) > 1 else MIN_REFERENCE_TASKS)
            self._add_template(
                template, tasks, reference_tasks if has_references and rank < MAX_SEARCH_TEMPLATES else []
            )
            reference_tasks += tasks[: MAX_COMPARED_TASKS // 2 - len(reference_tasks)]
        spans = np.nanmax(self.values, 0) - np.nanmin(self.values, 0)
        self.tolerances = (TOLERANCE * spans + 1e-6 * np.nanmax(abs(self.values), 0)).tolist()

    @property
    def slot_count(self) -> int:
        return len(self.families)

    def _add_template(self, template: str, tasks: list[int], reference_tasks: list[int]) -> None:
        """Select the roles of `template`, by comparison with `reference_tasks` if there are any."""
        units = find_attached_units(template)
        for unit in filter(None, units):
            self.references.setdefault(unit.family, unit.name)
        conversions = [get_reference_conversion(unit, self.references) for unit in units]
        scales, shifts = np.reshape(conversions, (-1, 2)).T
        numbers = np.array([self.anchors[task].values for task in tasks]) * scales + shifts  # (tasks, n)
        families = [unit.family if unit else None for unit in units]
        old_slot_count = self.slot_count
        best = tuple(map(Role, self._assign_first_fit(families, numbers), [1] * len(units), conversions))

        def set_roles(roles: tuple[Role, ...]) -> None:
            self.roles[template], self.values[tasks] = roles, np.nan
            for role, column in zip(roles, numbers.T, strict=True):
                self.values[tasks, role.slot] = role.sign * column

        if reference_tasks and units and self.slot_count <= MAX_SEARCH_SLOTS:
            candidates = [
                tuple(map(Role, order, signs, conversions))
                for order in permutations(range(self.slot_count), len(units))
                if all(map(self._accepts_family, order, families))
                and set(order) >= set(range(old_slot_count, self.slot_count))
                for signs in product((1, -1), repeat=len(units))
            ]
            compared, errors = tasks[: MAX_COMPARED_TASKS // 2] + reference_tasks, {}
            for roles in candidates:
                set_roles(roles)
                errors[roles] = _compute_loo_error(
                    self._compute_slot_distances(compared), self.trajectory_embeddings[compared]
                )
            candidate = min(errors, key=errors.__getitem__)
            best = candidate if errors[candidate] < MAX_ERROR_RATIO * errors[best] else best
        set_roles(best)

    def _assign_first_fit(self, families: list[str | None], numbers: np.ndarray) -> list[int]:
        """Each number's slot: the first free one of its unit family and magnitude, or else a new one."""
        assigned: dict[int, int] = {}
        for index in sorted(range(len(families)), key=lambda index: families[index] is None):
            family, magnitude = families[index], float(np.median(abs(numbers[:, index])))
            free = [slot for slot in range(self.slot_count) if slot not in assigned.values()]
            matching = [
                slot
                for slot in free
                if self._accepts_family(slot, family) and self._matches_magnitude(slot, magnitude)
            ]
            if not matching:
                if self.slot_count == MAX_SLOTS:
                    raise UserError(f"The instructions give more than {MAX_SLOTS} different quantities.")
                self.values = np.pad(self.values, ((0, 0), (0, 1)), constant_values=np.nan)
                self.families.append(family)
            assigned[index] = min(
                matching, key=lambda slot: self.families[slot] != family, default=self.slot_count - 1
            )
        return [assigned[index] for index in range(len(families))]

    def _accepts_family(self, slot: int, family: str | None) -> bool:
        return family is None or self.families[slot] in (None, family)

    def _matches_magnitude(self, slot: int, magnitude: float) -> bool:
        """A magnitude far from a well-sampled slot's values belongs to another quantity."""
        magnitudes = abs(self.values[:, slot])
        magnitudes = magnitudes[~np.isnan(magnitudes)]
        return (
            len(magnitudes) < MIN_REFERENCE_TASKS
            or magnitudes.min() / MAX_MAGNITUDE_RATIO - np.ptp(magnitudes)
            <= magnitude
            <= MAX_MAGNITUDE_RATIO * magnitudes.max()
        )

    def _compute_slot_distances(self, tasks: Sequence[int]) -> np.ndarray:
        values = np.ma.masked_invalid(self.values[list(tasks)])
        standardized = ((values - values.mean(0)) / values.std(0)).filled(0)
        return _compute_squared_distances(np.hstack([standardized, np.ma.getmaskarray(values)]))

    def is_text_informative(self, embed_texts: Callable[[list[str]], np.ndarray]) -> bool:
        """Whether the embeddings of a sample of masked anchors add information to the slots."""
        if not self.slot_count or len(self.roles) == 1:
            return not self.slot_count
        tasks = np.unique(np.linspace(0, len(self.anchors) - 1, MAX_COMPARED_TASKS).astype(int))
        numbers, trajectory_embeddings = (
            self._compute_slot_distances(tasks.tolist()),
            self.trajectory_embeddings[tasks],
        )
        slot_error = _compute_loo_error(numbers, trajectory_embeddings)
        text_distances = _compute_squared_distances(embed_texts([self.anchors[task].text for task in tasks]))
        joint_error = min(
            _compute_loo_error(numbers + weight * text_distances, trajectory_embeddings)
            for weight in (0.1, 1)
        )
        return slot_error > MAX_UNEXPLAINED_VARIANCE or joint_error < MAX_ERROR_RATIO * slot_error

    def find_periodic_slots(self) -> tuple[tuple[int, float], ...]:
        """Each slot whose range's endpoints have similar trajectory embeddings, with its period."""
        periodic_slots = []
        for slot, values in enumerate(self.values.T):
            present = np.flatnonzero(~np.isnan(values))
            span, ordered = (
                np.ptp(values[present]),
                self.trajectory_embeddings[present[values[present].argsort()]],
            )
            if (period := find_period(span)) and len(present) >= MIN_REFERENCE_TASKS:
                count, half = max(len(present) // 15, 1), len(present) // 2
                first, middle, last = (ordered[start:][:count].mean(0) for start in (0, half, -count))
                if np.linalg.norm(first - last) < MAX_ENDPOINT_DISTANCE * np.linalg.norm(
                    middle - (first + last) / 2
                ):
                    periodic_slots.append((slot, period))
        return tuple(periodic_slots)

    def label_instruction(
        self, task: int, instruction: MaskedInstruction, values: np.ndarray | None = None
    ) -> LabeledInstruction | None:
        """Match the numbers to `values`, by default the task's. Return None if they omit a nonzero one."""
        if values is None:
            values = self.values[task]
            if instruction == self.anchors[task]:
                return LabeledInstruction(task, instruction, self.roles[instruction.template])
        conversions = {
            IDENTITY,
            *(
                get_reference_conversion(u, self.references)
                for u in find_mentioned_units(instruction.template)
            ),
        }
        expected = {slot: value for slot, value in enumerate(values.tolist()) if value == value}
        candidates = [Role(*parts) for parts in product(expected, (1, -1), conversions)]
        matches = [
            [
                r
                for r in candidates
                if r.slot is not None
                and abs(r.convert_value(v) - expected[r.slot]) <= self.tolerances[r.slot]
            ]
            for v in instruction.values
        ]
        match_counts = Counter(slot for roles in matches for slot in {role.slot for role in roles})
        omitted = expected.keys() - match_counts.keys()
        if instruction.values and omitted and (any(expected[slot] for slot in omitted) or not all(matches)):
            return None
        certain = [len(roles) == 1 and match_counts[roles[0].slot] == 1 for roles in matches]
        labels = (
            roles[0] if is_certain else None if roles else Role(None)
            for roles, is_certain in zip(matches, certain, strict=True)
        )
        return LabeledInstruction(task, instruction, tuple(labels))


def _compute_squared_distances(points: np.ndarray) -> np.ndarray:
    distances = cdist(points, points, "sqeuclidean")
    return distances / (distances.mean() or 1)


def _compute_loo_error(distances: np.ndarray, targets: np.ndarray) -> float:
    """Leave-one-out error of kernel ridge regression, as a fraction of the targets' variance."""
    targets, errors = targets - targets.mean(0), []
    for gamma, ridge in product((0.5, 4), (0.003, 0.1)):
        inverse = np.linalg.inv(np.exp(-gamma * distances) + ridge * np.eye(len(distances)))
        errors.append(np.square(inverse @ targets / inverse.diagonal()[:, None]).mean())
    return float(min(errors) / (np.square(targets).mean() or 1))
