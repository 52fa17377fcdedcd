"""Write an export directory, after verifying its graphs."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from t2da.agent import Agent
from t2da.errors import UserError
from t2da.export.metadata import build_metadata
from t2da.files import read_json, write_bytes, write_json
from t2da.optional_dependencies import require_extra
from t2da.runtime.export_format import GRAPH_FILE, METADATA_FILE, PRODUCER, TEXT_FILES, TEXT_METADATA_FILE

if TYPE_CHECKING:
    from t2da.export.verification import VerificationResult


def export_onnx(
    agent: Agent, out: Path | str, *, force: bool = False, policy_only: bool = False
) -> "VerificationResult":
    """Replaces an earlier export in `out`, and no other file. A flagged agent needs `force`.

    `policy_only` omits the text encoder, so that instructions need `task_inputs` or `t2da embed`.
    """
    agent.metadata.raise_if_flagged(force)
    require_extra("onnx", "Exporting", "onnxscript")
    from t2da.export.graph import build_graph
    from t2da.export.text_graphs import build_text_files
    from t2da.export.text_verification import verify_text_files
    from t2da.export.verification import verify_graph

    out = Path(out).expanduser()
    earlier_files = _find_earlier_files(out, policy_only)
    files = {GRAPH_FILE: build_graph(agent)}
    result = verify_graph(files[GRAPH_FILE], agent)
    if not policy_only:
        files |= build_text_files(agent)
        verify_text_files(files, agent)
    # After a crash, policy.json is absent, and text/instructions.json identifies the files beside it.
    for path in earlier_files:
        path.unlink(missing_ok=True)
    for name, content in files.items():
        write_bytes(out / name, content)
    metadata = build_metadata(agent, files)
    write_json(out / METADATA_FILE, metadata.model_dump(mode="json", exclude_defaults=True))
    return result


def _find_earlier_files(out: Path, policy_only: bool) -> list[Path]:
    """The files of an earlier export, in the order of deletion. Raises if another file would be replaced."""
    from t2da.export.graph import read_graph_producer

    text_metadata = out / TEXT_METADATA_FILE
    for directory in (out,) if policy_only else (out, text_metadata.parent):
        if directory.exists() and not directory.is_dir():
            raise UserError(f"--out {out}: {directory} is a file; expected a directory.")
    text_producer = _read_json_producer(text_metadata) if text_metadata.is_file() else None
    readers: dict[str, Callable[[Path], str | None]] = {
        METADATA_FILE: _read_json_producer,
        GRAPH_FILE: read_graph_producer,
    }
    if text_producer == PRODUCER or not policy_only:
        readers |= dict.fromkeys(reversed(TEXT_FILES), lambda _: text_producer)
    existing = {out / name: reader for name, reader in readers.items() if (out / name).exists()}
    for path, read_producer in existing.items():
        if not path.is_file() or read_producer(path) != PRODUCER:
            raise UserError(f"{path} is not from a t2da export. Move it, or give --out another directory.")
    return list(existing)


def _read_json_producer(path: Path) -> str | None:
    with suppress(UserError, AttributeError):
        return read_json(path).get("producer")
    return None
