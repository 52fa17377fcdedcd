import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t2da.instructions.legacy_refusal import NEGATION, find_counted_nouns, find_modifiers
from t2da.instructions.number_parser import mask_numbers

EXPECTED_VALUES = {
    "-0.4": [-0.4],
    "−0.4": [-0.4],
    "–0.4": [-0.4],
    ".4, -.4": [0.4, -0.4],
    "+0.40": [0.4],
    "0.4m": [0.4],
    "40 cm": [40],
    "0.4-ish": [0.4],
    "stop at 3.": [3],
    "x = - 0.4": [-0.4],
    "x0.3 y-0.2": [0.3, -0.2],
    "goal_0.3_-0.4": [0.3, -0.4],
    "(0.3,-0.4)": [0.3, -0.4],
    "(0.3,0.4)": [0.3, 0.4],
    "(1,0.5)": [1, 0.5],
    "(0.5,1)": [0.5, 1],
    "(1,0)": [1, 0],
    "1,250.5": [1250.5],
    "4e-1": [0.4],
    "I think...5": [5],
    "zero point four and minus zero point three five": [0.4, -0.35],
    "negative point two, point four": [-0.2, 0.4],
    "go to point four": [0.4],
    "the point one, zero": [1, 0],
    "Forty centimetres": [40],
    "one hundred and eighty degrees": [180],
    "minus twenty-five": [-25],
    "half a metre left, a quarter of a metre up": [0.5, 0.25],
    "three quarters": [0.75],
    "one and a half": [1.5],
    "at - 0.4, —0.4": [-0.4, -0.4],
    "x-1 y-2": [-1, -2],
    "20-25 degrees": [20, 25],
    "a metre and a half": [1.5],
    "set point five": [5],
    "two thirds": [2 / 3],
    "the third door, the other one": [],
    "1/2 and 1½": [0.5, 1.5],
    "two metres per second": [2],
    "r2d2, take the 4th left first": [],
    "robot12 to bay-3": [3],
    "温度 180 度": [180],
}


@pytest.mark.parametrize(("text", "values"), EXPECTED_VALUES.items())
def test_mask_numbers_parses_common_formats(text, values):
    masked = mask_numbers(text)
    assert list(masked.values) == pytest.approx(values)
    assert masked.ambiguous is None


@pytest.mark.parametrize("text", ["go to 0,35", "(0,35; -0,4)", "(0,3, 0,4)", "hold 1,000 rpm", "(0,05)"])
def test_comma_between_digits_is_ambiguous(text):
    assert mask_numbers(text).ambiguous


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=3), st.sampled_from(["{:g}", "{:.2f}", "{:+.3f}"]))
def test_formatted_numbers_round_trip(values, number_format):
    written = [number_format.format(value) for value in values]
    masked = mask_numbers(f"Go to ({', '.join(written)})")
    assert masked.values == tuple(map(float, written))
    assert masked.template == f"go to ( {' , '.join('#' * len(values))} )"


@settings(max_examples=200, derandomize=True)
@given(st.text(st.sampled_from("01e.,/-+# ½٣") | st.characters(codec="utf-8"), max_size=20))
def test_template_has_one_mask_per_value(text):
    masked = mask_numbers(text)
    assert len(masked.offsets) == len(masked.values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("move 3 m to the left", {"m", "left"}),
        ("hurry up and heat it up to 180 right now", set()),
        ("north - 0.4, at least", {"north", "-", "at least"}),
        ("350 °F", {"fahrenheit"}),
        ("(3, 4) in inches", {"inches"}),
        ("don't go to 3", {NEGATION}),
        ("go to 3 if you don't mind, wait a second", set()),
    ],
)
def test_find_modifiers_returns_directions_units_and_negation(text, expected):
    assert find_modifiers(mask_numbers(text).template) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("wash it with 2 sponges", {"sponges"}),
        ("at 1.5 in.", {"in"}),
        ("10²", {"squared"}),
        ("2 m sharp, 3 in all, 4 please", set()),
    ],
)
def test_find_counted_nouns_skips_units_and_function_words(text, words):
    assert find_counted_nouns(mask_numbers(text).template) == words
