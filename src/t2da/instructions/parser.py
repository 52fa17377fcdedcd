"""Accept an instruction only if every word and number is accounted for, and restate it in training words."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np

from t2da.instructions.encoder import BaseEncoder, EncodedInstruction
from t2da.instructions.number_parser import MASK, MaskedInstruction, describe_ambiguity, mask_numbers
from t2da.instructions.patterns import ParseError, Pattern, PatternIndex, strip_fillers
from t2da.instructions.slots import Role, SlotValues, fill_slots, find_range_error
from t2da.instructions.units import IDENTITY, Conversion
from t2da.instructions.vocabulary import (
    NOUN_TYPES,
    PERIOD,
    Token,
    TokenType,
    Vocabulary,
    get_unit_name,
    suggest_spelling,
)
from t2da.schema import StrictModel

MIN_ROLE_CONFIDENCE = 0.8
MAX_LOGIT, MAX_LOGIT_WITH_UNKNOWN_WORDS = -0.75, -1.25  # of the tagger
MAX_UNKNOWN_WORDS = 6
_CLAUSE_DELIMITERS = frozenset((*",.;:!?()[]-—", "so"))
_COMMAND_TYPES = frozenset((TokenType.VERB, TokenType.KEYWORD, TokenType.CATEGORY, TokenType.NUMBER))
_NAME = re.compile(r"[\w,] ([A-Z][a-z]{2,})\b")  # capitalized inside a sentence
_FRAME_NAME = "sam"  # one of the names in frames.toml
_WORD_AND_ONE = re.compile(r"\b([a-z]+) one\b(?! (?:hundred|thousand|point))", re.IGNORECASE)


@dataclass(frozen=True)
class ParseResult:
    restatement: str  # the instruction as given, if it is refused
    encoded: EncodedInstruction  # of the restatement
    refusal_reason: str | None = None


@dataclass(frozen=True)
class _Tokenized:
    tokens: list[Token]
    simplified: MaskedInstruction  # without fillers and unknown words, and with synonyms replaced
    ambiguous: str | None
    names: frozenset[str]  # lowercase
    exact_pattern: Pattern | None  # if it differs from one only in numbers, category words and fillers


class InstructionParser(StrictModel):
    """Its weights are the encoder's `tagger`."""

    vocabulary: Vocabulary
    blocked_words: tuple[str, ...]  # never an aside, whatever the tagger says
    paraphrase_words: tuple[str, ...] = ()  # the only unknown words that can be inside a command
    neutral_symbols: tuple[str, ...] = ()  # do not change a named value, as "walk" in "walk north"
    patterns: tuple[Pattern, ...]
    categories: tuple[tuple[str, ...], ...]
    number_context: tuple[str, ...]  # keywords that generated instructions use to describe a number
    is_text_informative: bool  # False if the numbers alone identify a task
    slot_names: tuple[str, ...]
    slot_units: tuple[dict[str, Conversion], ...]
    zero_if_omitted: tuple[int, ...]  # slots
    cues: dict[str, tuple[int, int]]  # a word's slot, and its sign or 0; learned where a slot is omitted
    slot_ranges: tuple[tuple[float, float], ...]
    margin: float  # of a slot's range, on each side

    @cached_property
    def _index(self) -> PatternIndex:
        return PatternIndex(self.patterns, self.vocabulary, self.categories)

    def parse_instructions(self, texts: Sequence[str], encoder: BaseEncoder) -> list[ParseResult]:
        tokenized = list(map(self._tokenize_instruction, texts))
        numeric = [item.simplified for item in tokenized if item.simplified.values and not item.exact_pattern]
        predictions = {result.masked: result.quantities for result in encoder.encode_masked(numeric)}
        restatements, values, reasons = list(texts), {}, {}
        for index, item in enumerate(tokenized):
            prediction = predictions.get(item.simplified, SlotValues(np.empty(0)))
            try:
                restatements[index], values[index] = self._parse_tokens(item, prediction, encoder)
            except ParseError as error:
                reasons[index] = str(error)
        encoded = encoder.encode_masked(list(map(mask_numbers, restatements)), values)
        return list(map(ParseResult, restatements, encoded, map(reasons.get, range(len(texts)))))

    def _tokenize_instruction(self, text: str) -> _Tokenized:
        def replace_pronoun(match: re.Match[str]) -> str:
            """In "the red one", "one" is not a number."""
            [*_, previous] = self.vocabulary.tokenize(match[1].lower())
            is_pronoun = previous.type is TokenType.CATEGORY or previous.phrase == "the"
            return f"{match[1]} item" if is_pronoun else match[0]

        masked = mask_numbers(_WORD_AND_ONE.sub(replace_pronoun, text))
        tokens = self.vocabulary.tokenize(masked.template, len(self.slot_names), masked.values)
        owners = [token for token in tokens for _ in range(token.phrase.count(MASK))]
        values = tuple(v for v, t in zip(masked.values, owners, strict=True) if t.type is TokenType.NUMBER)
        known = strip_fillers([token for token in tokens if token.type is not TokenType.UNKNOWN])
        template = "".join(map(self.vocabulary.get_trained_source, known)).strip()
        pattern = self._index.find_exact(tokens)
        pattern = pattern if pattern and pattern.template.count(MASK) == len(values) else None
        names = frozenset(name.lower() for name in _NAME.findall(text))
        return _Tokenized(tokens, MaskedInstruction(template, values), masked.ambiguous, names, pattern)

    def _parse_tokens(
        self, item: _Tokenized, prediction: SlotValues, encoder: BaseEncoder
    ) -> tuple[str, np.ndarray]:
        """The restatement and the slot values."""
        tokens, numbers = item.tokens, item.simplified.values
        if not any(re.search(rf"\w|{MASK}", token.phrase) for token in tokens):
            raise ParseError("it is empty")
        if item.ambiguous:
            raise ParseError(describe_ambiguity(item.ambiguous))
        if pattern := item.exact_pattern:
            values = fill_slots(pattern.roles[: len(numbers)], numbers, len(self.slot_names))
        else:
            self._check_words(tokens, item.names, encoder)
            try:
                values = fill_slots(self._assign_roles(item, prediction), numbers, len(self.slot_names))
                self._fill_omitted(values, tokens)
                pattern = self._find_pattern(tokens, frozenset(np.flatnonzero(~np.isnan(values)).tolist()))
            except ParseError as error:
                raise ParseError(
                    ", and ".join(filter(None, [str(error), _describe_unknown(tokens)]))
                ) from None
        if pattern and pattern.values:
            values = np.array(pattern.values)
        if reason := find_range_error(values, self.slot_ranges, self.margin, self.slot_names):
            raise ParseError(reason)
        if pattern:
            return self._index.restate(pattern, tokens, values), values
        return item.simplified.fill_template(), values

    def _check_words(self, tokens: Sequence[Token], names: frozenset[str], encoder: BaseEncoder) -> None:
        """Each word must be known, or be in a position where the tagger is sure that it changes nothing."""
        for token in tokens:
            if token.type is TokenType.UNIT and not any(get_unit_name(token) in u for u in self.slot_units):
                raise ParseError(f"the agent has no quantity in {token.source.strip()!r}")
        for token, following in pairwise([*tokens, PERIOD]):
            if token.phrase == "'s" and following.type not in (
                *NOUN_TYPES,
                TokenType.IMPLIED_NOUN,
                TokenType.UNKNOWN,
            ):
                raise ParseError("it describes a state, and is not a command")
        unknown = [token.phrase for token in tokens if token.type is TokenType.UNKNOWN]
        unlisted = [word for word in unknown[:MAX_UNKNOWN_WORDS] if word not in self.paraphrase_words]
        rare = [word for word in unlisted if encoder.count_tokens(word) > 1]
        for word in rare:
            if suggestion := suggest_spelling(word, (*self.vocabulary.trained, *self.vocabulary.synonyms)):
                raise ParseError(f"the agent does not know the word {word!r}. Did you mean {suggestion!r}?")
        command = [
            token._replace(phrase=_FRAME_NAME) if token.phrase in names.intersection(unlisted) else token
            for token in _strip_reasons(tokens)
        ]
        logits = encoder.run_tagger(command)
        logit, position = logits.max(), int(logits.argmax())
        is_counted = any(
            (first.type, second.type) == (TokenType.NUMBER, TokenType.UNKNOWN)
            for first, second in pairwise(tokens)
        )
        is_blocked = (
            any(word in self.blocked_words for word in unknown)
            or any(suggest_spelling(word, self.blocked_words) for word in rare)
            or any(token.phrase in unlisted for token in _list_inner_tokens(tokens))
        )
        is_doubtful = len(unknown) > MAX_UNKNOWN_WORDS or logit > MAX_LOGIT_WITH_UNKNOWN_WORDS
        if unknown and (is_blocked or is_counted or is_doubtful):
            raise ParseError(_describe_unknown(tokens))
        if verb := _find_past_verb(command):
            raise ParseError(f"{verb!r} describes the past, and is not a command")
        if logit > MAX_LOGIT:
            nearby = command[max(position - 1, 0) : position + 2]
            excerpt = "".join(token.source for token in nearby).strip().replace(MASK, "…")
            raise ParseError(f"no training instruction uses {excerpt!r} in this way")

    def _assign_roles(self, item: _Tokenized, predicted: SlotValues) -> list[Role]:
        """The encoder selects each number's slot and sign. Its unit is what the text says."""
        numbers = item.simplified.values
        if numbers and not self.slot_names:
            raise ParseError(f"it gives the number {numbers[0]:g}, and no training instruction has one")
        roles = []
        for number, unit, role, confidence in zip(
            numbers,
            _find_units(item.tokens, numbers),
            predicted.roles,
            predicted.slot_confidences,
            strict=True,
        ):
            if role.slot is None or confidence < MIN_ROLE_CONFIDENCE:
                raise ParseError(f"it is unclear what the number {number:g} stands for")
            if unit and unit not in self.slot_units[role.slot]:
                raise ParseError(f"{self.slot_names[role.slot]} cannot be given in {unit!r}")
            roles.append(replace(role, conversion=self.slot_units[role.slot][unit] if unit else IDENTITY))
        self._check_cues(item, roles)
        return roles

    def _check_cues(self, item: _Tokenized, roles: Sequence[Role]) -> None:
        """Each direction or axis word needs a number. If one number has one, the others need a label."""
        named = set()
        given = {(role.slot, sign) for role in roles for sign in (role.sign, 0)}
        padded = [PERIOD, *item.tokens, PERIOD]
        for previous, token, following in zip(padded, padded[1:], padded[2:], strict=False):
            cue = self.cues.get(self.vocabulary.get_concept(token))
            if cue and following.type is not TokenType.PREPOSITION:  # "down to" is no direction
                is_modified = previous.type is TokenType.CONTEXT or previous.phrase == "-"  # "negative x"
                if (cue[0], 0 if is_modified else cue[1]) not in given:
                    raise ParseError(f"it is unclear which number {token.phrase!r} applies to")
                named.add(cue[0])
        labels = [
            set(map(self.vocabulary.get_concept, tokens)) for tokens in _find_number_labels(item.tokens)
        ]
        if named and any(words & self.cues.keys() for words in labels):
            for number, role, words in zip(item.simplified.values, roles, labels, strict=True):
                if role.slot not in named and words <= self.cues.keys():
                    raise ParseError(f"it is unclear what the number {number:g} stands for")

    def _fill_omitted(self, values: np.ndarray, tokens: Sequence[Token]) -> None:
        """Set the omitted `values` to zero, if the words name the given slots and no others."""
        named = {cue[0] for token in tokens if (cue := self.cues.get(self.vocabulary.get_concept(token)))}
        if named and named == set(np.flatnonzero(~np.isnan(values))):
            values[[slot for slot in self.zero_if_omitted if slot not in named]] = 0

    def _check_second_goal(self, tokens: Sequence[Token]) -> None:
        """Refuse a named point in a clause after the last number, as in "go 3 m left, then go home"."""
        if not any(pattern.values for pattern in self.patterns):
            return
        start = max(index for index, token in enumerate(tokens) if token.type is TokenType.NUMBER)
        for clause in _split_clauses(tokens[start:], ("and", "then"))[1:]:
            try:
                pattern = self._index.find_nearest(clause, frozenset(), True, frozenset(self.neutral_symbols))
            except ParseError:
                continue
            if pattern and pattern.values:
                raise ParseError(f"{''.join(token.source for token in clause).strip()!r} is a second goal")

    def _find_pattern(self, tokens: Sequence[Token], slots: frozenset[int]) -> Pattern | None:
        supersets = [candidate for candidate in self._index.slot_sets if slots < candidate]
        missing = [self.slot_names[slot] for slot in sorted(min(supersets, key=len, default=slots) - slots)]
        lack = ParseError(f"it gives no {' and no '.join(missing)}")
        if slots not in self._index.slot_sets:
            given = " with ".join(self.slot_names[slot] for slot in sorted(slots))
            raise lack if missing else ParseError(f"no training instruction gives {given}")
        if slots:
            self._check_second_goal(tokens)
            tokens = [token for token in tokens if token.phrase not in self.number_context]
            return self._index.find_nearest(tokens, slots, self.is_text_informative)
        if any(token.type is TokenType.CONTEXT for token in tokens):
            raise lack
        try:
            return self._index.find_nearest(
                tokens, slots, strict=True, neutral=frozenset(self.neutral_symbols)
            )
        except ParseError as error:
            raise lack if self._index.has_only_named_points else error from None


def _describe_unknown(tokens: Sequence[Token]) -> str:
    """Empty if every word is known."""
    runs = groupby(tokens, lambda token: token.type is TokenType.UNKNOWN)
    phrases = [repr("".join(token.source for token in run).strip()) for is_unknown, run in runs if is_unknown]
    return f"the agent does not know {', '.join(phrases[:MAX_UNKNOWN_WORDS])}" if phrases else ""


def _split_clauses(tokens: Iterable[Token], conjunctions: Sequence[str] = ()) -> list[list[Token]]:
    runs = groupby(tokens, lambda token: token.phrase in _CLAUSE_DELIMITERS or token.phrase in conjunctions)
    return [list(run) for is_delimiter, run in runs if not is_delimiter]


def _strip_reasons(tokens: Sequence[Token]) -> Sequence[Token]:
    """Strips the reason from "REASON, so COMMAND" and "COMMAND so REASON", if it names no part of a task."""
    for index, token in enumerate(tokens):
        before, after = tokens[:index], tokens[index + 1 :]
        if token.phrase in ("so", "because") and len(before) > 1 and len(after) > 1:
            if all(other.type not in _COMMAND_TYPES for other in after):
                return before[:-1] if before[-1].phrase == "," else before
            is_general = all(other.type not in (TokenType.NUMBER, TokenType.CATEGORY) for other in before)
            if is_general and (before[-1].phrase, token.phrase) == (",", "so"):
                return after
    return tokens


def _find_past_verb(tokens: Sequence[Token]) -> str | None:
    """The unknown verb of a clause such as "the robot moved", whose subject follows only function words."""
    for clause in _split_clauses(tokens):
        for subject, token, following in zip(clause, clause[1:], [*clause[2:], PERIOD], strict=False):
            is_noun = subject.type in (TokenType.KEYWORD, TokenType.IMPLIED_NOUN)
            if not is_noun and subject.type not in (TokenType.FUNCTION, TokenType.CATEGORY):
                break
            is_past = token.type is TokenType.UNKNOWN and token.phrase.endswith("ed")
            is_adjective = following.type is TokenType.CATEGORY  # "the block painted red"
            if is_past and not is_adjective and (is_noun or subject.phrase in ("i", "we", "you", "it")):
                return token.phrase
    return None


def _list_inner_tokens(tokens: Sequence[Token]) -> list[Token]:
    """The tokens between the first and the last of each clause's content words and numbers."""
    inner = []
    for clause in _split_clauses(tokens):
        if indices := [index for index, token in enumerate(clause) if token.type in _COMMAND_TYPES]:
            inner += clause[indices[0] : indices[-1]]
    return inner


def _find_number_labels(tokens: Sequence[Token]) -> list[list[Token]]:
    """For each number, the adjacent words in its clause that could name its quantity, as in "left by 3 m"."""
    labels = []
    for clause in _split_clauses(token for token in tokens if token.phrase not in (":", "-", "by")):
        words = [token for token in clause if token.type in NOUN_TYPES or token.type is TokenType.NUMBER]
        labels += [
            [token for token in words[max(index - 1, 0) : index + 2] if token.type in NOUN_TYPES]
            for index, word in enumerate(words)
            if word.type is TokenType.NUMBER
        ]
    return labels


def _find_units(tokens: Sequence[Token], numbers: Sequence[float]) -> list[str | None]:
    """Each number's unit. One can cover several: "(3, 4) inches", "30 and 40 cm", "in feet, go to 1, 2"."""
    tokens = strip_fillers(tokens)
    positions = [index for index, token in enumerate(tokens) if token.type is TokenType.NUMBER]
    units = {
        index: get_unit_name(token) for index, token in enumerate(tokens) if token.type is TokenType.UNIT
    }
    attached = [units.pop(position + 1, None) for position in positions]
    if len(shared := set(units.values())) > 1 or (
        shared and None not in attached and shared != set(attached)
    ):
        raise ParseError(f"it is unclear which number is in {min(shared)!r}")
    is_list = len(positions) > 1 and all(
        token.type in (TokenType.NUMBER, TokenType.FUNCTION) for token in tokens[positions[0] : positions[-1]]
    )
    if is_list and all(number.is_integer() for number in numbers):
        shared = shared or set(filter(None, attached))
    return [unit or next(iter(shared), None) for unit in attached]
