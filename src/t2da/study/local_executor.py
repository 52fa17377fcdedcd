"""Run jobs on this machine's cores."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from threading import Lock
from typing import Any

from t2da.study.job import EXIT_CANCELED, Job, SubmitFunction, run_with_retries

# These take seconds to import. The fork server imports them once, and each job is a fork of it.
PRELOADED_MODULES = ["t2da.study.worker", "peft", "transformers.models.bert.modeling_bert"]


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def open_local_executor(worker_count: int) -> Iterator[SubmitFunction]:
    """The jobs exit when the block ends, or when this process is killed."""
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(PRELOADED_MODULES)
    receiver, sender = context.Pipe(duplex=False)
    process_lock = Lock()

    def run_process(job: Job) -> int | None:
        process = context.Process(target=_run_worker, args=(job, receiver))
        with process_lock:  # start() polls the other processes, which is not thread-safe
            if sender.closed:
                return EXIT_CANCELED
            process.start()
        multiprocessing.connection.wait([process.sentinel])
        with process_lock:
            process.join()
        return process.exitcode

    with receiver, ThreadPoolExecutor(worker_count) as pool, sender:
        yield lambda job: pool.submit(run_with_retries, job, lambda: run_process(job))


def _run_worker(job: Job, parent_connection: Connection) -> None:
    from t2da.study.worker import run_job  # importing it freezes the source hashes of the process

    run_job(job, parent_connection.recv)
