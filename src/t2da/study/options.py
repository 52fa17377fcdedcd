"""The command-line options of a study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class StudyOptions:
    out: Path
    work: Path | None = None
    data: Path | None = None
    preset: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    only: Sequence[str] = ()
    device: str = "auto"

    @property
    def output_directory(self) -> Path:
        return self.out.expanduser()

    @property
    def work_directory(self) -> Path:
        return (self.work or self.out / "work").expanduser().resolve()
