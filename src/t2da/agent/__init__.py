"""The trained agent: inference, instruction processing and serialization."""

from t2da.agent.agent import Agent
from t2da.runtime import Actor

__all__ = ["Actor", "Agent"]
