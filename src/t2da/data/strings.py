"""Normalization of names, labels and spreadsheet cells."""

import re
from decimal import Decimal
from random import Random

from t2da.data.tasks import SPLITS, Split
from t2da.feature_names import clean_text
from t2da.instructions import MAX_INSTRUCTION_CHARACTERS

SPLIT_NAMES: dict[str, Split] = {split: split for split in SPLITS}
SPLIT_NAMES |= {"training": "train", "testing": "test", "holdout": "test", "heldout": "test"}
SPLIT_NAMES |= {"val": "validation", "valid": "validation", "dev": "validation", "eval": "validation"}
SPLIT_NAMES |= {"evaluation": "validation"}
BOOLEANS = {"true": True, "false": False}
MISSING_MARKERS = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "null", "(null)", "none", "nil", "\\n"}
MISSING_MARKERS |= {"undefined", "missing", "-", "--", "—", "?"}
NUMBER = re.compile(r"[-+−]?([.,]?\d[\d.,]*(e[-+−]?\d+)?|inf|infinity|nan)", re.IGNORECASE)
FLOAT_ID = re.compile(r"-?\d+[.,]\d+(e[-+]?\d\d?)?", re.IGNORECASE)
INNERMOST_CHOICE = re.compile(r"\{([^{}]*)\}")


def normalize_id(text: str) -> str:
    """The form in which ids are compared: `3.0` and `3.00e+00` are `3`."""
    if FLOAT_ID.fullmatch(text) and (value := Decimal(text.replace(",", "."))) == int(value):
        return str(int(value))
    return text


def get_natural_sort_key(name: str) -> list[str | int]:
    """A key that sorts `log_2` before `log_10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,30})", name))]


def format_names(names: list[str], max_count: int = 5) -> str:
    return ", ".join(names[:max_count]) + f" and {len(names) - max_count} more" * (len(names) > max_count)


def needs_escaping(text: str) -> bool:
    """Whether a spreadsheet would parse `text`, without leading apostrophes, as a formula or a value."""
    core = text.lstrip("'").strip()
    return core.startswith(("=", "+", "-", "@")) or core.lower() in BOOLEANS or bool(NUMBER.fullmatch(core))


def escape_cell(text: str) -> str:
    return f"'{text}" if needs_escaping(text) else text


def unescape_cell(cell: str) -> str:
    cell = clean_text(cell)
    return cell[1:] if cell.startswith("'") and needs_escaping(cell) else cell


def find_label_error(role: str, text: str) -> str | None:
    """The error message for an invalid id, task name, split or instruction."""
    if not text:
        return f"The {role} is missing."
    if role == "split" and text.lower() not in SPLIT_NAMES:
        return f"The split {text[:40]!r} is not one of {', '.join(SPLITS)}."
    if len(text) > MAX_INSTRUCTION_CHARACTERS:
        return f"The {role} has {len(text):,} characters; the limit is {MAX_INSTRUCTION_CHARACTERS:,}."
    return None


def expand_template(template: str, rng: Random) -> str:
    """Replace each {a|b|c} by one of its choices. Groups can nest."""
    count = 1
    while count:
        template, count = INNERMOST_CHOICE.subn(lambda match: rng.choice(match[1].split("|")), template)
    return template
