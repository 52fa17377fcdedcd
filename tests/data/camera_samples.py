"""Frames whose colour encodes a number, which the state repeats, so that any misalignment shows."""

import io

import numpy as np
from PIL import Image

LEVEL_COUNT, LEVEL_STEP = 12, 20  # of each channel; the step exceeds the error of lossy codecs


def render_frames(numbers, size=(32, 48)):
    levels = np.asarray(numbers, int)[..., None] // LEVEL_COUNT ** np.arange(3) % LEVEL_COUNT
    colours = (LEVEL_STEP * (levels + 1)).astype(np.uint8)
    return np.broadcast_to(colours[..., None, None, :], (*colours.shape[:-1], *size, 3)).copy()


def decode_numbers(frames):
    levels = np.rint(frames.gather_frames(slice(None)).mean(axis=(1, 2)) / LEVEL_STEP) - 1
    return (levels @ LEVEL_COUNT ** np.arange(3)).astype(int).tolist()


def assert_aligned(dataset):
    """Every camera shows the number that is the first state value."""
    assert dataset.episodes.frames
    for frames in dataset.episodes.frames.values():
        assert decode_numbers(frames) == dataset.episodes.observations[:, 0].tolist()


def encode_png(frame):
    content = io.BytesIO()
    Image.fromarray(frame).save(content, "PNG")
    return content.getvalue()


def make_camera_episodes(lengths=(3, 1, 4, 2), seed=0):
    """Their instructions are not sorted, so that the reader reorders them."""
    rng = np.random.default_rng(seed)
    numbers = np.split(np.arange(sum(lengths) + len(lengths)), np.cumsum(np.add(lengths, 1))[:-1])
    return [
        {
            "observations": {"camera": render_frames(part), "state": np.float32(part)[:, None]},
            "actions": rng.uniform(-1, 1, (len(part) - 1, 2)),
            "rewards": rng.normal(size=len(part) - 1),
            "terminated": False,
            "instruction": ("Turn", "Go")[index % 2],
        }
        for index, part in enumerate(numbers)
    ]
