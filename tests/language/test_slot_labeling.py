from random import Random

import numpy as np
import pytest
from support import POINT_ROBOT

from t2da.instructions.number_parser import mask_numbers
from t2da.instructions.slots import Role, Slots
from t2da.language.augmentation import paraphrase_instruction
from t2da.language.slot_labeling import SlotLabeler

GOALS = np.random.default_rng(0).uniform(-1, 1, (40, 2)).round(2)


def make_labeler(instructions, task_params):
    """The trajectory embeddings are a smooth function of the true task."""
    trajectory_embeddings = np.tanh(
        np.reshape(task_params, (len(instructions), -1))
        @ np.random.default_rng(1).normal(size=(np.size(task_params) // len(instructions), 8))
    )
    return SlotLabeler([[mask_numbers(instruction)] for instruction in instructions], trajectory_embeddings)


def embed_one_hot(texts):
    return np.eye(len(texts))[np.unique(texts, return_inverse=True)[1]]


def get_slot_values(labeled):
    pairs = zip(labeled.roles, labeled.masked.values, strict=True)
    return {role.slot: role.convert_value(value) for role, value in pairs if role and role.slot is not None}


def test_labeler_infers_order_sign_and_unit():
    templates = [
        lambda x, y: f"go to {x} m, {y} m",
        lambda x, y: f"height {y} m, offset {x} m",
        lambda x, y: f"{-x * 100:g} cm port and {y} m fore",
    ]
    labeler = make_labeler([templates[i % 3](*goal) for i, goal in enumerate(GOALS)], GOALS)
    np.testing.assert_allclose(labeler.values, GOALS, atol=1e-9)
    assert not labeler.is_text_informative(embed_one_hot)


@pytest.mark.parametrize(("period", "unit"), [(2 * np.pi, ""), (360, " degrees")])
def test_slot_is_periodic_only_if_endpoints_are_similar(period, unit):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 40)
    instructions = [f"set {angle * period / (2 * np.pi):.2f}{unit}" for angle in angles]
    assert make_labeler(
        instructions, np.stack([np.cos(angles), np.sin(angles)], 1)
    ).find_periodic_slots() == ((0, period),)
    assert make_labeler(instructions, angles / np.pi - 1).find_periodic_slots() == ()  # an oven's degrees


def test_periodic_slot_features_are_periodic():
    slots = Slots(low=(5.0,), high=(350.0,), required=(True,), turns=((0, 360.0),))
    features = slots.compute_features(np.array([[-90.0], [270.0], [0.0]]))
    np.testing.assert_allclose(features / 2**0.5, [[0, -1], [0, -1], [1, 0]], atol=1e-9)
    assert (slots.size, slots.ranges) == (2, [(-360, 360)])


def test_text_is_informative_if_slots_are_insufficient():
    amounts, kinds = GOALS[:, 0], np.arange(40) % 2
    instructions = [
        f"{('hold', 'spin')[kind]} at {amount}" for amount, kind in zip(amounts, kinds, strict=True)
    ]
    assert make_labeler(instructions, np.stack([amounts, kinds], 1)).is_text_informative(embed_one_hot)


def test_extra_instructions_are_labeled_by_value():
    labeler = make_labeler(
        [f"({x}, {y})" for x, y in [(0.3, -0.4), (0.5, 0.5), (-1, 1)]], [[0.3, -0.4], [0.5, 0.5], [-1, 1]]
    )
    roles = labeler.label_instruction(0, mask_numbers("robot 7: 40 cm south, 0.3 east")).roles
    assert roles == (Role(None), Role(1, -1, (0.01, 0.0)), Role(0))
    assert labeler.label_instruction(1, mask_numbers("y 0.5 x 0.5")).roles == (None, None)
    assert labeler.label_instruction(0, mask_numbers("0.3 east, 0.9 south")) is None


def test_only_a_zero_value_may_be_omitted():
    goals = [(0.3, 0), (0.5, 0.4), (-1, 1)]
    labeler = make_labeler([f"({x}, {y})" for x, y in goals], goals)
    assert labeler.label_instruction(0, mask_numbers("0.3 east")).roles == (Role(0),)
    assert labeler.label_instruction(0, mask_numbers("0.3 east, 0.9 south")) is None
    assert labeler.label_instruction(1, mask_numbers("0.5 east")) is None


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_point_robot_templates_state_the_goal(split):
    rng, tasks = Random(0), POINT_ROBOT.sample_tasks("train", "train", 45)
    goals = np.round([POINT_ROBOT.evaluation_spec.get_goal_position(task.params) for task in tasks], 2)
    labeler = make_labeler([task.instruction for task in tasks], goals)
    for family in POINT_ROBOT.instruction_generator.families[split]:
        for index, task in enumerate(tasks):
            instruction = POINT_ROBOT.instruction_generator.write_paraphrase(task.params, family, rng)
            assert labeler.label_instruction(index, mask_numbers(instruction)), instruction
            assert not set(instruction) & set("{}|")


def test_template_splits_are_disjoint():
    train, validation, test = (
        set(POINT_ROBOT.instruction_generator.families[split]) for split in ("train", "validation", "test")
    )
    assert not (train & validation or train & test or validation & test)


@pytest.mark.parametrize("instruction", ["Hold the oven at {} °C", "Park at {} cm", "Hold it at {} degrees"])
def test_paraphrase_preserves_value_across_units(instruction):
    labeler, rng = make_labeler([instruction.format(v) for v in (180, 120, 240)], [0, -1, 1]), Random(0)
    original = labeler.label_instruction(0, labeler.anchors[0])
    paraphrases = [paraphrase_instruction(original, labeler.references, rng) for _ in range(60)]
    assert [get_slot_values(item)[0] for item in paraphrases] == pytest.approx([180] * 60)
    assert len({item.masked.template for item in paraphrases}) > 25
    assert (len({item.masked.values for item in paraphrases}) > 1) == ("degrees" not in instruction)


@pytest.mark.parametrize(
    ("template", "shuffled"),
    [
        ("Set the speed to {} and the height to {}", True),
        ("speed {} height {}", True),
        ("Go {} m east, {} m north", True),
        ("Go to ({}, {})", False),
        ("Go to {} m and {} m", False),
    ],
)
def test_clauses_are_shuffled_only_with_distinct_keywords(template, shuffled):
    labeler, rng = make_labeler([template.format(*goal) for goal in GOALS], GOALS), Random(0)
    paraphrases = [
        paraphrase_instruction(labeler.label_instruction(0, labeler.anchors[0]), labeler.references, rng)
        for _ in range(60)
    ]
    assert all(get_slot_values(item) == pytest.approx(dict(enumerate(GOALS[0]))) for item in paraphrases)
    assert any(item.roles[0].slot == 1 for item in paraphrases) == shuffled


@pytest.mark.parametrize("units", [(" degrees", " rpm"), ("", "")])
def test_distinct_quantities_get_separate_slots(units):
    instructions = [f"heat to {40 + i}{units[0]}" for i in range(12)] + [
        f"spin at {400 + 50 * i}{units[1]}" for i in range(10)
    ]
    values = make_labeler(instructions, np.linspace(-1, 1, 22)).values
    assert (np.nanmin(values, 0).tolist(), np.nanmax(values, 0).tolist()) == ([40, 400], [51, 850])


@pytest.mark.parametrize("outlier", ["Park cart 7 at -0.8 m", "Park the cart 0.8 m behind the origin"])
def test_outlier_template_gets_correct_value(outlier):
    positions = [*GOALS[:23, 0], -0.8]
    labeler = make_labeler([f"Park the cart at {mark} m" for mark in positions[:-1]] + [outlier], positions)
    np.testing.assert_allclose(labeler.values[:, 0], positions)
