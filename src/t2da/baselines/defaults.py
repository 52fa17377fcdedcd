"""The small default sizes of the baselines' transformers."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from t2da.nn.transformer import TransformerSize
from t2da.policies.planner import PlannerSettings
from t2da.training.updaters import TrainingSettings


class SmallTransformerSettings(TrainingSettings, TransformerSize):
    width: PositiveInt = Field(128, description="Size of a token.")
    bfloat16: bool = Field(True, description="Use bfloat16 if the hardware has it.")


class SmallPlannerSettings(SmallTransformerSettings, PlannerSettings):
    steps: PositiveInt = Field(8000, description="Gradient steps.")
    batch: PositiveInt = Field(128, description="Plans per step.")
    horizon: int = Field(3, ge=2, description="Steps in a plan.")
    levels: PositiveInt = Field(10, description="Diffusion steps.")
    noise_scale: NonNegativeFloat = Field(0.5, description="Scale of sampling noise.")
