"""The policy interface: settings, a loss on a batch, and one pure acting step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from t2da.data.batch import Batch, BatchSpec
from t2da.features import FeatureSchema, FeatureType
from t2da.policies.dataset import PolicyDataset
from t2da.schema import StrictModel
from t2da.training.trainer import EvaluationCallback, Trainer
from t2da.training.updaters import Losses, TrainingSettings

Presets = Mapping[str, Mapping[str, Any]]  # {preset: {setting: value}}


class PolicySettings(TrainingSettings):
    """For a return-conditioned policy. Any other gets zeros as its condition."""

    condition: Literal["return", "rank"] = Field(
        "return",
        description="The return-to-go, which needs rewards while acting, or its rank, which does not.",
    )
    target: float = Field(
        0.75, ge=0, le=1, description="The target quantile: of the tasks' best returns, or of ranks."
    )


class ChunkSettings(StrictModel):
    chunk: PositiveInt = Field(1, description="Consecutive actions that are predicted at once.")
    replan: PositiveInt | None = Field(
        None, description="Actions of a chunk that are executed before the next. By default, half of them."
    )

    @model_validator(mode="after")
    def _validate_replan(self) -> Self:
        if self.replan_interval > self.chunk:
            raise ValueError(f"replan {self.replan} must be at most chunk, {self.chunk}")
        return self

    @property
    def replan_interval(self) -> int:
        return self.replan or (self.chunk + 1) // 2


class CameraSettings(StrictModel):
    image_encoder: str | None = Field(
        None, description="A pretrained DINOv2 or ResNet: a Hugging Face name or a local directory."
    )
    image_tuning: Literal["frozen", "full"] = Field("frozen", description="How that encoder is fine-tuned.")
    image_width: int = Field(32, ge=8, multiple_of=8, description="Channels of the image encoder.")
    image_shift: float = Field(
        0.03, ge=0, le=0.25, description="Largest random shift of a training frame, relative to its size."
    )
    image_blobs: bool = Field(
        False, description="Also give the policy the positions of small colored blobs. For a fixed camera."
    )
    state_dropout: float = Field(
        0.1, ge=0, le=0.9, description="With cameras, the fraction of training samples that get no state."
    )


class GoalSettings(TrainingSettings):
    """For a policy without text, whose task embedding can be the task's parameters instead."""

    with_goal: bool = Field(False, description="Append the task's goal to each observation (Appendix G).")


class BackboneMetadata(StrictModel):
    """A pretrained image encoder. An agent stores its weights too, so it loads without the original."""

    name: str
    revision: str | None  # the Hugging Face commit hash; None for a local directory
    fingerprint: str  # of the pretrained weights
    config: dict[str, Any]


@dataclass(frozen=True)
class PolicyDimensions:
    schema: FeatureSchema
    task_size: int
    episode_steps: int  # the longest training episode
    aligned_size: int = 0  # this and the next are as in TaskEmbeddings
    word_count: int = 0
    image_backbone: BackboneMetadata | None = None  # of a saved policy, whose weights will be loaded

    @classmethod
    def from_dataset(cls, dataset: PolicyDataset) -> "PolicyDimensions":
        buffer, embeddings = dataset.buffer, dataset.embeddings
        text_sizes = embeddings.aligned_size, embeddings.word_count
        return cls(buffer.schema, embeddings.primary.shape[1], buffer.max_length, *text_sizes)

    @property
    def state_size(self) -> int:
        return self.schema.state_size

    @property
    def action_size(self) -> int:
        return self.schema.action.size


class Step(NamedTuple):
    """The inputs of one acting step, each (B, size)."""

    observations: dict[str, Tensor]
    task_embedding: Tensor
    last_action: Tensor  # zeros in an episode's first step
    reward: Tensor  # of the last step; normalized only for a policy that `reads_rewards`
    condition: Tensor
    noise: Tensor  # standard normal
    frames: tuple[Tensor, ...] = ()  # uint8 (B, H, W, 3) for each camera

    @property
    def state(self) -> Tensor:
        """All observation features but the frames, concatenated."""
        if not self.observations:
            return self.task_embedding[:, :0]
        return concatenate_features(list(self.observations.values()))


def concatenate_features(features: list[Tensor]) -> Tensor:
    return features[0] if len(features) == 1 else torch.cat(features, -1)


class Policy(nn.Module, ABC):
    """All values are in normalized units."""

    Settings: ClassVar[type[TrainingSettings]]
    presets: ClassVar[Presets] = {}  # overrides of the defaults of `Settings`
    paper_preset_base: ClassVar[str | None] = None  # a policy whose `paper` settings it inherits
    # Its task embedding: T2DA's, a frozen text encoder's, or a constant. The last two make it a baseline.
    text: ClassVar[Literal["aligned", "pretrained", "none"]] = "aligned"
    feature_types: ClassVar[frozenset[FeatureType]] = frozenset({FeatureType.VECTOR})  # that it supports
    reads_rewards: ClassVar[bool] = False  # whether it uses `Step.reward`
    remembers: ClassVar[bool] = False  # whether `finish_episode` keeps anything for the task's next episode
    # Whether its training step meets the conditions of GraphedStep. A subclass must declare it again.
    capturable: ClassVar[bool] = False
    # Overriding one of these would have no effect, so it is an error that names the replacement.
    removed_hooks: ClassVar[Mapping[str, str]] = {
        "prepare": "fit_statistics",
        "fit": "run_training",
        "loss": "forward",
        "step": "select_action",
        "finish": "finish_episode",
        "sized_like": "paper_preset_base",
    }
    memory_size = 0
    noise_size = 0  # standard normal samples per step
    chunk_size = replan_interval = 1  # the actions that `select_action` returns, and how many are executed
    is_memoryless = False  # whether its actions are independent of its memory, so that steps can be skipped

    def __init_subclass__(cls) -> None:
        cls.capturable = vars(cls).get("capturable", False)
        for hook, replacement in cls.removed_hooks.items():
            if hasattr(cls, hook):
                raise TypeError(f"{cls.__name__}.{hook} is no longer used; define {replacement} instead")

    def __init__(self, settings: TrainingSettings, dimensions: PolicyDimensions) -> None:
        super().__init__()
        self.settings, self.dimensions = settings, dimensions
        self.batch_spec = BatchSpec(settings.batch)
        if isinstance(settings, ChunkSettings):
            self.chunk_size, self.replan_interval = settings.chunk, settings.replan_interval

    def fit_statistics(self, dataset: PolicyDataset) -> None:
        """Compute from the data whatever is not learned by gradient descent."""

    def sample_batch(self, dataset: PolicyDataset) -> Batch:
        return dataset.sample_batch(self.batch_spec)

    def run_training(
        self, dataset: PolicyDataset, trainer: Trainer, callback: EvaluationCallback | None = None
    ) -> None:
        """Override this for a method with several stages or optimizers."""
        # Frames that the device cannot hold, and a pretrained encoder's cached maps, are read on the host.
        is_pretrained = isinstance(self.settings, CameraSettings) and self.settings.image_encoder
        is_on_device = not is_pretrained and all(each.is_on_device for each in dataset.buffer.frames.values())
        capturable = self.capturable and is_on_device
        trainer.fit_model(
            "policy", self, lambda: self.sample_batch(dataset), self.settings, callback, capturable=capturable
        )

    def forward(self, batch: Batch) -> Losses:
        """Scalar losses, of which "loss" is minimized. Optional if `run_training` is overridden."""
        raise NotImplementedError

    @abstractmethod
    def select_action(self, step: Step, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, A) action and the next (B, memory_size) memory. An empty memory is all zeros.

        With a `chunk_size` above 1, the actions are (B, chunk_size, A).
        """

    def finish_episode(self, memory: Tensor, state: Tensor, last_action: Tensor, reward: Tensor) -> Tensor:
        """The initial memory of the task's next episode, given this episode's last transition."""
        return torch.zeros_like(memory)
