import json
import shutil

import numpy as np
import pytest
import torch
from support import POINT_ROBOT

import t2da
from t2da.agent.serialization import bundle_text_model
from t2da.policies import find_policy

POLICIES = ["transformer", "diffuser", "reflex"]


def make_instruction(x, y):
    return POINT_ROBOT.instruction_generator.write_instruction({"goal_x": x, "goal_y": y})


def run_actor(actor, steps, position=(0, 0)):
    path = [np.array(position, dtype=float)]
    for _ in range(steps):
        path.append(path[-1] + 0.1 * actor.act(path[-1]))
    return np.array(path)


@pytest.fixture(scope="module")
def agent(quick_run):
    return t2da.load(quick_run())


@pytest.mark.parametrize("policy", POLICIES)
def test_actor_holds_a_new_goal_without_rewards_and_follows_a_switch(quick_run, policy):
    actor = t2da.load(quick_run(policy)).instruct(make_instruction(0.5, -0.4))
    path = run_actor(actor, 200)
    assert np.linalg.norm(path[15:] - (0.5, -0.4), axis=1).max() < 0.25
    actor.instruct(make_instruction(-0.4, 0.3))
    assert np.linalg.norm(run_actor(actor, 20, path[-1])[-1] - (-0.4, 0.3)) < 0.25


@pytest.mark.parametrize("policy", POLICIES)
def test_copied_agent_directory_gives_the_same_actions(quick_run, policy, tmp_path, empty_cache):
    shutil.copytree(quick_run(policy) / "agent", tmp_path / "moved")
    original, copied = (
        run_actor(t2da.load(p).instruct(make_instruction(0.1, 0.7), seed=3), 30)
        for p in (quick_run(policy), tmp_path / "moved")
    )
    np.testing.assert_array_equal(original, copied)
    assert {file.suffix for file in (tmp_path / "moved").iterdir()} == {".json", ".safetensors"}
    assert "goal_x" not in (tmp_path / "moved" / "agent.json").read_text()


def test_batched_actor_matches_single_actors(agent):
    instructions = [make_instruction(0.5, 0.5), make_instruction(-0.3, 0.2)]
    batched = run_actor(agent.instruct(instructions), 8, np.zeros((2, 2)))
    for row, instruction in enumerate(instructions):
        np.testing.assert_allclose(batched[:, row], run_actor(agent.instruct(instruction), 8), atol=1e-5)
    assert agent.embed(instructions).shape == (2, 2)


def test_reset_clears_memory_and_seed_affects_only_noise(quick_run, agent):
    actor = agent.instruct(make_instruction(0.5, 0.5))
    first = run_actor(actor, 6)
    actor.reset()
    np.testing.assert_array_equal(run_actor(actor, 6), first)
    diffuser = t2da.load(quick_run("diffuser"))
    assert not np.array_equal(
        *(run_actor(diffuser.instruct(make_instruction(0.1, 0.1), seed), 3) for seed in (0, 1))
    )


def test_observations_may_be_lists_float64_or_dicts_in_any_order(agent):
    observations = [
        np.float32([0.25, 0.5]),
        [0.25, 0.5],
        np.float64([0.25, 0.5]),
        {"y": 0.5, "note": "a", "x": [0.25]},
    ]
    actions = [agent.instruct(make_instruction(0.3, 0.4)).act(observation) for observation in observations]
    assert all(np.array_equal(action, actions[0]) for action in actions)


def test_applied_action_replaces_the_last_action(agent):
    def get_second_action(applied):
        actor = agent.instruct(make_instruction(0.1, 0.1))
        first = actor.act([0, 0])
        return actor.act([0.05, 0.05], applied=applied(first))

    np.testing.assert_array_equal(get_second_action(lambda action: action), get_second_action(lambda _: None))
    assert not np.array_equal(get_second_action(lambda action: -action), get_second_action(lambda _: None))


@pytest.mark.parametrize(
    ("bad_call", "message"),
    [
        (lambda actor: actor.act([0, np.nan]), "y is nan"),
        (lambda actor: actor.act([1e300, 0]), "x is 1e\\+300"),
        (lambda actor: actor.act([0, 0, 0]), r"shape \(3,\); expected \(2,\)"),
        (lambda actor: actor.act({"x": 0}), "lacks y"),
        (lambda actor: actor.act("left"), "not an array of numbers"),
        (lambda actor: actor.act([0, 0], np.inf), "reward"),
        (lambda actor: actor.act([0, 0], applied=[0]), "applied action"),
        (lambda actor: actor.instruct(""), "empty"),
        (lambda actor: actor.instruct(make_instruction(40, 3)), "40 is far outside the trained range"),
        (lambda actor: actor.instruct("Please navigate to the goal position of (0.3)"), "gives no value_2"),
        (lambda actor: actor.instruct("Please navigate to the goal position of (0,3; 0,4)"), "ambiguous"),
        (lambda actor: actor.instruct("x" * 1001), "limit is 1000"),
    ],
)
def test_invalid_input_raises_and_leaves_the_actor_unchanged(agent, bad_call, message):
    actor = agent.instruct(make_instruction(0.2, 0.1))
    start = run_actor(actor, 2)[-1]
    with pytest.raises(ValueError, match=message):
        bad_call(actor)
    np.testing.assert_array_equal(
        run_actor(actor, 3, start), run_actor(agent.instruct(make_instruction(0.2, 0.1)), 5)[2:]
    )


def test_refusal_lists_training_instructions_and_can_be_forced(agent):
    with pytest.raises(t2da.RefusedInstruction) as refusal:
        agent.instruct("make me a sandwich")
    assert set(refusal.value.nearest) <= set(agent.metadata.instructions)
    assert refusal.value.nearest[0] in str(refusal.value)
    assert np.isfinite(agent.instruct("make me a sandwich", force=True).act([0, 0])).all()


def test_outside_flags_out_of_range_observations(agent):
    actor = agent.instruct(make_instruction(0, 0))
    assert abs(actor.act([1e9, 0])).max() <= 1
    assert actor.outside
    actor.act([0.1, 0])
    assert not actor.outside


def test_bounds_can_be_narrowed_but_not_widened(agent):
    narrow = agent.with_bounds(low=-5, high={"dx": 0.25})
    np.testing.assert_array_equal(narrow.action_bounds, [[-1, -1], [0.25, 1]])
    assert narrow.instruct(make_instruction(0.8, 0)).act([0, 0])[0] == 0.25
    assert agent.instruct(make_instruction(0.8, 0)).act([0, 0])[0] > 0.5
    with pytest.raises(t2da.UserError, match="leave dx no value"):
        agent.with_bounds(low=2)


def test_return_to_go_needs_rewards_and_decreases_by_each(quick_run):
    agent = t2da.load(quick_run(preset="small"))
    # A batched actor calls the policy in each step, whereas a single one runs a trace.
    actor, model, conditions = agent.instruct([make_instruction(0.5, 0.5)] * 2), agent.inference_model, []
    select_action, observations = model.policy.select_action, np.zeros((2, 2))

    def record_condition(step, memory):
        conditions.append(step.condition[0].item())
        return select_action(step, memory)

    model.policy.select_action = record_condition
    actor.act(observations)
    with pytest.raises(ValueError, match="needs each step's reward"):
        actor.act(observations)
    actor.act(observations, [-2, -2])
    actor.act(observations, [-3, -3])
    assert conditions == pytest.approx(
        model.condition_start + model.condition_per_reward * np.array([0, 2, 5])
    )


def edit_metadata(directory, **overrides):
    (directory / "agent.json").write_text(
        json.dumps(json.loads((directory / "agent.json").read_text()) | overrides)
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: edit_metadata(directory, format=3), "format 3.*Upgrade"),
        (lambda directory: edit_metadata(directory, condition_start=9), "altered"),
        (lambda directory: (directory / "agent.json").write_text("{"), "damaged"),
        (lambda directory: (directory / "weights.safetensors").write_bytes(b"\0" * 9), "truncated"),
        (lambda directory: (directory / "weights.safetensors").unlink(), "missing"),
        (lambda directory: (directory / "agent.json").unlink(), "no trained agent"),
    ],
)
def test_load_reports_a_corrupt_agent(quick_run, tmp_path, corrupt, message):
    corrupt(shutil.copytree(quick_run() / "agent", tmp_path / "agent"))
    with pytest.raises(t2da.UserError, match=message):
        t2da.load(tmp_path)


def test_load_rejects_weights_that_do_not_fit_the_policy(quick_run, monkeypatch):
    run, policy_class = quick_run(), find_policy("transformer")
    initialize = policy_class.__init__
    monkeypatch.setattr(
        policy_class,
        "__init__",
        lambda self, *a: initialize(self, *a) or self.register_buffer("new", torch.ones(1)),
    )
    with pytest.raises(t2da.UserError, match="does not fit the installed transformer"):
        t2da.load(run)


def test_instruct_rejects_a_different_text_model(quick_run, tmp_path):
    from safetensors.torch import load_file, save_file

    weights = (
        bundle_text_model(shutil.copytree(quick_run() / "agent", tmp_path / "agent")) / "model.safetensors"
    )
    changed = {name: value + 1 for name, value in load_file(weights).items()}
    save_file(changed, weights)
    with pytest.raises(t2da.UserError, match="not the text model"):
        t2da.load(tmp_path).instruct(make_instruction(0, 0))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("policy", POLICIES)
def test_gpu_actions_match_cpu_actions(quick_run, policy):
    on_cpu, on_gpu = (
        run_actor(t2da.load(quick_run(policy), d).instruct(make_instruction(0.1, 0.7)), 10)
        for d in ("cpu", "cuda")
    )
    np.testing.assert_allclose(on_cpu, on_gpu, atol=1e-3)
