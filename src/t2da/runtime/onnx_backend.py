"""The actor backend that runs an exported graph in onnxruntime."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from t2da.errors import UserError
from t2da.runtime.backend import BackendSpec
from t2da.runtime.export_format import GRAPH_FILE, describe_graph_inputs, list_step_arguments

STEP_OUTPUTS = ["action", "next_memory", "outside"]
FINISH_ARGUMENTS = ("memory", "observation", "last_action", "reward")


def create_session(graph: bytes, file_name: str, threads: int) -> Any:
    """A session on the CPU, with onnxruntime's built-in operators only."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base class
        raise UserError(f"onnxruntime cannot load {file_name}: {error}") from error


class OnnxBackend:
    """The graph has no batch axis, so it runs once for each row. Threads can share a backend."""

    def __init__(self, graph: bytes, spec: BackendSpec, threads: int = 1) -> None:
        self.spec, self._session = spec, create_session(graph, GRAPH_FILE, threads)
        self._arguments = list_step_arguments(spec)
        self._zeros = {name: np.zeros(*layout) for name, layout in describe_graph_inputs(spec).items()}
        declared = {tensor.name: tuple(tensor.shape) for tensor in self._session.get_inputs()}
        if declared != {name: zeros.shape for name, zeros in self._zeros.items()}:
            raise UserError(f"policy.json does not describe {GRAPH_FILE}, whose inputs are {declared}.")
        self._session.run(None, self._zeros)  # the first call allocates

    def run_step(self, *inputs: np.ndarray) -> list[np.ndarray]:
        action, memory, outside = self._run_rows(STEP_OUTPUTS, self._arguments, inputs)
        return [action, memory, outside[:, 0]]

    def finish_episode(self, *inputs: np.ndarray) -> np.ndarray:
        return self._run_rows(["carried_memory"], FINISH_ARGUMENTS, inputs)[0]

    def _run_rows(
        self, outputs: list[str], names: Sequence[str], inputs: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        used = [(name, array) for name, array in zip(names, inputs, strict=True) if name in self._zeros]
        rows = [
            self._session.run(outputs, self._zeros | {name: array[row] for name, array in used})
            for row in range(len(inputs[0]))
        ]
        if len(rows) == 1:  # the memory can be large, so it is not copied
            return [output[None] for output in rows[0]]
        return [np.stack(output) for output in zip(*rows, strict=True)]
