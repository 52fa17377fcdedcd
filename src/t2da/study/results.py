"""A study's results so far, indexed by row and column."""

from t2da.study.job import JobResult
from t2da.study.results_csv import ResultsTable, RunKey
from t2da.study.spec import Column, Study


class StudyResults:
    def __init__(self, study: Study, table: ResultsTable) -> None:
        """Runs outside the study's grid are ignored."""
        self.study = study
        self.finished: dict[tuple[str, Column], ResultsTable] = {}  # an entry for each cell of the grid
        self.errors: dict[RunKey, str] = {}
        keys = {key.cell_seed: key for key in table}
        for cell in study.cells:
            runs = {key: table[key] for seed in study.seeds if (key := keys.get((cell, seed)))}
            self.finished[cell.row, cell.column] = {key: run for key, run in runs.items() if not run.error}
            self.errors |= {key: run.error for key, run in runs.items() if run.error}

    def get_runs(self, row: str | None = None, column: Column | None = None) -> list[JobResult]:
        rows = self.study.rows if row is None else [row]
        columns = self.study.columns if column is None else [column]
        return [run for r in rows for c in columns for run in self.finished.get((r, c), {}).values()]

    def get_values(self, metric: str, row: str | None, column: Column) -> list[float]:
        return [run.metrics[metric] for run in self.get_runs(row, column) if metric in run.metrics]

    def format_heading(self, column: Column) -> str:
        return column[0] if len(self.study.datasets) == 1 else ", ".join(column)
