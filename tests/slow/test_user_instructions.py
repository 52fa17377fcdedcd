"""Real text encoders on a user's own instructions, one per task."""

from dataclasses import replace

import numpy as np
import pytest
from support import POINT_ROBOT, SMOKE_SETTINGS, make_point_robot_dataset, merge_settings

import t2da
from t2da.language.settings import MULTILINGUAL_ENCODER

pytestmark = pytest.mark.slow


def train_agent(out, format_instruction, steps):
    data = make_point_robot_dataset(episodes=6).split("train")
    tasks = tuple(
        replace(
            t,
            captions=(
                format_instruction(*np.round(POINT_ROBOT.evaluation_spec.get_goal_position(t.params), 2)),
            ),
        )
        for t in data.tasks
    )
    settings = merge_settings(SMOKE_SETTINGS, language={"steps": steps, "bfloat16": True})
    return t2da.train(replace(data, tasks=tasks), out, env="t2da/PointRobot-v0", settings=settings)


def test_quantity_roles_follow_names_not_positions(tmp_path):
    agent = train_agent(tmp_path, "Set the pitch to {} and the roll to {}".format, 800)
    same = ["Set the roll to -0.4 and the pitch to 0.3", "roll -0.4, pitch 0.3", "pitch 0.3 roll -0.4"]
    expected = agent.embed("Set the pitch to 0.3 and the roll to -0.4")
    np.testing.assert_array_equal(agent.embed(same[0]), expected)
    # The terse forms are read correctly, but their confidence can be too low for them to be accepted.
    np.testing.assert_array_equal(agent.embed(same, force=True), [expected] * 3)
    for instruction in ("Set the pitch to 0.3", "Set the pitch to 0.3 furlongs and the roll to 0.1"):
        with pytest.raises(t2da.RefusedInstruction):
            agent.instruct(instruction)


def test_non_latin_instructions_need_no_option(tmp_path):
    agent = train_agent(tmp_path, "请移动到横坐标{}，纵坐标{}的位置".format, 300)
    assert agent.metadata.language.encoder == MULTILINGUAL_ENCODER
    reading = agent.instruction_processor.encoder.read(["请移动到横坐标0.3，纵坐标-0.4的位置"])[0]
    assert reading.quantities.values.tolist() == [0.3, -0.4]
    agent.instruct("移动到横坐标0.3，纵坐标-0.4")
    with pytest.raises(t2da.RefusedInstruction):
        agent.instruct("给我做一个三明治")
