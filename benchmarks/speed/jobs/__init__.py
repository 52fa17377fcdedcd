"""The timed jobs. Each has its own process, and the peer_ modules run in the peers' environment."""

import os
import time
from collections.abc import Callable
from statistics import median
from typing import Any

# CPU time is stable on a busy machine, but only wall time shows what a second thread gains.
clock = time.process_time if os.environ.get("OMP_NUM_THREADS") == "1" else time.perf_counter


def time_steps(step: Callable[[], Any], count: int) -> float:
    started = clock()
    for _ in range(count):
        step()
    return (clock() - started) / count


def time_action(act: Callable[[], Any], reset: Callable[[], Any], steps: int, count: int = 200) -> float:
    """The median, in episodes of `steps` steps."""
    seconds = []
    for step in range(count):
        if step % steps == 0:
            reset()
        started = clock()
        act()
        seconds.append(clock() - started)
    return median(seconds)
