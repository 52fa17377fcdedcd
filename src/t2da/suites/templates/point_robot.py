"""Model-written templates for Point-Robot instructions.

x is right, east and horizontal; y is up, north and vertical.
"""

from collections.abc import Callable, Mapping
from random import Random
from typing import NamedTuple

from t2da.data.strings import expand_template
from t2da.data.tasks import Split
from t2da.suites.templates.grammar import add_filler


class Axis(NamedTuple):
    value: float
    letter: str
    adjective: str
    compass: tuple[str, str]  # towards larger values, then smaller
    relative: tuple[str, str]
    prepositions: tuple[str, str]


def _build_axes(x: float, y: float) -> tuple[Axis, Axis]:
    return (
        Axis(round(x, 2), "x", "horizontal", ("east", "west"), ("right", "left"), ("right of", "left of")),
        Axis(round(y, 2), "y", "vertical", ("north", "south"), ("up", "down"), ("above", "below")),
    )


# Each unit's factor from meters, and its spellings.
UNITS = (
    *[(1, "")] * 5,
    (1, "{ units| unit}"),
    *[(1, "{m| m| metres| meters| metre| meter}")] * 3,
    *[(100, "{cm| cm| centimetres| centimeters}")] * 2,
    (1000, "{mm| mm| millimetres| millimeters}"),
)
MOVE = "{go|move|head|walk|drive|navigate|travel|proceed|roll|steer|get|run|come|shift|slide|step|scoot}"
NOUN = (
    "{goal|target|point|position|spot|location|destination|place|waypoint|coordinates|goal position|"
    "marker|flag|"
    "target point|end point|final position|dock|box|ball|exit|home|treasure|station}"
)
GO_TO = (
    f"{{{MOVE} {{to|to|to|towards|toward|over to|up to|down to|right to|straight to|back to|"
    f"until you reach}}|reach|"
    "end up at|stop at|park at|arrive at|aim for|make your way to|find|meet me at|be at|take me to|stand at|"
    "position yourself at|set course for|bring the robot to|settle down at|finish at|stay at|wait at|visit}"
)
LEAD_IN = (
    f"{{{GO_TO}|{GO_TO}|{GO_TO} {{the |}}{NOUN}{{| at| of|:| located at| with| where| that is| which lies}}|"
    f"{NOUN} {{1|2|3|5|12}}{{:| is at}}|"
    f"{{the|your|our|my|new|next}} {NOUN} {{is|is at|lies at|should be|will be|can be found at|:}}|"
    f"{NOUN}{{:| =|}}}}"
)
HEDGE = (
    "{|||||||about |around |roughly |approximately |maybe |exactly |~|like |just |some |perhaps |say |"
    "close to }"
)
POST_HEDGE = "{|||||||||||-ish|ish| or so| or thereabouts|, give or take,}"
AND = (
    "{ and | and | and |, |, |, and |, then | and then | then |; |. | |, with | but | while |? And |. Then |"
    ". After that, |, followed by | & | / | as well as |, also |. Oh, and |, um, }"
)


class _TemplateWriter:
    """The random choices of one instruction."""

    def __init__(self, x: float, y: float, rng: Random) -> None:
        self.axes, self.rng, self.unit = _build_axes(x, y), rng, rng.choice(UNITS)

    def format_value(self, value: float, hedged: bool = True) -> str:
        factor, unit = (
            self.rng.choice(UNITS[6:]) if self.unit in UNITS[6:] and self.rng.random() < 0.3 else self.unit
        )
        return f"{HEDGE}{value * factor:g}{unit}{POST_HEDGE}" if hedged else f"{value * factor:g}{unit}"

    def shuffle_axes(self) -> list[Axis]:
        return self.rng.sample(self.axes, 2)

    def sample_direction(self, axis: Axis) -> tuple[int, float]:
        """A direction index and the offset along it. A negative offset to the right is a move left."""
        side = int(axis.value < 0) if self.rng.random() < 0.7 else self.rng.randrange(2)
        return side, (-axis.value if side else axis.value) + 0.0

    def format_axis_name(self, axis: Axis) -> str:
        suffix = (
            "{| coordinate|-coordinate| axis|-axis| position| value| offset| component| direction| distance}"
        )
        synonyms = (
            f"{axis.compass[0]}-{axis.compass[1]}",
            f"{axis.compass[0]}ing",
            "{abscissa|longitude}" if axis.letter == "x" else "{ordinate|latitude}",
        )
        rare = (
            f"{{{'|'.join(synonyms)}|"
            f"{'{lateral|sideways|first}' if axis.letter == 'x' else '{height|second}'}{suffix}}}"
        )
        return (
            f"{{{axis.letter}|{axis.letter}|{axis.letter}{suffix}|{axis.letter}{suffix}|"
            f"{axis.adjective}{suffix}|{rare}}}"
        )

    def write_coordinate(self, axis: Axis, value_first: bool) -> str:
        name, amount = self.format_axis_name(axis), self.format_value(axis.value)
        if value_first:
            return (
                f"{amount} {{{{in|on|along|for|as}} {{the |}}{name}|{{in|on|along}} {name}|"
                f"{axis.adjective}ly|{axis.letter}}}"
            )
        link = "{=| = |: | | is | of | equals | at | to | should be | equal to | set to | must be | being }"
        return (
            f"{{{{|||the |your |an }}{name}{link}{amount}|{name}{link}{amount}|{axis.adjective}ly{{ |, |"
            f" by }}{amount}|{{for|on|in|along}} {name}{{,|, go| use|:}} {amount}}}"
        )

    def write_offset(self, axis: Axis, value_first: bool) -> str:
        side, value = self.sample_direction(axis)
        compass, relative, amount = axis.compass[side], axis.relative[side], self.format_value(value)
        edge = relative if axis.letter == "x" else ("top", "bottom")[side]
        forms = [compass, relative] * 3 + [
            f"{{{compass}|{relative}}}{{ward|wards}}",
            f"{{to|to|towards|toward|on}} {{the|the|your}} {{{compass}|{edge}}}",
        ]
        forms += [forms[-1], f"{{due|further|straight|off to the}} {compass}"]
        sign = ("{positive |+|plus |increasing }", "{negative |-|minus |decreasing }")[side]
        forms += [
            f"{{in|along|toward}} {{the |}}{sign}{{{axis.letter}|{axis.letter}|"
            f"{axis.adjective}}}{{ direction| axis|}}"
        ] * 2
        if axis.letter == "y":
            forms.append(("{higher|forward|ahead}", "{lower|backward|back}")[side])
        direction = self.rng.choice(forms)
        if not value_first:
            return f"{direction}{{ | | by | by | for |: |, }}{amount}"
        origin = (
            "{the origin|the start|here|the centre|the center|where you are|you|the middle|"
            "your starting point}"
        )
        return (
            f"{amount} {{{direction}|{direction}|{direction}|{direction}|{{{axis.prepositions[side]}|"
            f"{compass} of}} {origin}|{compass[0].upper()}|in the {compass}{{erly|ward|}} direction}}"
        )

    def join_clauses(self, first: Callable[[Axis, bool], str], second: Callable[[Axis, bool], str]) -> str:
        a, b = self.shuffle_axes()
        value_first = self.rng.random() < 0.55
        conjunction, mixed = expand_template(AND, self.rng), self.rng.random() < 0.25
        second_verb = f"{{||||{MOVE} |it's }}" if conjunction.strip() else ""
        start = f"{{{MOVE}|{MOVE}|first {MOVE}|{MOVE} by|{LEAD_IN}|{LEAD_IN}|{LEAD_IN}|it's|}}"
        second_value_first = value_first != (mixed and bool(conjunction.strip()))
        return f"{start} {first(a, value_first)}{conjunction}{second_verb}{second(b, second_value_first)}"


def _write_pair(writer: _TemplateWriter) -> str:
    x, y = (axis.value for axis in writer.axes)
    factor, unit = writer.unit
    comma = "{, |, |, |, | |; | and | by | comma }"
    each = f"{writer.format_value(x, False)}{comma}{writer.format_value(y, False)}"
    bare = f"{x * factor:g}{comma}{y * factor:g}"
    numbers = (
        f"{{({each})|({bare}){unit}|[{bare}]{unit}|{each}|{bare}{unit}|<{bare}>{unit}|"
        f"{writer.format_value(x)}, {writer.format_value(y)}}}"
    )
    return (
        f"{{{LEAD_IN} {HEDGE}{numbers}|{LEAD_IN} {numbers}|{LEAD_IN} {numbers}|{numbers} is {{the|"
        f"your}} {NOUN}|{numbers}{{ is where to go|: {MOVE} there}}}}"
    )


def _write_grouped(writer: _TemplateWriter) -> str:
    a, b = writer.shuffle_axes() if writer.rng.random() < 0.6 else writer.axes
    names = f"{a.letter}{{, | and }}{b.letter}"
    amounts = f"{writer.format_value(a.value, False)}{{, | and }}{writer.format_value(b.value, False)}"
    return (
        f"{LEAD_IN} {{({names}) = ({amounts})|{names}{{:| =| of| are}} {amounts}|{amounts} {{in|"
        f"for}} {names}{{| respectively}}}}"
    )


def _write_bare(writer: _TemplateWriter) -> str:
    x, y = (f"{axis.value:g}" for axis in writer.axes)
    name = "{|goal|target|goto|nav|point-robot|reach|task|pos|xy|move_to|navigate}"
    return (
        f"{name}{{_{x}_{y}| {x} {y}| {x}, {y}|({x}, {y})|_x_{x}_y_{y}| y {y} x {x}|(x={x}, y={y})|"
        f"(y={y}, x={x})}}"
    )


def _wrap_with_filler(write: Callable[[_TemplateWriter], str]) -> Callable[[_TemplateWriter], str]:
    return lambda writer: add_filler(write(writer), writer.rng)


def _format_offset(writer: _TemplateWriter, axis: Axis, words: tuple[str, str]) -> tuple[str, str]:
    return writer.format_value(abs(axis.value), False), words[axis.value < 0]


def _write_landmark(writer: _TemplateWriter) -> str:
    (a, a_word), (b, b_word) = (
        _format_offset(writer, axis, writer.rng.choice((axis.compass, axis.relative)))
        for axis in writer.shuffle_axes()
    )
    return (
        f"{{Someone dropped a parcel {a} {a_word} and {b} {b_word} from the base. Fetch it.|"
        f"Your charger has been installed {a} {a_word}, {b} {b_word}; plug yourself in.|"
        f"If you count {a} going {a_word} and another {b} going {b_word}, you will be standing on it.}}"
    )


def _write_form(writer: _TemplateWriter) -> str:
    a, b = (
        (writer.rng.choice((axis.letter, axis.adjective)), writer.format_value(axis.value, False))
        for axis in writer.shuffle_axes()
    )
    return (
        f"{{DELIVERY SLIP // {a[0]} -> {a[1]} // {b[0]} -> {b[1]}|"
        f'Job card: "{a[0]}" reads {a[1]}, "{b[0]}" reads {b[1]}|'
        f"Keep adjusting until the {a[0]} readout shows {a[1]} and the {b[0]} readout shows {b[1]}}}"
    )


def _write_radio(writer: _TemplateWriter) -> str:
    (a, a_word), (b, b_word) = (_format_offset(writer, axis, axis.compass) for axis in writer.shuffle_axes())
    return (
        f"{{Base to rover: rendezvous {a} {a_word}, {b} {b_word}. Over.|"
        f"Tower here, you are cleared {a_word} {a}, {b_word} {b}, acknowledge.|"
        f"All units, suspect last seen {a} to the {a_word} and {b} to the {b_word}, respond.}}"
    )


def _write_wish(writer: _TemplateWriter) -> str:
    a, b = writer.shuffle_axes()
    one, two, x, y = (writer.format_value(axis.value, False) for axis in (a, b, *writer.axes))
    return (
        f"{{Wouldn't it be lovely if your {a.letter} became {one} and your {b.letter} became {two}?|"
        f"Nothing would make me happier than seeing you sitting on ({x}, {y}).|"
        f"How about an outing that leaves you displaced {one} {a.adjective}ly and {two} {b.adjective}ly?}}"
    )


def _write_noisy(writer: _TemplateWriter) -> str:
    """The paper's Appendix H, like the next."""
    x, y = (axis.value for axis in writer.axes)
    return (
        f"Um, there's this location I think… somewhere around {x}-ish in the x direction? And maybe {y} "
        "or so up?"
    )


def _write_conversational(writer: _TemplateWriter) -> str:
    x, y = (axis.value for axis in writer.axes)
    return f"Could you move over to the spot that's roughly {x} units to the right and {y} units up? Thanks!"


FAMILIES: dict[str, Callable[[_TemplateWriter], str]] = {
    "pair": _wrap_with_filler(_write_pair),
    "grouped": _wrap_with_filler(_write_grouped),
    "axes": _wrap_with_filler(lambda w: w.join_clauses(w.write_coordinate, w.write_coordinate)),
    "directions": _wrap_with_filler(lambda w: w.join_clauses(w.write_offset, w.write_offset)),
    "mixed": _wrap_with_filler(
        lambda w: w.join_clauses(*w.rng.sample([w.write_coordinate, w.write_offset], 2))
    ),
    "bare": _write_bare,
    "landmark": _write_landmark,
    "form": _write_form,
    "radio": _write_radio,
    "wish": _write_wish,
    "noisy": _write_noisy,
    "conversational": _write_conversational,
}
FAMILY_SPLITS: Mapping[Split, tuple[str, ...]] = {
    # Repeats set the sampling weights.
    "train": ("bare", "grouped", *["pair"] * 2, *["axes"] * 3, *["mixed"] * 3, *["directions"] * 6),
    "validation": ("landmark", "form"),
    "test": ("radio", "wish", "noisy", "conversational"),
}


def write_paraphrase(family: str, x: float, y: float, rng: Random) -> str:
    return " ".join(expand_template(FAMILIES[family](_TemplateWriter(x, y, rng)), rng).split())


def write_single_axis(x: float, y: float, rng: Random) -> str:
    """An instruction that omits the coordinate that is zero."""
    writer = _TemplateWriter(x, y, rng)
    write = writer.write_offset if rng.random() < 0.7 else writer.write_coordinate
    clause = write(writer.axes[x == 0], rng.random() < 0.55)
    template = add_filler(f"{{{MOVE}|{MOVE}|{MOVE} {{by|over}}|{LEAD_IN}|}} {clause}", rng)
    return " ".join(expand_template(template, rng).split())


def list_origin_instructions() -> list[str]:
    names = (
        "origin",
        "start",
        "center",
        "home",
        "home position",
        "starting point",
        "start point",
        "starting position",
    )
    verbs = ("go to the", "go back to the", "back to the", "return to the")
    return ["origin", "go home", "go back home", "return home", *(f"{v} {n}" for v in verbs for n in names)]
