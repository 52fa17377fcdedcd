"""Atomic writes, directory locks and the cache directory."""

import atexit
import functools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from t2da.errors import UserError

LOCK_NAME = ".lock"
PARTIAL_SUFFIX = ".partial"
CACHE_VARIABLE = "T2DA_CACHE"


def get_cache_directory() -> Path:
    from platformdirs import user_cache_path  # not installed with the runtime

    return get_writable_directory(Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("t2da")))


def get_writable_directory(cache_directory: Path) -> Path:
    """`cache_directory`, or if that is not writable, a temporary directory that is deleted at exit."""
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_directory).close()
    except OSError:
        return _create_temporary_cache(cache_directory)
    return cache_directory


@functools.cache
def _create_temporary_cache(cache_directory: Path) -> Path:
    print(f"Warning: the cache {cache_directory} is not writable. Using a temporary one.", file=sys.stderr)
    temporary_directory = tempfile.mkdtemp(prefix="t2da-cache-")
    atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
    return Path(temporary_directory)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory. It is renamed to `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    _remove_path(partial)
    try:
        yield partial
        for file in (partial, *partial.rglob("*")):
            if file.is_file():
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
        partial.replace(path)
    finally:
        _remove_path(partial)


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def read_versioned_json(path: Path, max_format: int) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise UserError(f"{path} is damaged, or not t2da's: it has no format version.")
    if content["format"] > max_format:
        raise UserError(
            f"{path} has format {content['format']}, and this t2da reads up to {max_format}. Upgrade t2da."
        )
    return content


@contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """An exclusive lock between processes. The operating system releases it if its holder is killed."""
    from filelock import FileLock, Timeout  # not installed with the runtime

    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_NAME, timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"Another process is writing to {directory}. Wait for it, or use another directory."
        ) from None
    try:
        yield
    finally:
        lock.release()


def remove_partial_writes(directory: Path, pattern: str = "**/.*") -> None:
    """Delete killed writers' temporary files. The caller holds the lock; `pattern` matches only t2da's."""
    for partial in list(directory.glob(pattern + PARTIAL_SUFFIX)):
        _remove_path(partial)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
