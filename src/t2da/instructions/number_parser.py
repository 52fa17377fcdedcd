"""Extract the numbers from an instruction. The text encoder determines the role of each."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

from text_to_num import alpha2digit

MASK = "#"
PLACEHOLDER = "7"  # one character like MASK, and one token that reads as a number in every vocabulary

_DIGITS = r"(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
# Digits inside a word (r2d2, 4th) are not a number, unless they have a decimal point (x0.3).
_NUMBER = re.compile(
    rf"[-+]?\d*\.\d+(?:e[-+]?\d+)?|(?:(?<![a-z]{{2}})[-+]|(?<![a-z\d])){_DIGITS}(?!\d|(?:st|nd|rd|th)\b)(?:/[1-9]\d*(?![.\d]*\.\d))?",
    re.IGNORECASE,
)
_COMMA_NUMBER = re.compile(r"(?<![\d.])\d+(?:,\d+)+(?!\d|\.\d)")
_BRACKETED_LIST = re.compile(r"[(\[] ?[-+]?\d+(?:,[-+]?(?:0|[1-9]\d?))+ ?[)\]]")
_PRE_NORMALIZATION = str.maketrans({"º": "°", "²": " squared ", "³": " cubed "})
_FRACTIONS = {"half": 0.5, "third": 1 / 3, "quarter": 0.25, "tenth": 0.1}
_DIGIT_WORDS = "zero|one|two|three|four|five|six|seven|eight|nine|oh"


@dataclass(frozen=True)
class MaskedInstruction:
    template: str  # lower case, with MASK for each number
    values: tuple[float, ...] = ()
    ambiguous: str | None = None  # digits with a comma between them, which could be one number or two
    source: str = field(default="", compare=False)  # the instruction before normalization

    @property
    def text(self) -> str:
        return self.template.replace(MASK, PLACEHOLDER)

    @property
    def offsets(self) -> list[int]:
        return [match.start() for match in re.finditer(MASK, self.template)]

    def fill_template(self) -> str:
        values = iter(self.values)
        return re.sub(MASK, lambda _: f"{next(values):g}", self.template)

    @property
    def editable_text(self) -> str:
        """`source` if it has `values` in digits, as `replace_numbers` needs, or else the filled template."""
        is_literal = tuple(map(_parse_number, _NUMBER.findall(self.source))) == self.values
        return self.source if is_literal and self.source else self.fill_template()


def replace_numbers(text: str, values: Sequence[float | None]) -> str:
    """Replace the numbers in digits, in order. None keeps a number."""
    remaining = iter(values)

    def format_number(match: re.Match[str]) -> str:
        value = next(remaining, None)
        return match[0] if value is None else f"{value:g}"

    return _NUMBER.sub(format_number, text)


def mask_numbers(instruction: str) -> MaskedInstruction:
    text = re.sub(r"(?<=\d)([¼-¾])", r" \1", instruction).translate(_PRE_NORMALIZATION)
    text = unicodedata.normalize("NFKC", text).lower().replace("⁄", "/").replace("’", "'")
    text = re.sub(r"[−‐‑‒–]", "-", re.sub(rf"[_{MASK}]|\.{{2,}}", " ", text))
    text = _convert_number_words(" ".join(text.split()))
    text = re.sub(r"(?<![\d.])[1-9]\d{0,2}(,\d{3})+(?=\.\d)", lambda match: match[0].replace(",", ""), text)
    text = re.sub(r"([=:(\[,;] ?[-+]) (?=\.?\d)", r"\1", text)  # "x = - 0.4"
    text = re.sub(r"\b(at|to|of|is|by) - (?=\.?\d)", r"\1 -", re.sub(r"(?<![^ (\[=])—(?=\.?\d)", "-", text))
    text = re.sub(r"(?<=\d)-(?=\.?\d)", " - ", text)  # in "20-25" it is not a sign
    ambiguous = _COMMA_NUMBER.search(_BRACKETED_LIST.sub("", text))
    values = tuple(_parse_number(number) for number in _NUMBER.findall(text))
    template = " ".join(_NUMBER.sub(f" {MASK} ", text).split())
    return MaskedInstruction(template, values, ambiguous[0] if ambiguous else None, instruction)


def spell_digits(text: str) -> str:
    """Give each digit its own token, as CLIP does. Other tokenizers have one for 35, another for 36."""
    return re.sub(r"(?<=\d)(?=\d)", " ", text.replace("−", "-"))


def describe_ambiguity(digits: str) -> str:
    return (
        f"{digits!r} is ambiguous, since it could be one number or two. Write decimals with a point, "
        "thousands with no separator, and a space after a comma between numbers"
    )


def _parse_number(number: str) -> float:
    numerator, _, denominator = number.partition("/")
    return float(numerator) / float(denominator or 1)


def _convert_number_words(text: str) -> str:
    text = re.sub(rf"\b(?:(\w+) )?point (?=(?:{_DIGIT_WORDS})\b)", _restore_zero, text)
    # Ordinals stay words: "per second" is not "per 2nd".
    pieces = re.split(
        r"\b(first|second|thirds?|tenths?|(?:this|that|other|which|last|next) one(?! (?:hundred|point)))\b",
        text,
    )
    text = "".join(
        piece if i % 2 else alpha2digit(piece, "en", threshold=0) for i, piece in enumerate(pieces)
    )
    names = "|".join(_FRACTIONS)
    text = re.sub(rf"\b(\d+) and (?:a|1) ({names})\b", lambda m: f"{int(m[1]) + _FRACTIONS[m[2]]:g}", text)
    text = re.sub(
        r"\b(an?|\d+) ([a-z]+) and a half\b", lambda m: f"{m[1] if m[1].isdecimal() else 1}.5 {m[2]}", text
    )
    text = re.sub(r"(?<![\d./])(\d+) ([13]/[24])\b", lambda m: f"{int(m[1]) + _parse_number(m[2]):g}", text)
    fraction = rf"\b(?:(?<!\.)([1-9])[ -]|an? |(?=half|quarter))({names})s?\b(?: of)?(?: an?\b)?"
    text = re.sub(fraction, lambda m: f"{int(m[1] or 1) * _FRACTIONS[m[2]]:g}", text)
    text = re.sub(r"\b(?:minus|negative) ?(-?)(?=\.?\d)", lambda m: "" if m[1] else "-", text)
    return re.sub(r"\b(?:plus|positive) (?=\.?\d)", "+", text)


def _restore_zero(match: re.Match[str]) -> str:
    """The library needs a number before "point". In "go to the point one, two" there must be none."""
    before = match[1] or ""
    if (
        before in ("the", "goal", "target", "set", "way", "end")
        or alpha2digit(before, "en", threshold=0) != before
    ):
        return match[0]
    return f"{'' if before in ('oh', 'o') else before} zero point "
