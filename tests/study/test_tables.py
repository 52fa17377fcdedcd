"""From results to tables, figures and files, on synthetic runs."""

import csv
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from t2da.errors import UserError
from t2da.study.job import CurvePoint, EpisodeReturn, JobResult, RunMetadata
from t2da.study.metrics import extract_metrics
from t2da.study.output_directory import StudyDirectory
from t2da.study.report import build_notes
from t2da.study.results import StudyResults
from t2da.study.results_csv import RunKey, read_results, write_results
from t2da.study.spec import Study
from t2da.study.statistics import compute_interval, compute_welch_interval
from t2da.study.tables import build_claim_tables, build_result_tables

MARKUP = r"=<b>a|b</b> *c* [d](e) $x_1$ 5% & \input{f} `g`"


def make_results(returns, **study):
    """`returns` has each method's return at each seed, on the first suite. A string is an error."""
    methods = {name: {"policy": "transformer"} for name in returns}
    study = Study(**{"suites": ["point-robot"], "seeds": 3, "methods": methods} | study)
    results = {}
    for cell in (cell for cell in study.cells if cell.suite == study.suites[0]):
        for seed, value in enumerate(returns[cell.method]):
            results[RunKey(cell, seed, f"run{seed}")] = (
                JobResult(error=value)
                if isinstance(value, str)
                else JobResult(
                    metadata=RunMetadata(
                        split="test", given="rewards" * (cell.method == "A"), data_digest="12e345"
                    ),
                    metrics={"return": value},
                    returns=[EpisodeReturn(split="test", task=cell.method, repeat=0, episode=0, value=value)],
                    curve=[CurvePoint(split="test", step=step, value=value - 9 / step) for step in (1, 2)],
                )
            )
    return study, results


def test_intervals_match_scipy():
    first, second = [1.0, 2.5, 4.5], [0.0, 0.2, 0.1, 0.4, 0.3]
    for actual, expected in (
        (compute_interval(first), stats.ttest_1samp(first, 0)),
        (compute_welch_interval(first, second), stats.ttest_ind(first, second, equal_var=False)),
    ):
        assert (actual.mean - actual.half_width, actual.mean + actual.half_width) == pytest.approx(
            expected.confidence_interval()
        )


def test_cell_shows_interval_count_and_paper_value():
    returns = {"A": [-1.0, -2.0, -3.0], "B": [970.31, "crashed"], "C": ["crashed"], "D": []}
    paper = {"return": {"A": {"point-robot": "-7.2 ± 0.1"}}}
    results = StudyResults(*make_results(returns, suites=["point-robot", "ant-dir"], paper=paper))
    (table,) = build_result_tables(results)
    assert [table.header, *table.rows] == [
        ["Method", "Given", "point-robot", "Paper", "ant-dir"],
        ["A", "rewards", "-2.00 ± 2.48 (3)", "-7.2 ± 0.1", "not run"],
        ["B", "nothing", "970.3 (1)", "", "not run"],
        ["C", "", "failed", "", "not run"],
        ["D", "", "not run", "", "not run"],
    ]
    assert "Failed: B on point-robot, seed 1: crashed" in build_notes(results)


def test_claim_is_decided_only_if_interval_excludes_zero():
    returns = {
        "A": [5.0, 5.1, 5.2],
        "low": [1.0, 1.1, 1.2],
        "high": [9.0, 9.1, 9.3],
        "noisy": [-9.0, 0.0, 4.0],
    }
    returns |= {"single": [-100.0], "unrun": []}
    others = list(returns)[1:]
    claims = [{"text": "", "rows": "A", relation: others} for relation in ("beat", "match")]
    better, same = build_claim_tables(StudyResults(*make_results(returns, claims=claims)))
    assert [row[-1] for row in better.rows] == ["held", "did not hold", "undecided", "undecided"]
    assert [row[-1] for row in same.rows] == ["did not hold", "did not hold", "undecided", "undecided"]
    assert better.note == "Not run: 1 of 5 comparisons."


def test_return_uses_headline_tasks():
    scores = {"mean_return": 1.0, "mean_regret": None, "headline_return": 2.0, "reported": ["success"]}
    tasks = [{"task": "a", "trial_returns": [[-1.0, 2.0]]}, {"task": "b", "trial_returns": [[9.0, 0.0]]}]
    metrics = extract_metrics(scores | {"success": 0.5, "tasks": tasks}, ["a"])
    assert metrics == {"return": 2.0, "first_episode_return": -1.0, "all_tasks_return": 1.0, "success": 0.5}


def test_notes_report_mixed_data_hardware_and_code():
    study, results = make_results({"A": [1.0, 2.0]})
    key = next(iter(results))
    results[key] = results[key].model_copy(update={"metadata": RunMetadata(hardware="cuda x1", code="other")})
    text = " ".join(build_notes(StudyResults(study, results)))
    assert all(
        phrase in text for phrase in ("not all trained on the same data", "different hardware", "2 versions")
    )


class HtmlContents(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_user_text_is_escaped_in_every_format(tmp_path):
    claims = [{"text": MARKUP, "rows": MARKUP, "beat": "_$b$"}]
    returns = {MARKUP: [1.0, 2.0, MARKUP + "\n\\end{x}"], "_$b$": [3.0, 4.0]}
    study, results = make_results(returns, title=MARKUP, note="1. " + MARKUP, claims=claims)
    StudyDirectory(study, tmp_path, tmp_path).update_results(
        {key.cell_seed: key.run for key in results}, results
    )

    assert read_results(tmp_path) == results
    for name in ("runs.csv", "returns.csv", "curves.csv"):
        cells = [cell for row in csv.reader((tmp_path / name).read_text().splitlines()) for cell in row]
        assert f"'{MARKUP}" in cells and not any(cell.startswith("=") for cell in cells)
    rendered = MarkdownIt("commonmark").enable("table").render((tmp_path / "tables.md").read_text())
    for page in (HtmlContents(rendered), HtmlContents((tmp_path / "report.html").read_text())):
        assert not page.tags & {"b", "em", "a", "code", "ol", "script"}
        assert page.texts.count(MARKUP) >= 3 and "1. " + MARKUP in page.texts
    latex = [line for line in (tmp_path / "tables.tex").read_text().splitlines() if not line.startswith("%")]
    assert not any(re.search(r"\\input|\\end\{x|(?<!\\)[%_#].", line) for line in latex)
    assert any(r"\$x\_1\$ 5\% \& \textbackslash{}input\{f\}" in line for line in latex)
    assert "_$b$ (2)" in ElementTree.parse(tmp_path / "curves-point-robot-mixed.svg").getroot().itertext()


def test_outdated_results_are_moved_and_restored(tmp_path):
    study, results = make_results({"A": [1.0, 2.0], "B": [3.0]})
    directory, names = StudyDirectory(study, tmp_path, tmp_path), {key.cell_seed: key.run for key in results}
    directory.update_results(names, results)
    changed = {cell_seed: "other" for cell_seed in names if cell_seed[0].method == "A"}
    assert [run.metrics["return"] for run in directory.update_results(changed, {}).get_runs()] == [3.0]
    assert len(read_results(tmp_path / "outdated")) == 2
    directory.update_results(names, {})
    assert (read_results(tmp_path), read_results(tmp_path / "outdated")) == (results, {})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2.5", "two", "line 3, .*'two' is not a finite number"),
        ("2.5", "nan", "line 3, .*'nan' is not a finite number"),
        ("2.5", "2,5", "line 3, .*more or fewer cells"),
        (",1,run1", ",0,run0", "line 3, .*same run"),
        ("variant,", "", "no column 'variant'"),
    ],
)
def test_corrupt_csv_raises_and_is_left_unchanged(tmp_path, old, new, message):
    study, results = make_results({"A": [1.0, 2.5]})
    write_results(tmp_path, results)
    corrupted = (tmp_path / "runs.csv").read_text().replace(old, new)
    (tmp_path / "runs.csv").write_text(corrupted)
    with pytest.raises(UserError, match=message):
        StudyDirectory(study, tmp_path, tmp_path).update_results({}, {})
    assert (tmp_path / "runs.csv").read_text() == corrupted


def test_foreign_report_is_not_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="not a study's"):
        StudyDirectory(make_results({"A": []})[0], tmp_path, tmp_path).update_results({}, {})
    assert (tmp_path / "report.html").read_text() == "mine"
