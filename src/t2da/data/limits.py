"""Size limits of a dataset, which is held in memory, except for its frames."""

import math

from t2da.errors import UserError

MAX_STEPS = 100_000_000
MAX_VALUES = 2_000_000_000  # 8 GB as float32
MAX_FEATURES = 4096  # observations and actions together
MAX_TASKS = 100_000
MAX_IMAGE_SIZE = 1024  # the longer side of a stored frame
MAX_CAMERAS = 8
MAX_FRAMES = 50_000_000  # of one camera
MAX_SOURCE_FRAME_VALUES = 2**27  # an 8K frame of 4 channels


def check_size(step_count: int, feature_count: int) -> None:
    check_count(feature_count, MAX_FEATURES, "features per step")
    check_count(step_count, MAX_STEPS, "steps")
    check_count(step_count * feature_count, MAX_VALUES, "values")


def check_frames(frame_count: int, source_shape: tuple[int, ...]) -> None:
    check_count(frame_count, MAX_FRAMES, "frames of one camera")
    check_source_frame(source_shape)


def check_source_frame(shape: tuple[int, ...]) -> None:
    check_count(math.prod(shape), MAX_SOURCE_FRAME_VALUES, "values in one frame")


def check_task_count(task_count: int) -> None:
    check_count(task_count, MAX_TASKS, "tasks")


def check_count(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise UserError(f"The data has at least {count:,} {unit}; the limit is {limit:,}.")
