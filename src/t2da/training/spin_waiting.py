"""Stop OpenMP's spin-waiting while other processes compete for the CPUs.

On an idle machine, spinning makes small training steps up to three times faster than sleeping. On a busy one,
a thread spins through its time slice while the thread that it waits for is descheduled. OMP_WAIT_POLICY is
read once, when torch is imported, so it cannot follow the load. Fewer threads would change the results.
"""

import ctypes
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from threading import Event, Lock, Thread

import torch

USER_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
POLL_SECONDS = 0.5
TOLERATED_LOAD = 0.3  # in CPUs, beyond those that torch's threads leave free
_monitor_lock = Lock()


@contextmanager
def limit_spin_waiting() -> Iterator[None]:
    """Monitor the load while the block runs. In nested or concurrent blocks, the first one does."""
    if not _is_applicable() or not _monitor_lock.acquire(blocking=False):
        yield
        return
    stopped = Event()
    monitor = Thread(target=_monitor_load, args=(torch.get_num_threads(), stopped), daemon=True)
    try:
        monitor.start()
        yield
    finally:
        stopped.set()
        _monitor_lock.release()
        monitor.join()


def _is_applicable() -> bool:
    return (
        sys.platform == "linux"
        and torch.get_num_threads() > 1
        and os.environ.keys().isdisjoint(USER_VARIABLES)
    )


def _monitor_load(thread_count: int, stopped: Event) -> None:
    cpus, contended = os.sched_getaffinity(0), False
    load_limit = max(len(cpus) - thread_count, 0) + TOLERATED_LOAD
    while not stopped.is_set():
        with _sleep_when_waiting() if contended else nullcontext():
            while not stopped.is_set() and (measure_external_load(cpus, stopped) > load_limit) == contended:
                pass
        contended = not contended


def measure_external_load(cpus: set[int], stopped: Event) -> float:
    """How many of `cpus` other processes use, as a mean over the next POLL_SECONDS."""
    before = _read_external_seconds(cpus)
    start_time = time.monotonic()
    if stopped.wait(POLL_SECONDS):
        return 0.0
    return (_read_external_seconds(cpus) - before) / (time.monotonic() - start_time)


def _read_external_seconds(cpus: set[int]) -> float:
    names = {f"cpu{cpu}" for cpu in cpus}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(count) for row in rows if row[0] in names for count in row[1:4])  # user, nice, system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


@contextmanager
def _sleep_when_waiting() -> Iterator[None]:
    """libgomp all but stops spinning while it manages more threads than there are CPUs (see GOMP_SPINCOUNT).

    An empty parallel region leaves that many sleeping threads, until the thread that started it exits.
    """
    library = ctypes.CDLL(torch._C.__file__)  # symbol lookup includes its dependencies: libgomp and libc
    team_size = len(os.sched_getaffinity(0)) + 1
    with ThreadPoolExecutor(1) as executor, _use_batch_scheduling():
        executor.submit(library.GOMP_parallel, library.free, None, team_size, 0).result()  # free(NULL)
        yield


@contextmanager
def _use_batch_scheduling() -> Iterator[None]:
    """Under SCHED_BATCH a woken thread preempts no other, which saves context switches."""
    if os.sched_getscheduler(0) != os.SCHED_OTHER:  # the user chose a policy
        yield
        return
    _replace_scheduling_policy(os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        yield
    finally:
        _replace_scheduling_policy(os.SCHED_BATCH, os.SCHED_OTHER)


def _replace_scheduling_policy(old_policy: int, new_policy: int) -> None:
    for thread_id in (int(path.name) for path in Path("/proc/self/task").iterdir()):
        with suppress(OSError):  # the thread has exited, or a sandbox forbids the call
            if os.sched_getscheduler(thread_id) == old_policy:
                os.sched_setscheduler(thread_id, new_policy, os.sched_param(0))
