"""SAC learns Point-Robot, and its checkpoints give the three qualities of data."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from t2da.collect import PAPER, CollectSettings, collect_dataset, score_expert
from t2da.collect.checkpoints import Checkpoints, plan_episodes
from t2da.errors import UserError
from t2da.suites import find_suite
from t2da.training.device import DeviceSettings
from t2da.training.trainer import Trainer

SUITE = find_suite("point-robot")
TASKS = SUITE.list_tasks()[:4]
OPTIMUM = np.array([SUITE.evaluation_spec.compute_optimal_return(task.params) for task in TASKS])
ZERO_ACTION_RETURN = np.array(
    [-20 * np.hypot(*SUITE.evaluation_spec.get_goal_position(task.params)) for task in TASKS]
)


@pytest.fixture(scope="module", params=["shared", pytest.param("independent", marks=pytest.mark.slow)])
def datasets(request, tmp_path_factory):
    trainer = Trainer(DeviceSettings(), cache=tmp_path_factory.mktemp("cache"))
    settings = {"mode": request.param, "steps": 1000, "width": 32, "learning_rate": 4e-3, "episodes": 40}
    return {
        quality: collect_dataset(SUITE, TASKS, CollectSettings(quality=quality, **settings), trainer)
        for quality in ("mixed", "medium", "expert")
    }


def normalize_returns(dataset):
    """(tasks, episodes), where 0 is the zero-action return and 1 the optimum."""
    returns = dataset.episodes.compute_returns().reshape(len(TASKS), -1)
    return (returns - ZERO_ACTION_RETURN[:, None]) / (OPTIMUM - ZERO_ACTION_RETURN)[:, None]


def test_expert_data_is_near_optimal_on_every_task(datasets):
    assert (normalize_returns(datasets["expert"]).mean(axis=1) > 0.75).all()


def test_medium_data_is_near_midpoint(datasets):
    medium = normalize_returns(datasets["medium"]).mean(axis=1)
    assert 0.25 < medium.mean() < 0.6
    assert (medium < normalize_returns(datasets["expert"]).mean(axis=1) - 0.15).all()


def test_mixed_data_spans_random_to_expert(datasets):
    mixed = normalize_returns(datasets["mixed"])
    assert mixed[:, :4].mean() < 0.15
    assert mixed[:, -4:].mean() > 0.75
    assert mixed.mean() < normalize_returns(datasets["expert"]).mean() - 0.2


def test_learning_curves_match_recorded_returns(datasets):
    curves = datasets["expert"].origin["learning_curves"]
    assert (curves["steps"][0], curves["steps"][-1]) == (0, 1000)
    best = [max(curves["returns"][task.name]) for task in TASKS]
    recorded = datasets["expert"].episodes.compute_returns().reshape(len(TASKS), -1).mean(axis=1)
    assert best == pytest.approx(recorded, abs=1)


def test_origin_has_expert_return_of_each_task(datasets):
    recorded = datasets["mixed"].origin["expert_returns"]
    returns = np.array([recorded[task.name] for task in TASKS])
    assert (returns <= OPTIMUM + 1e-5).all()
    assert ((returns - ZERO_ACTION_RETURN) / (OPTIMUM - ZERO_ACTION_RETURN) > 0.75).all()


def test_score_expert_evaluates_held_out_tasks_without_retraining(tmp_path):
    tasks = SUITE.list_tasks()[:20] + SUITE.list_tasks()[-5:]
    settings = CollectSettings(steps=800, width=32, learning_rate=4e-3, checkpoints=2, episodes=1)
    trainer = Trainer(DeviceSettings(), folder=tmp_path)
    origin = collect_dataset(SUITE, tasks, settings, trainer).origin
    checkpoint = (tmp_path / "sac.safetensors").read_bytes()

    returns = score_expert(SUITE, tasks, settings, trainer, tasks, episodes=1)
    assert (tmp_path / "sac.safetensors").read_bytes() == checkpoint
    assert {name: returns[name] for name in origin["expert_returns"]} == pytest.approx(
        origin["expert_returns"], abs=1e-3
    )
    assert (
        np.mean(
            [
                SUITE.evaluation_spec.compute_optimal_return(task.params) - returns[task.name]
                for task in tasks[-5:]
            ]
        )
        < 3
    )

    with pytest.raises(UserError, match="Only a shared learner"):
        score_expert(SUITE, tasks, CollectSettings(mode="independent"), trainer, tasks)


def test_select_experts_maximizes_mean_return_per_member():
    checkpoints = Checkpoints()
    for index, returns in enumerate([[9, 0], [6, 6], [0, 9]]):
        checkpoints.add_checkpoint({"name": torch.tensor([index, 10 + index])}, index, np.array(returns))
    assert checkpoints.select_experts(np.array([0, 0]))["name"].tolist() == [1]
    assert checkpoints.select_experts(np.array([0, 1]))["name"].tolist() == [0, 12]


def test_plan_episodes_selects_checkpoints_per_task():
    curves = np.array([[-20, -16, -11, -2, -4], [0, 48, 80, 90, 100]]).T
    assert plan_episodes("expert", curves, 2).tolist() == [[3, 4], [3, 4]]
    assert plan_episodes("medium", curves, 2).tolist() == [[2, 1], [2, 1]]
    assert plan_episodes("mixed", curves, 10).T.tolist() == [[0, 0, 1, 1, 2, 2, 3, 3, 4, 4]] * 2
    assert plan_episodes("mixed", curves, 3).T.tolist() == [[0, 2, 4]] * 2


def test_paper_settings_checkpoint_every_40_steps():
    smaller = PAPER | {"width": 4, "batch": 2, "warmup": 1980, "episodes": 1, "evaluations": 1}
    dataset = collect_dataset(SUITE, TASKS[:1], CollectSettings(**smaller), Trainer(DeviceSettings()))
    assert dataset.origin["learning_curves"]["steps"] == list(range(0, 2001, 40))


def test_warmup_must_be_less_than_steps():
    with pytest.raises(ValidationError, match="less than steps"):
        CollectSettings(steps=100, warmup=100)


def test_settings_are_described_and_import_without_torch():
    assert all(field.description for field in CollectSettings.model_fields.values())
    code = "import sys, t2da.collect.settings; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_medium_plan_mixes_checkpoints_around_midpoint():
    curve = np.array([0.0, 10, 90, 100])
    plan = plan_episodes("medium", curve[:, None], 8)
    assert sorted(plan[:, 0]) == [1] * 4 + [2] * 4
    assert curve[plan_episodes("medium", curve[[0, 2, 3], None], 9).clip(max=1) * 2].mean() == 50
