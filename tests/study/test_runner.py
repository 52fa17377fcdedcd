"""End-to-end studies with minimal training budgets."""

import csv
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import psutil
import pytest
from support import read_agent_files
from typer.testing import CliRunner

import t2da
from t2da.cli import app
from t2da.errors import UserError
from t2da.study.results_csv import read_results

OUTPUTS = ("tables.md", "tables.tex", "report.html", "curves-point-robot-mixed.svg")


def run_study(*arguments):
    return CliRunner().invoke(app, ["study", *map(str, arguments)], catch_exceptions=False)


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def read_logs(out):
    return {log.parent.name: log.read_text() for log in out.glob("work/jobs/*/log.txt")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, study_file, data):
    """With a worker for each run, so that all request their shared stages at once."""
    file, out = study_file(), tmp_path_factory.mktemp("out")
    return file, out, run_study(file, "--data", data, "--out", out, "--workers", 4).stdout


def test_tables_match_episode_returns(finished):
    _, out, stdout = finished
    assert stdout == (out / "tables.md").read_text()
    runs, returns = read_rows(out / "runs.csv"), read_rows(out / "returns.csv")
    assert Counter(row["split"] for row in returns) == {"test": 4 * 5 * 2, "fresh": 4 * 3}
    for run in runs:
        values = [
            float(row["return"]) for row in returns if (row["run"], row["split"]) == (run["run"], "test")
        ]
        assert float(run["return"]) == pytest.approx(fmean(values), abs=1e-3)
    evaluated = t2da.evaluate(out / "work" / "runs" / runs[0]["run"], episodes=2)["mean_return"]
    assert float(runs[0]["return"]) == pytest.approx(evaluated, abs=1e-3)
    assert f"| T | rewards | {fmean(float(run['return']) for run in runs[:2]):.2f} ± " in stdout
    assert {row["split"] for row in read_rows(out / "curves.csv")} == {"test"}
    assert not list(out.glob("work/runs/*/report.html"))


def test_shared_stage_trains_once_per_seed(finished):
    lines = Counter(
        " ".join(line.split()) for log in read_logs(finished[1]).values() for line in log.splitlines()
    )
    assert [lines[f"{stage} already trained"] for stage in ("world", "language", "policy")] == [2, 2, 0]


def test_outputs_are_independent_of_workers_and_subsets(finished, data, tmp_path):
    file, out, _ = finished
    options = (file, "--data", data, "--out", tmp_path, "--workers", 1)
    assert "| T |  | not run |" in run_study(*options, "--only", "method=R", "--only", "seed=1").stdout
    assert "1 of 4 runs are done" in run_study(*options, "--plan").stdout
    run_study(*options)
    for name in (*OUTPUTS, "returns.csv", "curves.csv"):
        assert (tmp_path / name).read_bytes() == (out / name).read_bytes(), name


def test_curve_evaluation_leaves_weights_unchanged(finished, data, tmp_path):
    file, out, _ = finished
    only = ("--only", "method=T", "--only", "seed=0")
    run_study(file, "--data", data, "--out", tmp_path, *only, "--set", "evaluation.watched=0")
    (run_directory,) = tmp_path.glob("work/runs/*")
    assert read_agent_files(run_directory) == read_agent_files(
        out / "work" / "runs" / read_rows(out / "runs.csv")[0]["run"]
    )
    assert not read_rows(tmp_path / "curves.csv")


def test_csv_files_rebuild_reports_and_count_as_done(finished, data, tmp_path):
    file, out, _ = finished
    for name in ("runs.csv", "curves.csv"):
        shutil.copy(out / name, tmp_path)
    code = "import sys, t2da.cli; t2da.cli.app(standalone_mode=False); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", code, "study", file, "--out", tmp_path, "--tables-only"], check=True
    )
    assert all((tmp_path / name).read_bytes() == (out / name).read_bytes() for name in OUTPUTS)
    run_study(file, "--data", data, "--out", tmp_path)
    assert (tmp_path / "runs.csv").read_bytes() == (out / "runs.csv").read_bytes() and not read_logs(tmp_path)


def test_shared_work_directory_reuses_runs_unless_rerun(finished, data, tmp_path):
    file, out, stdout = finished
    shutil.copytree(out / "work", tmp_path / "work")
    options = (file, "--data", data, "--out", tmp_path / "other", "--work", tmp_path / "work")
    assert run_study(*options).stdout == stdout and read_logs(tmp_path) == read_logs(out)
    assert run_study(*options, "--again", "--only", "method=R", "--only", "seed=0").stdout == stdout
    assert sum(log != read_logs(out)[name] for name, log in read_logs(tmp_path).items()) == 1


def test_failed_run_is_isolated_and_retried(study_file, data, tiny_bert, tmp_path):
    encoder = tmp_path / "encoder"
    method = f'R = {{ policy = "reflex", settings.language.encoder = "{encoder}" }}'
    file = study_file(study_file.grid.replace('R = { policy = "reflex" }', method).replace("seeds = 2", ""))
    options = (file, "--data", data, "--out", tmp_path / "out")
    with pytest.raises(UserError, match="1 of the runs failed"):
        run_study(*options)
    tables = (tmp_path / "out" / "tables.md").read_text()
    assert (
        "| R |  | failed |" in tables and "Could not load the text encoder" in tables and " (1) |" in tables
    )
    shutil.copytree(tiny_bert, encoder)
    assert "ailed" not in run_study(*options).stdout


def test_study_collects_data_and_plots_embeddings(study_file, data, tmp_path):
    text = 'suites = "point-robot"\ndatasets = ["medium", "expert"]\nmaps = true\nmethods.R.policy = "reflex"'
    collect = {"steps": 40, "warmup": 20, "episodes": 3, "checkpoints": 2, "evaluations": 1, "width": 8}
    file = study_file(f'preset = "small"\n{text}', collect=collect)
    stdout = run_study(file, "--data", data, "--out", tmp_path).stdout
    assert "point-robot, expert: evaluated on" in stdout and "collected by one shared learner" in stdout
    assert [len(t2da.read_dataset(path).episodes) for path in tmp_path.glob("work/data/*")] == [12, 12]
    assert (tmp_path / "report.html").read_text().count('alt="Text, aligned"') == 2


def test_parameter_counts_need_no_training(study_file, tmp_path):
    text = 'suites = "point-robot"\nshow = ["trainable_parameters", "trainable_percent"]\n'
    text += 'methods.T.policy = "transformer"\nvariants = { LoRA = {}, full = { language.tuning = "full" } }'
    stdout = run_study(study_file(text), "--out", tmp_path).stdout
    assert f"| T LoRA | {2 * 3 * 2 * 32 * 16:,} |" in stdout  # layers, q k v, two factors, width and rank
    assert "| 100.00 |" in stdout and not (tmp_path / "work" / "runs").exists()


@pytest.mark.slow
def test_killed_run_restarts_with_identical_results(finished, data, tmp_path, wait_for_training):
    file, out, _ = finished
    with ThreadPoolExecutor() as pool:
        killed = pool.submit(lambda: wait_for_training(psutil.Process(), tmp_path).kill())
        run_study(file, "--data", data, "--out", tmp_path, "--workers", 1)
        killed.result()
    assert (tmp_path / "returns.csv").read_bytes() == (out / "returns.csv").read_bytes()


def test_adaptive_baseline_lists_every_episode(study_file, data, tmp_path):
    text = 'suites = "point-robot"\nshow = "first_episode_return"\nmethods.AD.policy = "ad"'
    result = run_study(
        study_file(text, evaluation={"trial": 2, "fresh": 0}), "--data", data, "--out", tmp_path
    )
    returns, (run,) = read_rows(tmp_path / "returns.csv"), read_rows(tmp_path / "runs.csv")
    for episode, metric in (("0", "first_episode_return"), ("1", "return")):
        values = [float(row["return"]) for row in returns if row["episode"] == episode]
        assert (len(values), float(run[metric])) == (5 * 2, pytest.approx(fmean(values), abs=1e-3))
    assert f"| AD | rewards | {float(run['first_episode_return']):.2f} (1) |" in result.stdout


def test_runs_of_other_code_leave_the_tables_only_when_the_study_runs(finished, data, tmp_path):
    file, out, stdout = finished
    code_hash = read_rows(out / "runs.csv")[0]["code"]
    for path in out.glob("*.csv"):
        (tmp_path / path.name).write_text(path.read_text().replace(code_hash, "abcdefabcd"))
    stored, options = read_results(tmp_path), (file, "--data", data, "--out", tmp_path)
    assert "of other code, data or settings: 4." in run_study(*options, "--plan").stdout
    assert run_study(*options, "--tables-only").stdout == stdout and read_results(tmp_path) == stored

    result = run_study(*options, "--only", "method=R", "--only", "seed=0")
    assert str(tmp_path / "outdated") in result.stderr and "| T |  | not run |" in result.stdout
    assert [(row["method"], row["code"]) for row in read_rows(tmp_path / "runs.csv")] == [("R", code_hash)]
    assert read_results(tmp_path / "outdated") == stored


def test_csv_log_trains_and_outdates_the_runs_on_other_data(finished, csv_log, tmp_path):
    file, out, _ = finished
    shutil.copy(out / "runs.csv", tmp_path)
    run_study(file, "--data", csv_log, "--out", tmp_path, "--only", "method=R", "--only", "seed=0")
    (run,) = read_rows(tmp_path / "runs.csv")
    assert (run["method"], run["data"]) == ("R", "supplied") and float(run["return"]) < 0
    assert len(read_results(tmp_path / "outdated")) == 4


def test_worker_with_other_code_fails_the_run(study_file, data, tmp_path, monkeypatch):
    monkeypatch.setattr("t2da.study.plan.hash_run_code", lambda suite, policy: "abcdefabcd")
    with pytest.raises(UserError, match="1 of the runs failed"):
        run_study(study_file(), "--data", data, "--out", tmp_path, "--only", "method=R", "--only", "seed=0")
    assert "planned with abcdefabcd" in read_rows(tmp_path / "runs.csv")[0]["error"]
