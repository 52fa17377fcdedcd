"""The behavior of all thirteen policies through the public API."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import (
    POINT_ROBOT,
    SMOKE_SETTINGS,
    make_point_robot_dataset,
    make_random_dataset,
    merge_settings,
    read_agent_files,
)

import t2da
from t2da.data.episodes import Episodes
from t2da.data.tasks import Task
from t2da.export import export_onnx
from t2da.files import read_json
from t2da.pipeline.playing import Player
from t2da.pipeline.settings import parse_overrides, resolve_settings
from t2da.policies import BUILT_IN
from t2da.suites import SUITES
from t2da.training import trainer
from t2da.training.loggers import read_metrics
from t2da.training.updaters import GradientUpdater, MultiOptimizerUpdater

T2DA_POLICIES, CLONING = ["transformer", "diffuser", "reflex"], ["bc-z", "baku"]
ADAPTIVE = ["csro", "unicorn", "ad", "prompt-dt", "meta-dt", "meta-diffuser"]
BASELINES = [name for name in BUILT_IN if name not in T2DA_POLICIES]
DATA = make_point_robot_dataset(tasks=3, episodes=4, splits=("train", "validation", "test"))
SETTINGS = merge_settings(
    SMOKE_SETTINGS,
    policy={"batch": 4},
    evaluation={"report": False, "trial": 2, "split": "validation"},
    diffuser={"levels": 2},
    unicorn={"gathering": 1},  # so that two episodes cover sampled and mean actions
    dd={"levels": 2},
) | {"meta-dt": {"model_steps": 3}, "meta-diffuser": {"model_steps": 3, "levels": 2}}
del SETTINGS["language"]["suite_captions"]
INSTRUCTIONS = [task.instruction for task in DATA.tasks[:2]]
every_policy = pytest.mark.parametrize("policy", BUILT_IN)


@pytest.fixture(scope="module")
def train_run(tmp_path_factory, tiny_bert):
    def train_named_policy(name, data=DATA, out=None, suite="point-robot", preset=None, **stages):
        out, preset = (
            out or tmp_path_factory.mktemp(name),
            preset or ("small" if name in T2DA_POLICIES else "fast"),
        )
        options = {"policy": name, "preset": preset, "settings": merge_settings(SETTINGS, **stages)}
        t2da.train(data, out, suite=suite, text_encoder=tiny_bert, **options)
        return out

    return train_named_policy


@pytest.fixture(scope="module")
def get_run(train_run):
    return functools.cache(train_run)


def run_episode(actor, steps, reward=-1.0, rows=2):
    """(steps, rows, A) actions in one finished episode."""
    observations = np.linspace(0, 1, steps + 1)[:, None, None].repeat(rows, 1).repeat(2, 2)
    rewards = np.full(rows, reward)
    actions = [actor.act(observation, rewards) for observation in observations[:-1]]
    actor.finish(observations[-1], rewards)
    actor.reset()
    return np.array(actions)


@every_policy
def test_loaded_agent_reproduces_the_trained_scores(get_run, policy):
    scores = read_json(get_run(policy) / "results.json")["scores"]
    assert t2da.evaluate(get_run(policy), split="validation") == scores | {"split": "validation"}
    assert scores["trial"] == (2 if policy in ADAPTIVE else 1)
    trial_returns = np.array([task["trial_returns"][0] for task in scores["tasks"]])
    assert [scores["first_episode_return"], scores["mean_return"]] == pytest.approx(
        trial_returns.mean(0)[[0, -1]]
    )
    assert [name for name, is_given in scores["given"].items() if is_given] == ["rewards"] * (
        policy not in CLONING
    )


@every_policy
def test_step_is_pure_and_rows_are_independent_beyond_the_longest_episode(get_run, policy):
    model, generator = t2da.load(get_run(policy)).inference_model, torch.Generator().manual_seed(0)
    memory, weights = (
        torch.zeros(3, model.spec.memory_size),
        torch.nn.utils.parameters_to_vector(model.parameters()),
    )
    for time in range(30):
        sizes = model.spec.task_size, 2, 2, 1, model.spec.noise_size
        inputs = [memory, *(torch.randn(3, size, generator=generator) for size in sizes)]
        copies = [tensor.clone() for tensor in inputs]
        action, next_memory, _ = model(*inputs)
        assert all(map(torch.equal, inputs, copies))
        assert next_memory.shape == memory.shape and next_memory.dtype == action.dtype == torch.float32
        assert next_memory.isfinite().all() and action.abs().max() <= 1
        if time % 7 == 0:
            torch.testing.assert_close(
                model(*(tensor[1:2] for tensor in inputs))[0], action[1:2], atol=1e-3, rtol=0
            )
        memory = model.finish_episode(next_memory, *inputs[2:5]) if time == 5 else next_memory
    assert torch.nn.utils.parameters_to_vector(model.parameters()).equal(weights)


@every_policy
def test_single_task_actor_matches_the_inference_model_across_episodes(get_run, policy):
    agent, rng = t2da.load(get_run(policy)), np.random.default_rng(0)
    model, actor, task = agent.inference_model, agent.instruct(INSTRUCTIONS[0]), agent.embed(INSTRUCTIONS[:1])
    memory, action = torch.zeros(1, model.spec.memory_size), torch.zeros(1, 2)
    for time in range(24):
        observation, reward = torch.tensor([[time / 30, -0.1]]), torch.tensor([[time % 5 / -4]])
        if time in (11, 17):
            memory = model.finish_episode(memory, observation, action, reward)
            actor.finish(observation[0], reward[0])
            actor.reset()
        noise = torch.from_numpy(rng.standard_normal((1, model.spec.noise_size), np.float32))
        action, memory, _ = model(memory, torch.from_numpy(task), observation, action, reward, noise)
        np.testing.assert_allclose(actor.act(observation[0], reward[0]), action[0], atol=1e-4)


@every_policy
def test_only_adaptive_baselines_keep_memory_between_episodes_of_one_task(get_run, policy):
    agent = t2da.load(get_run(policy))

    def run_second_episode(rewards, new_task=False):
        actor = agent.instruct(INSTRUCTIONS)
        run_episode(actor, 12, rewards)
        if new_task:
            actor.instruct(INSTRUCTIONS)
        return run_episode(actor, 2)

    assert (
        agent.remembers
        == (policy in ADAPTIVE)
        != np.array_equal(run_second_episode(-1), run_second_episode(-0.2))
    )
    if agent.remembers:
        np.testing.assert_array_equal(run_second_episode(-1, True), run_second_episode(-0.2, True))


@every_policy
def test_policy_raises_without_required_rewards(get_run, policy):
    actor = t2da.load(get_run(policy)).instruct(INSTRUCTIONS[0])
    actor.act([0, 0])
    if policy in CLONING:
        actor.act([0, 0])
        high_reward, low_reward = (
            run_episode(t2da.load(get_run(policy)).instruct(INSTRUCTIONS), 4, reward)
            for reward in (0.0, -9.0)
        )
        np.testing.assert_array_equal(high_reward, low_reward)
    else:
        with pytest.raises(t2da.UserError, match="needs each step's reward"):
            actor.act([0, 0])


@pytest.mark.parametrize("policy", BASELINES)
def test_baseline_skips_t2da_stages_and_uses_text_only_for_cloning(get_run, policy):
    assert set(read_metrics(get_run(policy))) <= {"task_code", "policy"}
    embeddings = t2da.load(get_run(policy)).embed(INSTRUCTIONS)
    assert np.array_equal(*embeddings) != (policy in CLONING)


@pytest.mark.parametrize("policy", BASELINES)
def test_baseline_resumes_exactly_and_ignores_held_out_tasks(
    get_run, train_run, policy, tmp_path, monkeypatch, empty_cache
):
    expected, calls = read_agent_files(get_run(policy)), []
    tasks = (
        *DATA.tasks[:3],
        *(Task(t.name, t.split, ("go 9 up",), {"goal_x": 5, "goal_y": 5}) for t in DATA.tasks[3:]),
    )
    modified = replace(
        DATA,
        tasks=tasks,
        episodes=Episodes.concatenate_episodes([each for each in DATA.episodes if each.task < 3]),
    )

    def add_interruptions(update):
        return lambda self, step: calls.append(step) or (1 / 0 if len(calls) % 4 == 3 else update(self, step))

    empty_cache()
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    for updater_class in (GradientUpdater, MultiOptimizerUpdater):
        monkeypatch.setattr(updater_class, "update", add_interruptions(updater_class.update))
    for _ in range(2 if policy.startswith("meta") else 1):
        with pytest.raises(ZeroDivisionError):
            train_run(policy, modified, tmp_path)
    assert read_agent_files(train_run(policy, modified, tmp_path)) == expected


@pytest.mark.parametrize("policy", BASELINES)
def test_baseline_trains_on_uneven_episodes_without_an_environment(train_run, policy):
    data = make_random_dataset([1, 2, 30, 3, 1], [0, 0, 0, 1, 2], terminated=[1, 3])
    agent = t2da.load(train_run(policy, data, suite=None, improve={"model_steps": 1}))
    assert np.isfinite(run_episode(agent.instruct(["go to 0"] * 2), 3)).all()


@pytest.mark.parametrize("policy", ["meta-dt", "baku"])
def test_baseline_report_is_written(train_run, policy):
    page = (train_run(policy, evaluation={"report": True, "watched": 1}) / "report.html").read_text()
    assert ("the last of 2" in page, "as pretrained" in page) == (policy == "meta-dt", policy == "baku")


@pytest.mark.parametrize("policy", ["csro", "unicorn"])
def test_goal_conditioned_agent_takes_a_goal_and_no_text(train_run, policy):
    out = train_run(policy, **{policy: {"with_goal": True}})
    agent = t2da.load(out)
    assert read_json(out / "results.json")["scores"]["given"]["goal"]
    actions = run_episode(agent.instruct(INSTRUCTIONS, goal=[[1, 0], [0, 1]]), 12)[-1]
    assert not np.allclose(*actions)
    assert Player(out).play("", {"goal_x": 1, "goal_y": 0}).episode_return < 0
    with pytest.raises(t2da.UserError, match="told its task's goal"):
        agent.instruct(INSTRUCTIONS, force=True)


def test_baseline_rejects_unsupported_inputs(get_run, train_run):
    with pytest.raises(t2da.UserError, match="takes no goal"):
        t2da.load(get_run("csro")).instruct("go", goal=[0, 0])
    with pytest.raises(t2da.UserError, match="needs a suite"):
        train_run("csro", suite=None, csro={"with_goal": True})
    with pytest.raises(t2da.UserError, match="this data has none"):
        train_run("ad", make_random_dataset([5], rewards=False), suite=None)
    with pytest.raises(t2da.UserError, match=r"language\.align=true cannot be used with the policy baku"):
        resolve_settings(policy="baku", overrides=[parse_overrides({"language.align": "true"})])


def test_cloning_baselines_get_extra_instructions_only_on_request(get_run, train_run):
    assert resolve_settings("fast", "bc-z", simulator=POINT_ROBOT).language.suite_captions == 0
    out = train_run("bc-z", language={"suite_captions": 30})
    assert read_json(out / "results.json")["scores"]["given"]["extra_captions"]
    assert (
        read_agent_files(out)["weights.safetensors"]
        != read_agent_files(get_run("bc-z"))["weights.safetensors"]
    )


@pytest.mark.parametrize("policy", BASELINES)
def test_baseline_has_small_and_full_sizes_on_every_suite(policy):
    for suite in SUITES.values():
        fast, small, paper = (
            resolve_settings(name, policy, simulator=suite) for name in ("fast", "small", "paper")
        )
        assert replace(fast, preset="small") == small
        assert paper.policy.steps >= 50_000 > small.policy.steps


@pytest.mark.slow
@pytest.mark.parametrize("policy", BASELINES)
def test_baseline_trains_at_its_full_size(train_run, policy):
    settings = resolve_settings("paper", policy, simulator=POINT_ROBOT).policy
    out = train_run(policy, preset="paper", policy={"width": settings.width, "layers": settings.layers})
    assert np.isfinite(read_json(out / "results.json")["scores"]["mean_return"])


@pytest.mark.slow
@pytest.mark.parametrize("policy", BASELINES)
def test_baseline_onnx_graph_matches_the_agent(get_run, policy, tmp_path):
    assert export_onnx(t2da.load(get_run(policy)), tmp_path, policy_only=True).largest_difference < 1e-4
