"""The package in docs/extending.md, installed as pip would leave it, works in every command."""

import json
import re
import shlex
import sys
import tomllib
from contextlib import chdir
from pathlib import Path

import pytest
from manual import find_code_block, read_page
from typer.testing import CliRunner

import t2da
from t2da.cli import app
from t2da.policies import POLICIES
from t2da.suites import SUITES
from t2da.training.cache_keys import hash_class_source

PAGE = read_page("extending.md")
SETTINGS = {"collect.steps": 30, "collect.warmup": 20, "collect.episodes": 2, "collect.checkpoints": 1} | {
    "collect.evaluations": 1,
    "collect.width": 8,
    "policy.steps": 5,
    "evaluation.fresh": 2,
    "evaluation.episodes": 1,
}
OPTIONS = [f"--set={name}={value}" for name, value in SETTINGS.items()]


def install_package(directory, name, groups):
    info = directory / f"{name}-0.1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.1\n")
    sections = (
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items())
        for group, entries in groups.items()
    )
    (info / "entry_points.txt").write_text("".join(sections))


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tiny_bert):
    """The directory in which the page's commands have run, and what they printed."""
    site, work = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("work")
    (site / "lab").mkdir()
    for path, source in re.findall(r"`(lab/\w+\.py)`:\n\n```python\n(.*?)```", PAGE, re.DOTALL):
        (site / path).write_text(source)
    project, lines = (
        find_code_block("extending.md", substring) for substring in ("[project]", "t2da train rail")
    )
    install_package(site, "lab", tomllib.loads(project)["project"]["entry-points"])
    with pytest.MonkeyPatch.context() as patch, chdir(work):
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", str(site))  # for a study's workers
        train, *others = (shlex.split(line)[1:] for line in lines.splitlines())
        yield (
            work,
            [
                run_command(*train, "--text-encoder", tiny_bert, *OPTIONS),
                *(run_command(*line) for line in others),
            ],
        )


def test_plugin_method_trains_on_plugin_suite(lab):
    work, (_, scored, played) = lab
    assert "Mean return on 5 test tasks" in scored and "return" in played.lower()
    assert "rail · clone policy" in (work / "runs/rail/report.html").read_text()
    assert type(t2da.load(work / "runs/rail").inference_model.policy).__module__ == "lab.clone"
    assert "Width of a hidden layer" in run_command("settings", "--suite", "rail", "--policy", "clone")
    assert len(json.loads(run_command("embed", "runs/rail", "Slide to 0.5"))["task"]) == 32
    with pytest.raises(t2da.UserError, match="Did you mean 'clone'"):
        POLICIES.find_entry("clome")


def test_editing_plugin_changes_cache_key(lab):
    before = hash_class_source(POLICIES["clone"])
    Path(sys.modules["lab.clone"].__file__).with_name("helpers.py").write_text("RATE = 2")
    assert hash_class_source(POLICIES["clone"]) != before


@pytest.mark.slow
def test_plugins_work_in_collect_export_serve_and_study(lab, tiny_bert):
    from fastapi.testclient import TestClient

    from t2da.serve import create_app

    run_command("collect", "rail", "--out", "data", *(option for option in OPTIONS if "collect." in option))
    assert json.loads(run_command("inspect", "data", "--json"))["episodes"] == 90
    run_command("export", "runs/rail", "--out", "exported", "--policy-only")
    with TestClient(create_app("runs/rail", playground=False), base_url="http://127.0.0.1") as client:
        assert client.get("/agent").json()["policy"] == "clone"
    chosen = SETTINGS | {"language.encoder": str(tiny_bert)}
    settings = "".join(f"{name} = {json.dumps(value)}\n" for name, value in chosen.items())
    Path("study.toml").write_text(
        f'suites = ["rail"]\nseeds = 1\n[settings]\n{settings}[methods]\nClone = {{ policy = "clone" }}\n'
    )
    assert "| Clone |" in run_command("study", "study.toml", "--out", "study", "--workers", 1)
    assert "1 of 1 runs have finished" in Path("study/tables.md").read_text()


def test_broken_plugin_affects_only_its_own_names(tmp_path, monkeypatch):
    policies = {"missing": "nowhere:Thing", "odd": "json:loads", "reflex": "json:loads"}
    install_package(
        tmp_path,
        "broken",
        {"t2da.policies": policies, "t2da.suites": {"twin": "t2da.suites.point_robot:SUITE"}},
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert POLICIES["reflex"].__name__ == "MlpPolicy"
    for table, name, message in [
        (POLICIES, "missing", "No module named 'nowhere'"),
        (POLICIES, "odd", "not a subclass"),
        (SUITES, "twin", "its name is 'point-robot'"),
    ]:
        with pytest.raises(t2da.UserError, match=message):
            table.find_entry(name)
