"""Build an ONNX graph of fixed shapes, node by node."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

OPSET, IR_VERSION = 20, 9
ELEMENT_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.int64: TensorProto.INT64,
    torch.int32: TensorProto.INT32,
    torch.uint8: TensorProto.UINT8,
    torch.bool: TensorProto.BOOL,
}


class UnsupportedOperationError(Exception):
    """An operation has no conversion to ONNX."""


class GraphBuilder:
    """An operand is a node's output name, a traced tensor, or a constant: another tensor, or integers."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._constant_names: dict[tuple[Any, ...], str] = {}  # by content, so that a loop shares its weights
        self._traced: dict[int, tuple[str, Tensor]] = {}  # by id, which the reference keeps unique

    def register_tensor(self, tensor: Tensor, name: str) -> None:
        """`tensor` depends on the graph's inputs. An empty one counts as a constant."""
        if tensor.dtype not in ELEMENT_TYPES:
            raise UnsupportedOperationError(tensor.dtype)
        if tensor.numel():
            self._traced[id(tensor)] = name, tensor

    def is_traced(self, value: Any) -> bool:
        """Whether `value` is a traced tensor, or a list with one."""
        return (
            any(map(self.is_traced, value)) if isinstance(value, list | tuple) else id(value) in self._traced
        )

    def is_sole_owner(self, tensor: Tensor) -> bool:
        """Whether `tensor` is traced, and no other traced tensor shares its storage."""
        address = tensor.untyped_storage().data_ptr()
        owners = [
            key for key, (_, other) in self._traced.items() if other.untyped_storage().data_ptr() == address
        ]
        return owners == [id(tensor)]

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """The name of the node's output. An optional last operand may be None."""
        inputs = [self._get_name(operand) for operand in operands if operand is not None]
        output = f"value_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def cast_operand(self, operand: Tensor | float, dtype: torch.dtype) -> Any:
        if not self.is_traced(operand):
            return torch.as_tensor(operand, dtype=dtype)
        if isinstance(operand, Tensor) and operand.dtype == dtype:
            return operand
        if dtype not in ELEMENT_TYPES:
            raise UnsupportedOperationError(dtype)
        return self.add_node("Cast", operand, to=ELEMENT_TYPES[dtype])

    def serialize_graph(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
        """Nodes that no output depends on are omitted."""
        copies = [helper.make_node("Identity", [self._get_name(t)], [name]) for name, t in outputs.items()]
        nodes, live_names = [], set(outputs)
        for node in reversed(self._nodes + copies):
            if node.output[0] in live_names:
                nodes.append(node)
                live_names.update(node.input)
        input_types, output_types = (
            [helper.make_tensor_value_info(name, ELEMENT_TYPES[t.dtype], t.shape) for name, t in each.items()]
            for each in (inputs, outputs)
        )
        constants = [constant for constant in self._constants if constant.name in live_names]
        graph = helper.make_graph(nodes[::-1], "step", input_types, output_types, constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()

    def _get_name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        if id(operand) in self._traced:
            return self._traced[id(operand)][0]
        array = operand.detach().numpy() if isinstance(operand, Tensor) else np.array(operand, np.int64)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constant_names:
            self._constant_names[key] = f"constant_{len(self._constants)}"
            self._constants.append(numpy_helper.from_array(array, self._constant_names[key]))
        return self._constant_names[key]
