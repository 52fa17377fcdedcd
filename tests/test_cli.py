import json
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version

import gymnasium as gym
import numpy as np
import problems
import pytest
from support import POINT_ROBOT, SMOKE_SETTINGS

import t2da
from t2da.cli import main

INSTRUCTION = "Please navigate to the goal position of (0.30, -0.40)"
SMOKE_OPTIONS = [
    f"--set={stage}.{key}={value}" for stage in SMOKE_SETTINGS for key, value in SMOKE_SETTINGS[stage].items()
]
SMOKE_COLLECT_OPTIONS = [
    f"--set=collect.{setting}"
    for setting in ("steps=60", "warmup=20", "episodes=3", "checkpoints=2", "evaluations=1")
]


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Runs the command. Returns its standard output, or with `fails` the message it exits with."""

    def run_command(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["t2da", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert bool(exit_info.value.code) == fails, exit_info.value.code
        return exit_info.value.code if fails else capsys.readouterr().out

    return run_command


def test_version_prints_the_installed_release(run_cli):
    assert run_cli("--version") == f"t2da {version('t2da')}\n"


def test_help_does_not_import_torch():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "t2da", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "train" in process.stdout
    assert "typer" in process.stderr
    assert "torch" not in process.stderr


def test_eval_matches_manual_loop_and_beats_controls(run_cli, quick_run):
    metrics = json.loads(run_cli("eval", quick_run(), "--json", "--episodes", 4))
    agent, tasks = t2da.load(quick_run()), POINT_ROBOT.sample_tasks("test", "test", 5)
    for task, row in zip(tasks, metrics["tasks"], strict=True):
        env, actor, total = POINT_ROBOT.make_env(task.params), agent.instruct(task.instruction, force=True), 0
        observation, _ = env.reset()
        for _ in range(20):
            observation, reward, *_ = env.step(actor.act(observation))
            total += reward
        assert (row["task"], row["instruction"], row["return"]) == (
            task.name,
            task.instruction,
            pytest.approx(total, abs=1e-3),
        )
    zero_action_return = -20 * np.mean(
        [np.hypot(*POINT_ROBOT.evaluation_spec.get_goal_position(task.params)) for task in tasks]
    )
    assert metrics["still_return"] == pytest.approx(zero_action_return)
    assert metrics["mean_return"] > zero_action_return / 2
    assert metrics["swapped_return"] - zero_action_return < (metrics["mean_return"] - zero_action_return) / 4


def test_eval_scores_refused_task(run_cli, quick_run, tmp_path):
    (tmp_path / "t.csv").write_text(
        f'task,split,instruction,goal_x,goal_y\na,test,"{INSTRUCTION}",0.3,-0.4\nb,test,hello,1,1\n'
    )
    metrics = json.loads(run_cli("eval", quick_run(), "--tasks", tmp_path / "t.csv", "--json"))
    assert metrics["refused"] == 1
    assert metrics["mean_return"] == pytest.approx(np.mean([row["return"] for row in metrics["tasks"]]))
    assert [row["refusal"] is None for row in metrics["tasks"]] == [True, False]


def test_invalid_arguments_exit_with_message(run_cli, quick_run, tmp_path):
    out = ("--out", tmp_path / "run")
    assert "Did you mean 'point-robot'" in run_cli("train", "point-robt", *out, fails=True)
    assert "Did you mean 'diffuser'" in run_cli(
        "train", "point-robot", "--policy", "difuser", *out, fails=True
    )
    assert "KEY=VALUE" in run_cli("train", "point-robot", "--set", "steps", *out, fails=True)
    assert "no device" in run_cli("train", "point-robot", "--device", "cuda:99", *out, fails=True)
    assert "absent.toml" in run_cli("train", "point-robot", "--config", "absent.toml", *out, fails=True)
    assert "no trained agent" in run_cli("eval", tmp_path, fails=True)
    assert "Did you mean 'validation'" in run_cli("eval", quick_run(), "--split", "valid", fails=True)
    assert "Nearest training instructions" in run_cli("play", quick_run(), "make me a sandwich", fails=True)
    assert not (tmp_path / "run").exists()


def test_collect_keeps_table_tasks_and_records_suite(run_cli, tmp_path, tiny_bert):
    rows = "task,split,instruction,goal_x,goal_y\na,train,go 0 0,0,0\nb,train,go 1 0,1,0\nc,test,go 0 1,0,1\n"
    (tmp_path / "tasks.csv").write_text(rows)
    collect = ("collect", "point-robot", "--tasks", tmp_path / "tasks.csv", *SMOKE_COLLECT_OPTIONS, "--out")
    assert "would be replaced" in run_cli(*collect, tmp_path, fails=True)
    assert (tmp_path / "tasks.csv").read_text() == rows
    assert run_cli(*collect, tmp_path / "data") == run_cli(*collect, tmp_path / "data")
    curves = (tmp_path / "data/collecting/learning_curves.svg").read_text()
    assert curves.count('id="axes_') == len(t2da.read_dataset(tmp_path / "data").split("train").tasks)
    assert "differs in quality" in run_cli(*collect, tmp_path / "data", "--quality", "expert", fails=True)
    dataset = t2da.read_dataset(tmp_path / "data")
    assert [(task.name, task.split) for task in dataset.tasks] == [
        ("a", "train"),
        ("b", "train"),
        ("c", "test"),
    ]
    assert dataset.episodes.tasks.tolist() == [0, 0, 0, 1, 1, 1]
    printed = run_cli(
        "train", tmp_path / "data", "--out", tmp_path / "run", "--text-encoder", tiny_bert, *SMOKE_OPTIONS
    )
    assert "Mean return on 1 test tasks" in printed


def test_user_env_is_checked_first_and_never_imported_by_saved_run(run_cli, tmp_path, tiny_bert):
    logs, run = (
        problems.write_logs("cart", tmp_path / "logs", episodes=2, train=3, validation=1, test=2),
        tmp_path / "run",
    )
    train = ("train", logs, "--out", run, "--text-encoder", tiny_bert, *SMOKE_OPTIONS, "--env")
    assert "takes 0 to 100" in run_cli(*train, "problems:tank-v0", fails=True)
    assert "with the task's parameters" in run_cli(*train, "Pendulum-v1", fails=True)
    assert "No module named" in run_cli(*train, "absent:cart-v0", fails=True)
    data = t2da.read_dataset(logs)
    unnamed = replace(data, tasks=tuple(replace(task, params={}) for task in data.tasks))
    with pytest.raises(t2da.UserError, match="all as one task"):
        t2da.train(unnamed, run, env="problems:cart-v0")
    assert not run.exists()
    run_cli(*train, "problems:cart-v0")
    assert "pass --env problems:cart-v0 again" in run_cli("eval", run, fails=True)
    assert len(json.loads(run_cli("eval", run, "--env", "problems:cart-v0", "--json"))["tasks"]) == 2
    collected = ("--tasks", logs / "tasks.csv", "--out", tmp_path / "more", *SMOKE_COLLECT_OPTIONS)
    assert "9 episodes" in run_cli("collect", "--env", "problems:cart-v0", *collected)


def test_dict_observation_is_matched_by_name():
    from t2da.suites.gym_adapter import GymSimulator

    def make_env(**task):
        space = gym.spaces.Dict({key: gym.spaces.Box(-9, 9, ()) for key in ("speed", "position")})
        return gym.wrappers.TransformObservation(
            problems.Cart(**task), lambda o: {"speed": o[1], "position": o[0]}, space
        )

    gym.register("dict-cart-v0", entry_point=make_env, max_episode_steps=5)
    position = problems.Cart(mark=0).reset(seed=0)[0][0]
    for names, expected in (
        (("obs_speed", "obs_position"), [0, position]),
        (("position", "speed"), [position, 0]),
    ):
        assert GymSimulator("dict-cart-v0", names).make_env({"mark": 0}).reset(seed=0)[0].tolist() == expected
    with pytest.raises(t2da.UserError, match="observes position, speed"):
        GymSimulator("dict-cart-v0", ("x", "v")).make_env({"mark": 0})


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_printed_settings_equal_their_preset(run_cli, tmp_path, preset):
    from t2da.pipeline.settings import read_config, resolve_settings

    (tmp_path / "c.toml").write_text(run_cli("settings", "--preset", preset, "--policy", "diffuser"))
    from_file = resolve_settings("small", "diffuser", overrides=[read_config(tmp_path / "c.toml")])
    assert (
        from_file.to_flat_dict() | {"preset": preset} == resolve_settings(preset, "diffuser").to_flat_dict()
    )
