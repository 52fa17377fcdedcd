"""What a program needs to run the graph: policy.json, and the inputs for an instruction."""

from collections.abc import Mapping
from typing import Any

from t2da.agent import Agent
from t2da.runtime.backend import BackendSpec
from t2da.runtime.export_format import (
    FORMAT,
    PRODUCER,
    Files,
    PolicyMetadata,
    TensorMetadata,
    compute_checksum,
    describe_graph_inputs,
)

DESCRIPTIONS = {
    "task": "The instruction's embedding, from `t2da embed`.",
    "observation": "The features in `observations`, in the data's units.",
    "last_action": "The action executed in the last step. Zeros in the first.",
    "memory": "The last step's `next_memory`. Zeros for a new episode or a new instruction.",
    "reward": "The last step's reward. Zero in the first.",
    "noise": "New standard normal samples.",
    "action": "The features in `actions`, in the data's units and within the bounds.",
    "next_memory": "The next step's `memory`.",
    "outside": "Whether the observation is NaN or lies outside the training data's range.",
    "carried_memory": "After a run on an episode's last observation: the next episode's first `memory`.",
}
FRAME_DESCRIPTION = "A camera's RGB frame, resized with antialiased bilinear interpolation."


def get_output_sizes(spec: BackendSpec) -> dict[str, int]:
    sizes = {"action": len(spec.action_names), "next_memory": spec.memory_size, "outside": 1}
    return sizes | ({"carried_memory": spec.memory_size} if spec.remembers else {})


def build_metadata(agent: Agent, files: Files) -> PolicyMetadata:
    """`files` are the export's other files."""
    spec, (low, high) = agent.spec, agent.action_bounds
    outputs = {
        name: ((size,), "bool" if name == "outside" else "float32")
        for name, size in get_output_sizes(spec).items()
    }
    return PolicyMetadata(
        format=FORMAT,
        producer=PRODUCER,
        agent=agent.fingerprint,
        policy=agent.metadata.policy,
        period=agent.signals.period,
        observations=spec.observation_names,
        actions=spec.action_names,
        action_low=low.tolist(),
        action_high=high.tolist(),
        inputs=_describe_tensors(describe_graph_inputs(spec)),
        outputs=_describe_tensors(outputs),
        categories=dict(agent.signals.categories),
        shapes=dict(spec.observation_shapes),
        cameras=dict(spec.image_shapes),
        chunk_size=spec.chunk_size,
        replan_interval=spec.replan_interval,
        reads_rewards=spec.reads_rewards,
        checksums={name: compute_checksum(content) for name, content in files.items()},
    )


def _describe_tensors(layouts: Mapping[str, tuple[tuple[int, ...], Any]]) -> dict[str, TensorMetadata]:
    return {
        name: TensorMetadata(shape=shape, type=dtype, meaning=DESCRIPTIONS.get(name, FRAME_DESCRIPTION))
        for name, (shape, dtype) in layouts.items()
    }


def task_inputs(agent: Agent, instruction: str, *, force: bool = False) -> dict[str, Any]:
    """The graph's inputs for an instruction. It refuses as `instruct` does."""
    embedding = agent.embed(instruction, force=force)
    return {"instruction": instruction, "agent": agent.fingerprint, "task": embedding.tolist()}
