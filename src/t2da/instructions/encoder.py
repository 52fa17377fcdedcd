"""Assemble an instruction's task embedding from the outputs of the text networks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from t2da.errors import UserError
from t2da.instructions.number_parser import MaskedInstruction, mask_numbers, spell_digits
from t2da.instructions.roles import assign_slots
from t2da.instructions.slots import Slots, SlotValues
from t2da.instructions.vocabulary import Token
from t2da.instructions.words import WordFeatures
from t2da.schema import StrictModel

INFERENCE_BATCH_SIZE = 32


class EmbeddingLayout(StrictModel):
    """A task embedding is the slot features, the aligned text embedding and the word features."""

    slots: Slots = Slots()
    wording: int = 0  # size of the text embedding; 0 if all training tasks have one template
    words: WordFeatures = WordFeatures()
    recurrent: bool = False  # an LSTM replaces the text model's transformer; only without a text embedding


@dataclass(frozen=True)
class EncodedInstruction:
    masked: MaskedInstruction
    vector: np.ndarray  # (D,) float32
    quantities: SlotValues


class NetworkOutputs(NamedTuple):
    """For B instructions with n numbers in all. A field is empty if the layout has no use for it."""

    wording: np.ndarray = np.empty(0)  # (B, layout.wording), standardized
    slot_scores: np.ndarray = np.empty(0)  # (n, 2 slots + 1) log-probabilities
    conversion_scores: np.ndarray = np.empty(0)  # (n, conversions) log-probabilities


class BaseEncoder(ABC):
    """A subclass runs the networks, in PyTorch or in onnxruntime."""

    layout: EmbeddingLayout
    has_quantities: bool  # the setting language.quantities

    @abstractmethod
    def run_networks(self, instructions: Sequence[MaskedInstruction]) -> NetworkOutputs:
        """The text model on `get_input_text` of each instruction, and its heads."""

    @abstractmethod
    def run_tagger(self, tokens: Sequence[Token]) -> np.ndarray:
        """(L,) logits, high for a token that makes the instruction something other than a command."""

    @abstractmethod
    def embed_pretrained(self, texts: Sequence[str]) -> np.ndarray:
        """(B, W) pooled states of the text model with LoRA switched off."""

    @abstractmethod
    def count_tokens(self, word: str) -> int:
        """The number of pieces into which the text model's tokenizer splits `word`."""

    def get_input_text(self, masked: MaskedInstruction) -> str:
        return (masked.text if self.has_quantities else masked.template) or "."

    def read(self, instructions: Sequence[str]) -> list[EncodedInstruction]:
        return self.encode_masked(
            [preprocess_instruction(text, self.has_quantities) for text in instructions]
        )

    def encode_masked(
        self, instructions: Sequence[MaskedInstruction], values: Mapping[int, np.ndarray] | None = None
    ) -> list[EncodedInstruction]:
        """`values` replaces the predicted slot values of the instructions at its indices."""
        results: dict[int, EncodedInstruction] = {}
        for indices in batch_by_length(range(len(instructions)), lambda i: len(instructions[i].template)):
            batch = [instructions[index] for index in indices]
            known = [(values or {}).get(index) for index in indices]
            results |= zip(indices, self._encode_batch(batch, known), strict=True)
        return [results[index] for index in range(len(instructions))]

    def _encode_batch(
        self, batch: Sequence[MaskedInstruction], known: Sequence[np.ndarray | None]
    ) -> list[EncodedInstruction]:
        layout, slots = self.layout, self.layout.slots
        needs_roles = slots.size and any(values is None for values in known)
        outputs = self.run_networks(batch) if needs_roles or layout.wording else NetworkOutputs()
        quantities, start = [], 0
        for masked, values in zip(batch, known, strict=True):
            rows = slice(start, start := start + len(masked.values))
            if values is None and needs_roles:
                scores = outputs.slot_scores[rows], outputs.conversion_scores[rows]
                quantities.append(assign_slots(masked, slots, *scores))
            else:
                quantities.append(SlotValues(np.empty(0) if values is None else values))
        parts = [
            slots.compute_features(np.stack([each.values for each in quantities])),
            outputs.wording.reshape(len(batch), layout.wording),
            layout.words.compute_features([masked.template for masked in batch]),
        ]
        return list(map(EncodedInstruction, batch, np.hstack(parts, dtype=np.float32), quantities))


def preprocess_instruction(instruction: str, has_quantities: bool) -> MaskedInstruction:
    return mask_numbers(instruction) if has_quantities else MaskedInstruction(spell_digits(instruction))


def check_token_count(text: str, token_count: int, max_tokens: int) -> None:
    if token_count > max_tokens:  # truncation could change the meaning
        raise UserError(f"The text encoder reads {max_tokens} tokens, and this has more: {text!r}")


def batch_by_length[T](items: Sequence[T], length: Callable[[T], int]) -> list[list[T]]:
    """Batches of similar lengths, which need little padding."""
    ordered = sorted(items, key=length)
    return [
        ordered[start : start + INFERENCE_BATCH_SIZE]
        for start in range(0, len(ordered), INFERENCE_BATCH_SIZE)
    ]
