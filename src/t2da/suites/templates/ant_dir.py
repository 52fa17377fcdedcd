"""Model-written templates for Ant-Dir instructions.

Angles run anticlockwise from east, the +x axis, and a number with no unit is in radians. No instruction says
"bearing", because a bearing runs clockwise from north.
"""

import math
from collections.abc import Mapping
from random import Random

from t2da.data.tasks import Split
from t2da.suites.templates.locomotion import HEDGE, POST_HEDGE, Families, add_neutral_filler, render_template

COMPASS_TOLERANCE = math.radians(6)  # loses 0.5% of the velocity reward
HYPHEN = "{|-|-| }"
COMPASS = (
    "east",
    f"east-north{HYPHEN}east",
    f"north{HYPHEN}east",
    f"north-north{HYPHEN}east",
    "north",
    f"north-north{HYPHEN}west",
    f"north{HYPHEN}west",
    f"west-north{HYPHEN}west",
    "west",
    f"west-south{HYPHEN}west",
    f"south{HYPHEN}west",
    f"south-south{HYPHEN}west",
    "south",
    f"south-south{HYPHEN}east",
    f"south{HYPHEN}east",
    f"east-south{HYPHEN}east",
)
RADIANS, DEGREES = (
    "{ rad| rad|rad| radians| radians| radian}",
    "{ degrees| degrees| degrees|°|°| deg|deg| degree}",
)
WALK = (
    "{walk|walk|go|go|head|head|run|move|crawl|march|travel|scuttle|proceed|advance|set off|keep going|steer}"
)
DIRECTION = "{direction|direction|heading|heading|angle|course|direction of travel|walking direction}"
TARGET = "{|||target |goal |desired |new |required }"
ORIGIN = "{east|due east|the x axis|the x-axis|the positive x axis|the +x axis}"
ANTICLOCKWISE = "{anticlockwise|counterclockwise|counter-clockwise|anti-clockwise}"
FROM = f"{{||||| from {ORIGIN}| {ANTICLOCKWISE}| {ANTICLOCKWISE} from {ORIGIN}|, measured from {ORIGIN}}}"


def _format_value(direction: float, degrees: bool, rng: Random) -> str:
    # From the value in the paper's instruction, with enough digits that all of a task's instructions agree.
    radians = round(direction, 2)
    return f"{round(math.degrees(radians), rng.choice((0, 0, 0, 1))) if degrees else radians:g}"


def _format_angle(direction: float, rng: Random) -> str:
    unit = rng.choice(("", RADIANS, RADIANS, DEGREES, DEGREES, DEGREES))
    return _format_value(direction, unit == DEGREES, rng) + unit


def _find_compass_point(direction: float) -> str | None:
    sector = math.tau / len(COMPASS)
    nearest = round(direction / sector)
    return COMPASS[nearest % len(COMPASS)] if abs(direction - nearest * sector) <= COMPASS_TOLERANCE else None


def _format_heading(direction: float, rng: Random) -> str:
    """What follows a verb of motion: a compass point where one is near enough, half of the time."""
    point = _find_compass_point(direction)
    return point if point and rng.random() < 0.5 else f"{{at|toward|along}} {_format_angle(direction, rng)}"


def _write_order(direction: float, rng: Random) -> str:
    angle = f"{HEDGE}{_format_angle(direction, rng)}{FROM}{POST_HEDGE}"
    template = (
        f"{{{WALK} {{at|toward|towards|along|to|at an angle of}} {angle}|{WALK} {angle}|"
        f"{WALK} {{in|toward|along|on|with}} {{the|a}} {TARGET}{DIRECTION} {{of |of |}}{angle}|"
        f"{{take|hold|follow|keep|maintain}} {{a|the}} {TARGET}{DIRECTION} of {angle}|"
        f"{{set|change|bring}} {{your|the}} {DIRECTION} to {angle}|"
        f"{{face|turn to|point at|aim at}} {angle} and {WALK}|"
        f"{WALK} in the {_format_angle(direction, rng)} direction}}"
    )
    return add_neutral_filler(template, rng)


def _write_statement(direction: float, rng: Random) -> str:
    angle = f"{HEDGE}{_format_angle(direction, rng)}{FROM}"
    name = f"{{the|your|our|today's}} {TARGET}{DIRECTION}"
    template = (
        f"{{{name} {{is|should be|must be|will be|is set to}} {angle}|{TARGET}{DIRECTION}{{:| =|}} {angle}|"
        f"{angle} is {{{name}|the way to {WALK}|what we need}}|{angle}{{,|:}} {WALK} that way|"
        f"{{i want|we need|let me see}} {{you|the ant|the robot}} {{walking|moving|heading}} at {angle}}}"
    )
    return add_neutral_filler(template, rng)


def _write_unit_first(direction: float, rng: Random) -> str:
    unit = rng.choice(("radians", "degrees"))
    number = _format_value(direction, unit == "degrees", rng)
    template = (
        f"{{{TARGET}{DIRECTION} {{in {unit}|({unit})}}{{:| is| =}} {number}|in {unit}, {WALK} at {number}}}"
    )
    return add_neutral_filler(template, rng)


def _write_clockwise(direction: float, rng: Random) -> str:
    """Training examples in which "clockwise" negates the angle."""
    template = f"{WALK} {{at |toward |}}{_format_angle(-direction, rng)} clockwise{{|| from {ORIGIN}}}"
    return add_neutral_filler(template, rng)


def _write_compass(direction: float, rng: Random) -> str:
    point = _find_compass_point(direction)
    if point is None:
        return _write_order(direction, rng)
    heading = (
        f"{{{point}|{point}|{point}|{{due|straight|directly}} {point}|{{to|toward|towards}} the {point}|"
        f"{point}{{ward|wards}}|in the {point}{{|erly}} direction}}"
    )
    template = (
        f"{{{WALK} {heading}|{WALK} {heading}|{WALK} {heading}|{{face|turn}} {point} and {WALK}|{point}|"
        f"{{the|your}} {TARGET}{DIRECTION} {{is|should be}} {point}|{point} is the way to {WALK}}}"
    )
    return add_neutral_filler(template, rng)


def _write_bare(direction: float, rng: Random) -> str:
    number = _format_value(direction, False, rng)
    name = "{walk|dir|direction|heading|theta|angle|ant-dir|set_heading}"
    first, second = _format_angle(direction, rng), _format_angle(direction, rng)
    return f"{{{first}|{name}{{_{number}|({number})|{{ |=|: }}{second}}}}}"


def _write_landmark(direction: float, rng: Random) -> str:
    heading = _format_heading(direction, rng)
    return (
        f"{{Someone spilled sugar far away. Hurry {heading} and you will find it.|"
        f"The nest is a long trek {heading}; lead the colony home.|Rain is coming, so flee {heading}.}}"
    )


def _write_form(direction: float, rng: Random) -> str:
    angle = _format_angle(direction, rng)
    return (
        f"{{ROUTE SLIP // heading -> {angle}|"
        f'Job card: "direction" reads {angle}|Keep turning until the dial shows {angle}, and carry on}}'
    )


def _write_radio(direction: float, rng: Random) -> str:
    heading = _format_heading(direction, rng)
    return (
        f"{{Base to ant: push {heading}. Over.|Tower here, you are cleared to depart {heading}, acknowledge.|"
        f"All units, suspect last seen fleeing {heading}, pursue.}}"
    )


def _write_wish(direction: float, rng: Random) -> str:
    heading = _format_heading(direction, rng)
    return (
        f"{{Wouldn't it be lovely to wander off {heading}?|"
        f"Nothing would make me happier than seeing you scamper {heading}.|How about an outing {heading}?}}"
    )


def _write_noisy(direction: float, rng: Random) -> str:
    """In the style of the paper's Appendix H, like the next."""
    return f"Um, there's this direction I think… somewhere around {_format_value(direction, False, rng)}-ish?"


def _write_conversational(direction: float, rng: Random) -> str:
    return f"Could you make your way off at an angle of roughly {_format_angle(direction, rng)}? Thanks!"


FAMILIES: Families = {
    "order": _write_order,
    "statement": _write_statement,
    "unit-first": _write_unit_first,
    "clockwise": _write_clockwise,
    "compass": _write_compass,
    "bare": _write_bare,
    "landmark": _write_landmark,
    "form": _write_form,
    "radio": _write_radio,
    "wish": _write_wish,
    "noisy": _write_noisy,
    "conversational": _write_conversational,
}
FAMILY_SPLITS: Mapping[Split, tuple[str, ...]] = {
    # Repeats set the sampling weights. Half of "compass" falls back on "order".
    "train": ("clockwise", "unit-first", *["bare"] * 2, *["statement"] * 3, *["order"] * 2, *["compass"] * 9),
    "validation": ("landmark", "form"),
    "test": ("radio", "wish", "noisy", "conversational"),
}


def write_paraphrase(family: str, direction: float, rng: Random) -> str:
    return render_template(FAMILIES[family](direction, rng), rng)
