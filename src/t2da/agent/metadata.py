"""The content of agent.json. Renaming a field requires a new format and a migration."""

from typing import Annotated, Any, Literal

from t2da.errors import UserError
from t2da.features import OMITTED_IF_EMPTY, FeatureMetadata, FeatureSchema
from t2da.instructions.encoder import EmbeddingLayout
from t2da.instructions.legacy_refusal import RefusalClassifier
from t2da.instructions.parser import InstructionParser
from t2da.language.settings import LanguageSettings
from t2da.policies.base import BackboneMetadata, PolicyDimensions
from t2da.runtime.instruction_processor import InstructionSpec
from t2da.schema import StrictModel

FORMAT = 2


class Verdict(StrictModel):
    """The result of the offline checks."""

    outcome: Literal["passed", "partly checked", "flagged", "unchecked"]
    reason: str


class AgentMetadata(StrictModel):
    format: int = FORMAT
    fingerprint: str = ""  # of the saved agent; see `Agent.fingerprint`
    policy: str
    policy_settings: dict[str, Any]
    signals: FeatureMetadata
    task_size: int
    episode_steps: int
    # The return condition's initial value, and its decrease for each unit of reward.
    condition_start: float
    condition_per_reward: float
    language: LanguageSettings
    text_model_fingerprint: str = ""  # this and the next four are empty for an agent without text input
    text_model_revision: str | None = None
    vocabulary_hash: str | None = None
    layout: EmbeddingLayout = EmbeddingLayout()
    parser: InstructionParser | None = None
    refusal: RefusalClassifier | None = None  # only in agents migrated from format 1
    image_backbone: Annotated[BackboneMetadata | None, OMITTED_IF_EMPTY] = None
    extra_instructions: bool = False  # whether it was trained on more than the dataset's instructions
    with_goal: bool = False  # whether its task embedding is the task's goal
    instructions: tuple[str, ...]  # one for each training task
    # None if the agent was evaluated in an environment, or has format 1. It depends on the test tasks, so
    # neither the fingerprint nor the weights file covers it.
    verdict: Verdict | None = None

    @property
    def is_flagged(self) -> bool:
        return self.verdict is not None and self.verdict.outcome == "flagged"

    def raise_if_flagged(self, force: bool) -> None:
        if self.verdict and self.is_flagged and not force:
            raise UserError(
                f"The offline checks flagged this agent. {self.verdict.reason} "
                "To use it anyway, pass --force (force=True in Python)."
            )

    @property
    def instruction_spec(self) -> InstructionSpec:
        return InstructionSpec(
            instructions=self.instructions,
            task_size=self.task_size,
            with_goal=self.with_goal,
            has_text_input=self.language.enabled,
            has_quantities=self.language.quantities,
            layout=self.layout,
            parser=self.parser,
            refusal=self.refusal,
        )

    @property
    def dimensions(self) -> PolicyDimensions:
        schema, text_sizes = (
            FeatureSchema.from_metadata(self.signals),
            (self.layout.wording, len(self.layout.words.names)),
        )
        return PolicyDimensions(schema, self.task_size, self.episode_steps, *text_sizes, self.image_backbone)
