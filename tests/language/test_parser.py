"""The parser, with a tiny random text encoder. All instructions here are model-written."""

import re
from functools import cache
from itertools import product
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from t2da.instructions.parser import InstructionParser
from t2da.instructions.patterns import ParseError, Pattern, PatternIndex
from t2da.instructions.vocabulary import TokenType, build_vocabulary
from t2da.language.settings import LanguageSettings
from t2da.language.tagger_examples import ExampleSampler
from t2da.language.training import load_backbone, train_language
from t2da.training.trainer import Trainer

COLORS, TARGETS = ("black", "white", "gray"), ("front bin", "rear bin", "conveyor")
HELD_OUT = ("gray", "rear bin")
CHORES = [
    f"Carry the {color} brick to the {target}"
    for color, target in product(COLORS, TARGETS)
    if (color, target) != HELD_OUT
]
DATASETS = {
    "chores": CHORES,
    "kiln": [f"Keep the kiln at {value} °C" for value in range(100, 300, 20)],
    "doors": [
        f"{verb} the {first} door, then {verb} the {second} door"
        for verb, first, second in product(("open", "close"), COLORS, COLORS)
    ],
}


@pytest.fixture(scope="module")
def parse(tiny_bert):
    @cache
    def train_parser(name):
        """Only the tagger of "chores" is trained well enough to test. The others accept any words."""
        instructions = [[text] for text in DATASETS[name]]
        steps = 150 if name == "chores" else 40
        options = {"steps": steps, "batch": 4, "warmup": 0, "bfloat16": False}
        config = LanguageSettings(encoder=str(tiny_bert), quantities=True, refusal=True, **options)
        trajectories = torch.linspace(-1, 1, len(instructions))[:, None, None]
        backbone = load_backbone(instructions, config, Trainer())
        language = train_language(instructions, [], trajectories, backbone, config, Trainer())
        if name != "chores":
            torch.nn.init.zeros_(language.encoder.tagger.head[-1].weight)
            torch.nn.init.constant_(language.encoder.tagger.head[-1].bias, -2)
        return InstructionParser.model_validate_json(language.parser.model_dump_json()), language.encoder

    def parse_instruction(name, text):
        parser, encoder = train_parser(name)
        return parser.parse_instructions([text], encoder)[0]

    return parse_instruction


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("chores", "please place the white cube in the front container", CHORES[3]),
        ("chores", "black one -> conveyor, thanks", CHORES[2]),
        ("chores", "Robot 4, move the grey block to the rear bin", "Carry the gray brick to the rear bin"),
        ("kiln", "could you preheat to 392 F?", "Keep the kiln at 200 °C"),
        ("kiln", "Batch 7: set the temperature to 150 degrees", "Keep the kiln at 150 °C"),
        ("kiln", "keep the kiln at one hundred and ten °C", "Keep the kiln at 110 °C"),
        ("kiln", "keep the kiln at 392 degs fahrenheit", "Keep the kiln at 200 °C"),
        ("doors", "Please open the grey door, then open the black door.", DATASETS["doors"][6]),
    ],
)
def test_paraphrase_is_restated_and_encoded_as_training_instruction(parse, name, text, expected):
    result = parse(name, text)
    assert (result.refusal_reason, result.restatement) == (None, expected)
    np.testing.assert_allclose(result.encoded.vector, parse(name, expected).encoded.vector, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("chores", " ?! ", "empty"),
        ("chores", "hello", "unlike anything"),
        ("chores", "carry the orange brick to the conveyor", "'orange'"),
        ("chores", "carry the balck brick to the conveyor", "Did you mean 'black'?"),
        ("chores", "never carry the black brick to the conveyor", "'never'"),
        ("chores", "carry the black brick to the bin", "lacks 'front' or 'rear'"),
        ("chores", "carry the black brick to the front conveyor", "combines"),
        ("chores", "carry the black brick and the white brick to the conveyor", "both 'black'|in this way"),
        ("chores", "put the conveyor on the black brick", "'black' after 'on'|in this way"),
        ("chores", "is the black brick in the front bin?", "in this way"),
        ("kiln", "keep the kiln", "gives no temperature"),
        ("kiln", "keep the kiln at 900 °C", "temperature = 900 is far outside"),
        ("kiln", "keep the kiln at 350 °C", "temperature = 350 is far outside"),
        ("kiln", "the kiln's at 180 °C", "describes a state"),
        ("kiln", "keep the kiln at 180,5 °C", "ambiguous"),
        ("kiln", "keep the kiln for 180 minutes", "'minutes'"),
        ("kiln", "keep the kiln at 180 furlongs", "'furlongs'"),
        ("kiln", "keep the kiln at 180 and 120", "unclear"),
    ],
)
def test_refusal_names_its_cause(parse, name, text, reason):
    result = parse(name, text)
    assert re.search(reason, result.refusal_reason)
    assert result.restatement == text


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*"#{}$'\"(),-2", "one", "robot", "kiln", "°C", "in", "150", "温"]), max_size=8)
)
def test_any_text_is_refused_or_restated_with_its_value(parse, words):
    result = parse("kiln", " ".join(words))
    assert np.isfinite(result.encoded.vector).all()
    if not result.refusal_reason:
        assert result.restatement == f"Keep the kiln at {result.encoded.quantities.values[0]:g} °C"


@pytest.mark.parametrize(
    ("text", "is_accepted"),
    [
        ("keep the kiln at 180 °C, Wanjiru", True),
        ("we have 9 vases, keep the kiln at 180 °C", True),
        ("set the kiln's temperature to 180 °C", True),
        ("the kiln preheated to 180 °C", False),
        ("mustnt keep the kiln at 180 °C", False),
        ("cancle: keep the kiln at 180 °C", False),
        ("keep the kiln allegedly at 180 °C", False),
        ("keep the kiln at 180 °C for 3 weeks", False),
        ("keep the kiln at 180 °C so long as it rains", False),
    ],
)
def test_unknown_words_are_checked_even_if_the_tagger_accepts_them(parse, text, is_accepted):
    assert (parse("kiln", text).refusal_reason is None) == is_accepted


def find_nearest_template(templates, text, neutral=()):
    vocabulary = build_vocabulary(templates)
    index = PatternIndex([Pattern(template=item, text=item) for item in templates], vocabulary, [])
    pattern = index.find_nearest(vocabulary.tokenize(text), frozenset(), True, frozenset(neutral))
    return pattern and pattern.template


def test_keyword_substitution_is_accepted_only_if_training_shows_it():
    templates = ["wash cup", "wash plate", "wipe the cup", "open the lid"]
    assert find_nearest_template(templates, "wipe the plate") is None
    with pytest.raises(ParseError):
        find_nearest_template(templates, "open the plate")


def test_neutral_verb_is_ignored_and_keyword_order_is_not():
    templates = ["swim inner outer", "climb outer inner", "swim middle"]
    assert find_nearest_template(templates, "swim outer inner", ["swim", "climb"]) == "climb outer inner"
    with pytest.raises(ParseError):
        find_nearest_template(templates, "climb inner", ["swim", "climb"])


def test_dataset_words_take_precedence_over_the_lexicon():
    def get_types(dataset, template):
        return [token.type for token in build_vocabulary(dataset).tokenize(template, 1)]

    assert get_types(["walk"], "slowly") == [TokenType.FILLER]
    assert get_types(["walk slowly"], "slowly") == [TokenType.KEYWORD]
    assert get_types(["walk #"], "station # : #")[0] is TokenType.FILLER
    assert get_types(["walk to station #"], "station # : #")[1] is TokenType.NUMBER


def test_examples_keep_braces_in_user_text_and_mark_only_negatives():
    template = "pay $rate {a|b} to the till"
    sampler, rng = ExampleSampler([template], [], build_vocabulary([template]), 0, ["zebra"]), Random(0)
    examples = [example for _ in range(150) for example in sampler.sample_pair(rng)]
    texts = {is_negative: [] for is_negative in (False, True)}
    for tokens, suspects in examples:
        texts[any(suspects)].append(" ".join(token.phrase for token in tokens))
    assert len(texts[True]) == len(texts[False])
    assert any("$ rate { a | b }" in text for text in texts[False])
    assert not any("never" in text.split() for text in texts[False])
