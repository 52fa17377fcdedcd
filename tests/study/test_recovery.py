"""A study on a real Dask cluster, and one on this machine, each with a process killed midway."""

import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from t2da.errors import UserError
from t2da.study import dask_executor
from t2da.study.job import Job

LOOPBACK = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")


def read_outputs(out):
    table = [line for line in (out / "tables.md").read_text().splitlines() if line.startswith("|")]
    return table, (out / "returns.csv").read_text(), (out / "curves.csv").read_text()


@pytest.fixture
def start_process():
    """Starts a Python module, and kills it when the test ends."""
    with ExitStack() as stack:

        def start_module(*arguments):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-m", *map(str, arguments)]))
            stack.callback(process.kill)
            return process

        yield start_module


@pytest.fixture(scope="module")
def reference_study(tmp_path_factory, study_file, data):
    """The command up to the value of --out, and the output directory of an uninterrupted run of it."""
    command = ["t2da", "study", study_file(policy={"steps": 60}), "--data", data, "--out"]
    out = tmp_path_factory.mktemp("local")
    subprocess.run([sys.executable, "-m", *command, out], check=True)
    return command, out


def wait_for_exit(process):
    deadline = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    return True


@pytest.mark.slow
def test_cluster_matches_local_after_worker_kill(reference_study, start_process, wait_for_training, tmp_path):
    from distributed import Client

    (command, expected), out, file = reference_study, tmp_path / "out", tmp_path / "scheduler.json"
    scheduler = start_process("dask", "scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", file)
    options = ("--scheduler-file", file, "--no-nanny", "--nthreads", 1, "--local-directory", tmp_path)
    workers = [start_process("dask", "worker", *LOOPBACK, *options) for _ in range(2)]
    with Client(scheduler_file=str(file), timeout=120) as client:
        client.wait_for_workers(2, timeout=120)
    for process in (scheduler, *workers):
        assert {port.laddr.ip for port in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}

    study = start_process(*command, out, "--cluster", json.loads(file.read_text())["address"])
    run = wait_for_training(psutil.Process(workers[0].pid), out)
    workers[0].kill()
    assert wait_for_exit(run) and study.wait(timeout=600) == 0
    assert read_outputs(out) == read_outputs(expected)


@pytest.mark.slow
def test_study_resumes_after_interrupt_and_kill(reference_study, start_process, wait_for_training, tmp_path):
    command, expected = reference_study
    for signal_number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        study = start_process(*command, tmp_path, "--workers", 1)
        run = wait_for_training(psutil.Process(study.pid), tmp_path)
        study.send_signal(signal_number)
        assert study.wait(timeout=60) == status and wait_for_exit(run)
    assert start_process(*command, tmp_path).wait(timeout=600) == 0
    assert read_outputs(tmp_path) == read_outputs(expected)


def test_cluster_address_without_scheduler_raises(monkeypatch):
    monkeypatch.setattr(dask_executor, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))  # and never listens
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        with (
            pytest.raises(UserError, match="Cannot connect to a Dask scheduler"),
            dask_executor.open_dask_executor(address),
        ):
            pass


def test_worker_reports_a_missing_directory(tmp_path):
    fields = {"suite": "point-robot", "source": None, "preset": "small", "settings": {}, "device": "cpu"}
    job = Job(
        type="count", name="a", code_hash="", work_directory=tmp_path / "elsewhere", threads=1, **fields
    )
    assert "Use a shared directory" in dask_executor.run_in_subprocess(job.model_dump_json()).error
