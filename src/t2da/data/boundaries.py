"""Episode boundaries, from ids, flags and the resets that the observations show."""

from dataclasses import dataclass, replace

import numpy as np

from t2da.data.columns import FLAG_ROLES
from t2da.data.continuity import SAMPLE_SIZE, Continuity, sample_evenly
from t2da.data.options import ReadOptions
from t2da.data.row_order import Rows, find_gaps, sort_rows
from t2da.data.runs import compute_run_indices, compute_run_lengths, compute_run_positions, mark_run_ends
from t2da.errors import UserError

JUMP_SCORE = 3.0  # the minimum score of an unflagged reset
PROBE_ROW_COUNT = 20_000  # unflagged resets are searched for in these first rows before all others
MIN_PADDING_ROW_COUNT = 10  # in a file without ids
MAX_BREAK_FRACTION = 0.5  # if more next observations differ from the next row, they are separate measurements


@dataclass(frozen=True)
class Boundaries:
    """P rows in temporal order. The other arrays are indexed by position in `order`."""

    order: np.ndarray  # (P,) row indices
    ends: np.ndarray  # (P,) bool: the last row of an episode
    is_final: np.ndarray  # (P,) bool: a row that holds only a final observation
    terminated: np.ndarray  # (P,) bool, at the ends
    done_lengths: np.ndarray  # (P,) at an end that may be a termination or a truncation, the episode length
    is_next_invalid: np.ndarray  # (P,) bool: a logged next observation is a copy of an unrelated row
    gaps: np.ndarray  # (P,) bool: rows are missing after this one
    intervals: np.ndarray | None  # (P,) seconds to the next row


class BoundaryFinder:
    """Sorts the rows of a file, and corrects its flags where the observations contradict them."""

    def __init__(self, rows: Rows, options: ReadOptions, is_exact: bool, is_one_episode: bool) -> None:
        self.rows, self.options, self.is_exact = rows, options, is_exact
        self.has_ids = is_one_episode or any(label.episode for label in rows.labels)
        self.order, self.label_ends = sort_rows(rows, self.has_ids)
        self.is_one_episode = is_one_episode and not any(label.episode for label in rows.labels)
        self.flags = {role: rows.scalars[role][self.order] for role in FLAG_ROLES if role in rows.scalars}
        if "first" in self.flags:
            starts = self.flags.pop("first")
            self.flags.setdefault("done", np.append(starts[1:], False))
        self.rewards = rows.rewards[self.order]

    @property
    def flagged(self) -> np.ndarray:
        return np.any([np.zeros(len(self.order), bool), *self.flags.values()], axis=0)

    def find_boundaries(self, is_final: np.ndarray, breaks: np.ndarray | None) -> Boundaries:
        """By position: `is_final` marks rows without an action, and `breaks` marks rows whose logged next
        observation differs from the following row. `breaks` is None if next observations are not logged."""
        count = len(self.order)
        is_next_invalid, resets = np.zeros(count, bool), np.zeros(count, bool)
        keep = np.ones(count, bool)
        if self.is_exact:
            self.flags = {role: flags & self.label_ends for role, flags in self.flags.items()}
        else:
            is_doubtful = self.flagged | self.label_ends
            is_ordinary = ~(is_doubtful | np.roll(is_doubtful, 1) | np.roll(is_doubtful, -1))
            self.continuity = Continuity(self.rows.observations, self.order, is_ordinary)
            keep = ~self._find_padding(breaks)
            self._merge_repeated_flags(breaks)
            if not is_final.any():
                is_final = self._find_reset_rows(breaks)
            if not is_final.any():
                self._realign_flags(breaks)
                resets = self._find_unflagged_resets(breaks)
                if breaks is not None:  # same-step autoreset logs the next episode's first observation
                    copies = self.flagged & ~breaks
                    is_next_invalid = resets | (copies & self.continuity.is_reset(self._sample(copies)))

        ends = self.label_ends | self.flagged | resets | np.append(keep[:-1] != keep[1:], True)
        if not self.has_ids:
            self._check_ends(is_final, breaks)
            ends |= is_final
        if breaks is not None and (inner := breaks[~ends]).any():
            if inner.mean() <= MAX_BREAK_FRACTION or not (self.has_ids or self.options.episode_length):
                ends |= breaks
            else:
                first_row = self.rows.numbers[self.order[np.argmax(breaks & ~ends)]]
                self.rows.diagnostics.add_warning(
                    f"In {inner.sum()} rows, first row {first_row}, the next observation differs from the "
                    "following row, which is used instead."
                )
        # A final row belongs to the episode before it, although the previous row has the flag.
        is_attached = is_final[1:] & ends[:-1] & ~is_final[:-1] & (self.flagged | ~self.label_ends)[:-1]
        attached = np.flatnonzero(is_attached)
        ends[attached], ends[attached + 1] = False, True
        for flags in self.flags.values():
            flags[attached + 1] |= flags[attached]
        if length := self.options.episode_length:
            ends |= ((compute_run_positions(ends) + 1) % length == 0) & ~np.append(is_final[1:], False)

        gaps, intervals = find_gaps(self.rows, self.order, ends, self.options.max_gap)
        terminated, done_lengths = self._classify_ends(ends, is_final, gaps)
        keep &= ~(is_final & ends & np.append(True, ends[:-1]) & self.flagged)  # a reset row and no step
        found = Boundaries(
            self.order,
            ends | gaps,
            is_final,
            terminated,
            done_lengths,
            is_next_invalid | gaps,
            gaps,
            intervals,
        )
        if keep.all():
            return found
        return replace(
            found, **{name: values[keep] for name, values in vars(found).items() if values is not None}
        )

    def _sample(self, mask: np.ndarray) -> np.ndarray:
        """Positions that have a following row."""
        return sample_evenly(np.flatnonzero(mask[:-1]))

    def _find_padding(self, breaks: np.ndarray | None) -> np.ndarray:
        """All-zero rows after an end, which fill a stacked episode or a preallocated buffer."""
        lasts, count = np.flatnonzero(self.label_ends), len(self.order)
        observations, actions = self.rows.observations, self.rows.actions
        # Without ids, a few zero rows may be the start of another episode.
        tails = self.order[lasts] if self.has_ids else self.order[-MIN_PADDING_ROW_COUNT:]
        is_zero_tail = ~(observations[tails].any(axis=1) | actions[tails].any(axis=1))
        if not (is_zero_tail.any() if self.has_ids else is_zero_tail.all()):
            return np.zeros(count, bool)
        is_zero = ~(observations.any(axis=1) | actions.any(axis=1))[self.order]
        is_end = self.flagged if breaks is None else self.flagged | breaks
        last_steps = np.maximum.accumulate(np.where(is_zero, -1, np.arange(count)))[lasts]
        is_padded = is_end[last_steps] & (last_steps >= 0) & (self.has_ids | ~self.flagged[lasts])
        last_steps = np.where(is_padded, last_steps, lasts)
        return is_zero & (np.arange(count) > last_steps[compute_run_indices(self.label_ends)])

    def _merge_repeated_flags(self, breaks: np.ndarray | None) -> None:
        """Keep only the last of consecutive flags, unless they mark one-step episodes."""
        for role, flags in self.flags.items():
            repeats = flags & np.append(flags[1:], False) & ~self.label_ends
            if breaks is not None and breaks[:-1].any():
                repeats &= ~breaks
            if not repeats.any() or flags.all():
                continue
            positions = self._sample(repeats)
            unrelated = np.random.default_rng(0).integers(len(flags), size=(2, 256))
            distance = np.median(self.continuity.compute_distances(positions))
            is_continuous = distance < np.median(self.continuity.compute_distances(*unrelated)) / 2
            is_continuous &= len(positions) > 2 and not self.continuity.is_reset(positions)
            run_ends = flags & ~repeats
            if is_continuous or (
                self.has_ids and not self.is_one_episode and self.label_ends[run_ends].all()
            ):
                self.flags[role] = run_ends
                self.rows.diagnostics.add_warning(
                    f"The {role} flag stays true on consecutive rows. Only the last ends an episode."
                )

    def _find_reset_rows(self, breaks: np.ndarray | None) -> np.ndarray:
        """The rows that next-step autoreset adds: a final observation, an ignored action and reward 0."""
        flagged, is_zero = self.flagged, np.nan_to_num(self.rewards) == 0
        # Flags inside an id show that it names a stream of episodes, which no reset row crosses.
        within = flagged & ~self.label_ends
        environments = self.rows.encode_labels("environment")[self.order]
        origins = within if within.any() and self.has_ids else flagged
        candidates = np.append(False, origins[:-1] & (environments[1:] == environments[:-1]))
        if self.options.reset_rows is False or not flagged.any():
            return np.zeros(len(flagged), bool)
        # CleanRL's buffers store the previous step's `done`, so the flag is on the reset row itself.
        may_be_late = self.flags.keys() == {"done"} and breaks is None and is_zero[flagged].all()
        if self.options.reset_rows:
            is_late = may_be_late and is_zero[np.append(flagged[1:], False)].mean() < 1
            return flagged if is_late else candidates
        is_dense = np.mean(is_zero[~(candidates | flagged)] if not (candidates | flagged).all() else 1) < 0.1
        is_possible = candidates.any() and is_zero[candidates].all() and not origins[candidates].any()
        if is_possible and not (breaks is not None and breaks[:-1][candidates[1:]].any()):
            positions = sample_evenly(np.flatnonzero(candidates))
            before, after = (np.median(self.continuity.compute_distances(positions + i)) for i in (-1, 0))
            # A log in which each episode's first reward is 0 also starts with one.
            has_zeros = is_dense and not is_zero[0] and len(positions) > 1
            if self._has_offset(positions - 1, 1) or (has_zeros and before <= 2 * after):
                return self._report_reset_rows(candidates)
        if may_be_late and np.count_nonzero(~is_zero[:-1] & within[1:]) > 2:
            # A reward of 0 for the terminal step looks the same, except at a time limit. It is common
            # among survival bonuses, and logs of whole episodes end with a flag, unlike rollout buffers.
            lengths = compute_run_lengths(flagged)
            has_time_limit = np.count_nonzero(lengths == lengths.max()) > 2
            is_varied = len(np.unique(sample_evenly(self.rewards))) > 10
            is_parallel = self.has_ids or environments.any()
            is_rollout = (self.label_ends & ~flagged).any() and (is_parallel or is_varied)
            if (is_rollout or has_time_limit) and not self._has_offset(self._sample(flagged), -1):
                return self._report_reset_rows(flagged)
        return np.zeros(len(flagged), bool)

    def _report_reset_rows(self, mask: np.ndarray) -> np.ndarray:
        self.rows.diagnostics.add_warning(
            f"{mask.sum()} autoreset rows are read as final observations (data.reset_rows=false keeps them)."
        )
        return mask

    def _has_offset(self, positions: np.ndarray, offset: int) -> bool:
        """Whether the resets are `offset` rows after `positions`, and not at them."""
        positions = positions[(positions + offset >= 0) & (positions + offset < len(self.order) - 1)]
        return self.continuity.are_resets_instead(positions + offset, positions)

    def _realign_flags(self, breaks: np.ndarray | None) -> None:
        """Move flags that are consistently one row before or after the resets."""
        # Ids, clocks and next observations show resets of any size.
        known_ends = self.label_ends if breaks is None else self.label_ends | breaks
        inner_flags = {role: flags for role, flags in self.flags.items() if (flags & ~self.label_ends).any()}
        offsets = {role: self._find_offset(flags, known_ends) for role, flags in inner_flags.items()}
        shared_offset = max(offsets.values(), key=abs, default=0)
        for role, flags in inner_flags.items():
            offset = offsets[role]
            if shared_offset and not offset:  # less evidence suffices if the other flag is shifted
                positions = self._sample(flags)
                shifted, logged = (
                    self.continuity.compute_distances(positions + i) for i in (shared_offset, 0)
                )
                offset = shared_offset if shifted.sum() > 2 * logged.sum() else 0
            if offset:
                delayed = np.append(False, (flags & ~self.label_ends)[:-1])
                self.flags[role] = np.append(flags[1:], False) if offset < 0 else delayed
                self.rows.diagnostics.add_warning(
                    f"The {role} flags are moved by {offset:+} row, to the resets."
                )

    def _find_offset(self, flags: np.ndarray, known_ends: np.ndarray) -> int:
        """The number of rows from `flags` to the resets: -1, 0 or 1."""
        for offset in (-1, 1):
            is_adjacent = np.roll(known_ends, -offset)[flags].all() and (flags & ~known_ends).any()
            is_adjacent &= known_ends.sum() > 1 and (flags.sum() > 1 or (self.has_ids and offset < 0))
            if is_adjacent or self._has_offset(self._sample(flags), offset):
                return offset
        return 0

    def _find_unflagged_resets(self, breaks: np.ndarray | None) -> np.ndarray:
        """Resets that only a jump of the observations shows, in a file that relies on flags."""
        count, flagged = len(self.order), self.flagged
        resets = np.zeros(count, bool)
        has_breaks = breaks is not None and breaks[:-1].any()
        if (
            self.has_ids
            or has_breaks
            or self.options.episode_length
            or np.isinf(self.continuity.large_distance)
        ):
            return resets
        role = "truncated" if "truncated" in self.flags else "done"
        limits = np.flatnonzero(self.flags.get(role, resets)[:-1])
        if self.continuity.is_reset(sample_evenly(limits)):
            return resets
        is_regular = len(limits) > 1 and not np.ptp(np.diff(limits))
        for period in np.diff(limits)[0] + np.array([1, -1]) if is_regular else ():
            positions = np.arange(period - 1, count - 1, max(period, 1))[:SAMPLE_SIZE]
            size = min(len(positions), len(limits))
            if period > 2 and self.continuity.are_resets_instead(positions[:size], limits[:size]):
                return self._replace_limits(role, np.arange(count) % period == period - 1)
        for size in sorted({min(count - 1, PROBE_ROW_COUNT), count - 1}):
            scores = self.continuity.compute_jump_scores(size)
            jumps = np.flatnonzero(scores > JUMP_SCORE)
            if np.count_nonzero(~(flagged | self.label_ends)[jumps]) < 2:
                return resets
            spacings = np.diff(jumps)
            period = int(np.bincount(spacings).argmax())
            phase = np.bincount(jumps % period).argmax()
            # A random initial state may be near the final one, so some periodic resets do not jump.
            is_periodic = period > 2 and len(jumps) > max(3, size / period / 2)
            is_periodic &= np.mean(jumps % period == phase) > 0.9 and (is_regular or phase == period - 1)
            is_separated = scores[jumps].min() > 2 * scores[scores <= JUMP_SCORE].max() and spacings.min() > 1
            if not (is_periodic or (is_separated and self._are_resets(jumps, size))):
                return resets
        resets[np.arange(phase, count, period) if is_periodic else jumps] = True
        if is_periodic and is_regular:
            return self._replace_limits(role, resets)
        self.rows.diagnostics.add_warning(
            f"Episodes are split at {np.sum(resets & ~flagged)} unflagged resets, where observations jump."
        )
        return resets

    def _are_resets(self, jumps: np.ndarray, size: int) -> bool:
        """Whether the unflagged `jumps` among `size` positions are at a time limit, or return to the first
        observation. An impact or a teleport does neither."""
        is_known = (self.flagged | self.label_ends)[:size]
        ends = is_known.copy()
        ends[jumps] = True
        lengths = compute_run_lengths(ends)
        is_at_limit = (lengths[~is_known[ends]] == lengths.max()).all()
        jumps = jumps[~is_known[jumps]]
        return bool(is_at_limit) or self.continuity.is_return_to_start(jumps, jumps - 1)

    def _replace_limits(self, role: str, resets: np.ndarray) -> np.ndarray:
        self.flags[role] = resets.copy()
        self.rows.diagnostics.add_warning(
            f"The {role} flags count another time limit than the observations show. The resets are used."
        )
        return resets

    def _check_ends(self, is_final: np.ndarray, breaks: np.ndarray | None) -> None:
        clock = self.rows.scalars.get("step", self.rows.scalars.get("time"))
        has_restarts = clock is not None and (np.diff(clock[self.order]) < 0).any()
        if (
            self.options.episode_length
            or breaks is not None
            or self.flags.keys() - {"terminated"}
            or has_restarts
        ):
            return
        if not (self.flagged | is_final)[-1]:
            raise UserError(
                "Nothing marks the episode ends. Add an episode column or timeouts, or give "
                "--set data.episode_length=STEPS, or --set data.episode= if each file is one episode."
            )
        self.rows.diagnostics.add_warning(
            "There are no timeouts. If there is a time limit, set data.episode_length."
        )

    def _classify_ends(
        self, ends: np.ndarray, is_final: np.ndarray, gaps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Boundaries.terminated` and `Boundaries.done_lengths`."""
        terminated, done_lengths = np.zeros(len(ends), bool), np.zeros(len(ends), np.int32)
        if "terminated" in self.flags or "done" not in self.flags:
            return self.flags.get("terminated", terminated), done_lengths
        if "truncated" in self.flags:
            return self.flags["done"] & ~self.flags["truncated"], done_lengths
        lasts = np.flatnonzero(ends)
        lengths = compute_run_lengths(ends) - is_final[lasts]
        is_complete = self.flags["done"][lasts] & ~np.logical_or.reduceat(gaps, np.append(0, lasts[:-1] + 1))
        id_ends = mark_run_ends(self.rows.encode_labels("environment", "episode")[self.order])
        is_complete[1:] &= (self.flags["done"] | id_ends)[lasts[:-1]]  # not after a change of instruction
        # A stream may start within an episode.
        follows_done = np.append(False, ~self.label_ends[lasts[:-1]])
        if len(others := lengths[follows_done & is_complete]) > 1 and not np.ptp(others):
            is_complete &= follows_done
        done_lengths[lasts] = lengths * is_complete
        return terminated, done_lengths
