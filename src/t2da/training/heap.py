"""Keep freed memory in the process while training."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # mallopt parameters
MAX_BLOCK_BYTES = 32 << 20  # glibc's upper limit for M_MMAP_THRESHOLD


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """By default glibc releases a step's activations, and the next step page-faults them in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(MMAP_THRESHOLD, MAX_BLOCK_BYTES)
    libc.mallopt(TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(TRIM_THRESHOLD, 2 * MAX_BLOCK_BYTES)
        libc.malloc_trim(0)
