"""With no environment: what is held out, and the verdict on good and bad agents."""

import json
from dataclasses import replace

import numpy as np
import problems
import pytest
from matplotlib.colors import CSS4_COLORS
from support import QUICK_SETTINGS, SMOKE_SETTINGS, make_point_robot_dataset, merge_settings

import t2da
from t2da.cli.train import format_offline_evaluation
from t2da.data import read_dataset
from t2da.data.episodes import Episodes
from t2da.evaluation.metrics import compute_mean_return, run_tasks
from t2da.evaluation.offline_checks import run_offline_checks
from t2da.export import export_onnx
from t2da.pipeline.holdout import hold_out_episodes, select_held_out_tasks
from t2da.serve import create_app
from t2da.suites.gym_adapter import GymSimulator

slow = pytest.mark.slow


@pytest.fixture
def train(tmp_path, tiny_bert):
    def train_run(name, data, settings=QUICK_SETTINGS, **options):
        t2da.train(data, tmp_path / name, text_encoder=tiny_bert, settings=settings, **options)
        verdict = json.loads((tmp_path / name / "results.json").read_text())["trust"]
        assert f"<b>{verdict['outcome'].capitalize()}.</b>" in (tmp_path / name / "report.html").read_text()
        return verdict

    return train_run


def shuffle_instructions(data):
    training = [task for task in data.tasks if task.split == "train"]
    order = iter(np.random.default_rng(0).permutation(len(training)))
    tasks = [replace(t, captions=training[next(order)].captions) if t in training else t for t in data.tasks]
    return replace(data, tasks=tuple(tasks))


def get_failed_checks(verdict):
    return {c["name"] for group in verdict["groups"].values() for c in group["checks"] if not c["passed"]}


@pytest.mark.parametrize(
    ("problem", "quality", "rewards", "no_estimate"),
    [
        pytest.param("cart", "mixed", True, None, marks=slow),
        pytest.param("tank", "mixed", True, None, marks=slow),
        pytest.param("cart", "expert", False, "no rewards", marks=slow),
        pytest.param("tank", "expert", False, "no rewards", marks=slow),
        pytest.param("cart", "deterministic", True, "vary too little", marks=slow),
    ],
)
def test_good_agent_passes_and_bad_agents_are_flagged(
    train, tmp_path, problem, quality, rewards, no_estimate
):
    data = read_dataset(problems.write_logs(problem, tmp_path / "logs", quality, rewards=rewards))
    good = train("good", data)
    undertrained = train("undertrained", data, merge_settings(QUICK_SETTINGS, policy={"steps": 1}))
    shuffled = train("shuffled", shuffle_instructions(data))

    assert [verdict["outcome"] for verdict in (good, undertrained, shuffled)] == [
        "passed",
        "flagged",
        "flagged",
    ]
    assert get_failed_checks(undertrained) & {
        "return against the best logs",
        "logged actions explained",
        "logged paths followed",
    }
    assert get_failed_checks(shuffled) & {"own instruction in the model", "caption worth"}
    assert format_offline_evaluation(shuffled).splitlines()[-1].startswith("Verdict: flagged. Do not trust")
    if no_estimate:
        assert no_estimate in good["no_estimate"]
        assert no_estimate in format_offline_evaluation(good)
        assert all(group["estimate"] is None for group in good["groups"].values())
        return
    # The environment confirms the estimate, to a tenth of its distance from the logs' return.
    new = good["groups"]["new"]
    tasks = [task for task in data.tasks if task.name in new["tasks"]] * 30
    real = compute_mean_return(run_tasks(t2da.load(tmp_path / "good"), GymSimulator(f"{problem}-v0"), tasks))
    estimate = new["estimate"]
    assert abs(estimate["mean_return"] - real) < 0.1 * (real - estimate["logged_return"])


def test_demonstrations_are_evaluated_by_actions(train, tmp_path):
    data = read_dataset(problems.write_logs("cart", tmp_path / "logs", "deterministic", 5, rewards=False))
    settings = merge_settings(QUICK_SETTINGS, language={"steps": 30}, policy={"steps": 400})
    good = train("good", data, settings, policy="reflex")
    shuffled = train("shuffled", shuffle_instructions(data), settings, policy="reflex")
    assert (good["outcome"], good["no_estimate"]) == ("passed", "the data has no rewards")
    assert "caption worth" in get_failed_checks(shuffled)
    assert "cannot support an estimate" in (tmp_path / "good/report.html").read_text()

    flagged = t2da.load(tmp_path / "shuffled")
    assert flagged.metadata.verdict.reason == shuffled["reason"]
    with pytest.raises(t2da.UserError, match=r"flagged .*--force"):
        export_onnx(flagged, tmp_path / "export")
    assert not (tmp_path / "export").exists()
    with pytest.raises(t2da.UserError, match=r"flagged .*--force"):
        create_app(tmp_path / "shuffled")
    for name, force in (("shuffled", True), ("good", False)):
        assert create_app(tmp_path / name, playground=False, force=force).routes


def test_other_splits_do_not_change_training_data():
    alone = make_point_robot_dataset()
    beside = make_point_robot_dataset(splits=("train", "validation", "test"))
    reworded = replace(
        beside, tasks=tuple(t if t.split == "train" else replace(t, captions=("x",)) for t in beside.tasks)
    )
    parts = [
        hold_out_episodes(data) for data in (alone, replace(alone, tasks=alone.tasks[:20]), beside, reworded)
    ]
    assert len({(part.mask.tobytes(), part.known_mask.tobytes()) for part in parts}) == 1
    assert {task.split for task in parts[0].groups["new"].tasks} == {"train"}
    assert {task.split for task in parts[2].groups["new"].tasks} == {"train", "validation", "test"}


def test_held_out_fraction_is_disjoint_from_training():
    data = make_point_robot_dataset()
    held_out = hold_out_episodes(data)
    training = data.select_episodes(~held_out.mask)

    def get_contents(part):
        return {
            (part.tasks[e.task].name, e.observations.tobytes(), e.actions.tobytes(), e.rewards.tobytes())
            for e in part.episodes
        }

    parts = [get_contents(part) for part in (training, held_out.groups["known"], held_out.groups["new"])]
    assert list(map(len, parts)) == [18 * 18, 18 * 2, 2 * 20]
    assert set.union(*parts) == get_contents(data)
    assert set(held_out.tasks).isdisjoint(task.name for task in training.tasks)


@pytest.mark.parametrize(
    "instructions",
    [
        [f"Open the {colour} door" for colour in CSS4_COLORS],
        [f"Run at {speed / 2} m/s" for speed in range(9)],
        [f"Press button {label}" for label in range(30)],
        [f"Run at {speed / 2} m/s" for speed in range(12)] * 2,
    ],
    ids=["skills", "few", "labels", "said twice"],
)
def test_tasks_that_cannot_be_interpolated_are_not_held_out(instructions):
    assert select_held_out_tasks(instructions) == []


def test_held_out_tasks_lie_inside_their_template_range():
    goals = np.random.default_rng(0).uniform(-1, 1, (40, 2)).round(2)
    held_out = select_held_out_tasks(
        [f"Robot 1: go to ({x}, {y})" for x, y in goals] + ["Jump 0.1 m", "Stop"]
    )
    kept = np.delete(goals, held_out, 0)
    assert len(held_out) == 4
    assert (kept.min(0) < goals[held_out]).all()
    assert (kept.max(0) > goals[held_out]).all()


def test_small_dataset_is_unchecked(train, tmp_path):
    verdict = train("run", make_point_robot_dataset(tasks=1, episodes=2), SMOKE_SETTINGS)
    assert (verdict["outcome"], verdict["groups"], verdict["held_out_episodes"]) == ("unchecked", {}, 0)
    assert "No training task could be held out" in (tmp_path / "run/report.html").read_text()


@slow
@pytest.mark.parametrize(("policy", "preset"), [("transformer", "small"), ("diffuser", "fast")])
def test_variable_length_episodes_are_checked_with_any_policy(train, policy, preset):
    data = make_point_robot_dataset(tasks=12, episodes=10)
    cut = [
        replace(e, observations=e.observations[: n + 1], actions=e.actions[:n], rewards=e.rewards[:n])
        for e, n in zip(data.episodes, [1, 2, 20, 20, 20] * 24, strict=True)
    ]
    settings = merge_settings(
        SMOKE_SETTINGS,
        language={"steps": 120, "suite_captions": 0},
        improve=QUICK_SETTINGS["improve"],
        world=QUICK_SETTINGS["world"],
    )
    verdict = train(
        "run",
        replace(data, episodes=Episodes.concatenate_episodes(cut)),
        settings,
        policy=policy,
        preset=preset,
    )
    assert verdict["outcome"] == "flagged"
    assert verdict["groups"]["known"]["actions"]["explained"] < 0.05


def decide(group=None, **changes):
    """The verdict on a good agent's metrics for held-out episodes, with these changes."""
    defaults = {
        "actions": {"explained": 0.78, "own_advantage": 1.0},
        "caption_worth": 1.0,
        "path_match": None,
    }
    defaults |= {"imitator_explained": 0.78, "unconditioned_explained": 0.3, "model": None, "estimate": None}
    metrics = {"no_estimate": "no rewards", "no_smooth_model": None, "imitator_explained": 0.78}
    known = defaults | {"episodes": 50} | (group or {})
    known["actions"] = {"sampled": False} | known["actions"]
    return run_offline_checks(metrics | changes | {"groups": {"known": known}})


def test_verdict_without_new_tasks_is_partial():
    assert decide()["outcome"] == "partly checked"
    assert "new instructions are untested" in decide()["reason"]
    assert decide(imitator_explained=0.02)["outcome"] == "unchecked"


def test_model_with_discontinuity_cannot_approve_agent_that_departs_from_logs():
    best = {"lowest_return": 25.0, "logged_return": 20.0, "blind_return": -80.0}
    group = {
        "actions": {"explained": 0.13, "own_advantage": 1.0},
        "model": {"own_advantage": 1.0, "reward_dependence": 0.0},
        "estimate": {"best_episodes": best},
    }
    assert decide(group, no_estimate=None)["outcome"] == "partly checked"
    assert get_failed_checks(decide(group, no_estimate=None, no_smooth_model="a contact")) == {
        "logged actions explained"
    }


def test_followed_paths_replace_explained_actions():
    group = {"actions": {"explained": 0.5, "own_advantage": 1.0}}
    assert get_failed_checks(decide(group)) == {"logged actions explained"}
    assert get_failed_checks(decide(group | {"path_match": 0.9})) == set()
    assert get_failed_checks(decide({"path_match": 0.4})) == {"logged paths followed"}


def test_rough_comparison_allows_larger_shortfall():
    actions = {"explained": 0.7, "own_advantage": 1.0}
    assert decide({"actions": actions})["outcome"] == "flagged"
    assert decide({"actions": actions, "episodes": 3})["outcome"] == "partly checked"
    assert decide({"actions": actions | {"sampled": True}})["outcome"] == "partly checked"


def test_synonymous_instructions_are_not_flagged():
    group = {"actions": {"explained": 0.78, "own_advantage": 0.5}}
    assert decide(group)["outcome"] == "flagged"
    assert decide(group | {"unconditioned_explained": 0.77})["outcome"] == "partly checked"
