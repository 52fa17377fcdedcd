"""The training corpus: masked, labeled instructions, and the task embedding layout that they imply."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from random import Random

import numpy as np
from torch import Tensor

from t2da.errors import UserError
from t2da.instructions.encoder import EmbeddingLayout, preprocess_instruction
from t2da.instructions.number_parser import MaskedInstruction, describe_ambiguity, mask_numbers
from t2da.instructions.slots import Slots, fill_slots
from t2da.instructions.units import IDENTITY
from t2da.instructions.words import WordFeatures
from t2da.language.augmentation import paraphrase_instruction
from t2da.language.backbone import TextBackbone
from t2da.language.settings import MULTILINGUAL_ENCODER, LanguageSettings
from t2da.language.slot_labeling import LabeledInstruction, SlotLabeler, find_period, select_anchors
from t2da.training.progress import console

MIN_PARAPHRASE_COUNT, MAX_PARAPHRASE_COUNT = 2000, 20_000
MAX_NUMBER = 1e18
MAX_UNKNOWN_FRACTION = 0.3  # of an instruction's tokens


def has_non_latin_script(instructions: Sequence[str]) -> bool:
    """Whether any instruction has too many non-Latin letters for an English encoder."""
    letters = ([unicodedata.name(c, "") for c in instruction if c.isalpha()] for instruction in instructions)
    return any(
        sum("LATIN" not in name for name in names) > MAX_UNKNOWN_FRACTION * len(names) for names in letters
    )


def validate_instructions(
    instructions: Sequence[str], backbone: TextBackbone, settings: LanguageSettings
) -> None:
    texts_by_tokens: dict[tuple[int, ...], str] = {}
    for instruction in instructions:
        masked = preprocess_instruction(instruction, settings.quantities)
        if masked.ambiguous:
            raise UserError(
                f"Cannot parse the instruction {instruction!r}: {describe_ambiguity(masked.ambiguous)}."
            )
        if any(abs(value) > MAX_NUMBER for value in masked.values):
            raise UserError(
                f"The instruction {instruction!r} has a number above {MAX_NUMBER:g}. Is it an identifier?"
            )
        tokens = tuple(backbone.tokenizer(instruction, add_special_tokens=False, verbose=False)["input_ids"])
        unknown_count = tokens.count(backbone.tokenizer.unk_token_id)
        if unknown_count > MAX_UNKNOWN_FRACTION * len(tokens) or (
            unknown_count and texts_by_tokens.setdefault(tokens, instruction) != instruction
        ):
            raise UserError(
                f"The text encoder's vocabulary lacks part of the instruction {instruction!r}, so tasks "
                f"would be indistinguishable. Pass another --text-encoder, such as {MULTILINGUAL_ENCODER}."
            )
    backbone.embed_pretrained([max(instructions, key=len)])  # raises if it has too many tokens


@dataclass(frozen=True)
class Corpus:
    layout: EmbeddingLayout
    originals: list[LabeledInstruction]  # the dataset's instructions
    generated: list[LabeledInstruction]  # a suite's
    paraphrases: list[LabeledInstruction]  # of the originals
    named_points: list[tuple[MaskedInstruction, tuple[float, ...]]]  # such as "the origin", with slot values
    is_text_informative: bool  # False if the numbers alone identify a task


def needs_trajectory_embeddings(
    task_instructions: Sequence[Sequence[str]],
    extra_instructions: Sequence[Sequence[str]],
    settings: LanguageSettings,
) -> bool:
    """False if the numbers of one template identify the tasks, and none of them can be periodic.

    `build_corpus` then labels the numbers from the text alone, and there is no text embedding to align.
    """
    masked = []
    for texts in task_instructions:
        masked.append([preprocess_instruction(text, settings.quantities) for text in texts])
        if not all(instruction.values for instruction in masked[-1]):
            return True
    anchors = select_anchors(masked)
    if len({anchor.template for anchor in anchors}) > 1:
        return True
    extra = chain.from_iterable(extra_instructions[: len(masked)])
    without_digits = (text for text in extra if not re.search(r"\b\d", text))
    has_numberless = any(not mask_numbers(text).values for text in without_digits)
    return has_numberless or any(map(find_period, np.ptp([anchor.values for anchor in anchors], axis=0)))


def build_corpus(
    task_instructions: Sequence[Sequence[str]],
    extra_instructions: Sequence[Sequence[str]],
    trajectory_embeddings: Tensor,
    backbone: TextBackbone,
    settings: LanguageSettings,
    rng: Random,
) -> Corpus:
    """Groups of `extra_instructions` after the last task's are unpaired: they have no trajectories."""
    masked, extra = (
        [[preprocess_instruction(text, settings.quantities) for text in texts] for texts in groups]
        for groups in (task_instructions, extra_instructions)
    )
    labeler = SlotLabeler(masked, trajectory_embeddings.mean(1).double().cpu().numpy())

    def label_all(groups: Sequence[Sequence[MaskedInstruction]]) -> list[LabeledInstruction]:
        labeled = (labeler.label_instruction(i, item) for i, items in enumerate(groups) for item in items)
        return [instruction for instruction in labeled if instruction]

    originals, generated = label_all(masked), label_all(extra[: len(masked)])
    if dropped_count := sum(map(len, masked)) - len(originals):
        console.print(f"Skipped {dropped_count} instructions whose numbers conflict with their task's.")
    count = min(max(MIN_PARAPHRASE_COUNT, 2 * len(originals)), MAX_PARAPHRASE_COUNT) * settings.rewordings
    paraphrases = [
        paraphrase_instruction(instruction, labeler.references, rng)
        for instruction in islice(cycle(originals[:: len(originals) // MAX_PARAPHRASE_COUNT + 1]), count)
    ]
    size = trajectory_embeddings.shape[2] if settings.regress else backbone.width
    templates = (instruction.masked.template for instruction in originals if settings.words)
    words = WordFeatures.from_templates(templates)
    if not labeler.slot_count:
        return Corpus(EmbeddingLayout(wording=size, words=words), originals, generated, paraphrases, [], True)
    unpaired, named_points = _label_unpaired(extra[len(masked) :], originals + generated, labeler)
    instructions = originals + generated + unpaired + paraphrases
    has_numberless = any(not instruction.masked.values for instruction in instructions)
    conversions = {role.conversion for instruction in instructions for role in instruction.roles if role}
    slots = Slots(
        low=np.nanmin(labeler.values, 0).tolist(),
        high=np.nanmax(labeler.values, 0).tolist(),
        required=(~np.isnan(labeler.values).any(0) & (not has_numberless)).tolist(),
        references=tuple(labeler.references.items()),
        conversions=tuple(sorted(conversions | {IDENTITY})),
        turns=labeler.find_periodic_slots(),
    )
    ranges = ", ".join(f"{low:g} to {high:g}" for low, high in zip(slots.low, slots.high, strict=True))
    console.print(f"Quantities in the instructions: {ranges}")
    is_informative = labeler.is_text_informative(lambda texts: backbone.embed_pretrained(texts).cpu().numpy())
    # With one template, every masked instruction is the same text, so its embedding would be a constant.
    wording = size * (has_numberless or len(labeler.roles) > 1)
    is_recurrent = settings.recurrent and settings.tuning == "lora" and not wording
    layout = EmbeddingLayout(slots=slots, wording=wording, words=words, recurrent=is_recurrent)
    return Corpus(layout, originals, generated + unpaired, paraphrases, named_points, is_informative)


def _label_unpaired(
    groups: Sequence[Sequence[MaskedInstruction]], labeled: Sequence[LabeledInstruction], labeler: SlotLabeler
) -> tuple[list[LabeledInstruction], list[tuple[MaskedInstruction, tuple[float, ...]]]]:
    """The instructions with numbers, each assigned to the nearest task, and the named points.

    A group's first instruction gives its values, so its template must be one of those in `labeled`.
    """
    roles = {item.masked.template: item.roles for item in labeled if None not in item.roles}
    instructions, named_points = [], []
    for first, *others in groups:
        if first.template in roles:
            values = fill_slots(roles[first.template], first.values, labeler.slot_count)
            task = int(np.nansum(abs(labeler.values - values), 1).argmin())
            instructions += [labeler.label_instruction(task, item, values) for item in others if item.values]
            named_points += [(item, tuple(values.tolist())) for item in others if not item.values]
    return [item for item in instructions if item], named_points
