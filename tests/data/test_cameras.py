"""Cameras in arrays, logs and written datasets."""

import json

import gymnasium as gym
import h5py
import numpy as np
import pytest
from data.camera_samples import (
    assert_aligned,
    decode_numbers,
    encode_png,
    make_camera_episodes,
    render_frames,
)
from data.samples import get_error_text, has_warning, save_arrays, save_minari, save_parquet, save_text
from minari import MinariDataset

from t2da.data import ReadOptions, from_arrays, limits, read_dataset
from t2da.data.episodes import Episodes
from t2da.data.formats import image_arrays
from t2da.data.formats.arrays import flatten_arrays
from t2da.data.writer import write_dataset
from t2da.errors import UserError
from t2da.features import FeatureSchema

EPISODES = make_camera_episodes()
RGB = np.random.default_rng(0).integers(256, size=(4, 20, 24, 3), dtype=np.uint8)
GREY = RGB[..., :1].repeat(3, axis=3)


def select_entries(episodes, keys):
    return [e | {"observations": {key: e["observations"][key] for key in keys}} for e in episodes]


def build_step_arrays(episode):
    """With a next observation for each step."""
    entries, length = episode["observations"], len(episode["actions"])
    return flatten_arrays(
        {
            "obs": {key: values[:-1] for key, values in entries.items()},
            "next_obs": {key: values[1:] for key, values in entries.items()},
            "actions": episode["actions"],
            "rewards": episode["rewards"],
            "instruction": [episode["instruction"]] * length,
            "timeouts": np.arange(length) == length - 1,
        }
    )


def concatenate_arrays(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def save_robomimic(directory, episodes):
    with h5py.File(directory / "demos.hdf5", "w") as file:
        for index, episode in enumerate(episodes):
            group = file.create_group(f"data/demo_{index}")
            arrays = build_step_arrays(episode)
            group.attrs["instruction"] = str(arrays.pop("instruction")[0])
            group.update(arrays)
    return directory / "demos.hdf5"


def save_flat_npz(directory, episodes):
    return save_arrays(directory / "log.npz", concatenate_arrays(list(map(build_step_arrays, episodes))))


def save_npz_with_finals(directory, episodes):
    arrays = concatenate_arrays(list(map(build_step_arrays, episodes)))
    observations = concatenate_arrays([flatten_arrays({"obs": e["observations"]}) for e in episodes])
    return save_arrays(
        directory / "log.npz", {n: a for n, a in arrays.items() if "obs" not in n} | observations
    )


def save_npz_directory(directory, episodes):
    for index, episode in enumerate(episodes):
        save_flat_npz(directory, [episode]).rename(directory / f"{index}.npz")
    return directory


def save_shuffled_parquet(directory, episodes):
    rows = [
        {"episode": index, "step": step, "instruction": episode["instruction"]}
        | {
            "obs": {
                key: encode_png(values[step]) if key == "camera" else values[step].tolist()
                for key, values in episode["observations"].items()
            }
        }
        | {
            name: None if step == len(episode[name]) else episode[name][step].tolist()
            for name in ("actions", "rewards")
        }
        for index, episode in enumerate(episodes)
        for step in range(len(episode["actions"]) + 1)
    ]
    return save_parquet(directory / "log.parquet", np.random.default_rng(0).permutation(rows).tolist())


def save_written(directory, episodes):
    write_dataset(from_arrays(episodes), directory)
    return directory


@pytest.mark.parametrize("keys", [("camera", "state"), ("camera",)])
@pytest.mark.parametrize(
    "save",
    [
        save_robomimic,
        save_flat_npz,
        save_npz_with_finals,
        save_npz_directory,
        save_shuffled_parquet,
        save_written,
    ],
)
def test_every_format_gives_the_same_frames(save, keys, tmp_path, monkeypatch):
    monkeypatch.setattr(image_arrays, "BLOCK_BYTES", 10_000)
    episodes = select_entries(EPISODES, keys)
    dataset = read_dataset(save(tmp_path, episodes))
    assert decode_numbers(dataset.episodes.frames["camera"]) == [4, 5, 11, 12, 13, 0, 1, 2, 3, 6, 7, 8, 9, 10]
    assert dataset.compute_digest() == from_arrays(episodes).compute_digest()
    assert not has_warning(dataset, "left out")
    schema = FeatureSchema.from_metadata(dataset.signals)
    assert (schema.images["camera"].shape, schema.state_size) == ((32, 48, 3), len(keys) - 1)


@pytest.mark.parametrize("kind", ["hdf5", "arrow"])
@pytest.mark.parametrize("size", [(32, 48), (16, 16)])  # Minari stores only the first as JPEG
def test_minari_frames_are_decoded(kind, size, tmp_path):
    camera = gym.spaces.Box(0, 255, (*size, 3), np.uint8)
    episodes = [
        e
        | {
            "observations": e["observations"]
            | {"camera": render_frames(e["observations"]["state"][:, 0], size)}
        }
        for e in EPISODES
    ]
    space = gym.spaces.Dict(camera=camera, state=gym.spaces.Box(0, 99, (1,)))
    assert_aligned(read_dataset(save_minari(tmp_path / "dict", episodes, kind, space)))
    episodes = [e | {"observations": e["observations"]["camera"]} for e in episodes[:1]]
    dataset = read_dataset(save_minari(tmp_path / "box", episodes, kind, camera))
    assert decode_numbers(dataset.episodes.frames["obs"]) == [0, 1, 2, 3]


@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize("time_axis", [0, 1])
def test_stacked_frames_follow_the_time_axis(time_axis, has_state, tmp_path):
    numbers = np.arange(18).reshape(3, 6)
    arrays = {"pixels": render_frames(numbers), "actions": np.random.default_rng(0).random((3, 5, 2))}
    arrays |= {"observations": np.float32(numbers)[..., None]} if has_state else {}
    arrays = {name: np.ascontiguousarray(array.swapaxes(time_axis, 1)) for name, array in arrays.items()}
    dataset = read_dataset(save_arrays(tmp_path / "log.npz", arrays | {"instruction": "Go"}))
    assert decode_numbers(dataset.episodes.frames["pixels"]) == list(range(18))


@pytest.mark.parametrize("seed", range(10))
def test_frames_follow_dropped_steps_and_selections(seed):
    rng = np.random.default_rng(seed)
    episodes = make_camera_episodes(rng.integers(2, 12, 6), seed)
    for episode, split in zip(episodes, ["train", "test"] * 3, strict=True):
        state = episode["observations"]["state"]
        is_missing = rng.random(state.shape) < 0.15
        episode["observations"]["state"] = np.hstack([state, np.where(is_missing, np.nan, 0.5)])
        episode["split"] = split
    dataset = from_arrays(episodes, options=ReadOptions(missing_values="nan"))
    mask = np.append(True, rng.random(len(dataset.episodes) - 1) < 0.5)
    for subset in (dataset, dataset.split("test"), dataset.select_episodes(mask)):
        assert_aligned(subset)
    joined = Episodes.concatenate_episodes(list(dataset.episodes))
    assert joined.frames["camera"].compute_digest() == dataset.episodes.frames["camera"].compute_digest()


def test_frames_follow_annotated_ranges(tmp_path):
    save_flat_npz(tmp_path, make_camera_episodes([12]))
    table = "task,split,instruction,data,start,end\na,train,Go,log.npz,6,12\nb,train,Stop,log.npz,2,8\n"
    dataset = read_dataset(save_text(tmp_path / "tasks.csv", table), ReadOptions(ranges=True))
    assert dataset.episodes.lengths.tolist() == [6, 6]
    assert_aligned(dataset)


def test_final_observation_needs_a_frame():
    episodes = [
        e | {"images": e["observations"]["camera"][:-1]}
        for e in select_entries(EPISODES, ["camera", "state"])
    ]
    dataset = from_arrays(episodes)
    assert (list(dataset.episodes.frames), dataset.episodes.final_observed.any()) == (
        ["camera", "images"],
        False,
    )
    assert_aligned(dataset)
    with pytest.raises(UserError, match="Episode 0: 'images' has 2 frames for 3 actions"):
        from_arrays([e | {"images": e["images"][:-1]} for e in episodes])


def test_images_alone_show_interleaved_environments():
    steps, rng = np.arange(60), np.random.default_rng(0)
    brightness = (steps[:, None] + [0, 60, 120, 180]).astype(np.uint8).ravel()
    timeouts = (steps[:, None] == [20, 30, 40, 50]) | (steps[:, None] == 59)
    dataset = from_arrays(
        observations=np.broadcast_to(brightness[:, None, None, None], (240, 16, 16, 3)),
        actions=rng.random((240, 2)),
        timeouts=timeouts.ravel(),
        instruction="Go",
    )
    assert dataset.episodes[0].frames["obs"].gather_frames(slice(3))[:, 0, 0, 0].tolist() == [0, 1, 2]


def read_entry(values, name="camera", **options):
    episode = {"observations": {name: values, "state": np.arange(4.0)}, "actions": np.full((3, 1), 0.5)}
    return from_arrays([episode], instruction="Go", options=ReadOptions(**options))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (RGB.transpose(0, 3, 1, 2), RGB),
        (RGB[..., ::-1][..., ::-1].astype(">i4"), RGB),
        (RGB.tolist(), RGB),
        (np.float32(RGB), RGB),
        (np.float16(RGB / 255).transpose(0, 3, 1, 2), RGB),
        (RGB / 127.5 - 1, RGB),
        (np.insert(RGB, 3, 255, axis=3), RGB),
        (np.insert(RGB / 255, 3, 1, axis=3), RGB),
        (RGB[..., 0], GREY),
        (RGB[:, None, ..., 0] / 255, GREY),
        (RGB[..., :1] > 127, 255 * (GREY > 127)),
        (RGB[:, :8, :8], RGB[:, :8, :8]),
        (np.float32(RGB * [[[[0]]], [[[1]]], [[[1]]], [[[1]]]]) + 0, np.concatenate([0 * RGB[:1], RGB[1:]])),
    ],
)
def test_layouts_and_types_become_rgb(values, expected):
    np.testing.assert_array_equal(
        read_entry(values).episodes.frames["camera"].gather_frames(slice(4)), expected
    )


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("wrist_depth", RGB[..., :1] / 255, "is a depth map"),
        ("scan", RGB[..., 0] / 100, "float64 values from 0 to 2.55, like a depth map"),
        ("scan", np.uint16(RGB[..., 0]) * 20, "like a depth map"),
        ("grid", np.int64(RGB[..., 0] % 5), "data.categorical"),
        ("stack", RGB[..., [0, 1, 2, 0]].transpose(0, 3, 1, 2), "no alpha channel"),
        ("stack", np.stack([RGB, RGB], 1), r"uint8 (2, 20, 24, 3) per step"),
    ],
)
def test_other_matrices_are_left_out_unless_named(name, values, cause):
    dataset = read_entry(values, name)
    assert has_warning(dataset, cause)
    assert not dataset.signals.images
    with pytest.raises(UserError) as caught:
        read_entry(values, name, observations=f"state,{name}")
    assert cause in str(caught.value)


@pytest.mark.parametrize("values", [(RGB - 120.0) / 60, np.where(RGB == 7, np.nan, RGB)])
def test_rgb_of_an_unknown_range_is_refused(values):
    with pytest.raises(UserError, match=r"'observations/camera' holds float64 values from .* undo any norm"):
        read_entry(values)


def test_options_select_and_resize_cameras():
    assert read_entry(RGB, image_size=12).signals.images == (("camera", (10, 12)),)
    assert read_entry(RGB, image_size=500).signals.images == (("camera", (20, 24)),)
    assert read_entry(RGB, observations="camera").signals.observations == ()
    blind = read_entry(RGB, observations="state")
    assert (blind.signals.images, blind.episodes.frames) == ((), {})
    assert read_entry(RGB, image_size=0).compute_digest() == blind.compute_digest()
    assert read_entry(RGB).compute_digest() != read_entry(RGB[::-1]).compute_digest()
    assert not read_entry(RGB[:, :8, :8] % 3, categorical="camera").signals.images
    assert not from_arrays(
        [e | {"goal_image": e["observations"]["camera"]} for e in EPISODES]
    ).episodes.frames.get("goal_image")


def test_files_need_the_same_cameras(tmp_path):
    save_flat_npz(tmp_path, EPISODES).rename(tmp_path / "a.npz")
    save_flat_npz(tmp_path, select_entries(EPISODES, ["state"]))
    assert "has the cameras camera" in get_error_text(tmp_path)
    save_flat_npz(
        tmp_path,
        [
            e | {"observations": e["observations"] | {"camera": e["observations"]["camera"][:, :20]}}
            for e in EPISODES
        ],
    )
    assert "(20, 48) here and (32, 48)" in get_error_text(tmp_path)


def test_limits_are_checked_before_frames_are_read():
    frames = np.broadcast_to(np.uint8(0), (limits.MAX_FRAMES + 1, 96, 96, 3))
    with pytest.raises(UserError, match="frames of one camera; the limit is 50,000,000"):
        from_arrays(observations=frames, actions=np.broadcast_to(0.5, (len(frames), 1)))
    with pytest.raises(UserError, match="9 cameras; the limit is 8"):
        from_arrays([EPISODES[0] | {"observations": dict.fromkeys("abcdefghi", RGB)}])


def test_written_frames_keep_unobserved_finals_and_open_in_minari(tmp_path):
    episodes = [
        e | {"observations": {"camera": e["observations"]["camera"][: -1 if i % 2 else None]}}
        for i, e in enumerate(EPISODES)
    ]
    dataset = from_arrays(episodes)
    write_dataset(dataset, tmp_path)
    assert read_dataset(tmp_path).compute_digest() == dataset.compute_digest()
    (directory,) = tmp_path.glob("episodes-*/data")
    assert len(MinariDataset(directory)[0].actions) == 1
    assert json.loads((directory / "metadata.json").read_text())["t2da"]["format"] == 2
    (directory / "t2da_frames.hdf5").unlink()
    assert "t2da_frames.hdf5" in get_error_text(tmp_path)
    assert not read_dataset(
        save_written(tmp_path / "b", EPISODES), ReadOptions(observations="state")
    ).signals.images


def test_categorical_grid_with_next_observations_is_no_camera():
    grid = RGB[:, :8, :8] % 3
    arrays = {"obs": {"grid": grid[:-1]}, "next_obs": {"grid": grid[1:]}, "actions": np.full((3, 1), 0.5)}
    dataset = from_arrays(arrays, instruction="Go", options=ReadOptions(categorical="grid"))
    np.testing.assert_array_equal(dataset.episodes.observations, grid.reshape(4, -1))


def test_other_bytes_in_parquet_are_left_out(tmp_path):
    rows = [{"episode": 0, "instruction": "Go", "obs": 0.5, "action": 0.5, "can_frame": b"\x01\x02"}] * 2
    assert has_warning(read_dataset(save_parquet(tmp_path / "log.parquet", rows)), "'can_frame' holds bytes")
