"""Checkpoints: tensors and JSON in one safetensors file, with a checksum. No pickle is used."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from t2da.errors import UserError
from t2da.files import write_bytes
from t2da.training.progress import console


class CorruptFileError(UserError):
    """A file was truncated or altered after it was written."""


@dataclass(frozen=True)
class Checkpoint:
    key: str  # a hash of everything that the stage depends on
    step: int
    rows: list[dict[str, float]]  # metrics
    state: dict[str, Tensor]


@dataclass(frozen=True)
class CheckpointStore:
    directory: Path | None  # None stores nothing

    def save_state(self, name: str, checkpoint: Checkpoint) -> None:
        if self.directory:
            metadata = {"key": checkpoint.key, "step": checkpoint.step, "rows": checkpoint.rows}
            write_tensors(self.directory / f"{name}.safetensors", checkpoint.state, metadata)

    def load_state(self, name: str, key: str) -> Checkpoint | None:
        """None if the checkpoint is missing, corrupt, or has another key."""
        if not self.directory or not (path := self.directory / f"{name}.safetensors").exists():
            return None
        try:
            state, metadata = read_tensors(path)
        except CorruptFileError as error:
            console.print(f"{error} It will be recomputed.")
            return None
        if metadata["key"] != key:
            console.print(f"{path} came from other code or inputs. It will be recomputed.")
            return None
        return Checkpoint(state=state, **metadata)


def copy_to_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous and with no shared storage, as safetensors requires."""
    return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Any = None) -> None:
    stored, text = copy_to_cpu(tensors), json.dumps(metadata)
    # One entry, because safetensors orders several at random and equal weights should give equal files.
    write_bytes(path, save(stored, {"t2da": f"{compute_checksum(stored, text)} {text}"}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            expected, _, text = (file.metadata() or {}).get("t2da", "").partition(" ")
    except SafetensorError as error:
        raise CorruptFileError(f"{path} is truncated or damaged ({error}).") from error
    if compute_checksum(tensors, text) != expected:
        raise CorruptFileError(f"{path} was altered after it was written: its checksum differs.")
    return tensors, json.loads(text)


def compute_checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
