"""Train an agent on trajectories with text instructions, so that it follows new instructions."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from t2da.errors import RefusedInstruction, UserError

if TYPE_CHECKING:
    from t2da.agent import Agent
    from t2da.agent.serialization import load
    from t2da.data import from_arrays, read_dataset
    from t2da.pipeline.collect import collect_data
    from t2da.pipeline.evaluate import evaluate
    from t2da.pipeline.train import train
    from t2da.runtime import Actor

# Imported on first use, so that `t2da --help` does not import torch.
_LAZY_IMPORTS = {
    "Actor": "t2da.runtime",
    "Agent": "t2da.agent",
    "load": "t2da.agent.serialization",
    "from_arrays": "t2da.data",
    "read_dataset": "t2da.data",
    "collect_data": "t2da.pipeline.collect",
    "train": "t2da.pipeline.train",
    "evaluate": "t2da.pipeline.evaluate",
}

__all__ = [
    "Actor",
    "Agent",
    "RefusedInstruction",
    "UserError",
    "collect_data",
    "evaluate",
    "from_arrays",
    "load",
    "read_dataset",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 't2da' has no attribute {name!r}")
    if name != "Actor" and find_spec("t2da.agent") is None:
        raise ImportError(
            f"t2da.{name} needs the full package, and only t2da-runtime is installed. "
            "Use t2da.runtime.load_export, or run `pip install .` in a clone."
        )
    return getattr(import_module(_LAZY_IMPORTS[name]), name)
