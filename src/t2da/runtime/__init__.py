"""Act without PyTorch: the Actor, instruction processing, and exported agents in onnxruntime."""

from t2da.runtime.actor import Actor
from t2da.runtime.exported_agent import ExportedAgent, load_export

__all__ = ["Actor", "ExportedAgent", "load_export"]
