"""Video files, decoded with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av

from t2da.data.frame_cache import shrink_frame
from t2da.data.frame_file import Frame
from t2da.errors import UserError

# Other containers, such as playlists, make FFmpeg open further files or network addresses.
CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi"}
DECODER_OPTIONS = {"err_detect": "explode"}  # by default, a decoder conceals corrupt data


def read_video_size(path: Path) -> tuple[int, int]:
    """(height, width)."""
    with _open_video(path) as (_, stream):
        return stream.cctx.height, stream.cctx.width


def decode_video(path: Path, image_size: int) -> Iterator[Frame]:
    """Every frame, resized, with its time from the first one."""
    with _open_video(path) as (container, stream):
        stream.cctx.thread_type, stream.cctx.options = "AUTO", {**DECODER_OPTIONS}
        reformatter, start = av.video.reformatter.VideoReformatter(), None
        for index, frame in enumerate(container.decode(stream)):
            if frame.is_corrupt or frame.time is None:
                raise UserError(f"The video {path} is corrupt at frame {index}.")
            start = frame.time if start is None else start
            pixels = reformatter.reformat(frame, format="rgb24").to_ndarray()
            yield shrink_frame(pixels, image_size, frame.time - start)
        if start is None:
            raise UserError(f"The video {path} has no frames.")


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    try:
        with path.open("rb") as file, av.open(file, "r", container_options=CONTAINER_OPTIONS) as container:
            if not container.streams.video:
                raise UserError(f"{path} has no video stream.")
            yield container, container.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"The video {path} is corrupt or truncated: {error.strerror}.") from error
