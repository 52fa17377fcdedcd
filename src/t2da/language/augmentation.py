"""Meaning-preserving paraphrases that apply to instructions of any domain."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations
from random import Random

from t2da.instructions.number_parser import MASK, MaskedInstruction
from t2da.instructions.units import (
    ATTACHED_UNIT,
    DEGREES,
    UNITS,
    UNITS_BY_SPELLING,
    find_attached_units,
    get_reference_conversion,
)
from t2da.language.slot_labeling import LabeledInstruction

PREFIXES = (
    "please", "could you", "can you", "would you", "kindly", "now", "next,", "ok,", "okay, now", "hey,",
    "i want you to", "i need you to", "try to", "i'd like you to", "your task is to", "task:",
    "instruction:", "robot,", "go ahead and", "let's", "just", "um,", "would you please", "hi! could you",
    "you should", "make sure to", "all right, time to",
)  # fmt: skip
SUFFIXES = (
    ", please", "please", "now", "for me", ", thanks", ". thank you", "if you can", ", ok",
    "when you are ready", "this time", ". thanks!", "right away", ", would you", "for now",
)  # fmt: skip
HEDGES = ("about", "around", "roughly", "exactly", "approximately")
DROPPABLE_WORDS = frozenset(("the", "a", "an", "please", "of", "at", "and", "your", "it"))
STOP_WORDS = DROPPABLE_WORDS | {"to", "by", "for", "then", "now"}
# Chinese and Japanese have no spaced words to drop, so no instruction would ever end in a number.
UNSPACED_ENDING = re.compile(rf"{MASK} ?[\u3040-\u9fff]+[。.!? ]*$")


def paraphrase_template(template: str, rng: Random) -> str:
    """Preserves the order and the units of the numbers."""
    text = template
    if rng.random() < 0.3:
        text = re.sub(r"[()\[\]]", " ", text)
    if rng.random() < 0.4:
        text = " ".join(word for word in text.split() if word not in DROPPABLE_WORDS or rng.random() < 0.5)
    if rng.random() < 0.15:
        text = re.sub(rf"(?<=[a-z] ){MASK}", f"{rng.choice(HEDGES)} {MASK}", text, count=1)
    if UNSPACED_ENDING.search(text) and rng.random() < 0.2:
        text = UNSPACED_ENDING.sub(MASK, text)
    text = text.rstrip(".!? ")
    if rng.random() < 0.5:
        text = f"{rng.choice(PREFIXES)} {text.removeprefix('please ')}"
    if rng.random() < 0.35:
        text = f"{text} {rng.choice(SUFFIXES)}"
    return " ".join(text.split()) + rng.choice(("", "", "", ".", "!", "?"))


def paraphrase_instruction(
    instruction: LabeledInstruction, references: Mapping[str, str], rng: Random
) -> LabeledInstruction:
    """Also changes the units and the order of the numbers, where the instruction allows."""
    template, values, roles = (
        instruction.masked.template,
        list(instruction.masked.values),
        list(instruction.roles),
    )
    new_spellings = {}
    for index, (unit, offset) in enumerate(
        zip(find_attached_units(template), instruction.masked.offsets, strict=True)
    ):
        role = roles[index]
        if unit and role and role.slot is not None and rng.random() < 0.5:
            new_unit = unit if unit == DEGREES else rng.choice([u for u in UNITS if u.family == unit.family])
            new_spellings[offset] = rng.choice(new_unit.spellings)
            scale, shift = unit.get_conversion(UNITS_BY_SPELLING[new_spellings[offset]])
            values[index] = values[index] * scale + shift
            roles[index] = replace(role, conversion=get_reference_conversion(new_unit, references))
    template = ATTACHED_UNIT.sub(
        lambda match: f"{MASK} {new_spellings.get(match.start(), match[1])}", template
    )
    order = list(range(len(values)))
    if len(values) > 1 and rng.random() < 0.5:
        template, order = _shuffle_clauses(template, rng) or (template, order)
    masked = MaskedInstruction(paraphrase_template(template, rng), tuple(values[index] for index in order))
    return LabeledInstruction(instruction.task, masked, tuple(roles[index] for index in order))


def _shuffle_clauses(template: str, rng: Random) -> tuple[str, list[int]] | None:
    """Reorder "set speed to # and height to #", so that roles depend on keywords, not position.

    Returns the template and the permutation of its numbers, or None unless each has a distinct keyword.
    """
    text = template.rstrip(".!? ")
    parts = re.split(r",? and then |,? and |,? then | with |[,;] ", text)
    if len(parts) == 1:  # "speed # height #"
        parts = (
            re.sub(f"{ATTACHED_UNIT.pattern}|{MASK}", lambda match: f"{match[0]}\n", text).strip().split("\n")
        )
    clauses = [part.split() for part in parts]
    prefix: list[str] = []
    while clauses and MASK not in clauses[0]:
        prefix += clauses.pop(0)
    if len(clauses) < 2 or any(clause.count(MASK) != 1 for clause in clauses):
        return None
    if rng.random() < 0.7:  # the first clause's extra words are usually the verb, which stays in front
        verb_length = max(clauses[0].index(MASK) - clauses[1].index(MASK), 0)
        prefix, clauses[0] = prefix + clauses[0][:verb_length], clauses[0][verb_length:]
    keywords = [_get_clause_keywords(" ".join(clause)) for clause in clauses]
    if any(first <= second for first, second in permutations(keywords, 2)):
        return None
    order = rng.sample(range(len(clauses)), len(clauses))
    joined = rng.choice((" and ", " , ", " ")).join(" ".join(clauses[index]) for index in order)
    return " ".join([*prefix, joined]), order


def _get_clause_keywords(clause: str) -> set[str]:
    """The content words and unit families that identify the number in `clause`."""
    words = set(filter(str.isalpha, ATTACHED_UNIT.sub("", clause).split())) - STOP_WORDS
    return words | {unit.family for unit in find_attached_units(clause) if unit}
