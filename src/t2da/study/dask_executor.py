"""Run jobs on a Dask cluster whose workers see the study's directories under the same paths."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from t2da.errors import UserError
from t2da.optional_dependencies import require_extra
from t2da.study.job import Job, JobResult, SubmitFunction, run_with_retries

CONNECT_TIMEOUT_SECONDS = 15


@contextmanager
def open_dask_executor(address: str) -> Iterator[SubmitFunction]:
    """Connect to an existing scheduler. This starts none, and listens on no port."""
    require_extra("cluster", "--cluster", "distributed")
    from distributed import Client
    from distributed.comm import get_address_host_port

    try:
        if not get_address_host_port(address, strict=False)[0]:  # Dask would start its own cluster
            raise ValueError("the address has no host")
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, NotImplementedError) as error:
        raise UserError(
            f"Cannot connect to a Dask scheduler at --cluster {address!r}: {error}. Use tcp://HOST:PORT."
        ) from error
    with client:  # the scheduler reassigns a lost worker's job
        executor = client.get_executor(pure=False)
        yield lambda job: executor.submit(run_in_subprocess, job.model_dump_json())


def run_in_subprocess(job_json: str) -> JobResult:
    """Runs on a worker, whose threads cannot share a process because PyTorch's random state is global."""
    job = Job.model_validate_json(job_json)
    for path in (job.directory, job.source):
        if path and not path.exists():
            return JobResult(error=f"{path} is missing on {socket.gethostname()}. Use a shared directory.")

    def run_process() -> int:
        command = [sys.executable, "-m", "t2da.study.worker"]
        with (
            job.log_path.open("ab") as log,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0) as process,
        ):
            assert process.stdin
            process.stdin.write(f"{job_json}\n".encode())  # the pipe stays open until this worker exits
            return process.wait()

    return run_with_retries(job, run_process)
