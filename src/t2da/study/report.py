"""Write a study's tables, notes, figures and HTML report."""

from base64 import b64decode
from collections.abc import Iterable
from pathlib import Path

from t2da.files import write_bytes
from t2da.report.templating import render_template
from t2da.study.formats import format_latex, format_markdown
from t2da.study.plots import plot_learning_curves, plot_run_embeddings
from t2da.study.results import StudyResults
from t2da.study.spec import Column
from t2da.study.tables import build_claim_tables, build_result_tables

MARKDOWN_FILE, LATEX_FILE, REPORT_FILE = "tables.md", "tables.tex", "report.html"
MAX_LISTED_FAILURES = 20
VALUES_NOTE = (
    "A value is the mean ± its 95% t interval over training seeds, with their number in brackets. Given is "
    "what an agent had beyond observations and the dataset's instructions."
)
CLAIMS_NOTE = (
    "A claim held or did not hold only where the 95% Welch interval of the difference excludes zero. The "
    "intervals are not corrected for the number of comparisons."
)
SHARED_LEARNER_NOTE = (
    "Data from one shared learner is more uniform across tasks than the paper's, so returns on it are not "
    "directly comparable with the paper's."
)


def render_markdown(results: StudyResults) -> str:
    tables = [*build_result_tables(results), *build_claim_tables(results)]
    return format_markdown(results.study.title, tables, build_notes(results))


def write_reports(output_directory: Path, results: StudyResults, runs_directory: Path) -> None:
    study, notes, curves = results.study, build_notes(results), plot_learning_curves(results)
    tables, claims = build_result_tables(results), build_claim_tables(results)
    embedding_plots = plot_run_embeddings(results, runs_directory) if study.maps else []
    context = {"study": study, "tables": tables, "claims": claims, "notes": notes, "curves": curves.values()}
    texts = {
        MARKDOWN_FILE: render_markdown(results),
        LATEX_FILE: format_latex(study.title, tables + claims, notes),
        REPORT_FILE: render_template("t2da.study", "study.html", embedding_plots=embedding_plots, **context),
    }
    for name, text in texts.items():
        write_bytes(output_directory / name, text.encode(errors="replace"))
    for column in study.columns:
        path = output_directory / f"curves-{'-'.join(column)}.svg"
        if column in curves:
            write_bytes(path, b64decode(curves[column].image.partition(",")[2]))
        else:
            path.unlink(missing_ok=True)


def build_notes(results: StudyResults) -> list[str]:
    study, runs = results.study, [run.metadata for run in results.get_runs()]
    notes = [study.note] if study.note else []
    presets = f" Presets: {_join_unique(run.preset for run in runs)}." if runs else ""
    notes.append(f"{len(runs)} of {len(study.cells) * len(study.seeds)} runs have finished.{presets}")
    if not study.counts_parameters:
        notes += [VALUES_NOTE, *([CLAIMS_NOTE] if study.claims else [])]
        notes += [_describe_column(results, key) for key in study.columns if results.get_runs(column=key)]
    if study.paper and any("shared" in run.data for run in runs):
        notes.append(SHARED_LEARNER_NOTE)
    if len(hardware := {run.hardware for run in runs}) > 1:
        notes.append(
            f"The runs are from different hardware, which rounds differently: {_join_unique(hardware)}."
        )
    if (count := len({run.code.partition("-")[0] for run in runs})) > 1:  # only with --tables-only
        notes.append(f"The runs are from {count} versions of t2da's source; see `code` in runs.csv.")
    notes += [
        f"Failed: {key.cell.row} on {results.format_heading(key.cell.column)}, seed {key.seed}: {error}"
        for key, error in list(results.errors.items())[:MAX_LISTED_FAILURES]
    ]
    if len(results.errors) > MAX_LISTED_FAILURES:
        notes.append(f"runs.csv lists all {len(results.errors)} failures.")
    return notes


def _describe_column(results: StudyResults, column: Column) -> str:
    runs = [run.metadata for run in results.get_runs(column=column)]
    tasks, split, data = (
        _join_unique(getattr(run, key) for run in runs) for key in ("tasks", "split", "data")
    )
    note = f"{', '.join(column)}: evaluated on {tasks} {split} tasks, with data {data}."
    if len({run.data_digest for run in runs}) > 1:  # collection on other hardware gives other episodes
        note += " Its rows were not all trained on the same data."
    return note


def _join_unique(names: Iterable[str]) -> str:
    return " and ".join(sorted(set(names)))
