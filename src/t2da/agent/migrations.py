"""Convert format 1 agents and dynamics models to the current format, in memory."""

import re
from typing import Any

from pydantic_core import to_json
from torch import nn

from t2da.policies.mlp import MlpPolicy
from t2da.training.checkpoint import compute_checksum
from t2da.training.updaters import StateDict

RENAMED_FIELDS = {"gate": "refusal", "extra_captions": "extra_instructions"}
RENAMED_GROUPS = {"normaliser": "normalizer", "task_vectors": "task_embeddings"}
RENAMED_DYNAMICS = {
    "visible": "input_mask",
    "change": "delta",
    "change_scale": "delta_scale",
    "change_noise": "delta_noise",
}
# Key prefixes, applied in order. Listed by class, so that a plug-in's own attributes keep their names.
RENAMED_ATTRIBUTES = {
    "Attention": {"into": "input_projection"},
    "Block": {"feed": "feed_forward", "feed_norm": "feed_forward_norm"},
    "DiTBlock": {"feed": "feed_forward"},
    "DiT": {"into": "input_projection", "level": "timestep_embedding"},
    "Decoder": {"visible": "input_mask"},
    "TrajectoryEncoder": {"change": "delta"},
    "TransformerPolicy": {"transformer": "trunk", "out": "action_head"},
    "MlpPolicy": {"network": "trunk"},
    "AlgorithmDistillation": {"transformer": "trunk", "out": "action_head"},
    "Baku": {"head": "action_head"},
    "BcZ": {"hidden": "trunk", "out": "action_head", "change_scale": "delta_scale"},
    "DecisionDiffuser": {"inverse": "inverse_dynamics", "change_scale": "delta_scale"},
    "MetaDiffuser": {
        "decoders.change": "decoders.transition",
        "decoders.change_scale": "decoders.delta_scale",
    },
    "MetaDt": {
        "model": "context_model",
        "context_model.parts": "context_model.projections",
        "context_model.decoders.change": "context_model.decoders.transition",
        "context_model.decoders.change_scale": "context_model.decoders.delta_scale",
    },
    "PromptDt": {
        "transformer": "trunk",
        "out": "action_head",
        "prompt_tokens.parts": "prompt_tokens.projections",
        "window_tokens.parts": "window_tokens.projections",
    },
    "Unicorn": {
        "change_scale": "delta_scale",
        "decoders.change": "decoders.delta",
        "log_variances.change": "log_variances.delta",
        "log_variances.code": "log_variances.latent",
    },
}


def migrate_agent(content: dict[str, Any], tensors: StateDict) -> tuple[dict[str, Any], StateDict]:
    """The content of agent.json and the tensors. The policy's keys still need `migrate_policy_weights`."""
    weights = {
        key.replace("/", ".", 1): tensor
        for key, tensor in tensors.items()
        if key.startswith(("normaliser/", "policy/"))
    }
    fingerprint = compute_checksum(weights, to_json(content).decode())[:16]  # as format 1 computed it
    content = {RENAMED_FIELDS.get(field, field): value for field, value in content.items()}
    sizes = content.pop("sizes")
    content |= {
        "format": 2,
        "fingerprint": fingerprint,
        "task_size": sizes["task"],
        "episode_steps": sizes["episode_steps"],
    }
    return content, _rename_matches(tensors, r"^\w+", RENAMED_GROUPS)


def migrate_policy_weights(policy: nn.Module, weights: StateDict) -> StateDict:
    return {_migrate_key(policy, key): tensor for key, tensor in weights.items()}


def migrate_dynamics_weights(tensors: StateDict) -> StateDict:
    """For imagination.safetensors, which has no format version. Current keys are left unchanged."""
    return _rename_matches(tensors, r"\w+", RENAMED_DYNAMICS)


def _rename_matches(tensors: StateDict, pattern: str, renames: dict[str, str]) -> StateDict:
    return {
        re.sub(pattern, lambda match: renames.get(match[0], match[0]), key): tensor
        for key, tensor in tensors.items()
    }


def _migrate_key(module: nn.Module | None, key: str) -> str:
    if isinstance(module, MlpPolicy):  # the network's last layer became the action head
        key = re.sub(rf"^network\.{len(module.trunk)}\.", "action_head.", key)
    for cls in type(module).__mro__:
        if cls.__module__.startswith("t2da."):
            for old, new in RENAMED_ATTRIBUTES.get(cls.__name__, {}).items():
                if f"{key}.".startswith(f"{old}."):
                    key = new + key.removeprefix(old)
    name, _, suffix = key.partition(".")
    return f"{name}.{_migrate_key(getattr(module, name, None), suffix)}" if suffix else name
