"""The instruction processor of a PyTorch agent."""

from collections.abc import Callable

from torch import Tensor

from t2da.agent.metadata import AgentMetadata
from t2da.language.encoder import InstructionEncoder
from t2da.runtime.instruction_processor import BaseInstructionProcessor


class InstructionProcessor(BaseInstructionProcessor[InstructionEncoder]):
    def __init__(
        self,
        metadata: AgentMetadata,
        task_embeddings: Tensor,
        load_encoder: Callable[[], InstructionEncoder | None],
    ) -> None:
        """`task_embeddings` has a row for each of `metadata.instructions`."""
        self.metadata, self.task_embeddings = metadata, task_embeddings.detach().cpu()
        super().__init__(metadata.instruction_spec, self.task_embeddings.numpy(), load_encoder)
