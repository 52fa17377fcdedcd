"""Hashes of the source code and library versions that cached results depend on."""

import hashlib
import secrets
import sys
from importlib.metadata import version
from pathlib import Path

LIBRARIES = ("t2da", "torch", "numpy", "transformers", "peft", "gymnasium")
ROOT = Path(__file__).parents[1]
_snapshot: dict[Path, bytes] = {}


def hash_source(*packages: str) -> str:
    """A hash of these subpackages' files, so that an edited loss is never answered from the cache."""
    digest = hashlib.sha256()
    for package in packages:
        if not (sources := _read_source(ROOT / package)):  # a moved package must not hash as empty
            raise FileNotFoundError(f"The cache key names {package!r}, which has no source files.")
        for content in sources.values():
            digest.update(content)
    return digest.hexdigest()


def freeze_source() -> None:
    """Snapshot the source, for a process that keeps running the code that it has imported."""
    _snapshot.update(_read_source(ROOT))


def _read_source(path: Path) -> dict[Path, bytes]:
    if _snapshot and path.is_relative_to(ROOT):
        return {file: content for file, content in _snapshot.items() if file.is_relative_to(path)}
    files = sorted(path.rglob("*") if path.is_dir() else [path] * path.exists())
    return {file: file.read_bytes() for file in files if file.suffix in (".py", ".toml", ".txt")}


def hash_class_source(definition: object) -> str:
    """A hash of the directory that defines a class or function, or of its file if that is in no package."""
    module = sys.modules[definition.__module__]
    if not (file := getattr(module, "__file__", None)):
        return secrets.token_hex()  # defined interactively, so it cannot be hashed
    return hash_source(str(Path(file).parent) if module.__package__ else file)


def get_library_versions() -> dict[str, str]:
    return {library: version(library) for library in LIBRARIES}
