"""The processes that `accelerate launch` starts. Tensors and JSON pass between them, and never a pickle."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch import distributed as dist

from t2da.errors import UserError
from t2da.training.checkpoint import Checkpoint, copy_to_cpu

# The other processes wait while the first collects data. If one fails, the launcher ends the others.
TIMEOUT = timedelta(days=30)


def add_rank(name: str, rank: int) -> str:
    """The main process's names are those of a run in one process."""
    return f"{name}/{rank}" if rank else name


@dataclass(frozen=True)
class ProcessGroup:
    """`ProcessGroup()` is this process alone. Otherwise all processes must make the same calls in order."""

    rank: int = 0
    size: int = 1
    device: str = "cpu"  # of the tensors that are exchanged

    @classmethod
    def join_processes(cls, device: str) -> "ProcessGroup":
        """The launcher's processes. On GPUs, this also makes "cuda" mean this process's own."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        if device.startswith("cuda:"):
            raise UserError(f"device={device!r} would put every process on one GPU. Pass cuda or cpu.")
        from accelerate import PartialState

        state = PartialState(cpu=device == "cpu", timeout=TIMEOUT)
        return cls(state.process_index, state.num_processes, str(state.device))

    @property
    def is_main(self) -> bool:
        """Only the main process writes files."""
        return self.rank == 0

    def wait_for_all(self) -> None:
        if self.size > 1:
            dist.barrier()

    @contextmanager
    def run_main_first(self) -> Iterator[None]:
        if not self.is_main:
            self.wait_for_all()
        yield
        if self.is_main:
            self.wait_for_all()

    def broadcast_value(self, value: Any) -> Any:
        """The main process's JSON value."""
        return json.loads(self._broadcast_bytes(json.dumps(value).encode())) if self.size > 1 else value

    def send_checkpoint(self, checkpoint: Checkpoint) -> None:
        """From the main process to the others, which call `receive_checkpoint`."""
        if self.size > 1:
            self.broadcast_value([checkpoint.key, checkpoint.step, checkpoint.rows])
            self._broadcast_bytes(save(copy_to_cpu(checkpoint.state)))

    def receive_checkpoint(self) -> Checkpoint:
        key, step, rows = self.broadcast_value(None)
        return Checkpoint(key, step, rows, load(self._broadcast_bytes(b"")))

    def gather_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every process's tensors, on the CPU. The names of rank r > 0 get the suffix "/r"."""
        if self.size == 1:
            return dict(state)
        result: dict[str, Tensor] = {}
        for name, tensor in state.items():
            gathered = [torch.empty_like(tensor, device=self.device) for _ in range(self.size)]
            dist.all_gather(gathered, tensor.to(self.device))
            result |= {add_rank(name, rank): each.cpu() for rank, each in enumerate(gathered)}
        return result

    def average_values(self, values: dict[str, float]) -> dict[str, float]:
        if self.size == 1:
            return values
        dist.all_reduce(total := torch.tensor(list(values.values()), device=self.device))
        return dict(zip(values, (total / self.size).tolist(), strict=True))

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """In one message. A parameter without a gradient in some process counts as zero there."""
        if self.size == 1:
            return
        weights = list(parameters)
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        dist.all_reduce(total := torch.cat([gradient.flatten() for gradient in gradients]))
        means = total.div_(self.size).split([weight.numel() for weight in weights])
        for weight, gradient, mean in zip(weights, gradients, means, strict=True):
            weight.grad = gradient.copy_(mean.view(gradient.shape))

    def _broadcast_bytes(self, content: bytes) -> bytes:
        dist.broadcast(length := torch.tensor(len(content), device=self.device), 0)
        buffer = bytearray(content if self.is_main else int(length))
        dist.broadcast(values := torch.frombuffer(buffer, dtype=torch.uint8).to(self.device), 0)
        return values.cpu().numpy().tobytes()
