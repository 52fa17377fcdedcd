"""Named fields of the flat memory that `select_action` takes and returns."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor


class MemoryLayout:
    def __init__(self, **shapes: tuple[int, ...]) -> None:
        self.shapes = shapes
        self.size = sum(map(math.prod, shapes.values()))

    def unpack_fields(self, memory: Tensor) -> dict[str, Tensor]:
        """(B, size) -> each field as (B, *its shape)."""
        fields = memory.split([math.prod(shape) for shape in self.shapes.values()], 1)
        return {
            name: field.unflatten(1, self.shapes[name])
            for name, field in zip(self.shapes, fields, strict=True)
        }

    def pack_fields(self, fields: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([fields[name].flatten(1) for name in self.shapes], 1)


def append_row(history: Tensor, *values: Tensor) -> Tensor:
    """(B, L, C) with its oldest row dropped, and (B, size) values joined as its newest."""
    return torch.cat([history[:, 1:], torch.cat(values, 1)[:, None]], 1)
