"""The video frame of each row of a LeRobot dataset. A v2 video holds one episode, and a v3 video several."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from t2da.data.formats.arrow import convert_to_numbers
from t2da.data.formats.video import decode_video, read_video_size
from t2da.data.frame_loader import FrameLoader
from t2da.data.frames import Frames
from t2da.data.pixels import NotACameraError
from t2da.errors import UserError

VIDEO_KEY = "video"  # of the cache entry that holds all frames of a file
V3_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
DROP_HINT = "To do without it, name the other observations in data.observations, or --set data.image_size=0."


@dataclass(frozen=True)
class Clip:
    """One episode's part of a video, in seconds."""

    path: Path
    start: float = 0.0
    stop: float = np.inf


@dataclass(frozen=True)
class VideoReader:
    directory: Path
    info: dict[str, Any]
    data_paths: list[Path]

    def load_frames(self, camera: str, loader: FrameLoader) -> Frames:
        """A frame for each row of the data files."""
        feature = self.info["features"][camera]
        details = feature.get("info") or feature.get("video_info") or {}
        if details.get("video.is_depth_map") or details.get("is_depth_map"):
            raise NotACameraError(f"{camera!r} is a depth map.")
        clips = self._find_clips(camera)
        episodes_by_path = defaultdict(list)
        for episode, clip in clips.items():
            episodes_by_path[clip.path].append(episode)
        self._check_files(camera, list(episodes_by_path))
        loaders = {path: replace(loader, source=path) for path in episodes_by_path}
        videos = {path: loaders[path].find_frames(VIDEO_KEY) for path in episodes_by_path}
        if uncached := [path for path, video in videos.items() if not video]:
            row_count = sum(len(self._episode_rows[e]) for path in uncached for e in episodes_by_path[path])
            loader.check_capacity(row_count, read_video_size(uncached[0]))
        parts: list[Frames] = []
        rows = []
        for path, episodes in episodes_by_path.items():
            decode = partial(decode_video, path, loader.image_size)
            video = videos[path] or loaders[path].load_frames(VIDEO_KEY, decode)
            if parts and video.size != parts[0].size:
                raise UserError(
                    f"The video {path} has the size {video.files[0].source_size}, and "
                    f"{next(iter(videos))} has {parts[0].files[0].source_size}."
                )
            times = video.gather_records("time")
            parts += [video.select_rows(self._match_frames(e, clips[e], times)) for e in episodes]
            rows += [self._episode_rows[episode] for episode in episodes]
        return Frames.concatenate_frames(parts).select_rows(np.argsort(np.concatenate(rows)))

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        """(R,) each of the columns that locate a row in its video, if the data has it."""
        names = {"episode_index", "frame_index", "timestamp"} & {*pq.read_schema(self.data_paths[0]).names}
        tables = [pq.ParquetFile(path).read(sorted(names), use_threads=False) for path in self.data_paths]
        return {
            name: np.concatenate([convert_to_numbers(t[name].combine_chunks(), name, ()) for t in tables])
            for name in names
        }

    @cached_property
    def _episode_rows(self) -> dict[int, np.ndarray]:
        if (episodes := self._columns.get("episode_index")) is None or not np.isfinite(episodes).all():
            raise UserError(f"Every row needs an episode_index, which identifies its video. {DROP_HINT}")
        order = np.argsort(episodes, kind="stable")
        distinct, starts = np.unique(episodes[order], return_index=True)
        return dict(zip(distinct.astype(int).tolist(), np.split(order, starts[1:]), strict=True))

    def _find_clips(self, camera: str) -> dict[int, Clip]:
        if self.info["codebase_version"].startswith("v2."):
            size = self.info.get("chunks_size") or 1000
            return {
                episode: Clip(self._format_path(camera, episode_chunk=episode // size, episode_index=episode))
                for episode in self._episode_rows
            }
        names, clips = ["episode_index", *(f"videos/{camera}/{field}" for field in V3_FIELDS)], {}
        for path in sorted((self.directory / "meta" / "episodes").rglob("[!.]*.parquet")):
            for record in pq.ParquetFile(path).read(names, use_threads=False).to_pylist():
                episode, chunk, file, start, stop = values = [record.get(name) for name in names]
                if None not in values:
                    video_path = self._format_path(camera, chunk_index=int(chunk), file_index=int(file))
                    clips[episode] = Clip(video_path, start, stop)
        if clips and (unlisted := self._episode_rows.keys() - clips.keys()):
            raise UserError(f"meta/episodes lists no video of {camera!r} for episode {min(unlisted)}.")
        return {episode: clips[episode] for episode in self._episode_rows if clips}

    def _format_path(self, camera: str, **indices: int) -> Path:
        template = self.info.get("video_path")
        try:
            path = PurePosixPath(str(template).format(video_key=camera, **indices))
        except (LookupError, AttributeError, TypeError, ValueError):
            path = None
        if not template or not path or path.is_absolute() or ".." in path.parts:
            raise UserError(
                f"The video_path {template!r} of meta/info.json gives no path of {camera!r} within the "
                f"dataset. {DROP_HINT}"
            )
        return self.directory / path

    def _check_files(self, camera: str, paths: list[Path]) -> None:
        """A camera without any file is a stale entry of meta/info.json, if another camera has files."""
        missing = [path for path in paths if not path.is_file()]
        if paths and not missing:
            return
        others = (name for name, feature in self.info["features"].items() if feature["dtype"] == "video")
        if len(missing) == len(paths) and any(
            clip.path.is_file() for other in others for clip in self._find_clips(other).values()
        ):
            raise NotACameraError(f"meta/info.json declares the camera {camera!r}, which has no videos.")
        if not paths:
            raise UserError(f"meta/episodes lists no video of {camera!r}. {DROP_HINT}")
        raise UserError(
            f"The video {missing[0]} is missing ({len(missing):,} of {len(paths):,} are). {DROP_HINT}"
        )

    def _match_frames(self, episode: int, clip: Clip, times: np.ndarray) -> np.ndarray:
        """For each row of an episode, an index into the (M,) `times` of its video's frames."""
        rows, tolerance = self._episode_rows[episode], 0.5 / (self.info.get("fps") or np.inf)
        first, stop = np.searchsorted(times, (clip.start - tolerance, clip.stop - tolerance))
        clock = self._columns.get("frame_index", self._columns.get("timestamp"))
        steps = rows - rows[0] if clock is None else clock[rows]
        distinct, ranks = np.unique(steps, return_inverse=True)
        if len(distinct) == stop - first:  # also right if the timestamps have jitter or another origin
            return first + ranks
        offsets = self._columns["timestamp"][rows] if "timestamp" in self._columns else steps * 2 * tolerance
        targets, candidates = clip.start + offsets.astype(np.float64), times[first:stop]
        nearest = np.searchsorted((candidates[1:] + candidates[:-1]) / 2, targets)
        is_matched = np.abs(candidates[nearest] - targets) <= tolerance if stop > first else rows < 0
        if not is_matched.all():
            raise UserError(
                f"The video {clip.path} is too short or lacks frames: episode {episode} has "
                f"{len(distinct):,} rows and {stop - first:,} frames, with none at "
                f"{targets[np.argmin(is_matched)]:.3f} s."
            )
        return first + nearest
