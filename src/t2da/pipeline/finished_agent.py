"""The agent that a run already holds. Training never replaces one that loads."""

import tempfile
from pathlib import Path

from t2da.agent import Agent
from t2da.agent.serialization import AGENT_DIRECTORY, METADATA_FILE, WEIGHTS_FILE, load
from t2da.errors import UserError
from t2da.files import read_json
from t2da.training.checkpoint import CorruptFileError
from t2da.training.progress import console


def load_finished_agent(run: Path, device: str) -> Agent | None:
    """None if the run has no agent, or a corrupt one, whose files are then moved to a new directory.

    An intact agent that this version cannot load raises the error of `load`.
    """
    directory = run / AGENT_DIRECTORY
    if not (directory / METADATA_FILE).exists():
        return None
    try:
        read_json(directory / METADATA_FILE)
    except UserError as error:
        _move_corrupt_files(directory, error)
        return None
    try:
        return load(directory, device)
    except CorruptFileError as error:
        _move_corrupt_files(directory, error)
        return None


def _move_corrupt_files(directory: Path, error: UserError) -> None:
    backup = Path(tempfile.mkdtemp(prefix="corrupt-agent-", dir=directory.parent))
    for name in (WEIGHTS_FILE, METADATA_FILE):
        if (directory / name).exists():
            (directory / name).rename(backup / name)
    console.print(f"{error} The agent will be written again, and its old files are in {backup}.")
