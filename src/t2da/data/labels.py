"""Encoding of the label columns: ids, task names, instructions and splits."""

import numpy as np

from t2da.data.diagnostics import Diagnostics
from t2da.data.row_order import EpisodeLabel, Rows
from t2da.data.runs import compute_run_lengths, mark_run_ends
from t2da.data.strings import MISSING_MARKERS, SPLIT_NAMES, find_label_error, normalize_id
from t2da.data.table import RowChunk


class LabelEncoder:
    """Assigns a key to each distinct label of a file. `columns` maps roles to column names."""

    def __init__(self, columns: dict[str, str], is_verbatim: bool, diagnostics: Diagnostics) -> None:
        self.columns, self.is_verbatim, self.diagnostics = columns, is_verbatim, diagnostics
        self.keys: dict[EpisodeLabel, int] = {}
        self._spellings: dict[tuple[str, str], str] = {}  # the first spelling of each id

    def encode_chunk(self, chunk: RowChunk) -> np.ndarray:
        """(B,) each row's key."""
        texts = {role: chunk.texts[name] for role, name in self.columns.items()}
        if not texts:
            return np.full(len(chunk.rows), self.keys.setdefault(EpisodeLabel(), 0), np.int32)
        lengths = compute_run_lengths(np.any([mark_run_ends(text.codes) for text in texts.values()], axis=0))
        starts = np.cumsum(lengths) - lengths
        fields, may_be_invalid = [], False
        for role in EpisodeLabel._fields:
            values = (
                [self._normalize_value(role, value) for value in texts[role].values] if role in texts else []
            )
            may_be_invalid = may_be_invalid or any(find_label_error(role, value) for value in values)
            fields.append(
                [values[code] for code in texts[role].codes[starts].tolist()]
                if values
                else [""] * len(starts)
            )
        labels = list(map(EpisodeLabel._make, zip(*fields, strict=True)))
        for start, label in zip(starts, labels, strict=True) if may_be_invalid else ():
            if label not in self.keys:
                self.keys[label] = len(self.keys)
                self._check_label(label, int(chunk.rows[start]))
        keys = [self.keys.setdefault(label, len(self.keys)) for label in labels]
        return np.repeat(np.array(keys, np.int32), lengths)

    def _normalize_value(self, role: str, value: str) -> str:
        if self.is_verbatim:
            return value
        if role == "instruction":
            return "" if value.lower() in MISSING_MARKERS else value
        if role == "split":
            return SPLIT_NAMES.get(value.lower(), value)
        return self._spellings.setdefault((role, normalize_id(value)), value)

    def _check_label(self, label: EpisodeLabel, row: int) -> None:
        for role, column in self.columns.items():
            value = getattr(label, role)
            if (value or role not in ("instruction", "environment")) and (
                error := find_label_error(role, value)
            ):
                self.diagnostics.add_error(error, row, column, label.episode or None)


def fill_instructions(rows: Rows, column: str) -> None:
    """If instructions are logged only on the rows where they change, apply each until the next, in place."""
    is_missing = np.array([not label.instruction for label in rows.labels])
    if not is_missing.any() or is_missing.all():
        return
    ends = mark_run_ends(rows.keys)
    lasts, lengths = np.flatnonzero(ends), compute_run_lengths(ends)
    is_blank, ids = is_missing[rows.keys[lasts]], rows.encode_labels("environment", "episode", "task")[lasts]
    is_same_id = ids[1:] == ids[:-1]
    continues = np.flatnonzero(is_blank[1:] & is_same_id) + 1
    if lengths[~is_blank].max() == 1:
        keys = rows.keys[lasts]
        keys[continues] = keys[continues - 1]
        rows.keys[:] = np.repeat(keys, lengths)
    elif lengths[is_blank].max() == 1:  # single cells are omissions, not ranges without an annotation
        has_neighbor = np.append(is_same_id, False) | np.append(False, is_same_id)
        rows.report_rows(lasts[is_blank & has_neighbor], "The instruction is missing.", column)
