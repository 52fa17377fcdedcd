"""A trained agent, which creates an actor for an instruction."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from t2da.agent.inference_model import InferenceModel
from t2da.agent.instruction_processor import InstructionProcessor
from t2da.agent.torch_backend import TorchBackend
from t2da.errors import UserError
from t2da.features import FeatureMetadata
from t2da.runtime.agent import BaseAgent
from t2da.runtime.validation import FLOAT32_MAX, parse_rows
from t2da.training.checkpoint import compute_checksum


class Agent(BaseAgent):
    """An agent that runs in PyTorch."""

    instruction_processor: InstructionProcessor

    def __init__(self, inference_model: InferenceModel, instruction_processor: InstructionProcessor) -> None:
        self.inference_model, self.instruction_processor = inference_model, instruction_processor
        self.metadata, self.spec = instruction_processor.metadata, inference_model.spec

    @property
    def signals(self) -> FeatureMetadata:
        """The names of the observations and actions, and the control period."""
        return self.metadata.signals

    @property
    def action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        model = self.inference_model
        return model.action_low.cpu().numpy().copy(), model.action_high.cpu().numpy().copy()

    @property
    def action_codes(self) -> dict[int, np.ndarray]:
        """For the index of each categorical action, its codes within the bounds."""
        categories, (low, high) = dict(self.signals.categories), self.action_bounds
        return {
            index: np.float32([code for code in categories[name] if low[index] <= code <= high[index]])
            for index, name in enumerate(self.signals.actions)
            if name in categories
        }

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the agent that a task embedding is valid for. Saving stores it, so it never changes."""
        weights, metadata = self.inference_model.state_dict(), self.metadata
        return metadata.fingerprint or compute_checksum(weights, metadata.model_dump_json())[:16]

    def create_backend(self, batch_size: int) -> TorchBackend:
        return TorchBackend(self.inference_model, batch_size)

    def with_bounds(self, low: Any = None, high: Any = None) -> "Agent":
        """A copy with narrower action bounds: each a number, a value for each action, or a dict by name.

        A categorical action then takes its most probable code within the bounds.
        """
        names, (old_low, old_high) = self.signals.actions, self.action_bounds
        low = _parse_bound(low, names, -FLOAT32_MAX, "lower bound")
        high = _parse_bound(high, names, FLOAT32_MAX, "upper bound")
        new_low, new_high = np.maximum(low, old_low), np.minimum(high, old_high)
        two_valued = self.inference_model.normalizer.two_valued.cpu().numpy() > 0
        codes = self.action_codes
        for i, name in enumerate(names):
            values, is_discrete = codes.get(i, (old_low[i], old_high[i])), two_valued[i] or i in codes
            allowed = [value for value in values if low[i] <= value <= high[i]]
            if new_low[i] > new_high[i] or (is_discrete and not allowed):
                raise UserError(f"low and high leave {name} no value of {values[0]:g} to {values[-1]:g}.")
            if is_discrete and len(allowed) == 1 < len(values) and low[i] != high[i]:
                choices = " or ".join(f"{value:g}" for value in values)
                raise UserError(
                    f"{name} is either {choices}, so low and high would hold it at "
                    f"{allowed[0]:g} permanently. Give bounds by name for the other actions only, or set "
                    f"both bounds of {name} to {allowed[0]:g} if that is intended."
                )
        model = copy.deepcopy(self.inference_model)
        model.action_low.copy_(torch.from_numpy(new_low))
        model.action_high.copy_(torch.from_numpy(new_high))
        return Agent(model, self.instruction_processor)


def _parse_bound(bound: Any, names: Sequence[str], default: float, label: str) -> np.ndarray:
    if bound is None or np.isscalar(bound):
        bound = [default if bound is None else bound] * len(names)
    elif isinstance(bound, dict):
        if unknown := bound.keys() - set(names):
            raise UserError(f"No action is named {min(unknown)!r}. They are: {', '.join(names)}.")
        bound = dict.fromkeys(names, default) | bound
    return parse_rows(bound, names, None, label)[0]
