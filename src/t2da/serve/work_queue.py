"""A bounded queue for one type of job, so that no type blocks another or the event loop."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from anyio import CancelScope
from fastapi import HTTPException, Request

from t2da.serve.errors import make_limit_error


class WorkQueue:
    """Runs jobs one at a time, since more threads would only contend for the GIL."""

    def __init__(self, resource: str, max_pending: int) -> None:
        self.resource, self.max_pending, self.pending_count = resource, max_pending, 0
        # Its thread takes the next job itself. Waiting for the event loop between jobs halves the throughput.
        self._executor = ThreadPoolExecutor(1)

    async def run_job[**P, R](self, job: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        if self.pending_count >= self.max_pending:
            raise make_limit_error(self.resource, self.max_pending)
        self.pending_count += 1
        try:
            return await asyncio.wrap_future(self._executor.submit(job, *args, **kwargs))
        finally:
            self.pending_count -= 1


@contextmanager
def cancel_on_disconnect(request: Request) -> Iterator[threading.Event]:
    """If the client disconnects, drop its queued job, and set the yielded event for its running job."""
    canceled, scope = threading.Event(), CancelScope()

    async def wait_for_disconnect() -> None:
        await request.receive()  # the body has been read, so the only remaining message is a disconnect
        canceled.set()
        scope.cancel()

    watcher = asyncio.create_task(wait_for_disconnect())
    try:
        with scope:
            yield canceled
    finally:
        watcher.cancel()
    if scope.cancelled_caught:
        raise HTTPException(499, "The client disconnected.")
