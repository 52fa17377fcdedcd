"""The acting step as an ONNX graph without a batch axis."""

import copy
from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from t2da.agent import Agent
from t2da.agent.inference_model import InferenceModel
from t2da.export.metadata import get_output_sizes
from t2da.export.tracing import trace_graph
from t2da.runtime.export_format import describe_graph_inputs, list_step_arguments
from t2da.runtime.onnx_backend import FINISH_ARGUMENTS


class UnbatchedStep(nn.Module):
    def __init__(self, model: InferenceModel) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        spec = self.model.spec
        inputs = {name: torch.zeros(1, size) for name, size in spec.input_sizes.items()}
        inputs |= {name: row[None] for name, row in zip(describe_graph_inputs(spec), tensors, strict=True)}
        action, memory, outside = self.model(*(inputs[name] for name in list_step_arguments(spec)))
        # An Actor raises for a NaN. A graph cannot, so it sets the flag.
        outside = outside | inputs["observation"].isnan().any(1)
        if not spec.observation_names:  # the exporter converts `any` of no values to true
            outside = torch.zeros(1, dtype=torch.bool)
        if not spec.remembers:
            return action[0], memory[0], outside
        carried_memory = self.model.finish_episode(*(inputs[name] for name in FINISH_ARGUMENTS))
        return action[0], memory[0], outside, carried_memory[0]


def build_graph(agent: Agent) -> bytes:
    inputs = {
        name: torch.zeros(shape, dtype=getattr(torch, dtype))
        for name, (shape, dtype) in describe_graph_inputs(agent.spec).items()
    }
    return trace_graph(UnbatchedStep(agent.inference_model), inputs, list(get_output_sizes(agent.spec)))


def read_graph_producer(path: Path) -> str | None:
    try:
        return onnx.load_from_string(path.read_bytes()).producer_name
    except DecodeError:
        return None
