"""Untrained agents without text input."""

import torch

from t2da.agent import Agent
from t2da.agent.inference_model import InferenceModel
from t2da.agent.instruction_processor import InstructionProcessor
from t2da.agent.metadata import AgentMetadata
from t2da.data.processors import Normalizer
from t2da.language.settings import LanguageSettings


def build_agent(policy_class, dataset, settings=None, **overrides):
    settings = policy_class.Settings(**settings or {})
    fields = {"policy": "reflex", "condition_start": 0.0, "condition_per_reward": 0.0} | overrides
    metadata = AgentMetadata(
        policy_settings=settings.model_dump(),
        signals=dataset.signals,
        task_size=4,
        episode_steps=6,
        language=LanguageSettings(enabled=False),
        instructions=("go",),
        **fields,
    )
    torch.manual_seed(0)
    policy = policy_class(settings, metadata.dimensions).eval().requires_grad_(False)
    model = InferenceModel(metadata, Normalizer.from_dataset(dataset), policy)
    return Agent(model, InstructionProcessor(metadata, torch.zeros(1, 4), lambda: None))
