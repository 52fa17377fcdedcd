"""Errors that a user can put right. The command prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input, settings or files. The message names the cause and, where there is one, the fix."""


class RefusedInstruction(UserError):
    """The agent did not understand an instruction, so it will not move on it."""

    def __init__(self, instruction: str, reason: str, nearest: list[str]) -> None:
        super().__init__(instruction, reason, nearest)
        self.instruction, self.reason, self.nearest = instruction, reason, nearest

    def __str__(self) -> str:
        ending = "" if self.reason.endswith("?") else "."
        nearest = "".join(f"\n  {instruction}" for instruction in self.nearest)
        return f"Refused {self.instruction!r}: {self.reason}{ending}\nNearest training instructions:{nearest}"


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> UserError:
    """An error for a mistyped name, which offers the nearest known one."""
    names = list(known)
    nearest = get_close_matches(name, names, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names[:40])}."
    return UserError(f"Unknown {kind} {name!r}. {hint}")
