"""Settings of the evaluation that ends a run. They never affect the agent."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from t2da.schema import StrictModel

TRIAL = 4


class EvaluationSettings(StrictModel):
    split: Literal["test", "validation"] = Field(
        "test", description="Use `validation` while choosing a design."
    )
    episodes: PositiveInt = Field(5, description="Independent repeats of each task.")
    trial: PositiveInt = Field(
        TRIAL, description="Episodes in a repeat, for a baseline that learns across them. The last is scored."
    )
    fresh: NonNegativeInt = Field(100, description="Additional tasks that a suite samples.")
    rephrased: NonNegativeInt = Field(
        100, description="Of those, how many to run with each held-out template family."
    )
    watched: NonNegativeInt = Field(20, description="Validation tasks run during training, for the curve.")
    curve: Literal["validation", "scored"] = Field(
        "validation", description="With `scored`, the curve uses the tasks of `split`. It only logs."
    )
    controls: bool = Field(
        True, description="Also run swapped instructions, blank images, and zero and random actions."
    )
    report: bool = Field(True, description="Write report.html.")
