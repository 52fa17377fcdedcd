"""Run one job. This sets the process's thread count, cache directory and standard streams."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from threading import Thread

import torch
from threadpoolctl import threadpool_limits

from t2da.data import read_dataset
from t2da.errors import UserError
from t2da.files import CACHE_VARIABLE, lock_directory
from t2da.language.backbone import TextBackbone
from t2da.pipeline.collect import collect_data
from t2da.pipeline.settings import Settings, resolve_settings
from t2da.pipeline.train import train
from t2da.policies import BUILT_IN, find_policy
from t2da.study.code_hash import hash_collector_code, hash_run_code
from t2da.study.extraction import extract_result
from t2da.study.job import EXIT_CANCELED, Job, JobResult, RunMetadata
from t2da.study.metrics import compute_parameter_metrics
from t2da.suites import find_suite
from t2da.training.cache_keys import freeze_source

# Jobs are forks of the process that imported this module, so they must hash the source that it imported.
for name in BUILT_IN:
    find_policy(name)
freeze_source()


def run_job(job: Job, wait_for_disconnect: Callable[[], object]) -> None:
    """Write the job's result or error. The process exits as soon as `wait_for_disconnect` returns."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent also receives it, and disconnects
    Thread(target=_exit_on_disconnect, args=(wait_for_disconnect,), daemon=True).start()
    os.environ |= {CACHE_VARIABLE: str(job.work_directory / "cache"), "TOKENIZERS_PARALLELISM": "false"}
    threadpool_limits(job.threads)
    torch.set_num_threads(job.threads)
    # Another study, or a cluster worker that outlived one, may be running this job.
    with lock_directory(job.directory, wait=True), job.log_path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        if not job.find_successful_result():
            job.write_result(_compute_result(job))


def _exit_on_disconnect(wait_for_disconnect: Callable[[], object]) -> None:
    with suppress(EOFError, OSError):
        wait_for_disconnect()
    os._exit(EXIT_CANCELED)  # writes are atomic, so no cleanup is needed


def _compute_result(job: Job) -> JobResult:
    try:
        _check_code_hash(job)
        return {"collect": _collect_dataset, "train": _train_agent, "count": _count_parameters}[job.type](job)
    except Exception as error:  # no error may stop the other jobs
        traceback.print_exc()
        return JobResult(
            error=str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        )


def _check_code_hash(job: Job) -> None:
    actual = hash_collector_code(job.suite) if job.type == "collect" else hash_run_code(job.suite, job.policy)
    if actual != job.code_hash:
        raise UserError(
            f"The worker's code hash is {actual}, but the study was planned with {job.code_hash}. "
            "The source was edited since, or the worker has another version of t2da."
        )


def _collect_dataset(job: Job) -> JobResult:
    collect_data(
        job.suite,
        out=job.output_directory,
        tasks=job.source,
        preset=job.preset,
        device=job.device,
        settings=job.settings,
    )
    return JobResult()


def _train_agent(job: Job) -> JobResult:
    assert job.source
    dataset = read_dataset(job.source, _resolve_job_settings(job).data)
    train(
        dataset,
        job.output_directory,
        suite=job.suite,
        policy=job.policy,
        preset=job.preset,
        seed=job.seed,
        device=job.device,
        settings=job.settings,
    )
    return extract_result(job, dataset)


def _count_parameters(job: Job) -> JobResult:
    weights = list(TextBackbone(_resolve_job_settings(job).language).parameters())
    trainable_count = sum(weight.numel() for weight in weights if weight.requires_grad)
    metrics = compute_parameter_metrics(trainable_count, sum(weight.numel() for weight in weights))
    return JobResult(metadata=RunMetadata(preset=job.preset, code=job.code_hash), metrics=metrics)


def _resolve_job_settings(job: Job) -> Settings:
    return resolve_settings(job.preset, job.policy, job.seed, find_suite(job.suite), [job.settings])


if __name__ == "__main__":  # the entry point on a cluster worker
    run_job(Job.model_validate_json(sys.stdin.buffer.readline()), lambda: os.read(sys.stdin.fileno(), 1))
