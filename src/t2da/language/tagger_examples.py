"""Paraphrases and hard negatives of a dataset's instructions, generated from the frames in frames.toml."""

import re
from collections import defaultdict
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from t2da.data.strings import expand_template
from t2da.instructions.number_parser import MASK
from t2da.instructions.patterns import list_trigrams, strip_fillers
from t2da.instructions.vocabulary import (
    CONTENT_TYPES,
    NOUN_TYPES,
    PERIOD,
    Token,
    TokenType,
    Vocabulary,
    load_resource,
    make_gerund,
    split_words,
)

_REFERENCE = re.compile(r"\$([a-z_]+)")
_VERB_TYPES = (TokenType.VERB, TokenType.IMPLIED_VERB)
# Of the negatives with a blocked word. The parser refuses those anyway, so they only teach similar words.
BLOCKED_FRACTION = 0.2
MAX_ATTEMPTS = 10
MAX_LENGTH = 16  # tokens; longer instructions are sampled only if there are too few others


class Example(NamedTuple):
    tokens: list[Token]
    suspects: list[bool]  # the tokens that make it a negative; none in a paraphrase


class ExampleSampler:
    def __init__(
        self,
        templates: Sequence[str],
        paraphrases: Sequence[str],
        vocabulary: Vocabulary,
        slot_count: int,
        any_words: Sequence[str],
    ) -> None:
        """`paraphrases` are only used whole, unlike `templates`. `any_words` samples the language's words."""
        self.vocabulary, self.slot_count = vocabulary, slot_count
        self.instructions = [strip_fillers(vocabulary.tokenize(template)) for template in templates]
        self.instructions = [tokens for tokens in self.instructions if tokens] or [vocabulary.tokenize(MASK)]
        self.trigrams = {
            trigram for tokens in self.instructions for trigram in list_trigrams([t.phrase for t in tokens])
        }
        short = [tokens for tokens in self.instructions if len(tokens) <= MAX_LENGTH]
        self.instructions = short if 2 * len(short) > len(self.instructions) else self.instructions
        self.imperatives = [tokens for tokens in self.instructions if tokens[0].type in CONTENT_TYPES]
        simple = [tokens for tokens in self.imperatives if all(t.type not in _VERB_TYPES for t in tokens[1:])]
        self.imperatives = simple or self.imperatives
        self.instructions = self.instructions + [vocabulary.tokenize(template) for template in paraphrases]
        self.blocked_words = find_blocked_words(vocabulary)
        self.synonyms: dict[str, list[str]] = defaultdict(list)
        for phrase, concept in vocabulary.synonyms.items():
            self.synonyms[concept] += (
                [] if phrase.split()[0].endswith("ing") and phrase != "bring" else [phrase]
            )
        phrases = vocabulary.phrases
        known = {phrase for type in TokenType if type is not TokenType.CONTEXT for phrase in phrases[type]}
        sections = load_resource("frames.toml").values()
        self.frames = {name: text.strip().splitlines() for rules in sections for name, text in rules.items()}
        self.word_lists = {
            "any": [word for word in any_words if word not in known] or ["other"],
            "filler": [phrase for phrase in phrases[TokenType.FILLER] if MASK not in phrase],
            "identifier": vocabulary.identifiers,
            "noun": phrases[TokenType.IMPLIED_NOUN] or ["robot"],
            "keyword": [word for tokens in self.instructions for word in _find_keywords(tokens)] or ["other"],
        }
        self.implied_verbs = [verb for verb in phrases[TokenType.IMPLIED_VERB] if "ing" not in verb[2:]]

    def sample_pair(self, rng: Random) -> tuple[Example, Example]:
        """A paraphrase and a negative of one instruction."""
        fields = self._sample_fields(rng)
        tokens = self._tokenize_in_context(fields["command"], fields, rng)
        paraphrase = Example(tokens, [False] * len(tokens))
        words = set(split_words(" ".join(fields.values())))
        for _ in range(MAX_ATTEMPTS):
            text, may_be_valid = self._sample_negative(fields, rng)
            added = set(split_words(text)) - words
            is_useful = added.isdisjoint(self.blocked_words) or rng.random() < BLOCKED_FRACTION
            if is_useful and not (may_be_valid and self._is_trained_wording(text, added)):
                break
        tokens = self._tokenize_in_context(text, fields, rng)
        suspects = [not added.isdisjoint(token.phrase.split()) for token in tokens]
        return paraphrase, Example(tokens, suspects if any(suspects) else [True] * len(tokens))

    def _tokenize_in_context(self, text: str, fields: dict[str, str], rng: Random) -> list[Token]:
        prefix, suffix = (
            " ".join(self._expand(f"${rule}", fields, rng) for _ in range(rng.choice(counts)))
            for rule, counts in (("prefix", (0, 0, 0, 0, 0, 1, 1, 1, 2)), ("suffix", (0, 0, 0, 1)))
        )
        ending = rng.choice(("", "", "", ".", ".", "!", "?" if prefix else ""))
        return self.vocabulary.tokenize(f"{prefix} {text} {suffix}{ending}", self.slot_count) or [PERIOD]

    def _is_trained_wording(self, text: str, added: set[str]) -> bool:
        """Whether training instructions have each `added` word in the same context, as in "go up by #"."""
        phrases = [token.phrase for token in strip_fillers(self.vocabulary.tokenize(text))]
        trigrams = [trigram for trigram in list_trigrams(phrases) if trigram[1] in added or not added]
        return bool(trigrams) and self.trigrams.issuperset(trigrams)

    def _sample_fields(self, rng: Random) -> dict[str, str]:
        """The parts of a random instruction that frames refer to."""
        tokens = rng.choice(self.imperatives or self.instructions)
        verb, rest = self._reword(tokens[:1], rng), tokens[1:]
        if self.implied_verbs and tokens[0].type in _VERB_TYPES and rng.random() < 0.25:
            verb = rng.choice(self.implied_verbs)
        split = next((i for i, token in enumerate(rest) if token.type is TokenType.PREPOSITION), None)
        parts: tuple[list[Token], ...]
        if split is None or any(token.type in (TokenType.NUMBER, *_VERB_TYPES) for token in rest[:split]):
            parts = [], [], rest
        else:
            parts = rest[:split], rest[split : split + 1], rest[split + 1 :]
        object_, to, goal = (self._reword(part, rng) for part in parts)
        fields = {"verb": verb, "verbing": make_gerund(verb), "to": to, "goal": goal}
        fields |= {"rest": f"{object_} {to} {goal}", "object": object_ or rng.choice(("", "it", "the robot"))}
        unit = next((token.phrase for token in tokens if token.type is TokenType.UNIT), "")
        fields["amount"] = f"{MASK} {unit}"
        fields["command"] = self._reword(rng.choice(self.instructions), rng)
        if rng.random() < 0.7:
            fields["command"] = self._expand("$paraphrase", fields, rng)
        return fields

    def _reword(self, tokens: Sequence[Token], rng: Random) -> str:
        """Substitute synonyms, drop articles and units, and move a category word after its noun."""
        phrases = []
        for token in tokens:
            synonyms = self.synonyms.get(self.vocabulary.get_concept(token))
            is_dropped = (token.phrase in ("the", "a") or token.type is TokenType.UNIT) and rng.random() < 0.3
            phrases.append(rng.choice(synonyms) if synonyms and rng.random() < 0.5 else token.phrase)
            phrases[-1] *= not is_dropped
        for index, token in enumerate(tokens[:-1]):
            is_pair = (token.type, tokens[index + 1].type) == (TokenType.CATEGORY, TokenType.KEYWORD)
            if is_pair and rng.random() < 0.35:
                fields = {"adjective": phrases[index], "head": phrases[index + 1]}
                phrases[index : index + 2] = self._expand("$noun_phrase", fields, rng), ""
        return " ".join(phrases)

    def _sample_negative(self, fields: dict[str, str], rng: Random) -> tuple[str, bool]:
        """A negative, and whether some datasets use its wording for valid instructions."""
        tokens = self.vocabulary.tokenize(fields["command"])
        phrases, number_count = [token.phrase for token in tokens], fields["command"].count(MASK)
        choice = rng.random()
        if choice < 0.1 and tokens:
            content = [i for i, token in enumerate(tokens) if token.type in (*CONTENT_TYPES, *NOUN_TYPES)]
            index, is_replaced = rng.choice(content or [0]), rng.random() < 0.7
            phrases[index : index + is_replaced] = [rng.choice(self.word_lists["any"])]
            return " ".join(phrases), False
        if choice < 0.115 and MASK not in fields["goal"] and fields["to"]:
            return self._expand("$verb $goal $to $object", fields, rng), True
        if choice < 0.13 and number_count > 1 and MASK in phrases:
            index = rng.choice([i for i, phrase in enumerate(phrases) if phrase == MASK])
            has_unit = any(token.type is TokenType.UNIT for token in tokens[index + 1 : index + 2])
            return " ".join(phrases[:index] + phrases[index + 1 + has_unit :]), False
        if choice < 0.17 and number_count > 1:
            return self._expand("$negative_numbers", fields, rng), False
        rule = "$negative_number" if choice > 0.88 and number_count else "$negative"
        return self._expand(rule, fields, rng), True

    def _expand(self, frame: str, fields: dict[str, str], rng: Random) -> str:
        def resolve_reference(match: re.Match[str]) -> str:
            if (name := match[1]) in self.frames:
                return self._expand(rng.choice(self.frames[name]), fields, rng)
            return fields[name] if name in fields else rng.choice(self.word_lists[name])

        return _REFERENCE.sub(resolve_reference, expand_template(frame, rng))


def find_frame_words(section: str) -> set[str]:
    """The words in a `section` of frames.toml. Those like "don't" are also listed as "dont"."""
    text = " ".join(load_resource("frames.toml")[section].values())
    words = set(re.findall(r"(?<![$\w'])[a-z]+(?:'[a-z]+)?", text))
    return words | {word.replace("'", "") for word in words if word.endswith("n't")}


def find_blocked_words(vocabulary: Vocabulary) -> set[str]:
    """The words of negative frames that neither a paraphrase frame nor `vocabulary` has, such as "cancel"."""
    return find_frame_words("negatives").difference(
        find_frame_words("paraphrases"), *vocabulary.phrases.values()
    )


def _find_keywords(tokens: Sequence[Token]) -> list[str]:
    """The category words, and the words next to a number, such as its direction."""
    tokens = [token for token in tokens if token.type is not TokenType.UNIT]
    return [
        token.phrase
        for index, token in enumerate(tokens)
        if token.type is TokenType.CATEGORY
        or (token.type in NOUN_TYPES and any(t.phrase == MASK for t in tokens[max(index - 1, 0) : index + 2]))
    ]
