"""Match an instruction's content words to a training instruction, and restate it in that one's words."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import dropwhile

import numpy as np

from t2da.instructions.number_parser import MASK, replace_numbers
from t2da.instructions.slots import Role
from t2da.instructions.vocabulary import CONTENT_TYPES, Token, TokenType, Vocabulary
from t2da.schema import StrictModel

MAX_COMPARED_PATTERNS = 100
MAX_PATTERNS = 2000  # beyond this, a pattern is retained only if it has a new trigram of symbols
MAX_LISTED_WORDS = 6

type _Context = tuple[tuple[str, ...], tuple[str, ...]]  # the symbols before and after a keyword


class ParseError(Exception):
    """The message is the reason for refusing the instruction."""


class Pattern(StrictModel):
    """A training instruction, whose numbers and category words can be replaced."""

    template: str
    text: str  # the restatement, with the numbers that `roles` describe
    roles: tuple[Role, ...] = ()
    values: tuple[float, ...] = ()  # if `template` names a point, such as "the origin": one for each slot

    @property
    def slots(self) -> frozenset[int]:
        """The slots that the numbers of `template` fill."""
        return frozenset(() if self.values else (role.slot for role in self.roles if role.slot is not None))


@dataclass(frozen=True)
class _Entry:
    pattern: Pattern
    tokens: list[Token]
    surface: tuple[str, ...]
    sequence: list[str]  # of symbols
    symbols: frozenset[str]


class PatternIndex:
    """A *symbol* is a content word's concept or, for a category word, the name of its category."""

    def __init__(
        self, patterns: Iterable[Pattern], vocabulary: Vocabulary, categories: Sequence[Sequence[str]]
    ) -> None:
        """Of the `patterns` that differ only in fillers and category words, the first is retained."""
        self.vocabulary = vocabulary
        self.categories = {f"<{words[0]}>": words for words in categories}
        self._category_names = {word: name for name, words in self.categories.items() for word in words}
        self._entries: dict[tuple[str, ...], _Entry] = {}
        self._by_slots: dict[frozenset[int], list[_Entry]] = defaultdict(list)
        self._trigrams: set[tuple[frozenset[int], tuple[str, ...]]] = set()
        for pattern in patterns:
            tokens = vocabulary.tokenize(pattern.template)
            surface, symbols = self._get_surface(tokens), self._get_symbols(tokens)
            trigrams = {(pattern.slots, trigram) for trigram in list_trigrams(symbols)}
            is_redundant = len(self._entries) >= MAX_PATTERNS and trigrams <= self._trigrams
            if surface not in self._entries and not is_redundant:
                self._entries[surface] = entry = _Entry(pattern, tokens, surface, symbols, frozenset(symbols))
                self._by_slots[pattern.slots].append(entry)
                self._trigrams |= trigrams

    @property
    def patterns(self) -> tuple[Pattern, ...]:
        return tuple(entry.pattern for entry in self._entries.values())

    @property
    def slot_sets(self) -> list[frozenset[int]]:
        return list(self._by_slots)

    @property
    def has_only_named_points(self) -> bool:
        """Whether no pattern without numbers is a task of its own."""
        return all(entry.pattern.values for entry in self._by_slots.get(frozenset(), ()))

    def find_exact(self, tokens: Sequence[Token]) -> Pattern | None:
        """The pattern that differs from `tokens` only in fillers and category words."""
        entry = self._entries.get(self._get_surface(tokens))
        return entry.pattern if entry else None

    def find_nearest(
        self,
        tokens: Sequence[Token],
        slots: frozenset[int],
        strict: bool,
        neutral: frozenset[str] = frozenset(),
    ) -> Pattern | None:
        """The most similar pattern with the same symbols, apart from those that every pattern has.

        Unless `strict`, only the categories must be the same. If there are `neutral` symbols, they are
        ignored, and the others must be in the same order. Returns None for a new combination, which has no
        pattern: a compound of familiar trigrams, or a familiar substitution. Raises ParseError otherwise.
        """
        sequence, entries = self._get_symbols(tokens), self._by_slots[slots]
        symbols = frozenset(sequence)
        optional = frozenset.intersection(*(entry.symbols for entry in entries))
        if not strict:
            optional = optional.union(*(entry.symbols for entry in entries))
        optional = optional.union(neutral).difference(self.categories)
        if not symbols and not slots:
            raise ParseError("it is unlike anything that the agent was trained to do")
        candidates = [entry for entry in entries if entry.symbols - optional == symbols - optional]
        if neutral:  # "north north east" is not "east north east"
            required = [symbol for symbol in sequence if symbol not in optional]
            candidates = candidates if required else [e for e in candidates if e.sequence == sequence]
            candidates = [e for e in candidates if [s for s in e.sequence if s not in optional] == required]
        conflict = self._find_conflict(tokens)
        if matches := [
            e for e in candidates if e.sequence == sequence or not (conflict or self._has_repeats(e))
        ]:
            surface = self._get_surface(tokens)
            nearest = max(
                matches[:MAX_COMPARED_PATTERNS],
                key=lambda entry: (
                    len(entry.symbols & symbols),
                    SequenceMatcher(None, surface, entry.surface).ratio(),
                ),
            )
            self._check_order(tokens, nearest)
            return nearest.pattern
        is_compound = len(symbols) < len(sequence)
        if is_compound and all((slots, trigram) in self._trigrams for trigram in list_trigrams(sequence)):
            return None
        if conflict:
            raise ParseError(f"it has both {conflict[0]!r} and {conflict[1]!r}")
        if self.slot_sets == [frozenset()] and self._is_substitution(sequence):
            return None
        raise ParseError(self._describe_mismatch(tokens, entries, optional))

    def restate(self, pattern: Pattern, tokens: Sequence[Token], values: np.ndarray) -> str:
        """The text of `pattern` with the slot `values` and the category words of `tokens`."""
        numbers = [
            None if role.slot is None else role.invert_value(values[role.slot]) for role in pattern.roles
        ]
        text, position = replace_numbers(pattern.text, numbers), 0
        given: dict[str, list[Token]] = defaultdict(list)
        for token in tokens:
            given[self._get_symbol(token)].append(token)
        for old in [] if pattern.values else self.vocabulary.tokenize(pattern.template):
            if old.type is TokenType.CATEGORY:
                queue = given[self._get_symbol(old)]
                new = self.vocabulary.get_trained_source(queue.pop(0) if len(queue) > 1 else queue[0]).strip()
                word = re.compile(rf"(?<![a-z]){re.escape(old.source.strip())}(?![a-z])", re.IGNORECASE)
                if not (match := word.search(text, position)):  # normalization changed its characters
                    raise ParseError(f"{new!r} cannot replace {old.phrase!r} in {pattern.text!r}")
                new = match[0] if match[0].lower() == new else new
                text, position = text[: match.start()] + new + text[match.end() :], match.start() + len(new)
        return text

    def _get_symbol(self, token: Token) -> str:
        concept = self.vocabulary.get_concept(token)
        return self._category_names.get(concept, concept)

    def _get_symbols(self, tokens: Sequence[Token]) -> list[str]:
        return [self._get_symbol(token) for token in tokens if token.type in CONTENT_TYPES]

    def _get_surface(self, tokens: Sequence[Token]) -> tuple[str, ...]:
        return tuple(
            self._get_symbol(token) if token.type is TokenType.CATEGORY else token.phrase
            for token in strip_fillers(tokens)
        )

    @cached_property
    def _alternatives(self) -> dict[_Context, set[str]]:
        return _group_keywords((entry.tokens for entry in self._entries.values()), self._get_symbol)

    def _is_substitution(self, sequence: Sequence[str]) -> bool:
        """Whether it is a pattern with one keyword replaced, and two other patterns differ in the same way.

        Given "wash cup", "wash plate" and "dry cup", "dry plate" is one.
        """
        return any(
            symbol in keywords and not keywords.isdisjoint(replaced)
            for index, symbol in enumerate(sequence)
            if (replaced := self._alternatives.get((tuple(sequence[:index]), tuple(sequence[index + 1 :]))))
            for keywords in self._alternatives.values()
        )

    def _has_repeats(self, entry: _Entry) -> bool:
        """Whether it has a category twice, so that the order of its words matters."""
        return any(entry.sequence.count(name) > 1 for name in entry.symbols if name in self.categories)

    def _check_order(self, tokens: Sequence[Token], entry: _Entry) -> None:
        """Refuse "put the tray on the red block" if `entry` has its color before any preposition."""
        content = [token for token in entry.tokens if token.type in CONTENT_TYPES]
        governed = self._get_symbols(list(dropwhile(lambda t: t.type is not TokenType.PREPOSITION, content)))
        content = [token for token in tokens if token.type in CONTENT_TYPES]
        for trigram in zip(content, content[1:], content[2:], strict=False):
            is_phrase = [t.type for t in trigram] == [
                TokenType.PREPOSITION,
                TokenType.CATEGORY,
                TokenType.KEYWORD,
            ]
            if is_phrase and self._get_symbol(trigram[1]) not in governed:
                raise ParseError(
                    f"no training instruction has {trigram[1].phrase!r} after {trigram[0].phrase!r}"
                )

    def _find_conflict(self, tokens: Sequence[Token]) -> tuple[str, str] | None:
        """Two different words of one category."""
        first_tokens: dict[str, Token] = {}
        for token in tokens:
            if token.type is TokenType.CATEGORY:
                first = first_tokens.setdefault(self._get_symbol(token), token)
                if self.vocabulary.get_concept(first) != self.vocabulary.get_concept(token):
                    return first.phrase, token.phrase
        return None

    def _describe_mismatch(
        self, tokens: Sequence[Token], entries: Sequence[_Entry], optional: frozenset[str]
    ) -> str:
        symbols = frozenset(self._get_symbols(tokens))
        if missing := {entry.symbols - symbols - optional for entry in entries if symbols <= entry.symbols}:
            options = [
                " and ".join(
                    " or ".join(map(repr, self.categories.get(symbol, [symbol])[:MAX_LISTED_WORDS]))
                    for symbol in sorted(option)
                )
                for option in sorted(missing, key=lambda option: (len(option), sorted(option)))[:2]
            ]
            return f"it lacks {'; or else '.join(options)}" if options[0] else "its words are in a new order"
        nearest = max(entries, key=lambda entry: len(entry.symbols & symbols))
        extra = [t.phrase for t in tokens if self._get_symbol(t) in symbols - nearest.symbols]
        return f"no training instruction combines {extra[0]!r} with the rest of it"


def strip_fillers(tokens: Sequence[Token]) -> list[Token]:
    """Also strips the punctuation that then starts or ends the instruction."""
    stripped = [token for token in tokens if token.type is not TokenType.FILLER]
    for index in (0, -1):
        while stripped and stripped[index].phrase in ",.!?:;-":
            stripped.pop(index)
    return stripped


def list_trigrams(items: Sequence[str]) -> list[tuple[str, ...]]:
    """One centered on each item, padded at both ends."""
    padded = ["", *items, ""]
    return list(zip(padded, padded[1:], padded[2:], strict=False))


def _group_keywords(
    instructions: Iterable[Sequence[Token]], get_symbol: Callable[[Token], str]
) -> dict[_Context, set[str]]:
    """The symbols of the keywords in each context of content words and numbers."""
    alternatives: dict[_Context, set[str]] = defaultdict(set)
    for instruction in instructions:
        tokens = [token for token in instruction if token.type in CONTENT_TYPES or token.phrase == MASK]
        symbols = tuple(map(get_symbol, tokens))
        for index, token in enumerate(tokens):
            if token.type is TokenType.KEYWORD:
                alternatives[symbols[:index], symbols[index + 1 :]].add(symbols[index])
    return alternatives


def find_categories(templates: Iterable[str], vocabulary: Vocabulary) -> list[list[str]]:
    """Sets of keywords that replace each other in instructions whose other content words are the same."""
    alternatives = _group_keywords(map(vocabulary.tokenize, set(templates)), vocabulary.get_concept)
    categories: dict[str, frozenset[str]] = {}  # by concept
    for concepts in alternatives.values():
        if len(concepts) > 1:
            merged = frozenset(concepts).union(*{categories[each] for each in concepts if each in categories})
            categories |= dict.fromkeys(merged, merged)
    return sorted(map(sorted, set(categories.values())))
