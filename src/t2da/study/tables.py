"""A study's tables as plain text, independent of the output format."""

from dataclasses import dataclass
from itertools import product

from t2da.study.metrics import PARAMETER_METRICS, get_metric_title
from t2da.study.results import StudyResults
from t2da.study.spec import Claim, Column
from t2da.study.statistics import Interval, compute_interval, compute_welch_interval

HELD, DID_NOT_HOLD, UNDECIDED = "held", "did not hold", "undecided"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    is_numeric: list[bool]  # for each column
    note: str = ""


def build_result_tables(results: StudyResults) -> list[Table]:
    """One table per metric, or a single table if the study has one suite and dataset."""
    study = results.study
    keys = [
        (metric, column)
        for metric, column in product(study.show, study.columns)
        if study.counts_parameters or metric == study.show[0] or results.get_values(metric, None, column)
    ]
    if len(study.columns) == 1:
        title = "The text encoder" if study.counts_parameters else ", ".join(study.columns[0])
        return [build_metric_table(results, title, {key: get_metric_title(key[0]) for key in keys})]
    headings = {key: results.format_heading(key[1]) for key in keys}
    return [
        build_metric_table(
            results, get_metric_title(metric), {k: headings[k] for k in keys if k[0] == metric}
        )
        for metric in dict(keys)
    ]


def build_claim_tables(results: StudyResults) -> list[Table]:
    return [_build_claim_table(results, claim) for claim in results.study.claims]


def build_metric_table(results: StudyResults, title: str, headings: dict[tuple[str, Column], str]) -> Table:
    """`headings` has a table heading for each (metric, column) to show."""
    study, rows = results.study, results.study.rows
    labels, values = [("Method", rows)], []
    if not study.counts_parameters:
        labels.append(("Given", [_format_extra_inputs(results, row) for row in rows]))
    for (metric, column), heading in headings.items():
        values.append((heading, [_format_cell(results, metric, row, column) for row in rows]))
        if any(paper_values := [study.get_paper_value(metric, row, column) for row in rows]):
            values.append(("Paper", paper_values))
    header, columns = zip(*labels, *values, strict=True)
    is_numeric = [False] * len(labels) + [True] * len(values)
    return Table(title, list(header), [list(row) for row in zip(*columns, strict=True)], is_numeric)


def _format_extra_inputs(results: StudyResults, row: str) -> str:
    runs = [run.metadata.given.split(", ") for run in results.get_runs(row)]
    names = dict.fromkeys(name for inputs in runs for name in inputs if name)
    text = ", ".join(
        name if all(name in inputs for inputs in runs) else f"{name} (in part)" for name in names
    )
    return text or ("nothing" if runs else "")


def _format_cell(results: StudyResults, metric: str, row: str, column: Column) -> str:
    if values := results.get_values(metric, row, column):
        if metric in PARAMETER_METRICS:
            return format(values[0], ",.0f" if metric.endswith("parameters") else ",.2f")
        return f"{_format_interval(compute_interval(values))} ({len(values)})"
    if (row, column) not in results.finished or results.get_runs(row, column):
        return ""
    has_failed = any((key.cell.row, key.cell.column) == (row, column) for key in results.errors)
    return "failed" if has_failed else "not run"


def _format_interval(interval: Interval, sign: str = "") -> str:
    digits = 1 if abs(interval.mean) >= 100 else 2
    margin = "" if interval.half_width is None else f" ± {interval.half_width:.{digits}f}"
    return f"{interval.mean:{sign}z.{digits}f}{margin}"


def _get_verdict(difference: Interval, claim: Claim) -> str:
    """An interval can show that two methods differ, but never that they are equal."""
    if not difference.excludes_zero:
        return UNDECIDED
    return HELD if difference.mean > 0 and claim.beat else DID_NOT_HOLD


def _build_claim_table(results: StudyResults, claim: Claim) -> Table:
    rows, missing_count = [], 0
    unique_pairs = {frozenset(pair): pair for pair in product(claim.rows, claim.beat or claim.match)}
    for column, (row, other) in product(results.study.columns, unique_pairs.values()):
        in_grid = row != other and {(row, column), (other, column)} <= results.finished.keys()
        if not in_grid or column[0] not in (claim.suites or results.study.suites):
            continue
        first, second = (results.get_values(claim.measure, name, column) for name in (row, other))
        if first and second:
            difference, seeds = compute_welch_interval(first, second), f"{len(first)}, {len(second)}"
            cells = _format_interval(difference, "+"), seeds, _get_verdict(difference, claim)
            rows.append([results.format_heading(column), row, other, *cells])
        else:
            missing_count += 1
    heading = f"{get_metric_title(claim.measure)}: difference"
    header = ["Data", "Method", "Against", heading, "Seeds", "Verdict"]
    note = f"Not run: {missing_count} of {missing_count + len(rows)} comparisons." if missing_count else ""
    return Table(f"Claim: {claim.text}", header, rows, [False, False, False, True, True, False], note)
