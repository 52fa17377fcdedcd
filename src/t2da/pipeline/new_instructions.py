"""Extend a saved agent's text side to new instructions. The text encoder's weights stay frozen."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from t2da.agent import Agent
from t2da.agent.instruction_processor import InstructionProcessor
from t2da.agent.metadata import AgentMetadata
from t2da.data.dataset import Dataset
from t2da.errors import UserError
from t2da.instructions.encoder import EmbeddingLayout, preprocess_instruction
from t2da.instructions.number_parser import MaskedInstruction
from t2da.instructions.parser import InstructionParser
from t2da.instructions.slots import Role, fill_slots
from t2da.instructions.words import WordFeatures, split_words
from t2da.language.corpus import Corpus, validate_instructions
from t2da.language.encoder import InstructionEncoder
from t2da.language.parser_training import train_parser
from t2da.language.slot_labeling import LabeledInstruction
from t2da.pipeline.fine_tuning import FineTuner
from t2da.policies.dataset import TaskEmbeddings
from t2da.training.trainer import Trainer

INHERITED_PARSER_FIELDS = "slot_names", "slot_units", "zero_if_omitted", "margin"


def add_instructions(initial: Agent, data: Dataset, trainer: Trainer) -> tuple[FineTuner, TaskEmbeddings]:
    """Also returns the embeddings of the tasks of `data`. It modifies the encoder of `initial`."""
    metadata, encoder = initial.metadata, initial.instruction_processor.encoder
    assert encoder is not None
    captions = [text for task in data.tasks for text in task.captions]
    validate_instructions(captions, encoder.backbone, metadata.language)
    patterns = (
        [pattern for pattern in metadata.parser.patterns if not pattern.values] if metadata.parser else []
    )
    old = _label_instructions([*metadata.instructions, *(each.text for each in patterns)], metadata, encoder)
    new = _label_instructions(captions, metadata, encoder)
    old_templates = {item.masked.template for item in old}
    unfamiliar = [item for item in new if item.masked.template not in old_templates]
    _require_known_quantities(data, {item.masked.template: item for item in unfamiliar}, metadata)

    old_ranges = metadata.parser.slot_ranges if metadata.parser else tuple(metadata.layout.slots.ranges)
    values = np.stack([fill_slots(item.roles, item.masked.values, len(old_ranges)) for item in new])
    ranges = tuple(
        (float(np.nanmin([low, *column])), float(np.nanmax([high, *column])))
        for (low, high), column in zip(old_ranges, values.T, strict=True)
    )
    encoder.layout = layout = _extend_words(metadata, old, unfamiliar)
    parser, refusal, has_new_values = metadata.parser, metadata.refusal, ranges != old_ranges
    if (parser and unfamiliar) or (refusal and (unfamiliar or has_new_values)):
        parser, refusal = _refit_parser(metadata, old + new, encoder, trainer), None
    added = len(layout.words.names) - len(metadata.layout.words.names)
    metadata = metadata.model_copy(
        update={
            "layout": layout,
            "task_size": metadata.task_size + added,
            "parser": parser and parser.model_copy(update={"slot_ranges": ranges}),
            "refusal": refusal,
        }
    )

    def embed_instructions(texts: Sequence[str]) -> Tensor:
        processor = InstructionProcessor(metadata, torch.zeros(1, metadata.task_size), lambda: encoder)
        return torch.from_numpy(processor.embed_instructions(texts, force=True)).to(trainer.device)

    new_embeddings, old_embeddings = embed_instructions(captions), embed_instructions(metadata.instructions)
    replaced, replaced_texts = set(map(_round_embedding, new_embeddings)), set(captions)
    retained = [
        index
        for index, (text, embedding) in enumerate(zip(metadata.instructions, old_embeddings, strict=True))
        if text not in replaced_texts and _round_embedding(embedding) not in replaced
    ]
    tasks = torch.repeat_interleave(torch.tensor([len(task.captions) for task in data.tasks]))
    embeddings = TaskEmbeddings(
        new_embeddings, tasks.to(trainer.device), layout.wording, len(layout.words.names)
    )
    return FineTuner(initial, metadata, retained, old_embeddings[retained], has_new_values), embeddings


def _round_embedding(embedding: Tensor) -> tuple[float, ...]:
    return tuple(embedding.round(decimals=3).tolist())


def _label_instructions(
    texts: Sequence[str], metadata: AgentMetadata, encoder: InstructionEncoder
) -> list[LabeledInstruction]:
    """A training template's numbers retain their roles. The encoder predicts those of any other."""
    patterns = metadata.parser.patterns if metadata.parser else ()
    known = {pattern.template: pattern.roles for pattern in patterns if not pattern.values}
    masked = [preprocess_instruction(text, metadata.language.quantities) for text in texts]
    unknown = [each for each in masked if each.values and each.template not in known]
    predicted = iter(encoder.encode_masked(unknown))
    labeled = []
    for index, each in enumerate(masked):
        roles: tuple[Role | None, ...] = known.get(each.template, ())
        if each.values and each.template not in known:
            roles = next(predicted).quantities.roles or (None,) * len(each.values)
        labeled.append(LabeledInstruction(index, each, roles))
    return labeled


def _require_known_quantities(
    data: Dataset, unfamiliar: dict[str, LabeledInstruction], metadata: AgentMetadata
) -> None:
    for task in data.tasks:
        masked = preprocess_instruction(task.instruction, metadata.language.quantities)
        roles = unfamiliar[masked.template].roles if masked.template in unfamiliar else ()
        for value, role in zip(masked.values, roles, strict=False):
            if role is None or role.slot is None:
                raise UserError(
                    f"The initial agent has no quantity for the number {value:g} in {task.instruction!r}. "
                    "To add a quantity, train without --initial-agent."
                )


def _extend_words(
    metadata: AgentMetadata, old: Sequence[LabeledInstruction], new: Sequence[LabeledInstruction]
) -> EmbeddingLayout:
    """Append a feature for each word that no earlier instruction has."""
    layout = metadata.layout
    if layout.wording and not layout.words.names:  # word features would cut off its text embedding
        return layout
    known = {word for item in old for word in split_words(item.masked.template)}.union(layout.words.names)
    words = dict.fromkeys(word for item in new for word in split_words(item.masked.template))
    names = (*layout.words.names, *(word for word in words if word not in known))
    return layout.model_copy(update={"words": WordFeatures(names=names)})


def _refit_parser(
    metadata: AgentMetadata,
    instructions: list[LabeledInstruction],
    encoder: InstructionEncoder,
    trainer: Trainer,
) -> InstructionParser:
    old, layout = metadata.parser, encoder.layout
    patterns = old.patterns if old else ()
    named_points = [(MaskedInstruction(each.template), each.values) for each in patterns if each.values]
    is_informative = layout != metadata.layout or (old.is_text_informative if old else layout.wording > 0)
    parser = train_parser(
        Corpus(layout, instructions, [], [], named_points, is_informative), encoder, trainer
    )
    return parser.model_copy(update={name: getattr(old, name) for name in INHERITED_PARSER_FIELDS if old})
