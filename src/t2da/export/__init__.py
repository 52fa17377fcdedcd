"""An agent as ONNX graphs, which `t2da.runtime` runs without PyTorch."""

from t2da.export.exporter import export_onnx
from t2da.export.metadata import task_inputs

__all__ = ["export_onnx", "task_inputs"]
