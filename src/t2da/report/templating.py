"""Jinja rendering, with all user text escaped."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def render_template(package: str, template: str, /, **values: Any) -> str:
    """Render a template of `package`, which may use the report's macros and stylesheet."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("t2da.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = format_number
    return environment.get_template(template).render(values)


def format_number(value: float | None) -> str:
    if value is None:
        return "–"
    magnitude = abs(value)
    return format(value, ",.0f" if magnitude >= 1000 else ".2f" if magnitude >= 0.1 else ".2g").replace(
        "-", "−"
    )
