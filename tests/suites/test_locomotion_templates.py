"""Cheetah-Vel and Ant-Dir paraphrases state the task's value, in a form that the language stage parses."""

import math
import re
from random import Random

import numpy as np
import pytest

from t2da.instructions.number_parser import mask_numbers
from t2da.instructions.units import find_mentioned_units
from t2da.language.slot_labeling import SlotLabeler
from t2da.suites import find_suite

CHEETAH, ANT = find_suite("cheetah-vel"), find_suite("ant-dir")
POINTS = {"east": 1, "north": 1j, "west": -1, "south": -1j}


def sample_paraphrases(suite, families, repeats):
    """(task index, a instruction) for each training task."""
    rng = Random(0)
    return [
        (task_index, suite.instruction_generator.write_paraphrase(task.params, family, rng))
        for task_index, task in enumerate(suite.list_tasks()[:45])
        for family in families * repeats
    ]


def test_instructions_match_paper_format():
    assert (
        CHEETAH.instruction_generator.write_instruction({"velocity": 2.9002})
        == "Please run at the target velocity of 2.90"
    )
    assert (
        ANT.instruction_generator.write_instruction({"direction": 1.6366})
        == "Please walk toward the target direction of 1.64"
    )


@pytest.mark.parametrize(
    ("suite", "units", "reversing"),
    [
        (CHEETAH, {"m/s", "km/h", "mph", "cm/s"}, r"backward|reverse|to the left"),
        (ANT, {"rad", "degrees"}, r" clockwise"),
    ],
)
def test_paraphrase_numbers_match_task_value_and_unit(suite, units, reversing):
    anchors = [[mask_numbers(task.instruction)] for task in suite.list_tasks()[:45]]
    labeler, found_units = SlotLabeler(anchors, np.zeros((45, 1))), set()
    for task_index, instruction in sample_paraphrases(
        suite, sorted(set(sum(suite.instruction_generator.families.values(), ()))), 2
    ):
        assert not re.search("[{|}]", instruction)
        masked = mask_numbers(instruction)
        assert masked.ambiguous is None, instruction
        if not masked.values:
            assert suite is ANT, instruction
            continue
        labeled = labeler.label_instruction(task_index, masked)
        assert labeled is not None, instruction
        named = find_mentioned_units(masked.template)
        found_units |= {unit.name for unit in named}
        for role in labeled.roles:
            if role and role.slot is not None:
                assert role.conversion[0] == pytest.approx(named[0].scale if named else 1), instruction
                assert (role.sign < 0) == bool(re.search(reversing, masked.template)), instruction
    assert found_units == units


def parse_compass_angle(instruction):
    """Each word of "north-north-east" goes half-way from itself to what follows it."""
    towards = 0
    for word in reversed(re.findall("|".join(POINTS), instruction.lower())):
        towards += POINTS[word]
        towards /= abs(towards)
    return np.angle(towards)


def test_compass_point_is_used_only_within_six_degrees():
    rng, points = Random(0), set()
    for degrees in np.arange(0.25, 360, 1):
        instruction = ANT.instruction_generator.write_paraphrase(
            {"direction": math.radians(degrees)}, "compass", rng
        )
        near = abs(math.remainder(degrees, 22.5)) < 6
        assert bool(mask_numbers(instruction).values) != near, instruction
        if near:
            point = math.degrees(parse_compass_angle(instruction))
            assert abs(math.remainder(point - degrees, 360)) < 6, instruction
            points.add(round(point % 360 / 22.5) % 16)
    assert len(points) == 16


@pytest.mark.parametrize("suite", [CHEETAH, ANT], ids=lambda suite: suite.name)
def test_training_paraphrases_are_diverse_and_disjoint_from_held_out(suite):
    families = {split: sorted(set(names)) for split, names in suite.instruction_generator.families.items()}
    assert len(set().union(*families.values())) == sum(map(len, families.values()))
    train, validation, test = (
        {
            mask_numbers(instruction).template
            for _, instruction in sample_paraphrases(suite, families[split], 2)
        }
        for split in ("train", "validation", "test")
    )
    assert len(train) > 300
    assert not train & (validation | test)
    assert not any(re.search("as fast as|slowly|stop", template) for template in train)
