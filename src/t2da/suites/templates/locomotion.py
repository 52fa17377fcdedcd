"""Template helpers for the locomotion suites."""

import re
from collections.abc import Callable, Mapping
from random import Random

from t2da.data.strings import expand_template
from t2da.suites.templates.grammar import add_filler

HEDGE = "{|||||||about |around |roughly |approximately |maybe |exactly |~|like |just |some |say |close to }"
POST_HEDGE = "{||||||||||||| or so| or thereabouts|, give or take}"

# Filler that contradicts an instruction to keep running, or that mentions a location.
_CONFLICTING = re.compile(
    r"fast as|quickly|slowly|stop|stay there|wait\b|there\W*$|is where|power down", re.I
)
_NUMBER = re.compile(r"\d|\bone\b", re.I)


def add_neutral_filler(template: str, rng: Random) -> str:
    """Adds no number to an instruction without one, where it would be parsed as the task's value."""
    core = expand_template(template, rng)
    while True:
        text = add_filler(core, rng)
        filler = text.lower().replace(core.lower(), "")
        if not _CONFLICTING.search(filler) and (_NUMBER.search(core) or not _NUMBER.search(filler)):
            return text


def render_template(template: str, rng: Random) -> str:
    return " ".join(expand_template(template, rng).split())


Families = Mapping[str, Callable[[float, Random], str]]  # each writes a template for a task's one value
