"""The ONNX nodes for each PyTorch operator that an acting step commonly uses.

A conversion takes the builder, the operator's result and the operator's arguments, and returns the name of
the result. Its signature has only the arguments that it supports.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from t2da.agent.graph_builder import GraphBuilder, UnsupportedOperationError

type Conversion = Callable[..., str | list[str]]

UNARY_OPERATORS = ("Abs", "Cos", "Erf", "Exp", "Gelu", "Log", "Mish", "Neg", "Reciprocal", "Relu", "Sigmoid",
                   "Sin", "Softplus", "Sqrt", "Tanh")  # fmt: skip
BINARY_OPERATORS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "pow": "Pow",
    "matmul": "MatMul",
    "clamp_min": "Max",
    "maximum": "Max",
    "minimum": "Min",
    "__and__": "And",
    "__or__": "Or",
}
COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")


def _convert_elementwise(operator: str, graph: GraphBuilder, result: Tensor, *operands: Any) -> str:
    return graph.add_node(operator, *(graph.cast_operand(operand, result.dtype) for operand in operands))


def _convert_comparison(operator: str, graph: GraphBuilder, result: Tensor, left: Tensor, right: Any) -> str:
    dtype = torch.result_type(left, right)
    return graph.add_node(operator, graph.cast_operand(left, dtype), graph.cast_operand(right, dtype))


def _convert_reduction(
    operator: str,
    graph: GraphBuilder,
    result: Tensor,
    values: Tensor,
    axes: Any = None,
    keepdim: bool = False,
) -> str:
    axes = [axes] if isinstance(axes, int) else axes or []
    return graph.add_node(operator, graph.cast_operand(values, result.dtype), axes, keepdims=keepdim)


def _convert_max(
    graph: GraphBuilder, results: Any, values: Tensor, axis: int, keepdim: bool = False
) -> list[str]:
    if not isinstance(axis, int):
        raise UnsupportedOperationError("max of two tensors")
    return [
        graph.add_node("ReduceMax", values, [axis], keepdims=keepdim),
        graph.add_node("ArgMax", values, axis=axis, keepdims=keepdim),
    ]


def _convert_slice(
    graph: GraphBuilder,
    result: Tensor,
    values: Tensor,
    axis: int = 0,
    start: Any = 0,
    end: Any = None,
    step: int = 1,
) -> str:
    start, end, step = slice(start, end, step).indices(values.shape[axis])
    return graph.add_node("Slice", values, [start], [end], [axis], [step])


def _convert_split(
    graph: GraphBuilder, parts: Sequence[Tensor], values: Tensor, sizes: Any, axis: int = 0
) -> list[str]:
    ends = torch.tensor([0, *(part.shape[axis] for part in parts)]).cumsum(0).tolist()
    return [_convert_slice(graph, part, values, axis, *ends[i : i + 2]) for i, part in enumerate(parts)]


def _convert_transpose(graph: GraphBuilder, result: Tensor, values: Tensor, first: int, second: int) -> str:
    order = list(range(values.dim()))
    order[first], order[second] = order[second], order[first]
    return graph.add_node("Transpose", values, perm=order)


def _convert_cat(graph: GraphBuilder, result: Tensor, parts: Sequence[Tensor], axis: int = 0) -> str:
    return graph.add_node(
        "Concat", *(graph.cast_operand(p, result.dtype) for p in parts if p.numel()), axis=axis
    )


def _convert_stack(graph: GraphBuilder, result: Tensor, parts: Sequence[Tensor], axis: int = 0) -> str:
    slices = (graph.add_node("Unsqueeze", graph.cast_operand(part, result.dtype), [axis]) for part in parts)
    return graph.add_node("Concat", *slices, axis=axis)


def _convert_pad(
    mode: str, graph: GraphBuilder, result: Tensor, values: Tensor, pads: list[int], fill: float = 0
) -> str:
    axes, constant = [-1 - index for index in range(len(pads) // 2)], graph.cast_operand(fill, result.dtype)
    return graph.add_node("Pad", values, pads[::2] + pads[1::2], constant, axes, mode=mode)


def _convert_max_pool(
    graph: GraphBuilder, result: Tensor, maps: Tensor, kernel: Any, stride: Any = (), padding: Any = (0, 0)
) -> str:
    return graph.add_node("MaxPool", maps, kernel_shape=kernel, strides=stride or kernel, pads=[*padding] * 2)


def _convert_clamp(
    graph: GraphBuilder, result: Tensor, values: Any, low: Any = None, high: Any = None
) -> str:
    """Unlike Clip, Max and Min take bounds of any shape."""
    values = graph.cast_operand(values, result.dtype)
    for operator, bound in (("Max", low), ("Min", high)):
        if bound is not None:
            values = graph.add_node(operator, values, graph.cast_operand(bound, result.dtype))
    return values


def _convert_where(graph: GraphBuilder, result: Tensor, condition: Tensor, first: Any, second: Any) -> str:
    return graph.add_node("Where", condition, *(graph.cast_operand(x, result.dtype) for x in (first, second)))


def _convert_remainder(graph: GraphBuilder, result: Tensor, values: Tensor, divisor: Any) -> str:
    """Mod takes the sign of a float dividend, and PyTorch that of the divisor."""
    if not result.is_floating_point():
        return _convert_elementwise("Mod", graph, result, values, divisor)
    values, divisor = (graph.cast_operand(operand, result.dtype) for operand in (values, divisor))
    quotient = graph.add_node("Floor", graph.add_node("Div", values, divisor))
    return graph.add_node("Sub", values, graph.add_node("Mul", quotient, divisor))


def _convert_linear(
    graph: GraphBuilder, result: Tensor, values: Tensor, weight: Tensor, bias: Any = None
) -> str:
    transposed = graph.add_node("Transpose", weight) if graph.is_traced(weight) else weight.T
    product = graph.add_node("MatMul", values, transposed)
    return product if bias is None else graph.add_node("Add", product, bias)


def _convert_convolution(
    graph: GraphBuilder,
    result: Tensor,
    maps: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
) -> str:
    return graph.add_node("Conv", maps, weight, bias, strides=stride, pads=[*padding] * 2)


def _convert_layer_norm(
    graph: GraphBuilder,
    result: Tensor,
    values: Any,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    cudnn_enable: bool = True,
) -> str:
    affine = torch.ones(shape) if weight is None else weight, bias
    return graph.add_node("LayerNormalization", values, *affine, axis=-len(shape), epsilon=epsilon)


def _convert_group_norm(
    graph: GraphBuilder,
    result: Tensor,
    maps: Tensor,
    group_count: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    cudnn_enabled: bool = True,
) -> str:
    groups = graph.add_node("Reshape", maps, [len(maps), group_count, -1])
    affine = torch.ones(group_count), torch.zeros(group_count)
    normalized = graph.add_node("InstanceNormalization", groups, *affine, epsilon=epsilon)
    normalized = graph.add_node("Reshape", normalized, result.shape)
    for operator, operand in (("Mul", weight), ("Add", bias)):
        if operand is not None:
            channels = graph.add_node("Reshape", operand, [-1] + [1] * (maps.dim() - 2))
            normalized = graph.add_node(operator, normalized, channels)
    return normalized


def _convert_attention(
    graph: GraphBuilder, result: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> str:
    scores = graph.add_node("MatMul", query, _convert_transpose(graph, key, key, -2, -1))
    scores = graph.add_node("Mul", scores, torch.tensor(query.shape[-1] ** -0.5))
    if mask is None:
        return graph.add_node("MatMul", graph.add_node("Softmax", scores), value)
    if mask.dtype != torch.bool:
        raise UnsupportedOperationError("additive attention mask")
    weights = graph.add_node("Softmax", graph.add_node("Where", mask, scores, torch.tensor(-1e30)))
    # A query that may attend to no key gives zeros, as in PyTorch.
    return graph.add_node(
        "MatMul", graph.add_node("Mul", weights, graph.cast_operand(mask, result.dtype)), value
    )


def _convert_unary(operator: str, graph: GraphBuilder, result: Tensor, values: Tensor) -> str:
    return _convert_elementwise(operator, graph, result, values)


def _convert_copy(graph: GraphBuilder, result: Tensor, values: Tensor, **options: Any) -> str:
    return _convert_elementwise("Identity", graph, result, values)


CONVERSIONS: dict[str, Conversion] = {
    **{operator.lower(): partial(_convert_unary, operator) for operator in UNARY_OPERATORS},
    **{name: partial(_convert_elementwise, operator) for name, operator in BINARY_OPERATORS.items()},
    **{name: partial(_convert_comparison, operator) for name, operator in COMPARISONS.items()},
    **dict.fromkeys(RESHAPES, lambda graph, result, x, *_: graph.add_node("Reshape", x, result.shape)),
    **dict.fromkeys(("_to_copy", "alias", "clone", "contiguous", "detach"), _convert_copy),
    **dict.fromkeys(("chunk", "split", "split_with_sizes"), _convert_split),
    "addcmul": lambda graph, result, x, a, b: graph.add_node("Add", x, graph.add_node("Mul", a, b)),
    "amax": partial(_convert_reduction, "ReduceMax"),
    "any": partial(_convert_reduction, "ReduceMax"),
    "argmax": lambda graph, _, x, axis, keepdim=False: graph.add_node(
        "ArgMax", x, axis=axis, keepdims=keepdim
    ),
    "bitwise_not": partial(_convert_unary, "Not"),
    "cat": _convert_cat,
    "clamp": _convert_clamp,
    "constant_pad_nd": partial(_convert_pad, "constant"),
    "conv2d": _convert_convolution,
    "embedding": lambda graph, _, table, indices: graph.add_node("Gather", table, indices),
    "expand": lambda graph, result, x, sizes: graph.add_node("Expand", x, result.shape),
    "gather": lambda graph, _, x, axis, indices: graph.add_node("GatherElements", x, indices, axis=axis),
    "group_norm": _convert_group_norm,
    "index_select": lambda graph, _, x, axis, indices: graph.add_node("Gather", x, indices, axis=axis),
    "isnan": lambda graph, _, x: graph.add_node("IsNaN", x),
    "layer_norm": _convert_layer_norm,
    "linear": _convert_linear,
    "masked_fill": lambda graph, result, x, mask, fill: _convert_where(graph, result, mask, fill, x),
    "max": _convert_max,
    "max_pool2d": _convert_max_pool,
    "mean": partial(_convert_reduction, "ReduceMean"),
    "permute": lambda graph, _, x, axes: graph.add_node("Transpose", x, perm=[a % x.dim() for a in axes]),
    "remainder": _convert_remainder,
    "repeat": lambda graph, _, x, counts: graph.add_node("Tile", x, counts),
    "replication_pad2d": partial(_convert_pad, "edge"),
    "rsub": lambda graph, result, x, other: _convert_elementwise("Sub", graph, result, other, x),
    "scaled_dot_product_attention": _convert_attention,
    "select": lambda graph, _, x, axis, index: graph.add_node("Gather", x, index, axis=axis),
    "silu": lambda graph, _, x: graph.add_node("Mul", x, graph.add_node("Sigmoid", x)),
    "slice": _convert_slice,
    "softmax": lambda graph, _, x, axis: graph.add_node("Softmax", x, axis=axis),
    "stack": _convert_stack,
    "sum": partial(_convert_reduction, "ReduceSum"),
    "transpose": _convert_transpose,
    "unbind": lambda graph, parts, x, axis=0: [
        graph.add_node("Gather", x, i, axis=axis) for i in range(len(parts))
    ],
    "where": _convert_where,
}
