"""Capture a training step as a CUDA graph, since kernel launches dominate a small network's time."""

from collections.abc import Callable

import torch
from torch import Tensor

WARMUP_STEPS = 3  # the optimizer state and the libraries' workspaces must exist before capture


class GraphedStep:
    """Each call takes one real step. `step` must have fixed shapes, sample on the device, and never
    synchronize with the host.
    """

    def __init__(self, step: Callable[[], dict[str, Tensor]], device: torch.device) -> None:
        self.step, self.device, self.call_count = step, device, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        self.metrics: dict[str, Tensor] = {}

    def __call__(self) -> dict[str, Tensor]:
        """The metrics, which the next call overwrites."""
        self.call_count += 1
        with torch.cuda.device(self.device):
            if self.call_count <= WARMUP_STEPS:  # on the capture stream, which must not be the default one
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    self.metrics = self.step()
                torch.cuda.current_stream().wait_stream(self.stream)
                return self.metrics
            if self.call_count == WARMUP_STEPS + 1:  # capture executes nothing
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.metrics = self.step()
            self.graph.replay()
        return self.metrics
