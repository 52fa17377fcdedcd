"""The time axis of stacked arrays: (episodes, steps, ...) or (steps, environments, ...)."""

import math
from typing import Any

import numpy as np

from t2da.data.columns import FLAG_ROLES, LABEL_ROLES, find_column
from t2da.data.formats.image_arrays import ImageView
from t2da.data.options import ReadOptions
from t2da.data.table import CHUNK_VALUE_COUNT, Arrays
from t2da.errors import UserError

MAX_ROUGHNESS = 0.7  # of an axis along which neighbors are similar
IMAGE_SAMPLE_LENGTH = 32  # on each of the two axes
SAMPLE_FEATURE_COUNT = 64


def infer_time_axis(arrays: Arrays, shape: tuple[int, int], observations: Any, options: ReadOptions) -> int:
    """0 or 1, for arrays with the leading axes `shape`."""
    if options.time_axis is not None:
        return options.time_axis
    for axis in (1, 0):
        if observations.shape[axis] == shape[axis] + 1 or shape[1 - axis] == 1:
            return axis
    names = {
        role: name for role in (*LABEL_ROLES, *FLAG_ROLES) if (name := find_column(role, arrays, options))
    }
    for name in names.values():  # a label for each sequence
        if shape[0] != shape[1] and arrays[name].shape in ((shape[0],), (shape[1],)):
            return int(arrays[name].shape[0] == shape[0])
    flags = np.zeros(shape, bool)
    for role in FLAG_ROLES:
        if role in names and arrays[names[role]].shape[:2] == shape:
            flags |= np.asarray(arrays[names[role]][...]).reshape(shape) == 1
    for axis in (1, 0):  # every sequence ends with a flag, or starts with one
        for position in (-1, 0):
            if flags.take(position, axis).all() and not flags.take(position, 1 - axis).all():
                return axis

    sample = _sample_observations(observations)
    if sample.dtype.kind not in "biuf":
        return 1
    sample = np.nan_to_num(
        sample.reshape(*sample.shape[:2], -1)[..., :SAMPLE_FEATURE_COUNT].astype(np.float64)
    )
    sample /= sample.std(axis=(0, 1)) + 1e-12
    roughness = [_compute_roughness(sample.swapaxes(0, axis)) for axis in (0, 1)]
    is_smooth = [value < MAX_ROUGHNESS for value in roughness]
    if is_smooth[0] and (not is_smooth[1] or (flags.any() and roughness[0] < roughness[1] / 2)):
        return 0
    # Episodes that are sorted by a task parameter are similar along both axes.
    if (is_smooth[0] and roughness[0] < roughness[1] / 2) or (
        flags.any() and not is_smooth[1] and shape[0] > shape[1]
    ):
        raise UserError(
            f"The arrays' leading axes {shape} may be (episodes, steps), or (steps, parallel environments). "
            "Name the time axis: --set data.time_axis=1 or 0."
        )
    return 1


def _sample_observations(observations: Any) -> np.ndarray:
    """The first rows. Of images, the sums of equal parts."""
    if not isinstance(observations, ImageView):
        return np.asarray(observations[: max(CHUNK_VALUE_COUNT // math.prod(observations.shape[1:]), 16)])
    indices = observations.indices[:IMAGE_SAMPLE_LENGTH, :IMAGE_SAMPLE_LENGTH]
    starts = np.linspace(0, math.prod(observations.frame_shape), SAMPLE_FEATURE_COUNT, False).astype(int)
    images = observations.read_images(indices.ravel())
    sums = [np.add.reduceat(image.ravel(), starts, dtype=np.float64) for image in images]
    return np.reshape(sums, (*indices.shape, -1))


def _compute_roughness(values: np.ndarray) -> float:
    """The distance between neighbors on the first axis, relative to that between random pairs."""
    if len(values) < 4:
        return 1.0
    shuffled = values[np.random.default_rng(0).permutation(len(values))]
    offsets = np.unique(np.linspace(1, len(values) - 1, 4).astype(int))
    unrelated = np.mean([np.abs(shuffled - np.roll(shuffled, offset, axis=0)).mean() for offset in offsets])
    return float(np.abs(np.diff(values, axis=0)).mean() / unrelated) if unrelated else 1.0
