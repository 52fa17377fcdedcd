"""Numbers in text cells: decimal marks and thousands separators."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from t2da.data.diagnostics import Diagnostics
from t2da.data.strings import BOOLEANS, MISSING_MARKERS, NUMBER

WORDS = {**BOOLEANS, "yes": 1, "no": 0} | dict.fromkeys(MISSING_MARKERS - {"?"}, np.nan)
MARKS = {"point": ".", "comma": ","}
OTHER_MARK = {".": ",", ",": "."}
SWAP_MARKS = str.maketrans(".,", ",.")
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?")  # 1,234.5 or 1,23,456
SPACE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([\s'’]\d{3})+([.,]\d*)?")  # 1 234,5 or 1'234.5
ACCOUNTING_NEGATIVE = re.compile(r"\((\d[\d.,]*)\)|(\d[\d.,]*)-")  # (1.5) or 1.5-
AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 or 1.234
LARGE = re.compile(r"[-+]?[1-9]\d\d+([.,]\d*)?|[-+]?[1-9]\d{0,2}[.,]\d{3}[.,].*")  # 100 or more
HINT = "--set data.decimal=point or comma"

Cell = tuple[str, int, str]  # text, row and column


class NumberParser:
    """Parses the numbers of one file, whose decimal mark is inferred from all its numeric cells."""

    def __init__(
        self,
        decimal: str | None,
        separator: str,
        cells: Callable[[], Iterable[Cell]],
        diagnostics: Diagnostics,
    ) -> None:
        self.decimal, self.separator, self.cells, self.diagnostics = decimal, separator, cells, diagnostics

    @cached_property
    def decimal_mark(self) -> str:
        return MARKS[self.decimal] if self.decimal else self.infer_mark(self.cells()) or self._resolve_mark()

    @staticmethod
    def infer_mark(cells: Iterable[Cell]) -> str | None:
        """The decimal mark of the first unambiguous cell."""
        for cell, _, _ in cells:
            if "." not in cell and "," not in cell:
                continue
            text = _clean_number(cell)
            if NUMBER.fullmatch(text) and not AMBIGUOUS.fullmatch(text):
                last = "," if text.rfind(",") > text.rfind(".") else "."
                return last if text.count(last) == 1 else OTHER_MARK[last]
        return None

    def _resolve_mark(self) -> str:
        """The decimal mark of a file in which every mark has exactly three digits after it."""
        ambiguous: dict[str, dict[str, Cell]] = {".": {}, ",": {}}  # a cell of each column
        padded: set[str] = set()
        with_integers: set[str] = set()
        for cell, row, column in self.cells():
            if match := AMBIGUOUS.fullmatch(text := _clean_number(cell)):
                ambiguous[match[1]].setdefault(column, (cell, row, column))
                padded |= {column} if text.endswith("0") else set()
            elif re.fullmatch(r"[-+]?[1-9]\d\d?", text):
                with_integers.add(column)
        for mark, columns in ambiguous.items():
            # No decimal format writes both 900 and 1.100.
            if columns.keys() & padded & with_integers:
                return OTHER_MARK[mark]
        is_point_decimal = self.separator == "," or (
            self.separator != ";" and with_integers.isdisjoint(ambiguous["."])
        )
        for mark, columns in ambiguous.items():
            if columns and (mark == "," or not is_point_decimal):
                cell, row, column = next(iter(columns.values()))
                message = (
                    f"The {mark!r} in {cell!r} may mark decimals or thousands. Name the decimal mark: {HINT}."
                )
                self.diagnostics.add_error(message, row, column)
                return mark
        return "."

    def parse_column(self, cells: Sequence[str], rows: Sequence[int], column: str) -> np.ndarray:
        """(B,) float64, with NaN for a missing value."""
        joined = "".join(cells)
        mark = self.decimal_mark if "." in joined or "," in joined else "."
        if "_" not in joined and OTHER_MARK[mark] not in joined:  # Python parses 1_0 as ten
            with suppress(ValueError):
                pointed = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
                return np.fromiter(map(float, pointed), float, len(cells))
        # Among small decimals, the other mark is more probably a typing error than a thousands separator.
        is_grouped = (
            bool(self.decimal) or mark not in joined or any(map(LARGE.fullmatch, map(str.strip, cells)))
        )
        return np.array(
            [
                self._parse_cell((cell, row, column), mark, is_grouped)
                for cell, row in zip(cells, rows, strict=True)
            ]
        )

    def _parse_cell(self, location: Cell, mark: str, is_grouped: bool) -> float:
        cell, row, column = location
        text = _clean_number(cell)
        if text in WORDS:
            return float(WORDS[text])
        text = text.translate(SWAP_MARKS) if mark == "," else text
        if GROUPED.fullmatch(text) and (is_grouped or not AMBIGUOUS.fullmatch(text)):
            text = text.replace(",", "")
        if "_" not in text:
            with suppress(ValueError):
                return float(text)
        if NUMBER.fullmatch(text):
            hint = f"The file's decimal mark is {mark!r}. If a mark separates thousands, {HINT}."
        else:
            hint = "Remove units, code categories as integers, or select other columns."
        self.diagnostics.add_error(f"{cell[:40]!r} is not a number. {hint}", row, column)
        return 0.0  # not NaN, which would be reported again


def _clean_number(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("−", "-")
    if negative := ACCOUNTING_NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    return re.sub(r"[\s'’]", "", text) if SPACE_GROUPED.fullmatch(text) else text


def is_number(cell: str) -> bool:
    """Whether `cell` holds a number in some format, or a missing value."""
    text = _clean_number(cell)
    return text in WORDS or (bool(NUMBER.fullmatch(text)) and not re.fullmatch(r"\d+\.\d\d?\.\d+", text))
