"""The error for an optional dependency that is not installed."""

from importlib.util import find_spec

from t2da.errors import UserError


def require_extra(extra: str, feature: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise UserError(f"{feature} needs {module}. Install the extra: pip install 't2da[{extra}]'")
