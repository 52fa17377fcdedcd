"""Convert instructions to task embeddings, or refuse them."""

import math
import threading
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from t2da.errors import RefusedInstruction, UserError
from t2da.instructions import MAX_INSTRUCTION_CHARACTERS
from t2da.instructions.encoder import BaseEncoder, EmbeddingLayout
from t2da.instructions.legacy_refusal import RefusalClassifier
from t2da.instructions.number_parser import describe_ambiguity
from t2da.instructions.parser import InstructionParser, ParseResult
from t2da.runtime.validation import parse_rows
from t2da.schema import StrictModel

NEAREST_COUNT = 3


class InstructionSpec(StrictModel):
    """The part of an agent's metadata that concerns instructions."""

    instructions: tuple[str, ...]  # one for each training task
    task_size: int
    with_goal: bool
    has_text_input: bool
    has_quantities: bool
    layout: EmbeddingLayout
    parser: InstructionParser | None
    refusal: RefusalClassifier | None


@dataclass(frozen=True)
class Interpretation:
    """What an agent understood of an instruction."""

    text: str = field(repr=False)  # as given
    instruction: str  # restated in the training data's words; `text` if it is refused or cannot be restated
    values: dict[str, float]  # each quantity, in the training data's units
    nearest: list[str]  # training instructions
    embedding: np.ndarray = field(repr=False, compare=False)  # (D,)
    refusal_reason: str | None = None

    def raise_if_refused(self) -> None:
        if self.refusal_reason:
            raise RefusedInstruction(self.text, self.refusal_reason, self.nearest)

    def __str__(self) -> str:
        values = ", ".join(f"{name} = {value:g}" for name, value in self.values.items())
        reading = f"{self.instruction!r}{f' ({values})' if values else ''}"
        if self.refusal_reason:
            return f"Forced to follow {reading}, although {self.refusal_reason}"
        return f"Understood as {reading}"


class BaseInstructionProcessor[E: BaseEncoder]:
    def __init__(
        self, spec: InstructionSpec, task_embeddings: np.ndarray, load_encoder: Callable[[], E | None]
    ) -> None:
        """`task_embeddings` has a row for each of `spec.instructions`."""
        self.spec, self._embeddings = spec, task_embeddings
        self._squared_norms = np.einsum("td,td->t", task_embeddings, task_embeddings)
        self._load_encoder, self._training_instructions = load_encoder, frozenset(spec.instructions)
        self._encoder: E | None = None
        # The refusal classifier disables LoRA temporarily, which must not affect another thread.
        self._lock = threading.RLock()

    @property
    def encoder(self) -> E | None:
        """Loaded on first use. None for an agent without text input."""
        with self._lock:
            if self._encoder is None and self.spec.has_text_input:
                self._encoder = self._load_encoder()
            return self._encoder

    def interpret(self, instructions: Sequence[str]) -> list[Interpretation]:
        if not isinstance(instructions, Sized):
            _validate_instruction(instructions)
        if not len(instructions):
            raise UserError("The list of instructions is empty. Give at least one instruction.")
        for instruction in instructions:
            _validate_instruction(instruction)
        if self.spec.with_goal:
            raise UserError(
                "This agent is told its task's goal, and reads no instruction. Pass `goal` to `instruct`, or "
                "--task or --param to `t2da play`."
            )
        if (encoder := self.encoder) is None:
            return [Interpretation(text, text, {}, [], self._embeddings[0]) for text in instructions]
        unique, parser = list(dict.fromkeys(instructions)), self.spec.parser
        with self._lock:
            results = (
                parser.parse_instructions(unique, encoder)
                if parser
                else self._encode_verbatim(unique, encoder)
            )
        names = parser.slot_names if parser else encoder.layout.slots.default_names
        interpretations = {}
        for text, result in zip(unique, results, strict=True):
            values = zip(names, result.encoded.quantities.values.tolist(), strict=True)
            interpretations[text] = Interpretation(
                text,
                result.restatement,
                {name: value for name, value in values if not math.isnan(value)},
                self._find_nearest(result.encoded.vector),
                result.encoded.vector,
                None if parser and text in self._training_instructions else result.refusal_reason,
            )
        return [interpretations[instruction] for instruction in instructions]

    def _find_nearest(self, embedding: np.ndarray) -> list[str]:
        distances = self._squared_norms - 2 * (self._embeddings @ embedding)  # squared, less a constant
        return [self.spec.instructions[task] for task in distances.argsort(stable=True)[:NEAREST_COUNT]]

    def _encode_verbatim(self, instructions: list[str], encoder: BaseEncoder) -> list[ParseResult]:
        """For an agent without a parser: one from format 1, or one trained with language.refusal=false."""
        encoded = encoder.read(instructions)
        if self.spec.refusal:
            reasons = self.spec.refusal.find_reasons(encoded, encoder)
        else:
            numbers = [each.masked.ambiguous for each in encoded]
            reasons = [describe_ambiguity(number) if number else None for number in numbers]
        return list(map(ParseResult, instructions, encoded, reasons))

    def embed_instructions(
        self, instructions: str | Sequence[str], force: bool, goal: Any = None
    ) -> np.ndarray:
        """(D,) for one instruction, or (B, D). Raises for the first refused one, unless `force` is set."""
        is_single = isinstance(instructions, str)
        if goal is None:
            results = self.interpret([instructions] if isinstance(instructions, str) else instructions)
            for result in () if force else results:
                result.raise_if_refused()
            embeddings = np.stack([result.embedding for result in results])
        elif self.spec.with_goal:
            names = [f"goal_{i}" for i in range(self.spec.task_size)]
            embeddings = parse_rows(goal, names, None if is_single else len(instructions), "goal")
        else:
            raise UserError("This agent takes no goal. Only those trained with policy.with_goal=true do.")
        return embeddings[0] if is_single else embeddings


def _validate_instruction(instruction: object) -> None:
    if not isinstance(instruction, str):
        raise UserError(f"An instruction must be text, not {type(instruction).__name__}.")
    if len(instruction) > MAX_INSTRUCTION_CHARACTERS:
        raise UserError(
            f"The instruction has {len(instruction)} characters; the limit is {MAX_INSTRUCTION_CHARACTERS}."
        )
    try:
        instruction.encode()
    except UnicodeEncodeError:
        raise UserError("The instruction is not valid Unicode text.") from None
