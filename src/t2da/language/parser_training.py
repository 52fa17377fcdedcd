"""Build an InstructionParser from a corpus, and train its tagger."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, pairwise, takewhile
from math import ceil
from random import Random

from t2da.instructions.number_parser import MASK
from t2da.instructions.parser import InstructionParser
from t2da.instructions.patterns import Pattern, PatternIndex, find_categories
from t2da.instructions.slots import Role
from t2da.instructions.units import (
    BASE_UNITS,
    DEGREES,
    IDENTITY,
    UNITS,
    UNITS_BY_SPELLING,
    Conversion,
    Unit,
    find_attached_units,
    get_reference_conversion,
)
from t2da.instructions.vocabulary import (
    CONTENT_TYPES,
    PERIOD,
    TokenType,
    Vocabulary,
    build_vocabulary,
    split_words,
)
from t2da.language.corpus import Corpus
from t2da.language.encoder import InstructionEncoder
from t2da.language.slot_labeling import LabeledInstruction
from t2da.language.tagger import Tagger, train_tagger
from t2da.language.tagger_examples import ExampleSampler, find_blocked_words, find_frame_words
from t2da.training.trainer import Trainer

# Of a slot's trained range, on each side. The range that n uniform tasks were sampled from extends
# more than MARGIN_TASKS / n beyond theirs with a probability of about exp(-MARGIN_TASKS).
MIN_MARGIN, MARGIN_TASKS = 0.1, 3.5
MAX_SAMPLE_SIZE = 5000  # instructions for the tagger and the slot names
MAX_WORD_COUNT = 20_000
NAMED_POINT_FRACTION = 0.06  # of the tagger's instructions
MIN_NAME_PRECISION = 0.5  # of a word as a predictor of a slot
MIN_CUE_PRECISION, MIN_SIGN_PRECISION, MIN_CUE_FREQUENCY = 0.85, 0.9, 0.001
_NON_CUE_TYPES = (TokenType.FUNCTION, TokenType.PREPOSITION, TokenType.FILLER, TokenType.UNIT, TokenType.VERB)


def train_parser(corpus: Corpus, encoder: InstructionEncoder, trainer: Trainer) -> InstructionParser:
    """Also adds the trained `tagger` to `encoder`."""
    parser, rng, backbone = build_parser(corpus), Random(trainer.seed), encoder.backbone
    templates = [item.masked.template for item in corpus.originals + corpus.generated]
    templates, named = _sample_at_most(templates, rng), [masked.template for masked, _ in corpus.named_points]
    templates += rng.choices(named, k=ceil(NAMED_POINT_FRACTION * len(templates))) if named else []
    paraphrases = [item.masked.template for item in corpus.paraphrases[: len(templates)]]
    # The first entries of a subword vocabulary are its frequent words.
    pieces = backbone.tokenizer.convert_ids_to_tokens(
        list(range(min(len(backbone.tokenizer), MAX_WORD_COUNT)))
    )
    words = [
        match[1] for piece in pieces if (match := re.fullmatch("[▁Ġ]?([a-z]{2,})(?:</w>)?", piece or ""))
    ]
    sampler = ExampleSampler(templates, paraphrases, parser.vocabulary, len(parser.slot_names), words)
    with trainer.fork_rng("refusal"):
        encoder.tagger = Tagger(backbone.width).to(trainer.device)
    train_tagger(encoder.tagger, sampler, backbone, encoder.settings.steps, trainer)
    return parser


def build_parser(corpus: Corpus) -> InstructionParser:
    slots = corpus.layout.slots
    numeric = [item for item in corpus.generated if item.masked.values]
    numberless = [item for item in corpus.generated if not item.masked.values]
    templates = [item.masked.template for item in corpus.originals]
    vocabulary = build_vocabulary(
        templates,
        # Without numbers, only its words identify a generated instruction's task, so they are content too.
        [item.masked.template for item in numberless]
        + [masked.template for masked, _ in corpus.named_points],
        [item.masked.template for item in numeric],
    )
    categories = find_categories(templates, vocabulary)
    vocabulary = vocabulary.mark_categories({concept for category in categories for concept in category})

    by_content = {
        tuple(t.phrase for t in vocabulary.tokenize(item.masked.template) if t.type in CONTENT_TYPES): item
        for item in sorted(numberless, key=_count_words, reverse=True)  # retains the shortest
    }
    patterns = [
        Pattern(template=item.masked.template, text=item.masked.editable_text, roles=item.roles)
        for item in (
            *sorted(corpus.originals, key=_count_words),
            *sorted(by_content.values(), key=_count_words),
        )
        if None not in item.roles
    ]
    if complete := next((pattern for pattern in patterns if len(pattern.slots) == len(slots.required)), None):
        patterns += [
            complete.model_copy(update={"template": masked.template, "values": values})
            for masked, values in corpus.named_points
        ]

    words, own_words = (
        set(split_words(" ".join({item.masked.template for item in items if item.masked.values})))
        for items in (numeric, corpus.originals)
    )
    number_context = [
        phrase
        for type in (TokenType.KEYWORD, TokenType.CATEGORY, TokenType.VERB)
        for phrase in set(vocabulary.phrases[type]).intersection(vocabulary.trained)
        if words.issuperset(phrase.split()) and not own_words.issuperset(phrase.split())
    ]
    labeled = [item for item in corpus.originals + numeric if None not in item.roles]
    units = _find_slot_units(labeled, len(slots.required))
    return InstructionParser(
        vocabulary=vocabulary,
        blocked_words=sorted(find_blocked_words(vocabulary)),
        paraphrase_words=sorted(find_frame_words("paraphrases")),
        neutral_symbols=_find_neutral_symbols(templates, numberless, vocabulary) if slots.required else (),
        patterns=PatternIndex(patterns, vocabulary, categories).patterns,
        categories=categories,
        number_context=sorted(number_context),
        is_text_informative=corpus.is_text_informative,
        slot_names=_name_slots(_sample_at_most(labeled, Random(0)), units, vocabulary) or slots.default_names,
        slot_units=[_list_conversions(seen, dict(slots.references)) for seen in units],
        zero_if_omitted=sorted({slot for item in labeled for slot in slots.find_omitted(item.roles)}),
        cues=_find_cues([item for item in labeled if slots.find_omitted(item.roles)], vocabulary),
        slot_ranges=slots.ranges,
        margin=max(MIN_MARGIN, MARGIN_TASKS / len({item.task for item in corpus.originals})),
    )


def _count_words(item: LabeledInstruction) -> int:
    return len(item.masked.template.split())


def _sample_at_most[T](items: list[T], rng: Random) -> list[T]:
    return rng.sample(items, min(len(items), MAX_SAMPLE_SIZE))


def _find_neutral_symbols(
    templates: Sequence[str], numberless: Sequence[LabeledInstruction], vocabulary: Vocabulary
) -> list[str]:
    """The concepts in all `templates`, and the verbs and prepositions in most tasks' `numberless` ones."""
    shared = set.intersection(
        *(
            {vocabulary.get_concept(t) for t in vocabulary.tokenize(template) if t.type in CONTENT_TYPES}
            for template in set(templates)
        )
    )
    tasks: dict[str, set[int]] = defaultdict(set)
    for item in numberless:
        for token in vocabulary.tokenize(item.masked.template):
            if token.type in (TokenType.VERB, TokenType.PREPOSITION):
                tasks[vocabulary.get_concept(token)].add(item.task)
    task_count = len({item.task for item in numberless})
    return sorted(shared.union(c for c, users in tasks.items() if len(users) > max(task_count / 2, 1)))


def _find_slot_units(instructions: Sequence[LabeledInstruction], slot_count: int) -> list[set[Unit]]:
    """Each slot's units, of its most frequent family only: in "0.3 S", S is south, not seconds."""
    families: list[dict[str, list[Unit]]] = [defaultdict(list) for _ in range(slot_count)]
    for item in instructions:
        for role, unit in zip(item.roles, find_attached_units(item.masked.template), strict=True):
            if unit and role and role.slot is not None:
                families[role.slot][unit.family].append(unit)
    return [set(max(units.values(), key=len, default=())) for units in families]


def _list_conversions(seen: set[Unit], references: dict[str, str]) -> dict[str, Conversion]:
    """The units that a slot accepts, given those `seen` in training."""
    celsius = UNITS_BY_SPELLING["celsius"]
    if not seen:
        return dict.fromkeys([*(unit.name for unit in BASE_UNITS.values()), DEGREES.name], IDENTITY)
    if seen == {DEGREES}:  # an angle or a temperature, so it cannot be converted
        conversion = get_reference_conversion(DEGREES, references)
        return {DEGREES.name: conversion, celsius.name: conversion}
    family = next(iter(seen)).family
    conversions = {u.name: get_reference_conversion(u, references) for u in UNITS if u.family == family}
    return conversions | ({DEGREES.name: IDENTITY} if family == celsius.family else {})


def _find_cues(
    instructions: Sequence[LabeledInstruction], vocabulary: Vocabulary
) -> dict[str, tuple[int, int]]:
    """The words near a number that predict its slot, as "x" does, and perhaps its sign, as "left" does."""
    roles: dict[str, list[Role]] = defaultdict(list)
    for item in instructions:
        tokens = [
            token
            for token, following in pairwise([*vocabulary.tokenize(item.masked.template), PERIOD])
            if (token.type not in _NON_CUE_TYPES or token.phrase in ".,")
            and (token.type is TokenType.NUMBER or following.type is not TokenType.PREPOSITION)  # "down to"
        ]
        positions = [index for index, token in enumerate(tokens) if token.type is TokenType.NUMBER]
        for position, role in zip(positions, item.roles, strict=False):
            neighbors = tokens[max(position - 1, 0) : position], tokens[position + 1 : position + 3]
            for token in chain(
                *(takewhile(lambda t: t.type is not TokenType.FUNCTION, n) for n in neighbors)
            ):
                roles[vocabulary.get_concept(token)] += [role] if role and role.slot is not None else []
    cues = {}
    for word, examples in roles.items():
        if len(examples) > MIN_CUE_FREQUENCY * len(instructions):
            [(slot, slot_count)] = Counter(role.slot for role in examples).most_common(1)
            [(sign, sign_count)] = Counter(role.sign for role in examples if role.slot == slot).most_common(1)
            if slot is not None and slot_count >= MIN_CUE_PRECISION * len(examples):
                cues[word] = slot, sign if sign_count >= MIN_SIGN_PRECISION * slot_count else 0
    return cues


def _name_slots(
    instructions: Sequence[LabeledInstruction], units: Sequence[set[Unit]], vocabulary: Vocabulary
) -> list[str] | None:
    """By the families of their units, or else by the words that precede their numbers, if those differ."""
    by_family = [
        DEGREES.name if seen == {DEGREES} else min((u.family for u in seen), default="") for seen in units
    ]
    counts: dict[str, Counter[int | None]] = defaultdict(Counter)
    for item in instructions:
        for role, text in zip(item.roles, item.masked.template.split(MASK), strict=False):
            tokens = vocabulary.tokenize(f"{MASK} {re.split(r'[,;]| and ', text)[-1]}")[1:]
            if role and (words := [token.phrase for token in tokens if token.type not in _NON_CUE_TYPES]):
                counts[words[-1]][role.slot if role.sign > 0 else None] += 1
    by_word = []
    for slot in range(len(units)):
        precise = {word: n[slot] for word, n in counts.items() if n[slot] > MIN_NAME_PRECISION * n.total()}
        frequent = [word for word in precise if 2 * precise[word] >= max(precise.values())]
        by_word.append(min(frequent, key=len, default=""))
    for names in (by_family, by_word):
        if all(names) and len(set(names)) == len(names):
            return names
    return None
