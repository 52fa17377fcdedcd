"""The response to other processes' CPU load."""

import os
import queue
import subprocess
import sys
import threading

import pytest
import torch

from t2da.training import spin_waiting
from t2da.training.spin_waiting import limit_spin_waiting

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


@pytest.fixture(autouse=True)
def default_threading(monkeypatch):
    for name in spin_waiting.USER_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def report_load(monkeypatch):
    """report_load(cpu_count) returns once the monitor has reacted to that measurement."""
    loads, polling = queue.Queue(), threading.Semaphore(0)

    def measure(cpus, stopped):
        polling.release()
        while not stopped.wait(0.001):
            if not loads.empty():
                return loads.get()
        return 0.0

    def report(cpu_count):
        assert polling.acquire(timeout=60)
        loads.put(cpu_count)
        assert polling.acquire(timeout=60)
        polling.release()

    monkeypatch.setattr(spin_waiting, "measure_external_load", measure)
    return report


def list_thread_ids():
    return set(os.listdir("/proc/self/task"))  # noqa: PTH208


def compute_gradient():
    inputs, weights = torch.randn(2, 600, 600, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad((inputs @ weights.requires_grad_()).tanh().sum(), weights)[0]


def test_throttling_follows_the_load_and_changes_no_result(report_load):
    expected, environment, cpu_count = compute_gradient(), dict(os.environ), len(os.sched_getaffinity(0))
    with limit_spin_waiting(), limit_spin_waiting():
        report_load(0)
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
        thread_ids = list_thread_ids()
        report_load(cpu_count)
        assert os.sched_getscheduler(0) == os.SCHED_BATCH
        assert len(list_thread_ids() - thread_ids) > cpu_count
        assert compute_gradient().equal(expected)
        report_load(0)
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
        report_load(cpu_count)
    assert (os.sched_getscheduler(0), dict(os.environ)) == (os.SCHED_OTHER, environment)


@pytest.mark.parametrize("name", spin_waiting.USER_VARIABLES)
def test_a_users_wait_setting_disables_the_monitor(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    threads = set(threading.enumerate())
    with limit_spin_waiting():
        assert set(threading.enumerate()) <= threads


def test_a_busy_process_counts_as_external_load():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            cpus = os.sched_getaffinity(0)
            loads = (spin_waiting.measure_external_load(cpus, threading.Event()) for _ in range(20))
            assert any(load > spin_waiting.TOLERATED_LOAD for load in loads)
        finally:
            process.kill()
