"""Options that name a source's columns and resolve its ambiguities."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from t2da.data.limits import MAX_IMAGE_SIZE
from t2da.schema import StrictModel


def _split_names(names: Any) -> Any:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    return names


def _split_numbers(values: Any) -> list[str]:
    """As strings, because JSON cannot hold NaN."""
    values = _split_names(values)
    return [str(float(value)) for value in (values if isinstance(values, list | tuple) else [values])]


Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]  # also as a string: "x, speed_*"
Numbers = Annotated[tuple[str, ...], BeforeValidator(_split_numbers)]


class ReadOptions(StrictModel):
    """Names ignore case and may contain `*`. For a single column, the first name that matches is used."""

    observations: Names = Field(default=("obs*",), description="The observation columns, in order.")
    actions: Names = Field(default=("action*",), description="The action columns, in order.")
    categorical: Names = Field(
        default=(), description="The observations and actions whose integers are categories."
    )
    reward: Names = Field(
        default=("reward", "rewards"), description="The reward column. Empty: ignore rewards."
    )
    episode: Names = Field(
        default=("episode", "episodes", "episode_id", "episode_index"),
        description="The episode id column. Empty: each file is one episode.",
    )
    environment: Names = Field(
        default=("env", "env_id", "env_index"),
        description="The column that identifies each of several parallel environments.",
    )
    instruction: Names = Field(
        default=("instruction", "instructions", "caption"),
        description="The instruction column, or its key in Minari metadata.",
    )
    task: Names = Field(default=("task",), description="The task name column.")
    split: Names = Field(
        default=("split",),
        description="The column of train, validation or test. Empty: ignore the splits in files and paths.",
    )
    terminated: Names = Field(
        default=("terminated", "terminal", "terminals", "terminations"),
        description="The flag of a terminal state.",
    )
    truncated: Names = Field(
        default=("truncated", "timeout", "timeouts", "truncations", "done", "dones"),
        description="The flag of any other episode end, such as a time limit.",
    )
    time: Names = Field(default=("time", "timestamp"), description="The column of times or durations.")
    step: Names = Field(default=("step", "timestep"), description="The step number column.")
    episode_length: PositiveInt | None = Field(
        default=None, description="The number of steps after which an episode is truncated."
    )
    period: PositiveFloat | None = Field(
        default=None, description="Seconds between steps. Default: from the data."
    )
    max_gap: PositiveFloat | None = Field(
        default=None, description="An interval of more seconds splits an episode. Default: from the data."
    )
    time_unit: Literal["d", "h", "min", "s", "ms", "us", "ns"] | None = Field(
        default=None, description="The unit of a numeric time, or of the last field of a time such as 09:30."
    )
    date_order: Literal["day_first", "month_first"] | None = Field(
        default=None, description="The field order of a date such as 01/02/2024."
    )
    time_axis: Annotated[int, Field(ge=0, le=1)] | None = Field(
        default=None, description="0 for (steps, environments, ...) arrays, 1 for (episodes, steps, ...)."
    )
    reset_rows: bool | None = Field(
        default=None, description="Whether an autoreset row follows each episode end. Default: from the data."
    )
    missing_values: Numbers | None = Field(
        default=None, description="The codes of a missing value, such as -9999 or nan. Default: detected."
    )
    angles: Names | None = Field(
        default=None, description="The observations and actions that wrap around. Default: detected."
    )
    ranges: bool | None = Field(
        default=None, description="Whether a task table's start and end are row ranges, not parameters."
    )
    decimal: Literal["point", "comma"] | None = Field(
        default=None, description="A CSV file's decimal mark. The other mark separates thousands."
    )
    image_size: Annotated[int, Field(ge=0, le=MAX_IMAGE_SIZE)] = Field(
        default=96, description="Larger frames are resized to this longer side. 0: leave the cameras out."
    )
    whole_actions: bool = Field(
        default=False, description="Integer actions such as 0, 1, 2 are amounts, not categories."
    )
