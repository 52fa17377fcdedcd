"""Write the tables of docs/results.md from the files in benchmarks/results.

python -m benchmarks.results_page
"""

from collections import Counter
from dataclasses import replace

from benchmarks import improvement, point_robot, training_tasks
from benchmarks.markdown import format_table, replace_sections
from benchmarks.results_table import RESULTS, BenchmarkTable
from t2da.study.formats import format_markdown_table
from t2da.study.metrics import get_metric_title
from t2da.study.results import StudyResults
from t2da.study.results_csv import read_results
from t2da.study.spec import read_study
from t2da.study.tables import (
    DID_NOT_HOLD,
    HELD,
    UNDECIDED,
    build_claim_tables,
    build_metric_table,
    build_result_tables,
)

ROOT = RESULTS.parents[1]
PAGE = ROOT / "docs" / "results.md"
# Each study, and the metrics shown next to its return.
FRESH = ("fresh_return",)
STUDIES = {
    **dict.fromkeys(("table1", "table13", "table10"), FRESH),
    "table12": ("upright", "speed_error"),
    **dict.fromkeys(("table3", "table2", "table9", "table11", "figure6", "figure8"), FRESH),
}


def read_study_results(name: str) -> StudyResults:
    return StudyResults(read_study(ROOT / "studies" / f"{name}.toml"), read_results(RESULTS / name))


def format_metrics(results: StudyResults, metrics: tuple[str, ...], only: set[str] | None = None) -> str:
    """For each column that was run: the first of `metrics`, then any others that it has."""
    headings = {}
    for column in results.study.columns:
        for metric in (metric for metric in metrics if results.get_values(metric, None, column)):
            title = "Fresh" if metric in FRESH else get_metric_title(metric)
            headings[metric, column] = results.format_heading(column) if metric == metrics[0] else title
    table = build_metric_table(results, "", headings)
    rows = [row for row in table.rows if results.get_runs(row[0]) and (only is None or row[0] in only)]
    return format_markdown_table(replace(table, rows=rows))


def format_study(results: StudyResults, extra_metrics: tuple[str, ...]) -> str:
    if not results.get_runs():
        return "Not run."
    study, blocks = results.study, [format_metrics(results, ("return", *extra_metrics))]
    if adapting := {
        row
        for row in study.rows
        if any(run.metrics["return"] != run.metrics["first_episode_return"] for run in results.get_runs(row))
    }:
        blocks += ["In the first episode:", format_metrics(results, ("first_episode_return",), adapting)]
    missing = [
        results.format_heading(column) for column in study.columns if not results.get_runs(column=column)
    ]
    missing += [row for row in study.rows if not results.get_runs(row)]
    return "\n\n".join(blocks + [f"Not run: {'; '.join(missing)}."] * bool(missing))


def format_claims(studies: dict[str, StudyResults]) -> str:
    rows = []
    for name, results in studies.items():
        for claim, table in zip(results.study.claims, build_claim_tables(results), strict=True):
            counts = Counter(row[-1] for row in table.rows)
            failed = [f"{row[1]} against {row[2]}" for row in table.rows if row[-1] == DID_NOT_HOLD]
            link = f"[{results.study.title.partition(':')[0]}](../benchmarks/results/{name}/tables.md)"
            verdicts = [str(counts[verdict]) for verdict in (HELD, DID_NOT_HOLD, UNDECIDED)]
            verdicts[1] += f": {'; '.join(dict.fromkeys(failed))}" * bool(failed)
            rows += [[link, claim.text, *verdicts]] if table.rows else []
    return format_table(["", "The paper's claim", "Held", "Did not hold", "Undecided"], rows)


def build_sections() -> dict[str, str]:
    studies = {name: read_study_results(name) for name in STUDIES}
    robot, language = BenchmarkTable("point_robot"), point_robot.LANGUAGE_COLUMNS
    methods, ablations = list(point_robot.METHODS), [*point_robot.METHODS][:1] + list(point_robot.ABLATIONS)
    fast, suites = [name for name in methods if name.startswith("fast")], read_study_results("suites")
    return {name: format_study(studies[name], extra_metrics) for name, extra_metrics in STUDIES.items()} | {
        "claims": format_claims(studies),
        "table8": format_markdown_table(build_result_tables(read_study_results("table8"))[0]),
        "search": format_metrics(read_study_results("search"), ("return", "first_episode_return")),
        "training": training_tasks.format_returns(BenchmarkTable("training_tasks")),
        "language": robot.to_markdown(methods, ["swapped_return", "fresh_regret", *language]),
        "drift": robot.to_markdown(fast, ["test_return", *point_robot.DRIFT_COLUMNS]),
        "additions": robot.to_markdown(ablations, ["test_return", "fresh_regret", *language]),
        "problems": BenchmarkTable("own_data").to_markdown(),
        "improvement": improvement.format_results(BenchmarkTable("improvement"), improvement.DEVELOPMENT),
        "held_out": improvement.format_results(BenchmarkTable("improvement"), improvement.HELD_OUT),
        "suites": format_metrics(suites, ("return",)),
        "swapped": format_metrics(suites, ("swapped_return",), {"Default"}),
        "checks": BenchmarkTable("suite_checks").to_markdown(),
    }


if __name__ == "__main__":
    PAGE.write_text(replace_sections(PAGE.read_text(), build_sections()))
    print(PAGE)
