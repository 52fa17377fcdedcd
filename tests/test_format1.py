"""Files written by t2da 0.1.0 keep opening. These tests use only the documented API and command."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from runtime_checks import assert_same_actions, assert_same_interpretations

import t2da
from t2da.cli import main
from t2da.export import export_onnx, task_inputs
from t2da.pipeline.playing import Player
from t2da.runtime import load_export

FIXTURES = Path(__file__).parent / "fixtures" / "format1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
INSTRUCTION = EXPECTED["agents"]["runs/finished"]["instructions"][0]
STUDY_COMMAND = ("study", "study.toml", "--out", "study", "--data", "data")


@pytest.fixture(autouse=True)
def fixture_copy(tmp_path, monkeypatch):
    """Work in a copy of the fixtures, whose `hub` directory is the Hugging Face cache."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("T2DA_CACHE", str(tmp_path / "cache"))
    for name, value in (("HF_HUB_CACHE", str(tmp_path / "hub")), ("HF_HUB_OFFLINE", True)):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["t2da", *arguments])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert not exit_info.value.code
        return capsys.readouterr().out

    return run


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def repeat_training(name):
    run = EXPECTED["runs"][name]
    return t2da.train(t2da.read_dataset(run["source"]), f"runs/{name}", **run["arguments"])


@pytest.mark.parametrize("path", EXPECTED["agents"])
def test_an_agent_gives_the_recorded_actions(path):
    expected, actions = EXPECTED["agents"][path], []
    actor = t2da.load(path).instruct(expected["instructions"], seed=1, force=True, **expected["options"])
    observations = np.linspace([[0, 0], [0.1, -0.1]], [[0.6, -0.3], [-0.5, 0.4]], 13)
    for episode in range(2):
        for step, observation in enumerate(observations[:-1]):
            actions.append(actor.act(observation, np.full(2, -0.1 * step - episode)))
        actor.finish(observations[-1], np.full(2, -0.5))
        actor.reset()
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("path", [path for path, agent in EXPECTED["agents"].items() if not agent["options"]])
def test_an_agent_gives_the_recorded_embeddings_refusals_and_fingerprint(path):
    expected, agent = EXPECTED["agents"][path], t2da.load(path)
    embeddings = agent.embed(expected["instructions"], force=True)
    np.testing.assert_allclose(embeddings, expected["embeddings"], atol=1e-4, rtol=0)
    assert task_inputs(agent, INSTRUCTION, force=True)["agent"] == expected["fingerprint"]
    for instruction, refused in expected["refused"].items():
        if refused:
            with pytest.raises(t2da.RefusedInstruction):
                agent.instruct(instruction)
        else:
            agent.instruct(instruction)


def test_the_dataset_has_the_recorded_content():
    dataset, expected = t2da.read_dataset("data/point-robot"), EXPECTED["dataset"]
    assert dataset.compute_digest() == expected["digest"]
    tasks = [[task.name, task.split, list(task.captions), dict(task.params)] for task in dataset.tasks]
    assert tasks == expected["tasks"]
    for name, total in expected["sums"].items():
        assert getattr(dataset.episodes, name).sum(dtype=float) == pytest.approx(total)


def test_embed_matches_the_export_and_drives_its_graph(run_command):
    embedded = json.loads(run_command("embed", "runs/finished", INSTRUCTION))
    interface = json.loads(Path("export/policy.json").read_text())
    assert embedded["agent"] == interface["agent"]
    inputs = {name: np.zeros(tensor["shape"], np.float32) for name, tensor in interface["inputs"].items()}
    inputs["task"] = np.float32(embedded["task"])
    (action,) = onnxruntime.InferenceSession("export/policy.onnx").run(["action"], inputs)
    np.testing.assert_allclose(action, EXPECTED["agents"]["runs/finished"]["actions"][0][0], atol=1e-4)


def test_runtime_acts_on_an_earlier_export_given_a_task_embedding():
    runtime, expected = load_export("export"), EXPECTED["agents"]["runs/finished"]
    action = runtime.create_actor(expected["embeddings"][0]).act([0, 0])
    np.testing.assert_allclose(action, expected["actions"][0][0], atol=1e-4)
    with pytest.raises(t2da.UserError, match="Run `t2da export` again"):
        runtime.instruct(INSTRUCTION)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["runs/finished", "agents/wording", "agents/with-goal", "agents/ad"])
def test_runtime_matches_an_agent_exported_now(path):
    agent = t2da.load(path)
    export_onnx(agent, "export", force=True)
    assert_same_actions(load_export("export"), agent)
    if not agent.metadata.with_goal:
        assert_same_interpretations(load_export("export"), agent)


@pytest.mark.parametrize("name", ["finished", "no-simulator"])
def test_training_again_leaves_a_finished_run_unchanged(name):
    files = read_files(f"runs/{name}")
    repeat_training(name)
    assert read_files(f"runs/{name}") == files


def test_a_finished_run_evaluates_to_the_recorded_return(run_command):
    scores = json.loads(run_command("eval", "runs/finished", "--json"))
    assert scores["mean_return"] == pytest.approx(EXPECTED["runs"]["finished"]["mean_return"], abs=1e-3)


def test_a_run_without_a_simulator_imagines_the_recorded_episode():
    played = Player("runs/no-simulator").play(INSTRUCTION, force=True)
    assert played.imagined
    expected = EXPECTED["runs"]["no-simulator"]["imagined"]
    np.testing.assert_allclose(played.rollout.observations, expected, atol=1e-4)


def test_an_interrupted_run_resumes_to_a_finished_agent():
    with pytest.raises(t2da.UserError):
        t2da.load("runs/interrupted")
    agent = repeat_training("interrupted")
    assert np.isfinite(agent.instruct(INSTRUCTION, force=True).act([0, 0])).all()
    assert np.isfinite(json.loads(Path("runs/interrupted/results.json").read_text())["scores"]["mean_return"])


def test_the_study_rebuilds_its_tables(run_command):
    Path("study/tables.md").unlink()
    run_command(*STUDY_COMMAND, "--tables-only")
    rows = [line for line in (FIXTURES / "study/tables.md").read_text().splitlines() if line.startswith("|")]
    assert rows
    assert set(rows) <= set(Path("study/tables.md").read_text().splitlines())


@pytest.mark.slow
def test_study_moves_runs_of_the_old_code_to_outdated(run_command):
    files = read_files("study/work")
    assert "of other code, data or settings: 2." in run_command(*STUDY_COMMAND, "--plan")
    assert not Path("study/outdated").exists()
    # A fork server that an earlier test started does not see this test's Hugging Face cache.
    run_command(*STUDY_COMMAND, "--only", "seed=0", "--set", "language.enabled=false")
    assert len(read_rows("study/runs.csv")) == 1
    assert [row["run"] for row in read_rows("study/outdated/runs.csv")] == EXPECTED["study_jobs"]
    for name in ("runs.csv", "returns.csv", "curves.csv"):
        assert read_rows(f"study/outdated/{name}") == read_rows(FIXTURES / "study" / name)
    assert files.items() <= read_files("study/work").items()
