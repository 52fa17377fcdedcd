"""Instruction encoding for requests: cached, and on its own work queue."""

from functools import lru_cache
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from t2da.agent import Agent
from t2da.instructions import MAX_INSTRUCTION_CHARACTERS
from t2da.runtime.instruction_processor import Interpretation
from t2da.serve.work_queue import WorkQueue

CACHE_SIZE = 1024

Seed = Annotated[
    int, Field(ge=0, le=2**32 - 1, description="The same seed and inputs give the same actions.")
]


class StrictBody(BaseModel):
    """A request body that rejects unknown fields and quoted numbers."""

    model_config = ConfigDict(extra="forbid", strict=True)


class Sentence(StrictBody):
    instruction: str = Field(max_length=MAX_INSTRUCTION_CHARACTERS)


class InterpretationView(BaseModel):
    """What the agent understood of an instruction."""

    model_config = ConfigDict(from_attributes=True)

    instruction: str = Field(description="Restated in the training data's words.")
    values: dict[str, float] = Field(description="Each quantity, in the training data's units.")
    nearest: list[str] = Field(description="The nearest training instructions.")


class InstructionCache:
    def __init__(self, agent: Agent, max_pending: int) -> None:
        self.queue = WorkQueue("pending instructions", max_pending)
        # Never batched: padding changes an embedding's last digits, so clients would affect each other.
        self._lookup = lru_cache(CACHE_SIZE)(lambda text: agent.instruction_processor.interpret([text])[0])

    async def get_interpretation(self, instruction: str) -> Interpretation:
        return await self.queue.run_job(self._lookup, instruction)
