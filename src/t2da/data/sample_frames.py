"""A picture of sample frames, as a policy receives them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from t2da.data.dataset import Dataset
from t2da.errors import UserError
from t2da.files import write_atomically

MAX_ROW_COUNT = 8
COLUMN_COUNT = 6
MIN_TILE_SIDE = 160  # smaller frames are enlarged by a whole factor, without interpolation
MARGIN, CAPTION_HEIGHT, FONT_SIZE = 6, 24, 14


def write_sample_frames(dataset: Dataset, path: Path) -> None:
    picture = draw_sample_frames(dataset)
    with write_atomically(path) as partial:
        picture.save(partial, "PNG")


def draw_sample_frames(dataset: Dataset) -> Image.Image:
    """A row for each camera of some episodes, from their first step to their last."""
    episodes = dataset.episodes
    if not episodes.frames:
        raise UserError("The data has no cameras, so there are no frames to write.")
    _, candidates = np.unique(episodes.tasks, return_index=True)  # the first episode of each task
    count = max(MAX_ROW_COUNT // len(episodes.frames), 1)
    candidates = candidates if len(candidates) >= count else np.arange(len(episodes))
    rows = []
    for index in candidates[np.unique(np.linspace(0, len(candidates) - 1, count).astype(int))]:
        episode = episodes[index]
        steps = np.linspace(0, len(episode.actions) - 1, COLUMN_COUNT).astype(int)
        for key, frames in episode.frames.items():
            caption = f"{key}, steps 0 to {steps[-1]}: {dataset.tasks[episode.task].instruction}"
            rows.append(_draw_row(frames.gather_frames(steps), " ".join(caption.split())))
    picture = Image.new("RGB", (max(r.width for r in rows), sum(r.height for r in rows)), "white")
    for row, bottom in zip(rows, np.cumsum([row.height for row in rows]).tolist(), strict=True):
        picture.paste(row, (0, bottom - row.height))
    return picture


def _draw_row(frames: np.ndarray, caption: str) -> Image.Image:
    factor = -(-MIN_TILE_SIDE // max(frames.shape[1:3]))
    tiles = frames.repeat(factor, axis=1).repeat(factor, axis=2)
    height, width = tiles.shape[1:3]
    size = (MARGIN + len(tiles) * (width + MARGIN), CAPTION_HEIGHT + height + MARGIN)
    row = Image.new("RGB", size, "white")
    ImageDraw.Draw(row).text((MARGIN, MARGIN), caption, "black", ImageFont.load_default(FONT_SIZE))
    for index, tile in enumerate(tiles):
        row.paste(Image.fromarray(tile), (MARGIN + index * (width + MARGIN), CAPTION_HEIGHT))
    return row
