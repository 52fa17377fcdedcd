"""A frozen backbone's feature maps, computed once and stored beside the cached frames."""

from pathlib import Path
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from t2da.data.frame_file import FrameFile
from t2da.data.frames import Frames
from t2da.files import get_cache_directory, write_atomically
from t2da.policies.image_backbone import ImageBackbone
from t2da.training.progress import console

FRAMES_PER_PASS = 32
_COMPLETE: dict[Path, WeakSet[Frames]] = {}  # for each cache directory, the Frames whose files it has


def gather_feature_maps(backbone: ImageBackbone, frames: Frames, rows: Tensor) -> Tensor:
    """(*rows.shape, map rows, map columns, channels). The first call encodes all files of `frames`."""
    # Devices round differently, and a run must not depend on which one filled the cache.
    directory = (
        get_cache_directory() / "image_features" / f"{backbone.metadata.fingerprint}-{rows.device.type}"
    )
    if frames not in _COMPLETE.setdefault(directory, WeakSet()):
        _encode_missing_files(backbone, frames, directory)
        _COMPLETE[directory].add(frames)
    indices, shape = rows.flatten().cpu().numpy(), (*backbone.get_map_size(frames.size), backbone.channels)
    maps = np.empty((len(indices), *shape), np.float16)
    for output, file, frame in zip(
        maps, frames.file_indices[indices], frames.frame_indices[indices], strict=True
    ):
        path, offset = _get_path(directory, frames.files[file]), int(frame) * output.nbytes
        output[...] = np.fromfile(path, np.float16, output.size, offset=offset).reshape(shape)
    return torch.from_numpy(maps).to(rows.device).float().unflatten(0, rows.shape)


def _get_path(directory: Path, file: FrameFile) -> Path:
    """A frame file's directory and stem are a hash of its source."""
    return directory / file.path.parent.name / f"{file.path.stem}.float16"


@torch.no_grad()
def _encode_missing_files(backbone: ImageBackbone, frames: Frames, directory: Path) -> None:
    device, files = backbone.mean.device, [frames.files[index] for index in np.unique(frames.file_indices)]
    if missing := [file for file in files if not _get_path(directory, file).is_file()]:
        frame_count = sum(file.frame_count for file in missing)
        console.print(f"Encoding {frame_count:,} frames with {backbone.metadata.name}, into {directory}.")
    for file in missing:
        with (
            write_atomically(_get_path(directory, file)) as partial,
            partial.open("wb") as output,
            torch.autocast(device.type, enabled=False),
        ):
            for start in range(0, file.frame_count, FRAMES_PER_PASS):
                pixels = Frames.from_file(file).gather_frames(slice(start, start + FRAMES_PER_PASS))
                output.write(backbone(torch.from_numpy(pixels).to(device)).half().cpu().numpy().tobytes())
