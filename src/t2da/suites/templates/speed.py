"""Model-written templates for target-speed instructions. A number with no unit is in metres a second."""

from collections.abc import Mapping
from functools import partial
from random import Random

from t2da.data.tasks import Split
from t2da.suites.templates.locomotion import HEDGE, POST_HEDGE, Families, add_neutral_filler, render_template

METERS = "{metres|meters|metres|meters|metre|meter}"
# Each unit's factor from m/s, and its spellings.
UNITS = (
    *[(1, f"{{ m/s| m/s|m/s| {METERS} per second| {METERS} a second}}")] * 4,
    *[(3.6, f"{{ km/h| km/h|km/h| kph| kmh| kilo{METERS} per hour| kilo{METERS} an hour}}")] * 3,
    *[(1 / 0.44704, "{ mph| mph|mph| miles per hour| miles an hour}")] * 2,
    *[(100, f"{{ cm/s|cm/s| centi{METERS} per second}}")] * 2,
)
RUN = "{run|run|run|go|move|jog|trot|gallop|sprint|dash|travel|cruise|walk|advance|proceed|race|keep going}"
FORWARD = "{||||| forward| forwards| ahead| straight ahead| along| onward| down the track| to the right}"
SPEED = "{speed|speed|velocity|velocity|pace|rate|running speed|forward velocity|ground speed|tempo}"
TARGET = "{|||target |goal |desired |steady |constant |cruising |new |required }"
HOLD = (
    "{hold|keep|maintain|match|reach|hit|aim for|stay at|stick to|settle at|do|give me|make it|sustain|track}"
)
CHANGE = "{speed up|slow down|accelerate|decelerate|ease off|get up|come down|throttle back|adjust|build up}"


def _format_value(speed: float, factor: float) -> str:
    # From the value in the paper's instruction, with enough digits that all of a task's instructions agree.
    return f"{round(round(speed, 2) * factor, 2):g}"


def _format_speed(speed: float, rng: Random) -> str:
    factor, unit = (1, "") if rng.random() < 0.2 else rng.choice(UNITS)
    return _format_value(speed, factor) + unit


def _format_hedged_speed(speed: float, rng: Random) -> str:
    return f"{HEDGE}{_format_speed(speed, rng)}{POST_HEDGE}"


def _write_order(speed: float, rng: Random) -> str:
    amount = _format_hedged_speed(speed, rng)
    template = (
        f"{{{RUN}{FORWARD} at {amount}|{RUN}{FORWARD} {{at |at |}}{amount}|{RUN} at {amount}{FORWARD}|"
        f"{RUN}{FORWARD} {{at|with}} {{a|the}} {TARGET}{SPEED} of {amount}|{HOLD} {amount}|"
        f"{HOLD} {{a|the}} {TARGET}{SPEED} of {amount}|{CHANGE} to {amount}|"
        f"{{set|change|bring|adjust}} {{your|the}} {SPEED} to {amount}|"
        f"{RUN} at a {_format_speed(speed, rng)} {SPEED}}}"
    )
    return add_neutral_filler(template, rng)


def _write_statement(robot: str, speed: float, rng: Random) -> str:
    amount, name = _format_hedged_speed(speed, rng), f"{{the|your|our|today's}} {TARGET}{SPEED}"
    template = (
        f"{{{name} {{is|should be|must be|will be|has to be|is set to}} {amount}|"
        f"{TARGET}{SPEED}{{:| =|}} {amount}|"
        f"{amount} is {{{name}|what we need|how fast to {RUN}|fine}}|"
        f"{amount}{{,|:}} {RUN} at that {SPEED}|"
        f"{{i want|we need|let me see}} {{you|the {robot}|the robot}} {{running|moving|going}} at {amount}}}"
    )
    return add_neutral_filler(template, rng)


def _write_unit_first(speed: float, rng: Random) -> str:
    factor, unit = rng.choice(UNITS)
    number = _format_value(speed, factor)
    template = f"{{{TARGET}{SPEED} in {unit}{{:| is| =}} {number}|in {unit}, {{{RUN} at|{HOLD}}} {number}}}"
    return add_neutral_filler(template, rng)


def _write_backwards(speed: float, rng: Random) -> str:
    """Training examples in which "backwards" negates the speed."""
    amount, back = _format_speed(-speed, rng), "{backwards|backward|in reverse|to the left}"
    return add_neutral_filler(f"{RUN} {{{back} at {amount}|at {amount} {back}}}", rng)


def _write_bare(robot: str, speed: float, rng: Random) -> str:
    number = _format_value(speed, 1)
    name = f"{{run|speed|vel|velocity|v|{robot}-vel|target_speed|set_speed}}"
    first, second = _format_speed(speed, rng), _format_speed(speed, rng)
    return f"{{{first}|{name}{{_{number}|({number})|{{ |=|: }}{second}}}}}"


def _write_coach(speed: float, rng: Random) -> str:
    amount = _format_speed(speed, rng)
    return (
        f"{{Today's workout is an even {amount} from gun to tape.|"
        f"The pacemaker is doing {amount}; stay on her shoulder.|"
        f"Good athletes don't rush. Find a rhythm of {amount} and live in it.}}"
    )


def _write_form(speed: float, rng: Random) -> str:
    amount = _format_speed(speed, rng)
    return (
        f"{{TREADMILL PROGRAM // belt -> {amount}|"
        f'Job card: "speed" reads {amount}|Keep adjusting until the speedometer shows {amount}}}'
    )


def _write_radio(robot: str, speed: float, rng: Random) -> str:
    amount = _format_speed(speed, rng)
    return (
        f"{{Base to {robot}: make good {amount}. Over.|Tower here, cleared for {amount}, acknowledge.|"
        f"All units, the convoy is rolling at {amount}, fall in.}}"
    )


def _write_wish(speed: float, rng: Random) -> str:
    amount = _format_speed(speed, rng)
    return (
        f"{{Wouldn't it be lovely to lope across the savanna at {amount}?|"
        f"Nothing would make me happier than clocking you at {amount}.|How about an outing at {amount}?}}"
    )


def _build_families(robot: str) -> Families:
    return {
        "order": _write_order,
        "statement": partial(_write_statement, robot),
        "unit-first": _write_unit_first,
        "backwards": _write_backwards,
        "bare": partial(_write_bare, robot),
        "coach": _write_coach,
        "form": _write_form,
        "radio": partial(_write_radio, robot),
        "wish": _write_wish,
        # These two follow the styles of the paper's Appendix H.
        "noisy": lambda speed, _: (
            f"Um, there's this speed I think… somewhere around {_format_value(speed, 1)}-ish?"
        ),
        "conversational": lambda speed, rng: (
            f"Could you get yourself going at roughly {_format_speed(speed, rng)}? Thanks!"
        ),
    }


FAMILY_SPLITS: Mapping[Split, tuple[str, ...]] = {
    # Repeats set the sampling weights.
    "train": ("backwards", "unit-first", *["bare"] * 2, *["statement"] * 4, *["order"] * 8),
    "validation": ("coach", "form"),
    "test": ("radio", "wish", "noisy", "conversational"),
}


def write_paraphrase(family: str, robot: str, speed: float, rng: Random) -> str:
    return render_template(_build_families(robot)[family](speed, rng), rng)
