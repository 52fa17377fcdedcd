"""Errors and warnings about a source, collected so that one pass reports all of them."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from json import JSONDecodeError
from lzma import LZMAError
from pathlib import Path
from zipfile import BadZipFile

from t2da.errors import UserError

MAX_PROBLEMS = 50
MAX_PER_COLUMN = 10  # so that one invalid column does not hide the others
# What the format libraries raise on a truncated or corrupt file.
READ_ERRORS = (OSError, ValueError, KeyError, EOFError, RuntimeError, BadZipFile, LZMAError, zlib.error)


@dataclass(frozen=True)
class Problem:
    file: str
    message: str
    row: int | None = None  # from 1 in CSV files and spreadsheets, from 0 elsewhere
    column: str | None = None
    episode: str | None = None

    def __str__(self) -> str:
        fields = {"episode": self.episode, "row": self.row, "column": self.column}
        location = "".join(f", {name} {value}" for name, value in fields.items() if value is not None)
        return f"{self.file}{location}: {self.message}"


class NotALogError(UserError):
    """A file has no observation or action columns."""


class DataError(UserError):
    """An invalid source, with the problems found in it."""

    def __init__(self, problems: Sequence[Problem], more: bool = False) -> None:
        super().__init__(problems, more)
        self.problems, self.more = tuple(problems), more

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return str(self.problems[0])
        heading = f"The data has {'more than ' if self.more else ''}{len(self.problems)} problems:"
        return "\n  ".join([heading, *map(str, self.problems)])


class Diagnostics:
    def __init__(self) -> None:
        self.file = ""
        self.problems: list[Problem] = []
        self._files_by_warning: dict[str, list[str]] = {}
        self._error_counts: Counter[tuple[str, str | None]] = Counter()  # by file and column

    @contextmanager
    def collect_errors(self, file: Path | str) -> Iterator[None]:
        """Attribute the block's diagnostics to `file`. An input error is recorded, and exits the block."""
        outer_file, self.file = self.file, str(file)
        try:
            yield
        except DataError:
            raise
        except UserError as error:
            self.add_error(str(error))
        except UnicodeDecodeError:
            self.add_error("The text is not UTF-8. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').")
        except JSONDecodeError as error:
            self.add_error(f"The JSON is invalid at {error.doc[error.pos :][:40]!r}: {error.msg}.")
        except READ_ERRORS as error:
            self.add_error(f"The file cannot be read, and may be damaged or cut short: {error}")
        finally:
            self.file = outer_file

    def add_error(
        self, message: str, row: int | None = None, column: str | None = None, episode: str | None = None
    ) -> None:
        if len(self.problems) == MAX_PROBLEMS:
            raise DataError(self.problems, more=True)
        self._error_counts[self.file, column] += 1
        if self._error_counts[self.file, column] <= MAX_PER_COLUMN:
            self.problems.append(Problem(self.file, message, row, column, episode))

    def add_warning(self, message: str) -> None:
        self._files_by_warning.setdefault(message, []).append(self.file)

    def format_warnings(self) -> tuple[str, ...]:
        return tuple(
            f"{files[0]}{f' and {len(files) - 1} more' if files[1:] else ''}: {message}"
            for message, files in self._files_by_warning.items()
        )

    def raise_errors(self) -> None:
        if self.problems:
            raise DataError(self.problems, more=self._error_counts.total() > len(self.problems))
