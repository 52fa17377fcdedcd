"""Compare the exported text networks in onnxruntime with those in PyTorch."""

from collections.abc import Iterator

import numpy as np

from t2da.agent import Agent
from t2da.errors import UserError
from t2da.instructions.encoder import BaseEncoder, preprocess_instruction
from t2da.instructions.number_parser import mask_numbers
from t2da.runtime.export_format import Files
from t2da.runtime.exported_agent import create_instruction_processor
from t2da.runtime.instruction_processor import InstructionSpec

TOLERANCE = 1e-3  # absolute and relative, on logits, log-probabilities and standardized embeddings
INSTRUCTION_COUNT = 8
PROBES = ("go", "3", "Don't move 40 cm, -2.5 m or 7 inches, Zoë!")  # other lengths, units and characters


def verify_text_files(files: Files, agent: Agent) -> None:
    """Raises unless every network agrees, on training instructions and on `PROBES`."""
    processor, exported = agent.instruction_processor, create_instruction_processor(files).encoder
    if exported is None or processor.encoder is None:
        return
    instructions = processor.spec.instructions
    for text in (*instructions[:: len(instructions) // INSTRUCTION_COUNT + 1], *PROBES):
        outputs = (_run_networks(encoder, processor.spec, text) for encoder in (exported, processor.encoder))
        for actual, expected in zip(*outputs, strict=True):
            if actual.shape != expected.shape or not np.allclose(actual, expected, TOLERANCE, TOLERANCE):
                raise UserError(
                    f"The text graphs disagree with the agent on {text!r}, so nothing was written. "
                    "Try other versions of torch, onnxscript and onnxruntime, or pass --policy-only."
                )


def _run_networks(encoder: BaseEncoder, spec: InstructionSpec, text: str) -> Iterator[np.ndarray]:
    masked = preprocess_instruction(text, spec.has_quantities)
    if spec.layout.wording or spec.layout.slots.size:
        yield from encoder.run_networks([masked])
    if spec.parser:
        yield encoder.run_tagger(spec.parser.vocabulary.tokenize(mask_numbers(text).template))
    if spec.refusal:
        yield encoder.embed_pretrained([encoder.get_input_text(masked)])
