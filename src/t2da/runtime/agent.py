"""What a PyTorch agent and an exported one have in common: they create an actor for an instruction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from t2da.runtime.actor import Actor
from t2da.runtime.backend import Backend, BackendSpec
from t2da.runtime.instruction_processor import BaseInstructionProcessor, Interpretation


class BaseAgent(ABC):
    """Holds no episode state, so many actors and threads can share one."""

    spec: BackendSpec
    instruction_processor: BaseInstructionProcessor[Any]

    @property
    def needs_rewards(self) -> bool:
        return self.spec.needs_rewards

    @property
    def remembers(self) -> bool:
        """Whether an actor learns from its earlier episodes of a task."""
        return self.spec.remembers

    @property
    def chunk_size(self) -> int:
        """The number of actions that `Actor.predict_chunk` returns."""
        return self.spec.chunk_size

    @property
    def replan_interval(self) -> int:
        """The number of `Actor.act` calls that one chunk serves."""
        return self.spec.replan_interval

    def instruct(
        self, instruction: str | Sequence[str], seed: int | None = 0, *, force: bool = False, goal: Any = None
    ) -> Actor:
        """An actor with an empty memory and its own random generator. For a list, it works on batches.

        Raises RefusedInstruction for an instruction that was not understood, unless `force` is set. The
        "w/ goal" baselines take `goal` instead of the instruction.
        """
        return self.create_actor(
            self.instruction_processor.embed_instructions(instruction, force, goal), seed
        )

    def interpret(self, instruction: str, *, force: bool = False) -> Interpretation:
        """What `instruct` would follow: `.instruction`, `.values` and `.nearest`. It refuses as that does."""
        [interpretation] = self.instruction_processor.interpret([instruction])
        if not force:
            interpretation.raise_if_refused()
        return interpretation

    def embed(self, instructions: str | Sequence[str], *, force: bool = False) -> np.ndarray:
        """Task embeddings: (B, D) for a list, and (D,) for one instruction. It refuses as `instruct` does."""
        return self.instruction_processor.embed_instructions(instructions, force)

    def create_actor(self, task_embeddings: np.ndarray, seed: int | None = 0) -> Actor:
        """An actor for one (D,) embedding, or a batched actor for (B, D)."""
        backend = self.create_backend(len(np.atleast_2d(task_embeddings)))
        return Actor(backend, self.instruction_processor.embed_instructions, task_embeddings, seed)

    @abstractmethod
    def create_backend(self, batch_size: int) -> Backend: ...
