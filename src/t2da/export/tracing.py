"""Trace a module into one self-contained ONNX model."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from t2da.runtime.export_format import PRODUCER

OPSET = 18  # the oldest that PyTorch's exporter writes directly


def trace_graph(
    module: nn.Module, inputs: Mapping[str, Tensor], output_names: Sequence[str], is_dynamic: bool = False
) -> bytes:
    """`module.forward` takes `*inputs`. With `is_dynamic`, the first axis of each input has any size."""
    dynamic_shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),) if is_dynamic else None
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(output_names),
            dynamic_shapes=dynamic_shapes,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node holds a stack trace, with the user's paths
    program.model.producer_name = PRODUCER
    return program.model_proto.SerializeToString()


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """They concern its internals and a missing torchvision. The graph is verified afterwards."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
