"""Load an export directory as an agent that runs in onnxruntime."""

import json
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from t2da.errors import UserError
from t2da.files import read_versioned_json
from t2da.instructions.encoder import EmbeddingLayout
from t2da.runtime import export_format
from t2da.runtime.actor import Actor
from t2da.runtime.agent import BaseAgent
from t2da.runtime.export_format import GRAPH_FILE, METADATA_FILE, TEXT_METADATA_FILE, Files, PolicyMetadata
from t2da.runtime.instruction_processor import BaseInstructionProcessor, InstructionSpec
from t2da.runtime.onnx_backend import OnnxBackend
from t2da.runtime.onnx_encoder import OnnxEncoder, parse_array
from t2da.runtime.validation import parse_rows
from t2da.schema import parse_stored_model


class ExportedAgent(BaseAgent):
    def __init__(self, metadata: PolicyMetadata, files: Files, threads: int = 1) -> None:
        self.metadata, self.spec, self.fingerprint = metadata, metadata.build_spec(), metadata.agent
        self._backend = OnnxBackend(files[GRAPH_FILE], self.spec, threads)
        self.instruction_processor = (
            create_instruction_processor(files, threads)
            if TEXT_METADATA_FILE in files
            else _create_processor_without_encoder(self.spec.task_size)
        )

    @property
    def action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.metadata.action_low, np.float32), np.array(self.metadata.action_high, np.float32)

    def create_actor(self, task_embeddings: Any, seed: int | None = 0) -> Actor:
        """An actor for the array-like `task` that `t2da embed` prints, or a batched one for a list."""
        batch_size = len(task_embeddings) if np.ndim(task_embeddings) == 2 else None
        names = [f"task_{index}" for index in range(self.spec.task_size)]
        rows = parse_rows(task_embeddings, names, batch_size, "task embedding")
        return super().create_actor(rows[0] if batch_size is None else rows, seed)

    def create_backend(self, batch_size: int) -> OnnxBackend:
        return self._backend


def load_export(directory: Path | str, *, threads: int = 1) -> ExportedAgent:
    """The agent that `t2da export` wrote to `directory`. No file in it is run as code.

    `threads` is the number of threads that onnxruntime uses within one call.
    """
    if not isinstance(threads, int) or threads < 1:
        raise UserError(f"threads must be a positive integer, not {threads!r}.")
    directory = Path(directory).expanduser()
    if not (path := directory / METADATA_FILE).is_file():
        raise UserError(
            f"{directory} has no {METADATA_FILE}. Write an export with `t2da export RUN --out DIRECTORY`."
        )
    metadata = parse_stored_model(PolicyMetadata, read_versioned_json(path, export_format.FORMAT), path)
    names = [GRAPH_FILE, *(name for name in export_format.TEXT_FILES if name in metadata.checksums)]
    files = {name: _read_file(directory / name, metadata.checksums.get(name)) for name in names}
    return ExportedAgent(metadata, files, threads)


def create_instruction_processor(files: Files, threads: int = 1) -> BaseInstructionProcessor[OnnxEncoder]:
    content = json.loads(files[TEXT_METADATA_FILE])
    if content["format"] > export_format.TEXT_FORMAT:
        raise UserError(
            f"{TEXT_METADATA_FILE} has format {content['format']}, and this t2da reads up to "
            f"{export_format.TEXT_FORMAT}. Upgrade t2da."
        )
    metadata = parse_stored_model(export_format.TextMetadata, content, Path(TEXT_METADATA_FILE))
    encoder = OnnxEncoder(metadata, files, threads) if export_format.TOKENIZER_FILE in files else None
    task_embeddings = parse_array(files[export_format.TASK_EMBEDDINGS_FILE])
    return BaseInstructionProcessor(metadata.spec, task_embeddings, lambda: encoder)


def _create_processor_without_encoder(task_size: int) -> BaseInstructionProcessor[OnnxEncoder]:
    def raise_missing_encoder() -> NoReturn:
        raise UserError(
            "This export has no text encoder, because an earlier t2da wrote it or --policy-only was set. "
            "Run `t2da export` again, or pass the `task` that `t2da embed` prints to `create_actor`."
        )

    spec = InstructionSpec(
        instructions=(),
        task_size=task_size,
        with_goal=False,
        has_text_input=True,
        has_quantities=False,
        layout=EmbeddingLayout(),
        parser=None,
        refusal=None,
    )
    return BaseInstructionProcessor(spec, np.zeros((0, task_size), np.float32), raise_missing_encoder)


def _read_file(path: Path, checksum: int | None) -> bytes:
    if not path.is_file():
        raise UserError(f"{path} is missing. Copy the whole export directory.")
    content = path.read_bytes()
    if checksum is not None and export_format.compute_checksum(content) != checksum:
        raise UserError(f"{path} is damaged, or belongs to another export than {METADATA_FILE}.")
    return content
