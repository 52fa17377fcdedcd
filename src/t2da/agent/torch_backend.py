"""The actor backend that runs an InferenceModel in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from t2da.agent.inference_model import InferenceModel

type ArrayFunction = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

_TRACES: WeakKeyDictionary[InferenceModel, dict[str, ArrayFunction | None]] = WeakKeyDictionary()


class TorchBackend:
    """A step on one row on a CPU runs as a trace in onnxruntime, if its operators can be converted."""

    def __init__(self, model: InferenceModel, batch_size: int) -> None:
        self.spec, self._model, self._device = model.spec, model, model.action_low.device
        self._is_traced = batch_size == 1 and self._device.type == "cpu"
        vectors = {name: torch.zeros(1, size) for name, size in self.spec.input_sizes.items()}
        frames = [torch.zeros(1, *size, 3, dtype=torch.uint8) for size in self.spec.image_shapes.values()]
        self._step = self._wrap_method(model.forward, [*vectors.values(), *frames])
        self._continue_chunk = None
        if model.can_skip_policy:
            inputs = [vectors["memory"], vectors["observation"]]
            self._continue_chunk = self._wrap_method(model.continue_chunk, inputs)

    def run_step(self, *inputs: np.ndarray) -> list[np.ndarray]:
        if self._continue_chunk and inputs[0][:, self._model.chunk_start].all():
            memory, _, observation, *_ = inputs
            return self._continue_chunk((memory, observation))
        return self._step(inputs)

    @torch.inference_mode()
    def finish_episode(self, *inputs: np.ndarray) -> np.ndarray:
        return self._model.finish_episode(*self._convert_arrays(inputs)).cpu().numpy()

    def _wrap_method(
        self, method: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> ArrayFunction:
        """A method of the model as a function of arrays with the shapes of `inputs`."""
        run_eagerly = partial(self._run_eagerly, method)
        if not self._is_traced:
            return run_eagerly
        from t2da.agent.trace import TracedFunction, UnsupportedOperationError

        traces = _TRACES.setdefault(self._model, {})
        if method.__name__ not in traces:
            threads = torch.get_num_threads() if self.spec.image_shapes else 1
            try:
                traces[method.__name__] = TracedFunction(method, inputs, threads)
            except UnsupportedOperationError:
                traces[method.__name__] = None
        return traces[method.__name__] or run_eagerly

    @torch.inference_mode()
    def _run_eagerly(
        self, method: Callable[..., Sequence[Tensor]], inputs: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        return [output.cpu().numpy() for output in method(*self._convert_arrays(inputs))]

    def _convert_arrays(self, arrays: Sequence[np.ndarray]) -> Iterator[Tensor]:
        return (torch.from_numpy(array).to(self._device) for array in arrays)
