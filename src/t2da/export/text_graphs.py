"""The files with which an exported agent reads instructions: the tokenizer, the encoder and its heads."""

import copy
import io
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from t2da.agent import Agent
from t2da.export.tracing import trace_graph
from t2da.instructions.number_parser import MaskedInstruction
from t2da.instructions.roles import build_number_inputs
from t2da.language.backbone import BackboneOutput, TextBackbone
from t2da.language.encoder import InstructionEncoder
from t2da.language.tagger import Tagger
from t2da.runtime import export_format

# The sizes of the example inputs differ and exceed 1, so that tracing fixes none of them.
EXAMPLE_TOKEN_COUNT, EXAMPLE_PHRASE_COUNT = 7, 5
EXAMPLE_NUMBERS = MaskedInstruction("# # #", (1.0, 2.0, 3.0))


class PooledGraph(nn.Module):
    def __init__(self, backbone: TextBackbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, *inputs: Tensor) -> Tensor:
        return _encode_instruction(self.backbone, inputs).pooled


class EncoderGraph(nn.Module):
    """`InstructionEncoder.run_networks` for one tokenized instruction."""

    def __init__(self, encoder: InstructionEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        encoder, encoded = self.encoder, _encode_instruction(self.encoder.backbone, inputs[:3])
        wording = (encoder.standardize_wording(encoded),) if encoder.layout.wording else ()
        return *wording, *(encoder.roles.score_numbers(encoded, *inputs[3:]) if encoder.roles else ())


class TaggerGraph(nn.Module):
    def __init__(self, tagger: Tagger) -> None:
        super().__init__()
        self.tagger = tagger

    def forward(self, *inputs: Tensor) -> Tensor:
        phrase_embeddings, indices = inputs
        return self.tagger.score_tokens(phrase_embeddings, indices[None])[0]


def build_text_files(agent: Agent) -> dict[str, bytes]:
    """By path within the export directory."""
    processor = agent.instruction_processor
    encoder = None if processor.spec.with_goal else processor.encoder
    metadata = export_format.TextMetadata(
        max_tokens=encoder.backbone.max_tokens if encoder else 0, spec=processor.spec
    )
    files = {
        export_format.TEXT_METADATA_FILE: metadata.model_dump_json().encode(),
        export_format.TASK_EMBEDDINGS_FILE: _serialize_tensor(processor.task_embeddings),
    }
    if encoder is None:
        return files
    encoder = copy.deepcopy(encoder).cpu()  # tracing modifies it, and other threads may be using it
    backbone = encoder.backbone
    table = backbone.model.get_input_embeddings().weight.detach()
    files[export_format.TOKENIZER_FILE] = backbone.tokenizer.backend_tokenizer.to_str().encode()
    files[export_format.TOKEN_EMBEDDINGS_FILE] = _serialize_tensor(table)
    tokens = torch.arange(EXAMPLE_TOKEN_COUNT)
    inputs = {
        "tokens": tokens,
        "token_embeddings": table[tokens],
        "spans": torch.stack([tokens, tokens + 1], 1),
    }
    if processor.spec.refusal:
        with backbone.disable_lora():
            files[export_format.PRETRAINED_FILE] = trace_graph(
                PooledGraph(backbone), inputs, ["pooled"], True
            )
    output_names = ["wording"] if encoder.layout.wording else []
    if encoder.roles:
        numbers = build_number_inputs([EXAMPLE_NUMBERS], encoder.layout.slots)
        inputs |= {name: torch.from_numpy(array) for name, array in numbers._asdict().items()}
        output_names += ["slot_scores", "conversion_scores"]
    if output_names:
        files[export_format.ENCODER_FILE] = trace_graph(EncoderGraph(encoder), inputs, output_names, True)
    if encoder.tagger:
        inputs = {
            "phrase_embeddings": torch.zeros(EXAMPLE_PHRASE_COUNT, table.shape[1]),
            "indices": torch.zeros(EXAMPLE_TOKEN_COUNT, 2, dtype=torch.long),
        }
        files[export_format.TAGGER_FILE] = trace_graph(TaggerGraph(encoder.tagger), inputs, ["logits"], True)
    return files


def _encode_instruction(backbone: TextBackbone, inputs: Sequence[Tensor]) -> BackboneOutput:
    """A hook replaces the embedding lookup's result by an input, which keeps the table out of the graph."""
    tokens, token_embeddings, spans = (tensor[None] for tensor in inputs)
    with backbone.model.get_input_embeddings().register_forward_hook(lambda *_: token_embeddings):
        return backbone.encode_tokens(tokens, torch.ones_like(tokens), spans)


def _serialize_tensor(tensor: Tensor) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, tensor.numpy(), allow_pickle=False)
    return buffer.getvalue()
