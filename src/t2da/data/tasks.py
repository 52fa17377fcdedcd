"""A task: its instructions, its split, and the parameters that only its environment receives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
Params = Mapping[str, float | int | bool | str]


@dataclass(frozen=True)
class Task:
    name: str
    split: Split
    captions: tuple[str, ...]
    params: Params = field(default_factory=dict)

    @property
    def instruction(self) -> str:
        """The instruction that evaluation uses."""
        return self.captions[0]
