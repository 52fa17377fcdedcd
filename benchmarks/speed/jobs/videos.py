"""Write LeRobot datasets with a camera, of any length, and read them back."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.speed.jobs import clock, time_steps
from t2da.data import read_dataset

EPISODE_STEPS, SIDE, FPS, TASKS, BATCH_SIZE = 400, 128, 20, 10, 256
CAMERA, VIDEO_PATH = "observation.images.top", "videos/{video_key}/{episode_index}.mp4"


def write_video(path: Path) -> None:
    """A texture that drifts."""
    texture = np.random.default_rng(0).integers(256, size=(SIDE // 8, SIDE // 8, 3), dtype=np.uint8)
    pixels = texture.repeat(8, axis=0).repeat(8, axis=1)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS)
        stream.cctx.height = stream.cctx.width = SIDE
        for index in range(EPISODE_STEPS):
            frame = av.VideoFrame.from_ndarray(np.roll(pixels, index, axis=1))
            frame.pts, frame.time_base = index, Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_dataset(name: str, frame_count: int) -> None:
    directory, rng = Path(name), np.random.default_rng(0)
    for part in ("meta", "data", f"videos/{CAMERA}"):
        (directory / part).mkdir(parents=True)
    write_video(original := directory / "original.mp4")
    for episode in range(frame_count // EPISODE_STEPS):
        path = shutil.copy(original, directory / VIDEO_PATH.format(video_key=CAMERA, episode_index=episode))
        with path.open("ab") as file:  # MP4's padding box makes each copy another cache entry
            file.write(b"\0\0\0\x10free" + episode.to_bytes(8))
    episodes, steps = np.divmod(np.arange(frame_count), EPISODE_STEPS)
    columns = {"episode_index": episodes, "frame_index": steps, "task_index": episodes % TASKS}
    columns |= {
        key: list(rng.random((frame_count, 6), np.float32)) for key in ("observation.state", "action")
    }
    pyarrow.parquet.write_table(pa.table(columns), directory / "data" / "rows.parquet")
    tasks = (json.dumps({"task_index": task, "task": f"Go to {task}"}) for task in range(TASKS))
    (directory / "meta" / "tasks.jsonl").write_text("\n".join(tasks))
    info = {"codebase_version": "v2.1", "fps": FPS, "video_path": VIDEO_PATH}
    (directory / "meta" / "info.json").write_text(
        json.dumps(info | {"features": {CAMERA: {"dtype": "video"}}})
    )


def time_reading(name: str) -> dict[str, float]:
    """Then, random batches that together hold as many frames as the dataset."""
    started, frames = clock(), read_dataset(name).episodes.frames[CAMERA]
    decoded, _ = clock(), read_dataset(name).compute_digest()
    reopened, rng = clock(), np.random.default_rng(0)
    return {
        "decoding": decoded - started,
        "reopening": reopened - decoded,
        "batch": time_steps(
            lambda: frames.gather_frames(rng.integers(len(frames), size=BATCH_SIZE)),
            len(frames) // BATCH_SIZE,
        ),
        "megabytes": sum(file.path.stat().st_size for file in frames.files) / 1e6,
    }
