"""The base class of settings and stored metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from t2da.errors import UserError, make_unknown_name_error


class StrictModel(BaseModel):
    """Immutable, and strict about names. A field's default is its value in the `small` preset."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def build_settings[M: StrictModel](model: type[M], stage: str, values: Mapping[str, Any]) -> M:
    """Values may be text, as from the command line. An error names the setting as the user would."""
    for key in values.keys() - model.model_fields.keys():
        raise make_unknown_name_error(
            "setting", f"{stage}.{key}", (f"{stage}.{name}" for name in model.model_fields)
        )
    try:
        return model(**values)
    except ValidationError as error:
        detail = error.errors()[0]
        location = f"{stage}.{detail['loc'][0]}={detail['input']}" if detail["loc"] else stage
        raise UserError(f"Bad setting {location}: {detail['msg'].removeprefix('Value error, ')}.") from None


def parse_stored_model[M: StrictModel](model: type[M], content: Any, path: Path) -> M:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(
            f"{path} is damaged at {'.'.join(map(str, detail['loc']))}: {detail['msg']}."
        ) from None
