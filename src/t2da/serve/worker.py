"""A subprocess for rollouts.

There, a slow environment cannot hold the server's GIL, a crash cannot end the server, a hung rollout can be
killed, and MuJoCo's graphics context stays on one thread.
"""

import multiprocessing
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from starlette.exceptions import HTTPException

from t2da.errors import UserError

START_METHOD = "spawn"  # fork would copy locks that other threads hold
POLL_SECONDS = 0.1
CANCEL_GRACE_SECONDS = 1  # a job that finishes within this time saves a restart of the process


class WorkerProcess:
    """Calls the function that `load_job` returns, in a subprocess, one call at a time."""

    def __init__(self, load_job: Callable[[], Callable[..., Any]], timeout: float) -> None:
        self._load_job, self._timeout = load_job, timeout
        self._process: BaseProcess | None = None

    def start(self) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self._pipe, child_pipe = context.Pipe()
        process = context.Process(target=_serve_jobs, args=(self._load_job, child_pipe), daemon=True)
        process.start()
        self._process, self._is_loaded = process, False
        child_pipe.close()

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()

    def run_job(self, canceled: threading.Event, *arguments: Any) -> Any:
        """Kills the process on a timeout, or once `canceled` is set. The next job restarts it."""
        if not (self._process and self._process.is_alive()):
            self.start()
        try:
            self._pipe.send(arguments)
            result = self._receive_result(canceled)
        except (EOFError, OSError):
            self.stop()
            raise HTTPException(503, "The environment crashed. See the server's log.") from None
        if isinstance(result, Exception):
            raise result
        return result

    def _receive_result(self, canceled: threading.Event) -> Any:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            if self._pipe.poll(POLL_SECONDS):
                message = self._pipe.recv()
                if self._is_loaded:
                    return message
                self._is_loaded = True
            if self._is_loaded and canceled.is_set():
                deadline = min(deadline, time.monotonic() + CANCEL_GRACE_SECONDS)
        self.stop()
        raise HTTPException(503, f"The rollout timed out: rollout_seconds is {self._timeout:g}.")


def _serve_jobs(load_job: Callable[[], Callable[..., Any]], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server handles Ctrl-C and then kills this process
    job = load_job()
    with suppress(EOFError, ConnectionError):  # the server has exited
        pipe.send("loaded")
        while True:
            pipe.send(_get_result_or_error(job, pipe.recv()))


def _get_result_or_error(job: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return job(*arguments)
    except UserError as error:
        return error
    except Exception as error:  # a user's environment can raise anything
        traceback.print_exc()
        return HTTPException(503, f"The environment raised {type(error).__name__}. See the server's log.")
