import json
import shutil
from fractions import Fraction
from itertools import groupby

import av
import numpy as np
import pytest
from data.camera_samples import assert_aligned, decode_numbers, encode_png, render_frames
from data.samples import get_error_text, has_warning, save_lerobot, save_parquet, save_text

from t2da.data import ReadOptions, frame_loader, read_dataset
from t2da.data.formats import lerobot_videos

FPS = 30
TOP, WRIST = "observation.images.top", "observation.images.wrist"
TASKS = [[1] * 7, [0, 0, 1, 1, 0], [0] * 9, [1] * 4]  # of each frame of each episode
V2_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
V3_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


def save_video(path, numbers, size=(32, 48)):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"crf": "5", "threads": "1"})
        stream.cctx.height, stream.cctx.width = size
        for index, pixels in enumerate(render_frames(numbers, size)):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = index, Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def build_rows():
    pairs = [(episode, step) for episode, tasks in enumerate(TASKS) for step in range(len(tasks))]
    return [
        {"observation.state": [float(number)], "action": [number / 100], "task_index": TASKS[episode][step]}
        | {"episode_index": episode, "frame_index": step, "timestamp": float(np.float32(step / FPS))}
        for number, (episode, step) in enumerate(pairs)
    ]


def save_dataset(path, version, rows=None, cameras=(TOP,)):
    """The videos hold the frames of `build_rows`, whatever `rows` is. In v3, two episodes share a video."""
    features = {camera: {"dtype": "video", "shape": [32, 48, 3]} for camera in cameras}
    save_lerobot(path, rows or build_rows(), ["Pick", "Place"], features)
    info = json.loads((path / "meta" / "info.json").read_text())
    info |= {
        "codebase_version": version,
        "chunks_size": 3,
        "video_path": V3_PATH if version == "v3.0" else V2_PATH,
    }
    save_text(path / "meta" / "info.json", json.dumps(info))
    episodes = [
        [row["observation.state"][0] for row in group]
        for _, group in groupby(build_rows(), lambda row: row["episode_index"])
    ]
    records = [{"episode_index": index} for index in range(len(episodes))]
    for camera in cameras:
        for index, numbers in enumerate(episodes):
            previous = episodes[index - 1] if version == "v3.0" and index % 2 else []
            times = {"from_timestamp": len(previous) / FPS, "to_timestamp": len(previous + numbers) / FPS}
            location = {"chunk_index": 0, "file_index": index // 2}
            records[index] |= {f"videos/{camera}/{name}": value for name, value in (location | times).items()}
            name = info["video_path"].format(
                video_key=camera, episode_chunk=index // 3, episode_index=index, **location
            )
            save_video(path / name, previous + numbers)
    (path / "meta" / "episodes").mkdir()
    save_parquet(path / "meta" / "episodes" / "file-000.parquet", records)
    return path


def drop_rows(rows):
    return [row for row in rows if row["frame_index"] not in (0, 3) and row["episode_index"] != 2]


def add_clock_jitter(rows):
    return [
        {name: value for name, value in row.items() if name != "frame_index"}
        | {"timestamp": 5 + 1.2 * row["timestamp"] + row["frame_index"] % 2 / 500}
        for row in rows
    ]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("change", [list, drop_rows, add_clock_jitter, lambda rows: rows[::-1]])
def test_frames_are_aligned_with_rows(version, change, tmp_path):
    rows = change(build_rows())
    dataset = read_dataset(save_dataset(tmp_path, version, rows))
    assert (len(dataset.episodes.actions), dataset.signals.images) == (len(rows), ((TOP, (32, 48)),))
    assert_aligned(dataset)


def test_options_select_cameras(tmp_path):
    path = save_dataset(tmp_path, "v3.0", cameras=(WRIST, TOP))
    assert list(read_dataset(path).episodes.frames) == [TOP, WRIST]
    dataset = read_dataset(path, ReadOptions(observations="*wrist", image_size=24))
    assert (dataset.signals.observations, dataset.signals.images) == ((), ((WRIST, (16, 24)),))
    shutil.rmtree(path / "videos" / WRIST)
    assert has_warning(read_dataset(path), f"{WRIST!r}, which has no videos")
    assert "has no videos" in get_error_text(path, observations=f"observation.state,{WRIST}")
    shutil.rmtree(path / "videos")
    assert "file-000.mp4 is missing" in get_error_text(path)
    assert not read_dataset(path, ReadOptions(observations="observation.state")).signals.images


@pytest.mark.parametrize(("version", "frame_count"), [("v2.1", 4), ("v3.0", 13)])
def test_invalid_video_is_named(version, frame_count, tmp_path):
    path = save_dataset(tmp_path, version)
    assert_aligned(read_dataset(path))  # the cache must not hide the changes below
    video = max(path.rglob("*.mp4"))
    content = video.read_bytes()
    start, stop = content.index(b"mdat") + 4, content.index(b"moov") - 4
    for damaged in (
        b"",
        content[: len(content) // 2],
        content[:start] + b"\xff" * (stop - start) + content[stop:],
    ):
        video.write_bytes(damaged)
        assert f"{video} is corrupt" in get_error_text(path)
    save_video(video, range(frame_count - 1))
    assert f"{video} is too short" in get_error_text(path)
    save_video(video, range(frame_count), (32, 32))
    assert f"{video} has the size (32, 32)" in get_error_text(path)
    video.unlink()
    assert f"{video} is missing" in get_error_text(path)


def test_only_changed_videos_are_decoded_again(tmp_path, monkeypatch):
    monkeypatch.setenv("T2DA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(frame_loader, "SETTLED_NANOSECONDS", 0)
    digest = read_dataset(save_dataset(tmp_path / "a", "v2.1")).compute_digest()
    path, decoded, decode_video = (tmp_path / "a").rename(tmp_path / "b"), [], lerobot_videos.decode_video
    monkeypatch.setattr(lerobot_videos, "decode_video", lambda *a: decoded.append(a[0]) or decode_video(*a))
    assert (read_dataset(path).compute_digest(), decoded) == (digest, [])
    save_video(video := max(path.rglob("*.mp4")), [900, 901, 902, 903])
    assert decode_numbers(read_dataset(path).episodes.frames[TOP])[-3:] == [902, 903, 903]
    assert decoded == [video]


@pytest.mark.parametrize("template", [None, "../{video_key}.mp4", "videos/{unknown}.mp4"])
def test_invalid_video_path_is_refused(template, tmp_path):
    path = save_lerobot(tmp_path, build_rows(), ["Pick", "Place"], {TOP: {"dtype": "video"}})
    info = json.loads((path / "meta" / "info.json").read_text())
    save_text(
        path / "meta" / "info.json", json.dumps(info | {"codebase_version": "v2.0", "video_path": template})
    )
    assert f"The video_path {template!r}" in get_error_text(path)


def test_images_in_parquet_are_decoded(tmp_path):
    images = render_frames(range(len(build_rows())))
    rows = [
        row | {"image": {"bytes": encode_png(image), "path": "frame.png"}}
        for row, image in zip(build_rows(), images, strict=True)
    ]
    features = {"image": {"dtype": "image"}}
    assert_aligned(read_dataset(save_lerobot(tmp_path / "a", rows, ["Pick", "Place"], features)))
    rows[-1]["image"]["bytes"] = rows[-1]["image"]["bytes"][:50]
    message = get_error_text(save_lerobot(tmp_path / "b", rows, ["Pick", "Place"], features))
    assert "file-001.parquet: The image of 'image' in row 12 cannot be decoded" in message
