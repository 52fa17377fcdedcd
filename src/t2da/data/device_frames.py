"""One camera's frames as tensors on the training device."""

from functools import cached_property

import torch
from torch import Tensor

from t2da.data.frames import Frames

MAX_MEMORY_FRACTION = 0.4  # of a GPU's free memory
UPLOAD_ROWS = 1024


class DeviceFrames:
    """A GPU holds all frames if they fit, so that a training step never waits for the host.

    Otherwise, and on a CPU, each batch is read from the frame cache.
    """

    def __init__(self, frames: Frames, device: torch.device) -> None:
        self.frames, self.device = frames, device

    @property
    def is_on_device(self) -> bool:
        return self._uploaded is not None

    def gather_frames(self, rows: Tensor) -> Tensor:
        """uint8 (*rows.shape, H, W, 3)."""
        if self._uploaded is None:
            return torch.from_numpy(self.frames.gather_frames(rows.cpu().numpy())).to(self.device)
        return self._uploaded.index_select(0, rows.flatten()).unflatten(0, rows.shape)

    @cached_property
    def _uploaded(self) -> Tensor | None:
        shape = torch.Size((len(self.frames), *self.frames.size, 3))
        if shape.numel() > get_frame_capacity(self.device):
            return None
        pixels = torch.empty(shape, dtype=torch.uint8, device=self.device)
        for start in range(0, len(pixels), UPLOAD_ROWS):
            rows = slice(start, start + UPLOAD_ROWS)
            pixels[rows] = torch.from_numpy(self.frames.gather_frames(rows))
        return pixels


def get_frame_capacity(device: torch.device) -> int:
    """The bytes that one camera's frames may occupy on `device`."""
    return int(MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else 0
