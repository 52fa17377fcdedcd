"""Training from a saved agent: new instructions, new ranges, more steps, and inputs that do not fit."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import problems
import pytest
import torch
from support import QUICK_SETTINGS, make_point_robot_dataset, merge_settings, read_agent_files

import t2da
from t2da.data.dataset import Dataset
from t2da.data.episodes import Episode, Episodes
from t2da.data.tasks import Task
from t2da.features import FeatureMetadata, FeatureSchema
from t2da.pipeline import distillation
from t2da.pipeline import train as train_module
from t2da.pipeline.fine_tuning import extend_policy
from t2da.pipeline.offline_evaluation import OfflineEvaluation
from t2da.policies import POLICIES
from t2da.policies.base import PolicyDimensions, Step
from t2da.training.loggers import read_metrics

SIGNALS = FeatureMetadata(("position", "speed"), ("force",), 0.1)
MARKS = {f"Park the cart at {mark} m": mark for mark in (-2, -1.3, -0.4, 0.5, 1.2, 2)}
SETTINGS = merge_settings(QUICK_SETTINGS, language={"steps": 20}, policy={"layers": 2})


def make_cart_dataset(marks, episodes=10):
    logged = [
        Episode(*problems.run_episode("cart", {"mark": mark}, seed, noise=0.02)[:2], None, False, task)
        for task, mark in enumerate(marks.values())
        for seed in range(100 * task, 100 * task + episodes)
    ]
    return Dataset(
        tuple(Task(text, "train", (text,)) for text in marks), Episodes.concatenate_episodes(logged), SIGNALS
    )


def measure_error(agent, marks):
    """The largest final distance from a mark."""
    errors = []
    for text, mark in marks.items():
        env, actor = problems.Cart(mark=mark), agent.instruct(text)
        observation, _ = env.reset(seed=0)
        for _ in range(env.steps):
            observation, *_ = env.step(actor.act(observation))
        errors.append(abs(observation[0] - mark))
    return max(errors)


@pytest.fixture(scope="module", autouse=True)
def skip_evaluation():
    evaluation = OfflineEvaluation({"outcome": "unchecked", "reason": ""}, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_module, "evaluate_offline", lambda *_: evaluation)
        patch.setattr(train_module, "write_results", lambda *_: None)
        patch.setattr(distillation, "STEP_COUNT", 4000)
        yield


@pytest.fixture(scope="module")
def initial(tmp_path_factory, tiny_bert):
    run = tmp_path_factory.mktemp("initial")
    t2da.train(make_cart_dataset(MARKS), run, policy="reflex", text_encoder=tiny_bert, settings=SETTINGS)
    return run


@pytest.mark.parametrize(
    ("instruction", "mark", "is_exact"),
    [("Park the cart at the charger", -1.6, True), ("Park the cart at 7 m", 7, False)],
)
def test_new_instruction_is_learned_and_old_ones_are_retained(initial, tmp_path, instruction, mark, is_exact):
    before, files = t2da.load(initial), read_agent_files(initial)
    with pytest.raises(t2da.RefusedInstruction):
        before.instruct(instruction)
    agent = t2da.train(make_cart_dataset({instruction: mark}), tmp_path, initial_agent=initial)
    assert measure_error(agent, {instruction: mark}) < 0.3
    assert measure_error(agent, MARKS) < 0.3
    assert agent.metadata.instructions == (*MARKS, instruction)
    assert agent.fingerprint != before.fingerprint
    assert read_agent_files(initial) == files
    if is_exact:
        actions = [each.instruct(list(MARKS)).act(np.zeros((len(MARKS), 2))) for each in (before, agent)]
        np.testing.assert_allclose(*actions, atol=1e-4)


def test_finished_run_continues_from_its_weights(initial, tmp_path):
    data, options = make_cart_dataset(MARKS), {"settings": {"policy.steps": 30, "policy.learning_rate": 1e-4}}
    episodes = replace(data.episodes, observations=data.episodes.observations[:, ::-1])
    reordered = replace(data, episodes=episodes, signals=replace(SIGNALS, observations=("speed", "position")))
    agent = t2da.train(reordered, tmp_path, initial_agent=initial, **options)
    assert measure_error(agent, MARKS) < 0.3
    assert agent.metadata.instructions == tuple(MARKS)
    assert set(read_metrics(tmp_path)) == {"policy", "final_policy"}
    other = shutil.copytree(tmp_path / "agent", tmp_path / "other")
    with pytest.raises(t2da.UserError, match="initial agent: was"):
        t2da.train(reordered, tmp_path, initial_agent=other, **options)


def test_format1_agent_is_fine_tuned(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/format1", tmp_path / "fixtures"))
    for name, value in (("HF_HUB_CACHE", str(Path.cwd() / "hub")), ("HF_HUB_OFFLINE", True)):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv(name, str(value))
    data, instruction = make_point_robot_dataset(tasks=1, episodes=4), "go to the dock"
    initial = t2da.load("runs/finished")
    data = replace(data, tasks=(Task("dock", "train", (instruction,)),), signals=initial.signals)
    agent = t2da.train(data, "tuned", initial_agent="runs/finished", settings={"policy.steps": 3})
    assert agent.metadata.instructions == (*initial.metadata.instructions, instruction)
    assert np.isfinite(agent.instruct(instruction).act([0, 0])).all()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"observations": ("position", "tilt")}, {}, "the data lacks speed; the agent lacks tilt"),
        ({"actions": ("torque",)}, {}, "actions differ .* lacks force"),
        ({"period": 0.2}, {}, "period is 0.2 s"),
        ({}, {"policy": "diffuser"}, "whose policy is reflex"),
        ({}, {"settings": {"policy.width": 7}}, "policy.width=7 cannot be used"),
        ({}, {"settings": {"language.rank": 7}}, "language.rank=7 cannot be used"),
        ({}, {}, "no quantity for the number"),
    ],
)
def test_mismatch_raises_named_error(initial, tmp_path, changes, options, message):
    data = make_cart_dataset({"Park the cart at 1 m within 3 s": 1}, 1)
    with pytest.raises(t2da.UserError, match=message):
        t2da.train(
            replace(data, signals=replace(SIGNALS, **changes)), tmp_path, initial_agent=initial, **options
        )


def test_initial_agent_is_not_its_own_output(initial):
    with pytest.raises(t2da.UserError, match="new --out"):
        t2da.train(make_cart_dataset(MARKS, 1), initial, initial_agent=initial / "agent")


@pytest.mark.parametrize("name", ["transformer", "diffuser", "reflex"])
@pytest.mark.parametrize(("aligned_size", "word_count"), [(0, 0), (4, 3)])
def test_new_weights_do_not_affect_instructions_without_new_words(name, aligned_size, word_count):
    torch.manual_seed(0)
    schema, size = FeatureSchema.from_metadata(SIGNALS), 1 + aligned_size + word_count
    settings = POLICIES[name].Settings(**{"predict": "plan"} if name == "diffuser" else {})
    source = POLICIES[name](settings, PolicyDimensions(schema, size, 9, aligned_size, word_count)).eval()
    with torch.no_grad():
        for weight in source.parameters():
            weight.normal_(0, 0.05)
    policy, masks = extend_policy(
        source, settings, PolicyDimensions(schema, size + 2, 9, aligned_size, word_count + 2)
    )
    inputs = [torch.randn(5, width) for width in (2, size, 1, 1, 1, source.noise_size)]

    def select_action(each, *new_words):
        state, task, *others = inputs
        step = Step(schema.split_state(state), torch.cat([task, *new_words], 1), *others)
        return each.eval().select_action(step, torch.zeros(5, each.memory_size))[0]

    expected = select_action(source)
    torch.testing.assert_close(select_action(policy, torch.ones(5, 2)), expected)
    for key, mask in masks.items():
        policy.state_dict()[key].add_(mask * torch.randn_like(mask))
    torch.testing.assert_close(select_action(policy, torch.zeros(5, 2)), expected)
    assert not torch.allclose(select_action(policy, torch.ones(5, 2)), expected)
