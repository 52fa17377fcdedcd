"""The data files under a path, with the splits that their paths imply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from t2da.data.csv_file import DECOMPRESSORS
from t2da.data.diagnostics import Diagnostics
from t2da.data.strings import SPLIT_NAMES, format_names, get_natural_sort_key
from t2da.errors import UserError

# Each format is a module of `formats` with a `read_tables` function.
FORMATS = {
    **dict.fromkeys((".csv", ".tsv"), "csv_log"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".npz": "npz",
    **dict.fromkeys((".hdf5", ".h5"), "hdf5"),
    **dict.fromkeys((".pkl", ".pickle"), "safe_pickle"),
}
# Files with these suffixes may also be notes or configurations.
GENERAL_FORMATS = {
    **dict.fromkeys((".txt", ".log", ".dat", ".tab"), "csv_log"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "spreadsheet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json_log"),
    **dict.fromkeys((".feather", ".arrow"), "feather"),
}
COMPRESSIBLE = ("csv_log", "json_log")
UNSUPPORTED = re.compile(
    r"\.(zip|tar|tgz|7z|zst|gz|bz2|xz|mat|npy|bag|mcap|db3?|sqlite3?|orc|avro|tfrecord.*)"
)
DOCUMENT_SUFFIXES = (
    ".md",
    ".rst",
    ".pdf",
    ".html",
    ".py",
    ".ipynb",
    ".sh",
    ".yaml",
    ".yml",
    ".toml",
    ".lock",
)
DOCUMENT_NAME = re.compile(r"(readme|licen[sc]e|notice|changelog|citation|requirements)\b.*")
SHARD = re.compile(r"-\d+-of-\d+$")  # test-00000-of-00001


@dataclass(frozen=True)
class DataFile:
    format: str
    path: Path
    is_optional: bool = False  # whether it is skipped, with a warning, if it has no observations and actions
    split: str = ""  # the held-out split that its path implies


def find_data_files(path: Path, diagnostics: Diagnostics) -> list[DataFile]:
    """In the order of their names, except that held-out files are last."""
    if not path.exists():
        raise UserError("There is no such file or directory.")
    skipped: list[Path] = []
    files = list(_search_path(path, "", skipped))
    if not files:
        raise UserError(
            "No data of a known format is here. Give a task table, a Minari or LeRobot dataset, a file "
            f"ending in {', '.join(FORMATS | GENERAL_FORMATS)}, or a directory of those."
        )
    if path.is_file():
        return [DataFile(files[0].format, files[0].path)]
    for file in skipped:
        if UNSUPPORTED.fullmatch(file.suffix.lower()):
            with diagnostics.collect_errors(file):
                raise UserError("The format is not supported. Convert the file, or move it elsewhere.")
    if names := [str(file.relative_to(path)) for file in skipped]:
        diagnostics.add_warning(f"Files of unknown formats are left out: {format_names(names)}.")
    return sorted(files, key=lambda file: bool(file.split))


def get_stem(path: Path) -> str:
    """The file name without its format and compression suffixes."""
    return Path(path.stem).stem if path.suffix.lower() in DECOMPRESSORS else path.stem


def _search_path(path: Path, split: str, skipped: list[Path]) -> Iterator[DataFile]:
    if path.name in ("main_data.hdf5", "metadata.json") and _is_minari(path.parent):
        yield DataFile("minari", path.parent, split=split)
    elif (path / "meta" / "info.json").is_file():
        yield DataFile("lerobot", path, split=split)
    elif _is_minari(path):
        yield DataFile("minari", path, split=split)
    elif path.is_dir():
        # Editors and other programs start the names of their own files with these characters.
        children = [child for child in path.iterdir() if not child.name.startswith((".", "_", "~"))]
        stems = {child: (child.name if child.is_dir() else get_stem(child)).lower() for child in children}
        words = {
            child: tuple(re.findall(r"[^\W\d_]+|\d+", SHARD.sub("", stem))) for child, stem in stems.items()
        }
        siblings = set(words.values())
        has_training = any(SPLIT_NAMES.get(word) == "train" for name in siblings for word in name)
        for child in sorted(children, key=lambda child: get_natural_sort_key(child.name)):
            child_split = _infer_split(words[child], siblings, has_training)
            yield from _search_path(child, split or child_split, skipped)
    else:
        is_compressed = path.suffix.lower() in DECOMPRESSORS
        suffix = (Path(path.stem) if is_compressed else path).suffix.lower()
        name = (FORMATS | GENERAL_FORMATS).get(suffix)
        if suffix not in FORMATS and (
            suffix in DOCUMENT_SUFFIXES or DOCUMENT_NAME.fullmatch(path.name.lower())
        ):
            return
        if name and (name in COMPRESSIBLE or not is_compressed):
            yield DataFile(name, path, suffix in GENERAL_FORMATS, split)
        else:
            skipped.append(path)


def _infer_split(words: tuple[str, ...], siblings: set[tuple[str, ...]], has_training: bool) -> str:
    """The held-out split that a name implies. `test_3` may be a third trial, so it needs a counterpart."""
    splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
    if not splits or "train" in splits:
        return ""
    others = tuple(word for word in words if word not in SPLIT_NAMES)
    is_generic = set(others) <= {"split", "set", "data", "logs", "episodes"}
    return splits[0] if is_generic or has_training or others in siblings else ""


def _is_minari(directory: Path) -> bool:
    episodes = (directory / "main_data.hdf5", directory / "0" / "metadata.json")
    return (directory / "metadata.json").is_file() and any(file.is_file() for file in episodes)
