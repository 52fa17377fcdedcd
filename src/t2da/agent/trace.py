"""Trace a pure function of tensors into an onnxruntime session, in milliseconds.

On one observation, PyTorch's dispatch takes most of a step's time. `torch.onnx.export` would take seconds, so
it serves only `t2da export`, which must convert any operator.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from t2da.agent.graph_builder import GraphBuilder, UnsupportedOperationError
from t2da.agent.operator_conversions import CONVERSIONS
from t2da.errors import UserError
from t2da.runtime.onnx_backend import create_session


class _Tracer(TorchDispatchMode):
    """Converts the operations that depend on the inputs. The results of the others are constants."""

    def __init__(self, graph: GraphBuilder) -> None:
        super().__init__()
        self.graph = graph

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip the compiler, PyTorch would spend a second importing it

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        uses_shape_only = name.endswith("_like") or name.startswith("new_")
        if uses_shape_only or not self.graph.is_traced([args, *kwargs.values()]):
            return function(*args, **kwargs)
        if function._schema.is_mutable and self.graph.is_sole_owner(args[0]):
            name = name.removesuffix("_")
        if name not in CONVERSIONS:
            with self:
                result = function.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise UnsupportedOperationError(function)
            return result
        result = function(*args, **kwargs)
        try:
            names = CONVERSIONS[name](self.graph, result, *args, **kwargs)
        except TypeError as error:  # an argument that the conversion does not take
            raise UnsupportedOperationError(function) from error
        for pair in [(result, names)] if isinstance(names, str) else zip(result, names, strict=True):
            self.graph.register_tensor(*pair)
        return result


class TracedFunction:
    """`function` on arrays with the shapes of `inputs`, and with a copy of its weights. It is thread-safe.

    Raises UnsupportedOperationError if `function` branches on an input's value, modifies a constant or
    an aliased tensor in place, or uses an operator without a conversion.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], threads: int = 1
    ) -> None:
        graph, named_inputs = GraphBuilder(), {f"input_{i}": tensor for i, tensor in enumerate(inputs)}
        for name, tensor in named_inputs.items():
            graph.register_tensor(tensor, name)
        with torch.inference_mode(), _Tracer(graph):
            outputs = {f"output_{i}": tensor for i, tensor in enumerate(function(*inputs))}
        self._input_names, self._output_names = list(named_inputs), list(outputs)
        try:
            self._session = create_session(graph.serialize_graph(named_inputs, outputs), "the trace", threads)
        except UserError as error:  # onnxruntime has no kernel for an operator's types
            raise UnsupportedOperationError(error) from error

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(self._output_names, dict(zip(self._input_names, inputs, strict=True)))
