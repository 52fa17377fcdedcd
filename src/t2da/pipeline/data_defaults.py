"""The defaults that depend on the training data."""

import numpy as np

from t2da.data.dataset import Dataset
from t2da.instructions.number_parser import mask_numbers
from t2da.pipeline.presets import Overrides
from t2da.pipeline.stages import FINAL_STEP_FRACTION

# For instructions with several templates, whose policy must also learn which observations each word selects.
WORD_DEFAULTS = {"optimizer": "soap", "learning_rate": 1e-2}
WORD_STEP_RANGE, DATA_STEPS_PER_STEP = (3000, 9000), 12

BATCH = 64
REFERENCE_PIXELS = 96 * 96
EPOCHS = 32
MIN_STEPS, MAX_STEPS = 1500, 20_000  # at REFERENCE_PIXELS, the maximum takes 25 minutes on two cores
CHUNKS_PER_EPISODE, MAX_CHUNK = 8, 16


def get_data_defaults(data: Dataset, preset: str, has_final_stage: bool = False) -> Overrides:
    """`data` is the training split. A final stage shares the budget of steps."""
    if data.signals.images:
        return _get_camera_defaults(data, has_final_stage)
    templates = (mask_numbers(task.instruction).template for task in data.tasks)
    first = next(templates)
    if preset != "fast" or all(each == first for each in templates):
        return {}
    steps = np.clip(data.episodes.lengths.sum() // DATA_STEPS_PER_STEP, *WORD_STEP_RANGE)
    return {"transformer": WORD_DEFAULTS | {"steps": int(steps)}}


def _get_camera_defaults(data: Dataset, has_final_stage: bool) -> Overrides:
    lengths, signals = data.episodes.lengths, data.signals
    cost = sum(height * width for _, (height, width) in signals.images) / REFERENCE_PIXELS
    steps = max(EPOCHS * min(cost, 1) * lengths.sum() / BATCH, MIN_STEPS)
    chunk = int(np.clip(2 * round(np.median(lengths) / CHUNKS_PER_EPISODE / 2), 1, MAX_CHUNK))
    has_discrete_actions = any(name in signals.actions for name, _ in signals.categories)
    policy = {
        "steps": round(min(steps, MAX_STEPS / max(cost, 0.5)) / (1 + FINAL_STEP_FRACTION * has_final_stage)),
        "batch": BATCH,
        "chunk": 1 if has_discrete_actions else chunk,
        "context": 1,  # with no earlier action to copy, the policy has to use the cameras
        "loss": "absolute",
        "width": 128,
        "learning_rate": 2e-3,
        "warmup": 100,
        "weight_decay": 0.05,
        "bfloat16": True,
    }
    return {"policy": policy, "reflex": {"width": 256, "layers": 3}}
