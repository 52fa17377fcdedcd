"""Run a study: find the pending jobs, schedule them and report progress."""

import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager

from t2da.errors import UserError
from t2da.files import lock_directory
from t2da.study.dask_executor import open_dask_executor
from t2da.study.job import Job, JobResult, SubmitFunction
from t2da.study.local_executor import count_available_cores, open_local_executor
from t2da.study.options import StudyOptions
from t2da.study.output_directory import StudyDirectory
from t2da.study.plan import build_plan
from t2da.study.results import StudyResults
from t2da.study.results_csv import ResultsTable, RunKey, read_results
from t2da.study.spec import CellSeed, Study
from t2da.training.device import choose_device
from t2da.training.progress import console

SAVE_INTERVAL_SECONDS = 120.0


class StudyRunner:
    """The constructor plans the study and writes nothing. With `rerun`, all selected runs are pending."""

    def __init__(self, study: Study, options: StudyOptions, rerun: bool = False) -> None:
        self.study, self.options = study, options
        self.directory = StudyDirectory(study, options.output_directory, options.work_directory)
        stored, self.plan = self.directory.read_all_results(), build_plan(study, options)
        self.discarded = set(map(self._get_key, self.plan.selected)) if rerun else set()
        self.results: ResultsTable = {}  # of the planned jobs; some may not be in the CSV files yet
        stored_by_name = {key.run: result for key, result in stored.items() if not result.error}
        for cell_seed, job in self.plan.jobs.items():
            result = job.find_successful_result() or stored_by_name.get(job.name)
            if result and (key := self._get_key(cell_seed)) not in self.discarded:
                self.results[key] = result
        self.pending = [item for item in self.plan.selected if self._get_key(item) not in self.results]

    def describe_plan(self) -> str:
        lines, pending = [self.study.title], set(self.pending)
        for column in dict.fromkeys(cell.column for cell, _ in self.plan.jobs):
            source = self.plan.sources.get(column)
            lines.append(f"\n{', '.join(column)}" + (f": {source.description}" if source else ""))
            cells = dict.fromkeys(cell for cell, _ in self.plan.jobs if cell.column == column)
            width = max(len(cell.row) for cell in cells)
            for cell in cells:
                job = self.plan.jobs[cell, self.study.seeds[0]]
                seeds = " ".join(str(seed) for seed in self.study.seeds if (cell, seed) in pending)
                status = f"seeds {seeds}" if seeds else "done"
                lines.append(f"  {cell.row:<{width}}  {job.policy:<13}  {job.preset:<6}  {status}")
        (jobs, dependencies), total = self._get_pending_jobs(), len(self.plan.selected)
        lines.append(
            f"\n{total - len(pending)} of {total} runs are done. Runs to train: {len(jobs)}. "
            f"Datasets to collect: {len({job.name for job in dependencies.values()})}."
        )
        stored = read_results(self.directory.path)
        if count := sum(not run.error and not self.plan.is_current(key) for key, run in stored.items()):
            lines.append(
                f"Stored runs of other code, data or settings: {count}. "
                f"Running the study moves them from the tables to {self.directory.outdated_directory}."
            )
        return "\n".join(lines)

    def run_jobs(self, workers: int | None = None, cluster: str | None = None) -> tuple[StudyResults, int]:
        """Return the results so far, and the number of selected runs that failed."""
        jobs, dependencies = self._get_pending_jobs()
        keys_by_name, failure_count = defaultdict(list), 0
        for key in map(self._get_key, self.pending):
            keys_by_name[key.run].append(key)
        with self._open_executor(workers, cluster) as submit:
            for job in jobs if self.discarded else ():
                _delete_output(job)
            self._save_results()
            self.discarded, saved_at = set(), time.monotonic()
            try:
                for count, (job, result) in enumerate(_iterate_results(jobs, dependencies, submit), 1):
                    self.results |= dict.fromkeys(keys_by_name[job.name], result)
                    failure_count += bool(result.error)
                    cell = keys_by_name[job.name][0].cell
                    label = f"[{count}/{len(jobs)}] {cell.row} on {', '.join(cell.column)}, seed {job.seed}"
                    _print_result(label, job, result)
                    if count < len(jobs) and time.monotonic() - saved_at > SAVE_INTERVAL_SECONDS:
                        self._save_results()
                        saved_at = time.monotonic()
            finally:
                results = self._save_results()
        return results, failure_count

    def _get_key(self, cell_seed: CellSeed) -> RunKey:
        return RunKey(*cell_seed, self.plan.jobs[cell_seed].name)

    def _get_pending_jobs(self) -> tuple[list[Job], dict[str, Job]]:
        """The distinct pending jobs; and by their names, the collection jobs that they must wait for."""
        unique = {self.plan.jobs[cell_seed].name: cell_seed for cell_seed in self.pending}
        dependencies = {
            name: job
            for name, (cell, _) in unique.items()
            if (job := self.plan.get_collection_job(cell)) and not job.find_successful_result()
        }
        return [self.plan.jobs[cell_seed] for cell_seed in unique.values()], dependencies

    def _save_results(self) -> StudyResults:
        names = {cell_seed: job.name for cell_seed, job in self.plan.jobs.items()}
        return self.directory.update_results(names, self.results, self.discarded, self.plan.is_current)

    def _open_executor(
        self, workers: int | None, cluster: str | None
    ) -> AbstractContextManager[SubmitFunction]:
        if cluster is not None:
            if workers:
                raise UserError(
                    f"--workers {workers} cannot be used with --cluster, which runs a job per thread."
                )
            return open_dask_executor(cluster)
        core_count = count_available_cores() if choose_device(self.options.device).type == "cpu" else 1
        return open_local_executor(workers or max(core_count // self.study.threads, 1))


def _iterate_results(
    jobs: list[Job], dependencies: Mapping[str, Job], submit: SubmitFunction
) -> Iterator[tuple[Job, JobResult]]:
    """Yield results in completion order. A job starts after its collection job, and fails if that fails."""
    running: dict[Future[JobResult], Job] = {}

    def start_job(job: Job) -> None:
        job.directory.mkdir(parents=True, exist_ok=True)
        running[submit(job)] = job

    for job in {job.name: job for job in dependencies.values()}.values():
        start_job(job)
    for job in jobs:
        if job.name not in dependencies:
            start_job(job)
    while running:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            job = running.pop(future)
            try:
                result = future.result()
            except Exception as error:  # for example, the cluster lost its scheduler or many workers
                result = JobResult(error=f"{type(error).__name__}: {error}")
            if job.type != "collect":
                yield job, result
                continue
            _print_result(f"Data {job.name}", job, result)
            for dependent in (other for other in jobs if dependencies.get(other.name) == job):
                if result.error:
                    yield dependent, JobResult(error=f"Data collection failed: {result.error}")
                else:
                    start_job(dependent)


def _delete_output(job: Job) -> None:
    with lock_directory(job.directory):
        job.result_path.unlink(missing_ok=True)
        if job.output_directory.exists():
            shutil.rmtree(job.output_directory)


def _print_result(label: str, job: Job, result: JobResult) -> None:
    if result.error:
        console.print(f"{label}: failed. {result.error}" + f"\n  Log: {job.log_path}" * job.log_path.exists())
    else:
        console.print(f"{label}: {result.metrics.get('return', 'done')}")
