"""A worker's input and result. A Dask scheduler imports this module, so it must not import PyTorch."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from t2da.errors import UserError
from t2da.files import read_json, write_json
from t2da.schema import StrictModel, parse_stored_model

EXIT_CANCELED = 130  # the exit status of a job whose parent has disconnected
MAX_ATTEMPTS = 3

# Rounded on creation, so that tables built from runs equal those built from their CSV files.
RoundedFloat = Annotated[float, AfterValidator(lambda value: round(value, 4))]


class RunMetadata(StrictModel):
    """The field names of this class and the next two are CSV columns."""

    preset: str = ""
    split: str = ""  # the evaluation split
    given: str = ""  # the agent's inputs beyond observations and the dataset's instructions
    tasks: str = ""  # the origin of the evaluation tasks
    data: str = ""  # the origin of the dataset
    data_digest: str = ""
    hardware: str = ""
    code: str = ""  # the job's code_hash


class EpisodeReturn(StrictModel):
    split: str
    task: str
    repeat: int
    episode: int  # the index within the repeat, for methods that adapt across episodes
    value: RoundedFloat


class CurvePoint(StrictModel):
    split: str
    step: int
    value: RoundedFloat


class JobResult(StrictModel):
    error: str = ""
    metadata: RunMetadata = RunMetadata()
    metrics: dict[str, RoundedFloat] = Field(default_factory=dict)
    returns: list[EpisodeReturn] = Field(default_factory=list)
    curve: list[CurvePoint] = Field(default_factory=list)


class Job(StrictModel):
    type: Literal["collect", "train", "count"]
    name: str  # ends in hashes of everything that the result depends on
    code_hash: str
    work_directory: Path  # absolute, and the same for every worker
    suite: str
    source: Path | None  # the training data, or the task table to collect for
    preset: str
    settings: dict[str, Any]
    threads: int
    device: str
    policy: str = "transformer"
    seed: int = 0

    @property
    def directory(self) -> Path:
        return self.work_directory / "jobs" / self.name

    @property
    def log_path(self) -> Path:
        return self.directory / "log.txt"

    @property
    def result_path(self) -> Path:
        return self.directory / "outcome.json"

    @property
    def output_directory(self) -> Path:
        """An ordinary run or dataset, which every command accepts."""
        return self.work_directory / ("data" if self.type == "collect" else "runs") / self.name

    def write_result(self, result: JobResult) -> None:
        write_json(self.result_path, result.model_dump())

    def read_result(self) -> JobResult:
        return parse_stored_model(JobResult, read_json(self.result_path), self.result_path)

    def find_successful_result(self) -> JobResult | None:
        """None if the job is new or failed, its result file is corrupt, or its dataset was deleted."""
        try:
            result = self.read_result()
        except (FileNotFoundError, UserError):
            return None
        is_deleted = self.type == "collect" and not self.output_directory.exists()
        return None if result.error or is_deleted else result


type SubmitFunction = Callable[[Job], Future[JobResult]]


def run_with_retries(job: Job, run_process: Callable[[], int | None]) -> JobResult:
    """Each job has its own process. One that is killed is restarted, and resumes from its last checkpoint."""
    for _ in range(MAX_ATTEMPTS):
        status = run_process()
        if status == 0:
            return job.read_result()
        if status == EXIT_CANCELED:
            return JobResult(error="The job was canceled.")
    return JobResult(
        error=f"The process exited {MAX_ATTEMPTS} times with no result, last with status {status}."
    )
