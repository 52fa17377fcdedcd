"""A study's output directory. Results of other code, data or settings move to `outdated`, and are kept."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from t2da.errors import UserError
from t2da.files import lock_directory
from t2da.study.report import LATEX_FILE, MARKDOWN_FILE, REPORT_FILE, write_reports
from t2da.study.results import StudyResults
from t2da.study.results_csv import RUNS_FILE, ResultsTable, RunKey, read_results, write_results
from t2da.study.spec import CellSeed, Study


@dataclass(frozen=True)
class StudyDirectory:
    study: Study
    path: Path
    work_directory: Path

    @property
    def outdated_directory(self) -> Path:
        return self.path / "outdated"

    def read_all_results(self) -> ResultsTable:
        """Current and outdated results. Refuses a directory in which a user's file would be overwritten."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--out {self.path} is a file, but must be a directory.")
        if not (self.path / RUNS_FILE).exists():
            for name in (REPORT_FILE, MARKDOWN_FILE, LATEX_FILE):
                if (self.path / name).exists():
                    raise UserError(f"--out {self.path} is not a study's directory, and contains {name}.")
        return read_results(self.outdated_directory) | read_results(self.path)

    def update_results(
        self,
        planned_names: Mapping[CellSeed, str],
        new_results: ResultsTable,
        discarded: Collection[RunKey] = (),
        is_current: Callable[[RunKey], bool] = lambda key: True,
    ) -> StudyResults:
        """A cell and seed that is not in `planned_names` keeps its stored run, if that `is_current`."""
        with lock_directory(self.path, wait=True):  # several processes may each run a subset of the grid
            table = {key: run for key, run in self.read_all_results().items() if key not in discarded}
            table |= new_results
            names = {key.cell_seed: key.run for key in read_results(self.path) if is_current(key)}
            names |= planned_names
            grid = product(self.study.cells, self.study.seeds)
            keys = [RunKey(*cell_seed, names[cell_seed]) for cell_seed in grid if cell_seed in names]
            current = {key: table[key] for key in keys if key in table}
            outdated = {key: run for key, run in table.items() if key not in current and not run.error}
            if outdated or self.outdated_directory.exists():
                write_results(self.outdated_directory, table)  # every run, so that a kill below loses none
            write_results(self.path, current)
            if self.outdated_directory.exists():
                write_results(self.outdated_directory, outdated)
            return self._write_reports(current)

    def rebuild_reports(self) -> StudyResults:
        """Write the tables and figures from the CSV files alone, whichever code produced them."""
        if not (self.path / RUNS_FILE).is_file():
            raise UserError(
                f"--out {self.path} has no {RUNS_FILE} to build tables from. Run the study first."
            )
        with lock_directory(self.path, wait=True):
            return self._write_reports(read_results(self.path))

    def _write_reports(self, table: ResultsTable) -> StudyResults:
        results = StudyResults(self.study, table)
        write_reports(self.path, results, self.work_directory / "runs")
        return results
