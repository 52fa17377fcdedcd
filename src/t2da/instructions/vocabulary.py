"""Every phrase that an agent knows, from its training instructions and the lexicon, and a tokenizer."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from enum import StrEnum, auto
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, NamedTuple

from pydantic import Field

from t2da.instructions.number_parser import MASK
from t2da.instructions.units import DEGREES, UNITS_BY_SPELLING, find_mentioned_units
from t2da.schema import StrictModel

# Chinese and Japanese have no spaces, so each character is a word.
_WORD = re.compile(r"(\s*)((?:(?![\u3040-\u9fff])[\w\u0300-\u036f\u0900-\u0dff])+(?:'[a-z]+)?|\S)")
_BEFORE_UNIT = frozenset((MASK, ")", "]", ">", "(", "[", "in", "ish", "- ish", "or so"))
_DELIMITERS = frozenset(",.:;!-)")
_PLURAL = re.compile(r"[a-z]{3,}s|people")
MIN_SPELLING_SIMILARITY = 0.8


class TokenType(StrEnum):
    UNKNOWN = auto()
    FUNCTION = auto()  # an article, a pronoun or punctuation
    FILLER = auto()  # politeness, or an identifier such as "robot 2"
    NUMBER = auto()
    UNIT = auto()
    VERB = auto()  # this and the next three are the content of the dataset's instructions
    PREPOSITION = auto()
    KEYWORD = auto()
    CATEGORY = auto()  # a keyword with alternatives, such as a color
    IMPLIED_VERB = auto()  # "preheat", if the dataset gives temperatures
    IMPLIED_NOUN = auto()
    CONTEXT = auto()  # only in generated instructions


CONTENT_TYPES = frozenset((TokenType.VERB, TokenType.PREPOSITION, TokenType.KEYWORD, TokenType.CATEGORY))
NOUN_TYPES = frozenset((TokenType.KEYWORD, TokenType.CATEGORY, TokenType.CONTEXT))


class Token(NamedTuple):
    phrase: str  # its words, separated by single spaces
    type: TokenType
    source: str  # its text in the template, with the whitespace before it


PERIOD = Token(".", TokenType.FUNCTION, ".")  # pads a sequence of tokens


class PhraseTable[T]:
    """Looks up the longest phrase that starts at a given word."""

    def __init__(self, entries: Mapping[str, T]) -> None:
        self.entries, self.max_lengths = entries, dict[str, int]()
        for first, *others in map(str.split, entries):
            self.max_lengths[first] = max(self.max_lengths.get(first, 1), len(others) + 1)

    def match_longest(self, words: Sequence[str], start: int) -> str | None:
        for length in range(self.max_lengths.get(words[start], 0), 0, -1):
            if (phrase := " ".join(words[start : start + length])) in self.entries:
                return phrase
        return None


def split_words(text: str) -> list[str]:
    return [word for _, word in _WORD.findall(text)]


_UNITS = PhraseTable(
    {" ".join(split_words(spelling)): unit.name for spelling, unit in UNITS_BY_SPELLING.items()}
    | {
        f"{degrees} {spelling}": unit.name
        for spelling, unit in UNITS_BY_SPELLING.items()
        for degrees in (*DEGREES.spellings, "degs")
        if unit.family == "temperature" and spelling.isalpha()
    }
    | {"'": "'", '"': '"'}  # feet and inches, which the number parser does not convert
)


def get_unit_name(token: Token) -> str:
    return _UNITS.entries[token.phrase]


class Vocabulary(StrictModel):
    phrases: dict[TokenType, tuple[str, ...]]
    synonyms: dict[str, str] = Field({})  # a phrase's concept: the dataset's usual phrase for it
    trained: tuple[str, ...] = ()  # the phrases of the training instructions
    identifiers: tuple[str, ...] = ()  # nouns whose following number is not a quantity

    @cached_property
    def _table(self) -> PhraseTable[TokenType]:
        return PhraseTable({phrase: type for type, phrases in self.phrases.items() for phrase in phrases})

    @cached_property
    def _trained(self) -> frozenset[str]:
        return frozenset(self.trained)

    def get_concept(self, token: Token) -> str:
        return self.synonyms.get(token.phrase, token.phrase)

    def get_trained_source(self, token: Token) -> str:
        """The source of `token`, or a training phrase if `token` is only a synonym of one."""
        if token.phrase in self._trained or token.phrase not in self.synonyms:
            return token.source
        return f" {self.get_concept(token).replace(' - ', '-')}"

    def mark_categories(self, concepts: set[str]) -> "Vocabulary":
        """A copy in which the keywords of these `concepts` are category words."""
        types = {
            phrase: TokenType.CATEGORY if self.synonyms.get(phrase, phrase) in concepts else type
            for phrase, type in self._table.entries.items()
        }
        return Vocabulary(**self.model_dump() | {"phrases": _group_by_type(types)})

    def tokenize(
        self, template: str, slot_count: int | None = None, values: Sequence[float] = ()
    ) -> list[Token]:
        """Identifiers are recognized only if `slot_count` is given. `values` default to integers."""
        matches = _WORD.findall(template)
        words, tokens, start = [word for _, word in matches], list[Token](), 0
        while start < len(words):
            follows_number = tokens and tokens[-1].phrase in _BEFORE_UNIT
            if follows_number and (phrase := _UNITS.match_longest(words, start)):
                type = TokenType.UNIT
            elif phrase := self._table.match_longest(words, start):
                type = self._table.entries[phrase]
            elif possessive := self._split_possessive(*matches[start]):
                tokens += possessive
                start += 1
                continue
            else:
                phrase, type = words[start], TokenType.UNKNOWN
            end = start + phrase.count(" ") + 1
            tokens.append(Token(phrase, type, "".join(map("".join, matches[start:end]))))
            start = end
        number_count = words.count(MASK)
        if slot_count is None or number_count <= min(slot_count, 1):
            return tokens
        return self._merge_identifiers(
            tokens, number_count > slot_count, list(values or [1.0] * number_count)
        )

    def _split_possessive(self, space: str, word: str) -> list[Token]:
        """A known noun and its "'s", which can also mean "is". Empty for any other `word`."""
        noun = word.removesuffix("'s")
        type = self._table.entries.get(noun, TokenType.UNKNOWN)
        if type not in NOUN_TYPES and type is not TokenType.IMPLIED_NOUN:
            return []
        return [Token(noun, type, space + noun), Token("'s", TokenType.FUNCTION, "'s")]

    def _merge_identifiers(self, tokens: list[Token], has_surplus: bool, values: list[float]) -> list[Token]:
        """Make "robot 2" one filler. Unless there are surplus numbers, a delimiter or a verb must follow.

        A surplus count, as in "6 muffins", becomes an unknown word, so the tagger must accept it as an aside.
        """
        merged: list[Token] = []
        for token, first, second in zip(
            tokens, [*tokens[1:], PERIOD], [*tokens[2:], PERIOD, PERIOD], strict=False
        ):
            own_values = [values.pop(0) for _ in range(token.phrase.count(MASK))]
            is_index = token.type is TokenType.NUMBER and own_values[0] >= 0 and own_values[0].is_integer()
            if is_index and merged and merged[-1].phrase in self.identifiers:
                is_delimited = first.type is TokenType.VERB or (
                    first.phrase in _DELIMITERS and second.type is not TokenType.NUMBER
                )
                if is_delimited or (has_surplus and first.type is not TokenType.UNIT):
                    noun = merged.pop()
                    token = Token(f"{noun.phrase} {MASK}", TokenType.FILLER, noun.source + token.source)
            elif (
                is_index
                and has_surplus
                and first.type is TokenType.UNKNOWN
                and _PLURAL.fullmatch(first.phrase)
            ):
                token = token._replace(type=TokenType.UNKNOWN)
            merged.append(token)
        return merged


def suggest_spelling(word: str, phrases: Iterable[str]) -> str | None:
    """The one of `phrases` that is nearest to `word`, preferring one with the same letters."""
    known = [phrase for phrase in phrases if abs(len(phrase) - len(word)) <= 1]
    anagrams = [phrase for phrase in known if sorted(phrase) == sorted(word)]
    matches = get_close_matches(word, anagrams or known, 1, 0.6 if anagrams else MIN_SPELLING_SIMILARITY)
    return matches[0] if matches and word.isalpha() and len(word) > 2 else None


@cache
def load_resource(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def split_phrases(text: str) -> list[str]:
    return [" ".join(phrase.split()) for phrase in text.split(",") if phrase.strip()]


def build_vocabulary(
    originals: Sequence[str], content_templates: Sequence[str] = (), context_templates: Sequence[str] = ()
) -> Vocabulary:
    """`originals` are the dataset's templates. The others are generated, and add content or context words."""
    lexicon, templates = load_resource("lexicon.toml"), [*originals, *content_templates]
    units = {unit for template in set(originals) for unit in find_mentioned_units(template)}
    counts = _count_ngrams(originals)
    used = counts.keys() | {unit.name for unit in units}
    counts += _count_ngrams(content_templates)

    # Later assignments take precedence.
    types = dict.fromkeys(split_phrases(lexicon["function_words"]), TokenType.FUNCTION)
    types |= dict.fromkeys(lexicon["punctuation"], TokenType.FUNCTION) | {MASK: TokenType.NUMBER}
    fillers = [phrase for phrase in split_phrases(lexicon["ambiguous_fillers"]) if phrase not in used]
    for phrases in map(split_phrases, lexicon["adverbs"]):
        fillers += phrases if used.isdisjoint(phrases) else []
    if not any(unit.family == "time" for unit in units):
        fillers += split_phrases(lexicon["deadlines"])
    types |= dict.fromkeys(fillers + split_phrases(lexicon["fillers"]), TokenType.FILLER)
    for topic in lexicon["topics"]:
        if not used.isdisjoint(split_phrases(topic["triggers"])):
            for key, type in (("verbs", TokenType.IMPLIED_VERB), ("nouns", TokenType.IMPLIED_NOUN)):
                types |= {phrase: type for phrase in split_phrases(topic[key]) if phrase not in counts}
    synonyms = {}
    for phrase, (type, concept) in _resolve_synonyms(lexicon, counts).items():
        types[phrase], synonyms[phrase] = type, concept
    if MASK in used:  # any number may follow "to" or "at"
        types = dict.fromkeys(split_phrases(lexicon["prepositions"]), TokenType.FUNCTION) | types
    for phrase, type in list(types.items()):
        if type in (TokenType.VERB, TokenType.IMPLIED_VERB) and (gerund := make_gerund(phrase)) not in counts:
            types.setdefault(gerund, type)
            synonyms |= {gerund: synonyms[phrase]} if phrase in synonyms else {}

    identifiers = tuple(
        noun for noun in split_phrases(lexicon["identifiers"]) if f"{noun} {MASK}" not in used
    )
    trained: set[str] = set()
    for source, type in (
        (templates, TokenType.KEYWORD),
        (context_templates, TokenType.CONTEXT),
    ):
        tokenize = Vocabulary(phrases=_group_by_type(types)).tokenize
        tokens = {token[:2] for template in set(source) for token in tokenize(template)}
        trained |= {phrase for phrase, _ in tokens}
        types |= {phrase: type for phrase, old_type in tokens if old_type is TokenType.UNKNOWN}
    # A group can be activated by part of a longer phrase, as "up" is by "pick up".
    concepts = {synonyms[phrase] for phrase in trained if phrase in synonyms}
    types = {
        phrase: type
        for phrase, type in types.items()
        if phrase not in synonyms or synonyms[phrase] in concepts
    }
    synonyms = {phrase: concept for phrase, concept in synonyms.items() if concept in concepts}
    return Vocabulary(
        phrases=_group_by_type(types),
        synonyms=synonyms,
        trained=tuple(sorted(trained)),
        identifiers=identifiers,
    )


def _count_ngrams(templates: Sequence[str]) -> Counter[str]:
    return Counter(
        " ".join(words[start : start + length])
        for words in map(split_words, set(templates))
        for length in (1, 2, 3)
        for start in range(len(words) - length + 1)
    )


def _resolve_synonyms(lexicon: Mapping[str, Any], counts: Counter[str]) -> dict[str, tuple[TokenType, str]]:
    """The type and the concept of each phrase in a group that the dataset uses. `counts` are its n-grams."""
    groups = [
        (type, split_phrases(line.partition(":")[0]), split_phrases(line.partition(":")[2]))
        for type, lines in (
            (TokenType.VERB, lexicon["verbs"]),
            (TokenType.PREPOSITION, [lexicon["prepositions"]]),
            (TokenType.KEYWORD, lexicon["synonyms"] + lexicon["adverbs"]),
        )
        for line in lines
    ]
    groups.sort(key=lambda group: -sum(phrase in counts for phrase in group[1]))
    primary: dict[str, tuple[TokenType, str]] = {}
    secondary: dict[str, tuple[TokenType, str]] = {}
    for type, heads, others in groups:
        heads = [phrase for phrase in heads if phrase not in primary]
        if used := [phrase for phrase in heads if phrase in counts]:
            entry = (type, max(used, key=counts.__getitem__))
            primary |= dict.fromkeys(heads, entry)
            secondary = dict.fromkeys(others, entry) | secondary
    return secondary | primary


def _group_by_type(types: Mapping[str, TokenType]) -> dict[TokenType, tuple[str, ...]]:
    return {type: tuple(sorted(phrase for phrase in types if types[phrase] is type)) for type in TokenType}


def make_gerund(phrase: str) -> str:
    verb, space, particle = phrase.partition(" ")
    stem = re.sub(r"^([^aeiou]*[aeiou])([bdgmnpt])$", r"\1\2\2", verb).removesuffix("e")
    return f"{stem}ing{space}{particle}"
