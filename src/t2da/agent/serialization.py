"""An agent's directory: agent.json, weights.safetensors and, optionally, a copy of the base text model."""

import json
from functools import partial
from pathlib import Path

import torch

from t2da.agent.agent import Agent
from t2da.agent.inference_model import InferenceModel
from t2da.agent.instruction_processor import InstructionProcessor
from t2da.agent.metadata import FORMAT, AgentMetadata
from t2da.agent.migrations import migrate_agent, migrate_policy_weights
from t2da.data.processors import Normalizer
from t2da.errors import UserError
from t2da.files import read_versioned_json, write_atomically, write_json
from t2da.language.backbone import TextBackbone
from t2da.language.encoder import InstructionEncoder
from t2da.language.tagger import Tagger
from t2da.policies import find_policy
from t2da.schema import parse_stored_model
from t2da.training.checkpoint import CorruptFileError, compute_checksum, read_tensors, write_tensors
from t2da.training.device import choose_device
from t2da.training.updaters import StateDict, add_prefix, strip_prefix

AGENT_DIRECTORY = "agent"  # within a run
METADATA_FILE, WEIGHTS_FILE, TEXT_MODEL_DIRECTORY = "agent.json", "weights.safetensors", "text_model"


def save_agent(agent: Agent, directory: Path) -> None:
    """agent.json is written last, so a directory that has one is complete."""
    tensors = add_prefix("normalizer", agent.inference_model.normalizer.state_dict())
    tensors |= add_prefix("policy", agent.inference_model.policy.state_dict())
    if encoder := agent.instruction_processor.encoder:
        tensors |= add_prefix("encoder", encoder.get_trainable_state())
    tensors["task_embeddings"] = agent.instruction_processor.task_embeddings
    content = agent.metadata.model_dump(mode="json") | {"fingerprint": agent.fingerprint}
    write_tensors(directory / WEIGHTS_FILE, tensors, {"description": _hash_json(content)})
    write_json(directory / METADATA_FILE, content)


def find_agent_directory(path: Path) -> Path:
    for directory in (path, path / AGENT_DIRECTORY):
        if (directory / METADATA_FILE).is_file():
            return directory
    raise UserError(
        f"There is no trained agent in {path}. If training stopped early, the same command resumes it."
    )


def load(path: Path | str, device: str = "cpu") -> Agent:
    """The agent in a run's directory, or in its own. No file in the directory is run as code."""
    directory, torch_device = find_agent_directory(Path(path).expanduser()).resolve(), choose_device(device)
    metadata_path, weights_path = directory / METADATA_FILE, directory / WEIGHTS_FILE
    content = read_versioned_json(metadata_path, FORMAT)
    if not weights_path.is_file():
        raise CorruptFileError(f"{weights_path} is missing.")
    tensors, header = read_tensors(weights_path)
    if header["description"] != _hash_json(content):
        raise CorruptFileError(f"{metadata_path} was altered, or belongs to other weights.")
    if is_format1 := content["format"] == 1:
        content, tensors = migrate_agent(content, tensors)
    metadata = parse_stored_model(AgentMetadata, content, metadata_path)
    policy_class = find_policy(metadata.policy)
    with torch.random.fork_rng(devices=[]):  # weight initialization must not advance the caller's generator
        policy = policy_class(policy_class.Settings(**metadata.policy_settings), metadata.dimensions)
    normalizer, weights = Normalizer(metadata.signals), strip_prefix("policy", tensors)
    normalizer.load_state_dict(strip_prefix("normalizer", tensors))
    try:
        policy.load_state_dict(migrate_policy_weights(policy, weights) if is_format1 else weights)
    except RuntimeError as error:
        raise UserError(
            f"{weights_path} does not fit the installed {metadata.policy}, whose networks have changed. "
            "Use the version that trained it, or train it again."
        ) from error
    model = InferenceModel(metadata, normalizer, policy).to(torch_device).eval().requires_grad_(False)
    load_encoder = partial(_load_encoder, directory, metadata, strip_prefix("encoder", tensors), torch_device)
    return Agent(model, InstructionProcessor(metadata, tensors["task_embeddings"], load_encoder))


def _load_encoder(
    directory: Path, metadata: AgentMetadata, weights: StateDict, device: torch.device
) -> InstructionEncoder:
    settings, bundled = metadata.language, directory / TEXT_MODEL_DIRECTORY
    source = str(bundled) if bundled.is_dir() else settings.encoder
    # A recurrent encoder has no LoRA weights, so peft need not be imported.
    backbone_settings = settings.model_copy(update={"tuning": "full"} if metadata.layout.recurrent else {})
    with torch.random.fork_rng(devices=[]):
        backbone = TextBackbone(backbone_settings, source, metadata.text_model_revision)
        encoder = InstructionEncoder(settings, backbone, metadata.layout)
        encoder.tagger = Tagger(backbone.width) if metadata.parser else None
    mismatch = f"{source} is not the text model that this agent was trained with"
    if metadata.vocabulary_hash and metadata.vocabulary_hash != backbone.vocabulary_hash:
        raise UserError(f"{mismatch}: its vocabulary differs.")
    if settings.tuning == "lora" and backbone.fingerprint != metadata.text_model_fingerprint:
        raise UserError(f"{mismatch}: its weights differ.")
    if unmatched := weights.keys() ^ encoder.get_trainable_state().keys():  # strict=False would skip these
        raise UserError(f"The agent's text weights do not fit {source}: only one has {min(unmatched)}.")
    encoder.load_state_dict(weights, strict=False)
    return encoder.to(device).eval()


def bundle_text_model(path: Path) -> Path:
    """Copy the base text model into an agent's directory, so that it loads with no network or cache."""
    target = find_agent_directory(path) / TEXT_MODEL_DIRECTORY
    if not target.exists():
        if (encoder := load(path).instruction_processor.encoder) is None:
            raise UserError(f"The agent in {path} reads no text, so it has no text model to bundle.")
        with write_atomically(target) as temporary_path:
            encoder.backbone.save_base(temporary_path)
    return target


def _hash_json(content: dict[str, object]) -> str:
    hashed = {field: value for field, value in content.items() if field != "verdict"}
    return compute_checksum({}, json.dumps(hashed, sort_keys=True))
