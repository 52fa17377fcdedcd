"""Building a suite from components, and the errors for plug-ins that override removed hooks."""

from dataclasses import fields, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t2da import suites
from t2da.errors import UserError
from t2da.suites import SUITES, EvaluationSpec, Simulator, Suite
from t2da.suites.point_robot import PointRobot
from t2da.suites.removed_hooks import REPLACEMENTS, SIMULATOR_HOOKS

POINT_ROBOT = SUITES["point-robot"]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(suites.BUILT_IN)),
    st.sampled_from(["train", "validation", "test"]),
    st.integers(0, 25),
)
def test_sample_tasks_extends_a_smaller_count(name, split, count):
    suite = SUITES[name]
    tasks = suite.sample_tasks("fresh", split, 25)
    assert suite.sample_tasks("fresh", split, count) == tasks[:count]
    assert {task.split for task in tasks} == {split}
    assert len({task.name for task in tasks}) == 25
    assert all(
        task.instruction == suite.instruction_generator.write_instruction(task.params) for task in tasks
    )


def test_omitted_components_come_from_the_simulator():
    simulator = PointRobot()
    simulator.defaults = {"all": {"collect": {"steps": 500}}}
    simulator.evaluation_spec = EvaluationSpec(path_axes=(1, 0))
    suite = Suite(simulator, POINT_ROBOT.task_sampler, POINT_ROBOT.instruction_generator, EvaluationSpec())
    assert (suite.name, suite.defaults) == ("point-robot", simulator.defaults)
    assert suite.evaluation_spec.path_axes is None


def test_simulator_class_instead_of_instance_is_rejected():
    with pytest.raises(TypeError, match="simulator must be an instance"):
        replace(POINT_ROBOT, simulator=PointRobot)


def test_missing_task_features_raise_user_error():
    with pytest.raises(UserError, match="metaworld have no goal vector"):
        SUITES["metaworld"].get_task_features({"scene": "reach"})


@pytest.mark.parametrize("hook", REPLACEMENTS)
def test_removed_hook_error_names_an_existing_replacement(hook):
    with pytest.raises(TypeError) as error:
        type("Old", (Simulator if hook in SIMULATOR_HOOKS else Suite,), {hook: None})
    assert f"replace {hook} with {REPLACEMENTS[hook]}" in str(error.value)
    owner, member = REPLACEMENTS[hook].replace("(", ".").removesuffix("=)").split(".")
    component = getattr(suites, owner)
    assert hasattr(component, member) or member in [field.name for field in fields(component)]


@pytest.mark.parametrize(
    ("name", "module"), [("old_path", "t2da.suites.suite"), ("old_class", "t2da.suites")]
)
def test_subclass_plugin_fails_at_registration_with_upgrade_steps(name, module, tmp_path, monkeypatch):
    source = f"from {module} import Suite\nclass Old(Suite):\n    def caption(self, params): ...\n"
    (tmp_path / f"{name}.py").write_text(source)
    metadata = tmp_path / f"{name}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\n")
    (metadata / "entry_points.txt").write_text(f"[t2da.suites]\nold = {name}:Old\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"replace caption with InstructionGenerator\(write_instruction=\)"):
        SUITES.find_entry("old")
