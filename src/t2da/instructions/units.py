"""Common units. They define a number's candidate conversions; the encoder selects one."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from t2da.instructions.number_parser import MASK

Conversion = tuple[float, float]  # scale, then offset
IDENTITY: Conversion = (1.0, 0.0)


@dataclass(frozen=True)
class Unit:
    family: str
    scale: float  # in the family's base unit
    spellings: tuple[str, ...]
    offset: float = 0.0

    @property
    def name(self) -> str:
        return self.spellings[0]

    def get_conversion(self, other: "Unit") -> Conversion:
        return self.scale / other.scale, (self.offset - other.offset) / other.scale


def _make_unit(family: str, scale: float, spellings: str, offset: float = 0.0) -> Unit:
    return Unit(family, scale, tuple(spellings.split("|")), offset)


def _spell_meters(prefix: str, suffix: str = "") -> str:
    return "|".join(f"{prefix}{meter}{suffix}" for meter in ("metres", "meters", "metre", "meter"))


# A family's first unit is its base: the one assumed where the training instructions name none.
UNITS = (
    _make_unit("length", 1, f"m|{_spell_meters('')}"),
    _make_unit("length", 0.01, f"cm|{_spell_meters('centi')}|cms"),
    _make_unit("length", 0.001, f"mm|{_spell_meters('milli')}"),
    _make_unit("length", 0.1, f"dm|{_spell_meters('deci')}"),
    _make_unit("length", 1000, f"km|{_spell_meters('kilo')}"),
    _make_unit("length", 0.0254, "inches|inch"),
    _make_unit("length", 0.3048, "feet|foot|ft"),
    _make_unit("length", 0.9144, "yards|yard"),
    _make_unit("length", 1609.344, "miles|mile"),
    _make_unit("speed", 1, f"m/s|{_spell_meters('', ' per second')}|{_spell_meters('', ' a second')}"),
    _make_unit("speed", 0.01, f"cm/s|{_spell_meters('centi', ' per second')}"),
    _make_unit(
        "speed",
        1 / 3.6,
        f"km/h|kph|kmh|{_spell_meters('kilo', ' per hour')}|{_spell_meters('kilo', ' an hour')}",
    ),
    _make_unit("speed", 0.44704, "mph|miles per hour|miles an hour"),
    _make_unit("speed", 1852 / 3600, "knots"),
    _make_unit("angle", 1, "rad|radians|radian"),
    _make_unit("angle", math.pi / 180, "degrees|degree|deg|°"),
    _make_unit("spin", 1, "rad/s|radians per second"),
    _make_unit("spin", math.pi / 30, "rpm|revolutions per minute"),
    _make_unit("temperature", 1, "celsius|°c|° c|c|degrees celsius|degrees c|deg c|centigrade"),
    _make_unit(
        "temperature", 5 / 9, "fahrenheit|°f|° f|f|degrees fahrenheit|degrees f|deg f", offset=-160 / 9
    ),
    _make_unit("temperature", 1, "kelvin|k", offset=-273.15),
    _make_unit("time", 1, "seconds|second|sec|s"),
    _make_unit("time", 0.001, "ms|milliseconds"),
    _make_unit("time", 60, "minutes|minute|min"),
    _make_unit("time", 3600, "hours|hour|h"),
    _make_unit("mass", 1, "kg|kilograms|kilos"),
    _make_unit("mass", 0.001, "grams|g"),
    _make_unit("mass", 0.45359237, "pounds|lb|lbs"),
    _make_unit("volume", 1, "litres|liters|litre|liter"),
    _make_unit("volume", 0.001, "ml|millilitres|milliliters"),
    _make_unit("pressure", 1, "pa|pascals"),
    _make_unit("pressure", 1e3, "kpa|kilopascals"),
    _make_unit("pressure", 1e5, "bar"),
    _make_unit("pressure", 6894.757, "psi"),
    _make_unit("share", 1, "percent|%|per cent"),
)
UNITS_BY_SPELLING = {spelling: unit for unit in UNITS for spelling in unit.spellings}
BASE_UNITS = {unit.family: unit for unit in reversed(UNITS)}
DEGREES = UNITS_BY_SPELLING["degrees"]  # angle or temperature, so never converted implicitly

_ANY_SPELLING = "|".join(re.escape(spelling) for spelling in sorted(UNITS_BY_SPELLING, key=len, reverse=True))
ATTACHED_UNIT = re.compile(rf"{MASK} ?({_ANY_SPELLING})(?=ish\b|[^a-z/]|$)")
_DETACHED_UNIT = re.compile(
    rf"(?:[)\]>] ?|\bin |[(\[]|\bish |\bor so |\bunits? ?[:=] ?)({_ANY_SPELLING})(?![a-z/])"
)


def find_attached_units(template: str) -> list[Unit | None]:
    """The unit written directly after each number."""
    matches = (ATTACHED_UNIT.match(template, mask.start()) for mask in re.finditer(MASK, template))
    return [UNITS_BY_SPELLING[match[1]] if match else None for match in matches]


def find_mentioned_units(template: str) -> list[Unit]:
    """Includes units that apply to several numbers, as in "(40, 30) cm" and "in centimetres"."""
    spellings = ATTACHED_UNIT.findall(template) + _DETACHED_UNIT.findall(template)
    return list(dict.fromkeys(UNITS_BY_SPELLING[spelling] for spelling in spellings))


def get_reference_conversion(unit: Unit | None, references: Mapping[str, str]) -> Conversion:
    """`references` names, for each family, the unit of the slot values."""
    if unit is None:
        return IDENTITY
    return unit.get_conversion(UNITS_BY_SPELLING[references.get(unit.family, BASE_UNITS[unit.family].name)])
