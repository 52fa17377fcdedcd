import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from t2da.instructions.words import WordFeatures


def test_one_template_has_no_features():
    assert WordFeatures.from_templates(["go to # , #", "Go to # , #!"]).names == ()


def test_features_are_the_varying_words_and_ignore_unknown_ones():
    features = WordFeatures.from_templates(["lift the red cube", "lift the blue cube", "push the red cube"])
    assert set(features.names) == {"lift", "push", "red", "blue"}
    values = features.compute_features(["please push that blue one"])[0]
    assert {name for name, value in zip(features.names, values, strict=True) if value} == {"push", "blue"}


def test_chinese_characters_are_words():
    assert set(WordFeatures.from_templates(["拿起红色方块", "拿起蓝色方块"]).names) == {"红", "蓝"}


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.sets(
        st.permutations("abcd").flatmap(lambda words: st.integers(1, 4).map(lambda n: tuple(words[:n]))),
        min_size=1,
    )
)
def test_instructions_that_differ_in_words_or_order_have_different_features(sequences):
    templates = sorted(map(" ".join, sequences))
    values = WordFeatures.from_templates(templates).compute_features(templates)
    assert len({tuple(row) for row in values.tolist()}) == len(templates)
    assert np.isin(values, (0, 1)).all()
