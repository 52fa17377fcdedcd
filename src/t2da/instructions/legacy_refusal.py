"""The refusal rules that format 1 agents were trained with. New agents have an InstructionParser."""

import re
from collections.abc import Sequence

import numpy as np

from t2da.instructions.encoder import BaseEncoder, EncodedInstruction
from t2da.instructions.number_parser import MASK, MaskedInstruction, describe_ambiguity
from t2da.instructions.slots import Slots, find_range_error
from t2da.instructions.units import ATTACHED_UNIT, UNITS_BY_SPELLING, find_mentioned_units
from t2da.schema import StrictModel

MIN_CONFIDENCE = 0.5  # in a number's role
_DIRECTIONS = re.compile(
    r"\b(north|south|east|west|clockwise|anti-?clockwise|counter-?clockwise|backward|reverse|negative|minus)"
    r"(?:wards?|erly|s)?\b"
)
# These have everyday senses too ("hurry up"), so they count only next to a number.
_AMBIGUOUS_DIRECTIONS = "left|right|up|down|above|below|back|behind|higher|lower|more|less"
_BESIDE_NUMBER = re.compile(
    rf"{MASK}(?: \w+)??(?: to the| to your)? ({_AMBIGUOUS_DIRECTIONS})(?:wards?)?\b(?! away| now| to\b)|"
    rf"\b({_AMBIGUOUS_DIRECTIONS})(?:wards?)?(?: by| than)? {MASK}"
)
_NEGATION = re.compile(
    r"(?<!\bi )(?<!\bif you )\b(?:do not|don'?t|never|must not|mustn't|should not|shouldn't)\b"
    r"(?! (?:mind|worry|forget|hurry|rush|give up|be late)\b)|"
    rf"\bnot (?:to |at )?\(? ?{MASK}|\bavoid\b|(?<!{MASK} )\b(?:stay|keep|move|get|go|run|walk) away\b|"
    r"\b(?:anywhere|anything) (?:but|except)\b|\bopposite\b"
)
_RELATIVE = re.compile(rf"\b(?:not|further|farther|at least|at most)\b|\bby(?= {MASK})|(?<= )-(?= {MASK})")
# A word straight after a bare number is a unit that we do not know, or a thing being counted.
_COUNTED = re.compile(rf"{MASK} (in(?=\W*$)|[a-z]{{2,}})")
_FUNCTION_WORDS = frozenset(
    ("and", "or", "then", "ish", "please", "now", "for", "if", "when", "this", "right", "thanks", "thank",
     "exactly", "unit", "units", "to", "on", "at", "as", "with", "from", "would", "until", "while",
     "so", "but", "ok")
)  # fmt: skip
NEGATION = "a negation"


class RefusalClassifier(StrictModel):
    topic: tuple[float, ...]  # a direction among the pretrained encoder's unit-length embeddings
    threshold: float
    # If only some instructions have numbers: separates the others from those with their numbers deleted.
    whole_without_numbers: tuple[float, ...] | None
    qualifiers: tuple[str, ...]
    counted: tuple[str, ...] | None  # words seen after a bare number; None where there are too many to list
    patterns: tuple[tuple[int, ...], ...]  # the sets of slots that instructions give
    margin: float

    def find_reasons(self, results: Sequence[EncodedInstruction], encoder: BaseEncoder) -> list[str | None]:
        """Why each instruction is refused, or None."""
        texts = [encoder.get_input_text(result.masked) for result in results]
        embedded = encoder.embed_pretrained(texts).astype(np.float64)
        embedded /= np.linalg.norm(embedded, axis=1, keepdims=True)
        return [
            self._check_text(result.masked, embedding)
            or self._check_numbers(result, embedding, encoder.layout.slots)
            for result, embedding in zip(results, embedded, strict=True)
        ]

    def _check_text(self, masked: MaskedInstruction, embedding: np.ndarray) -> str | None:
        if not any(character.isalnum() for character in masked.text):
            return "it is empty"
        if embedding @ self.topic < self.threshold:
            return "it is unlike anything that the agent was trained to do"
        if masked.ambiguous:
            return describe_ambiguity(masked.ambiguous)
        unknown = find_modifiers(masked.template) - set(self.qualifiers)
        if self.counted is not None:
            unknown |= find_counted_nouns(masked.template) - set(self.counted)
        if unknown:
            return f"the agent was not trained on: {', '.join(sorted(unknown))}"
        return None

    def _check_numbers(self, result: EncodedInstruction, embedding: np.ndarray, slots: Slots) -> str | None:
        masked, values = result.masked, result.quantities.values
        if not slots.size:
            return "it gives a number, and no training instruction has one" if masked.values else None
        if missing := int((np.isnan(values) & np.array(slots.required)).sum()):
            return (
                f"it lacks {missing} of the {sum(slots.required)} quantities that every training instruction "
                "gives"
            )
        given = tuple(np.flatnonzero(~np.isnan(values)).tolist())
        if given not in self.patterns or (
            not given and self.whole_without_numbers and embedding @ self.whole_without_numbers < 0.5
        ):
            return "it lacks a quantity that training instructions like it give, or has one that they do not"
        for value, confidence in zip(masked.values, result.quantities.confidences, strict=True):
            if confidence < MIN_CONFIDENCE:
                return f"it is unclear what the number {value:g} stands for"
        return find_range_error(values, slots.ranges, self.margin, slots.default_names)


def find_modifiers(template: str) -> set[str]:
    """The directions, units and negation in `template`."""
    modifiers = set(_DIRECTIONS.findall(template)) if MASK in template else set()
    modifiers |= {after or before for after, before in _BESIDE_NUMBER.findall(template)}
    attached = {UNITS_BY_SPELLING[spelling] for spelling in ATTACHED_UNIT.findall(template)}
    modifiers |= {
        unit.name for unit in find_mentioned_units(template) if unit in attached or unit.family != "time"
    }
    modifiers |= set(_RELATIVE.findall(template))
    return modifiers | ({NEGATION} if _NEGATION.search(template) else set())


def find_counted_nouns(template: str) -> set[str]:
    """The words that directly follow a number with no unit."""
    without_units = ATTACHED_UNIT.sub("", re.sub(rf"{MASK} in (?=\w)", "", template))
    return set(_COUNTED.findall(without_units)) - _FUNCTION_WORDS
