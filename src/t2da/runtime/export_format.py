"""The files of an export directory, which `t2da.export` writes and `load_export` reads."""

import zlib
from collections.abc import Mapping
from typing import Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from t2da.runtime.backend import BackendSpec
from t2da.runtime.instruction_processor import InstructionSpec
from t2da.schema import StrictModel

FORMAT, PRODUCER = 1, "t2da"  # of policy.json, whose new keys are optional
TEXT_FORMAT = 1
GRAPH_FILE, METADATA_FILE = "policy.onnx", "policy.json"
TEXT_METADATA_FILE = "text/instructions.json"
TASK_EMBEDDINGS_FILE = "text/task_embeddings.npy"
TOKENIZER_FILE = "text/tokenizer.json"
TOKEN_EMBEDDINGS_FILE = "text/token_embeddings.npy"  # outside the graphs, because all three read it
ENCODER_FILE = "text/encoder.onnx"
TAGGER_FILE = "text/tagger.onnx"
PRETRAINED_FILE = "text/pretrained.onnx"  # the encoder without LoRA, for the refusal rules of format 1
TEXT_FILES = (
    TEXT_METADATA_FILE,
    TASK_EMBEDDINGS_FILE,
    TOKENIZER_FILE,
    TOKEN_EMBEDDINGS_FILE,
    ENCODER_FILE,
    TAGGER_FILE,
    PRETRAINED_FILE,
)
INPUT_NAMES = ("task", "observation", "last_action", "memory", "reward", "noise")
OUTPUT_NAMES = ("action", "next_memory", "outside", "carried_memory")

type Files = Mapping[str, bytes]  # by path within the directory


class TensorMetadata(StrictModel):
    shape: tuple[NonNegativeInt, ...]
    type: Literal["float32", "uint8", "bool"]
    meaning: str


class PolicyMetadata(StrictModel):
    """The content of policy.json. Earlier exports lack the fields that have defaults."""

    model_config = ConfigDict(extra="ignore")

    format: int
    producer: str
    agent: str
    policy: str
    period: float | None
    observations: tuple[str, ...]
    actions: tuple[str, ...]
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    inputs: dict[str, TensorMetadata]
    outputs: dict[str, TensorMetadata]
    categories: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    cameras: dict[str, tuple[int, int]] = Field(default_factory=dict)  # (H, W) by key
    chunk_size: PositiveInt = 1
    replan_interval: PositiveInt = 1
    reads_rewards: bool | None = None
    checksums: dict[str, int] = Field(default_factory=dict)  # CRC-32 of the export's other files

    def build_spec(self) -> BackendSpec:
        sizes = {name: sum(tensor.shape) for name, tensor in self.inputs.items() if name in INPUT_NAMES}
        remembers = "carried_memory" in self.outputs
        return BackendSpec(
            self.observations,
            self.actions,
            task_size=sizes.get("task", 0),
            memory_size=sizes.get("memory", 0),
            noise_size=sizes.get("noise", 0),
            needs_rewards="reward" in sizes,
            reads_rewards=remembers if self.reads_rewards is None else self.reads_rewards,
            remembers=remembers,
            has_discrete_actions=self.categories.keys() >= set(self.actions),
            observation_shapes=self.shapes,
            image_shapes=self.cameras,
            chunk_size=self.chunk_size,
            replan_interval=self.replan_interval,
        )


class TextMetadata(StrictModel):
    """The content of text/instructions.json."""

    format: int = TEXT_FORMAT
    producer: str = PRODUCER
    max_tokens: int
    spec: InstructionSpec


def compute_checksum(content: bytes) -> int:
    return zlib.crc32(content)


def get_camera_input_name(key: str) -> str:
    return f"{key}_frame" if key in (*INPUT_NAMES, *OUTPUT_NAMES) else key


def describe_graph_inputs(spec: BackendSpec) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each input's shape and dtype. The graph takes a reward or noise only if the agent uses it."""
    sizes = spec.input_sizes | {"reward": int(spec.needs_rewards)}
    inputs: dict[str, tuple[tuple[int, ...], str]] = {
        name: ((sizes[name],), "float32") for name in INPUT_NAMES if sizes[name]
    }
    for key, shape in spec.image_shapes.items():
        inputs[get_camera_input_name(key)] = (*shape, 3), "uint8"
    return inputs


def list_step_arguments(spec: BackendSpec) -> list[str]:
    """The graph's name for each argument of `Backend.run_step`."""
    return [*spec.input_sizes, *map(get_camera_input_name, spec.image_shapes)]
