"""Headless episode videos with the instruction overlaid: rendered frames, or else an animated plot."""

from io import BytesIO
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
from matplotlib import get_data_path
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from t2da.agent import Agent
from t2da.data.tasks import Params, Task
from t2da.errors import UserError
from t2da.evaluation.rollouts import ActionFunction, Rollout, get_goals, make_action_function, run_rollouts
from t2da.features import FeatureMetadata
from t2da.files import write_atomically
from t2da.optional_dependencies import require_extra
from t2da.report.figures import BLUE, GREEN, apply_style, encode_data_uri, format_label
from t2da.report.plots import select_smoothest_features
from t2da.suites import Simulator

TARGET_FPS = 10  # rendering is slow, so the steps between frames are skipped
FONT_PATH = Path(get_data_path()) / "fonts/ttf/DejaVuSans.ttf"  # Pillow's default lacks many glyphs
FONT_SIZE, MARGIN, MAX_LINES = 14, 6, 4
MAX_FRAMES = 100  # of a preview or an animation
PREVIEW_PIXELS, MAX_AXES = 400, 3


def check_video_path(path: Path | str) -> Path:
    """Check the suffix of `path` and its dependencies before any rollout."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".mp4", ".gif") or path.is_dir():
        raise UserError(f"A video must be a file whose name ends in .mp4 or .gif, not {str(path)!r}.")
    if path.suffix.lower() == ".mp4":
        require_extra("mujoco", "An .mp4 video, unlike a .gif,", "imageio", "imageio_ffmpeg")
    return path


class VideoRecorder(gym.Wrapper):
    """Records consecutive episodes. Set `instruction` to change the overlay."""

    def __init__(self, env: gym.Env, instruction: str) -> None:
        super().__init__(env)
        self.instruction = instruction
        steps_per_second = env.metadata.get("render_fps", TARGET_FPS)
        self.stride = max(round(steps_per_second / TARGET_FPS), 1)
        self.frame_rate = steps_per_second / self.stride  # so that it plays in real time
        self.font = ImageFont.truetype(FONT_PATH, FONT_SIZE)
        self.frames: list[Image.Image] = []
        self.step_count = 0

    @classmethod
    def from_simulator(cls, simulator: Simulator, params: Params, instruction: str) -> Self:
        """Raises UserError if the environment or the machine cannot render. Close the result when done."""
        if not simulator.renders:
            raise UserError(f"{simulator.name} does not render, so it cannot be recorded.")
        return cls(simulator.make_env(params, render=True), instruction)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        self.step_count = 0
        self._capture_frame()
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.step_count += 1
        if self.step_count % self.stride == 0 or terminated or truncated:
            self._capture_frame()
        return observation, reward, terminated, truncated, info

    def save_video(self, path: Path | str) -> None:
        path = check_video_path(path)
        if not self.frames:
            raise UserError("Cannot write the video: no episode has been recorded.")
        write = _write_gif if path.suffix.lower() == ".gif" else _write_mp4
        try:
            with write_atomically(path) as temporary_path:
                write(temporary_path, self.frames, self.frame_rate)
        except OSError as error:
            raise UserError(f"Cannot write the video {path}: {error}") from error

    def _capture_frame(self) -> None:
        image = Image.fromarray(np.asarray(self.env.render()))  # from (H, W, 3) uint8
        draw = ImageDraw.Draw(image, "RGBA")
        text = "\n".join(wrap_text(self.instruction, self.font, image.width - 2 * MARGIN))
        *_, bottom = draw.multiline_textbbox((MARGIN, MARGIN), text, self.font)
        draw.rectangle((0, 0, image.width, bottom + MARGIN), fill=(0, 0, 0, 190))
        draw.multiline_text((MARGIN, MARGIN), text, "white", self.font)
        self.frames.append(image)


def wrap_text(text: str, font: ImageFont.FreeTypeFont, width: int) -> list[str]:
    """Lines at most `width` pixels long, broken between words where possible. Long text is truncated."""
    rest = " ".join(text.split())
    lines: list[str] = []
    while rest and len(lines) < MAX_LINES:
        ellipsis = "…" if len(lines) == MAX_LINES - 1 else ""
        count = 1
        while count < len(rest) and font.getlength(rest[: count + 1] + ellipsis) <= width:
            count += 1
        if count < len(rest) and " " in rest[: count + 1]:
            count = rest.rindex(" ", 0, count + 1)
        line, rest = rest[:count], rest[count:].lstrip()
        lines.append(line + ellipsis if rest else line)
    return lines


def _write_gif(path: Path, frames: list[Image.Image], frame_rate: float) -> None:
    first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=1000 / frame_rate, loop=0)


def _write_mp4(path: Path, frames: list[Image.Image], frame_rate: float) -> None:
    import imageio.v3 as imageio  # optional dependency

    # In memory, because FFmpeg picks the format by a file's suffix. H.264 needs even sides.
    video = BytesIO()
    imageio.imwrite(video, np.array(frames), extension=".mp4", fps=frame_rate, macro_block_size=2)
    path.write_bytes(video.getvalue())


def can_render(simulator: Simulator, params: Params) -> bool:
    simulator.make_env(params).close()  # a user's Simulator sets `renders` in make_env
    return simulator.renders


def save_rollout_video(
    path: Path, act: ActionFunction, simulator: Simulator, params: Params, instruction: str, seed: int
) -> Rollout:
    """Run and record one episode in an environment that renders."""
    try:
        recorder = VideoRecorder.from_simulator(simulator, params, instruction)
        rollout = run_rollouts(act, simulator, [params], seed, recorder)[0]
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise UserError(f"{simulator.name} cannot render on this machine: {error}") from error
    recorder.save_video(path)
    return rollout


def record_preview(agent: Agent, simulator: Simulator, task: Task) -> str:
    """The start of an episode as a data URI. WebP, because a GIF of it is ten times the size."""
    recorder = VideoRecorder.from_simulator(simulator, task.params, task.instruction)
    limited_env = gym.wrappers.TimeLimit(recorder, MAX_FRAMES * recorder.stride)
    act = make_action_function(agent, [task.instruction], goals=get_goals(agent, simulator, [task.params]))
    run_rollouts(act, simulator, [task.params], first_env=limited_env)
    for frame in recorder.frames:
        frame.thumbnail((PREVIEW_PIXELS, PREVIEW_PIXELS), Image.Resampling.BILINEAR)
    buffer, (first, *rest) = BytesIO(), recorder.frames
    frame_ms = round(1000 / recorder.frame_rate)
    first.save(buffer, "WEBP", save_all=True, append_images=rest, duration=frame_ms, quality=50, method=0)
    return encode_data_uri("image/webp", buffer.getvalue())


def save_rollout_animation(
    path: Path,
    rollout: Rollout,
    instruction: str,
    features: FeatureMetadata,
    plane: tuple[int, int] | None = None,
    goal: tuple[float, float] | None = None,
) -> None:
    """Animate the path along the two observation indices in `plane`, or else a few features over time."""
    with apply_style():
        recorder = VideoRecorder(_AnimationEnv(rollout.observations, features, plane, goal), instruction)
        recorder.reset()
        for _ in rollout.actions:
            recorder.step(None)
    recorder.save_video(path)


class _AnimationEnv(gym.Env):
    """Replays (T + 1, O) observations as growing lines. The axes are drawn only once."""

    def __init__(
        self,
        observations: np.ndarray,
        features: FeatureMetadata,
        plane: tuple[int, int] | None,
        goal: tuple[float, float] | None,
    ) -> None:
        self.step_index, self.length = 0, len(observations) - 1
        real_time_fps = 1 / features.period if features.period else TARGET_FPS
        self.metadata = {"render_fps": max(real_time_fps, TARGET_FPS * self.length / MAX_FRAMES, 2)}
        columns = [*observations.T, np.arange(len(observations))]
        names = [*map(format_label, features.observations), "step"]
        pairs = [plane] if plane else [(-1, y) for y in select_smoothest_features([observations], MAX_AXES)]
        figure = Figure((4.8, 4.8), 100)
        self.canvas, self.lines = FigureCanvasAgg(figure), []
        margins = {"left": 0.17, "right": 0.96, "bottom": 0.1, "top": 0.82}  # leaves room for the overlay
        grid = figure.subplots(len(pairs), squeeze=False, sharex=True, gridspec_kw=margins)[:, 0]
        for axes, (x, y) in zip(grid, pairs, strict=True):
            (line,) = axes.plot(columns[x], columns[y], "o-", c=BLUE, lw=2, markevery=[-1], animated=True)
            self.lines.append((axes, line, columns[x], columns[y]))
            axes.set(xlabel=names[x] if axes is grid[-1] else "", ylabel=names[y])
            if plane:
                axes.set_aspect("equal", "datalim")
            if plane and goal:
                axes.plot(*goal, "*", c=GREEN, ms=16)
        self.canvas.draw()
        self.background = self.canvas.copy_from_bbox(figure.bbox)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[None, dict[str, Any]]:
        self.step_index = 0
        return None, {}

    def step(self, action: Any) -> tuple[None, float, bool, bool, dict[str, Any]]:
        self.step_index += 1
        return None, 0.0, False, self.step_index == self.length, {}

    def render(self) -> Any:
        self.canvas.restore_region(self.background)
        for axes, line, x, y in self.lines:
            line.set_data(x[: self.step_index + 1], y[: self.step_index + 1])
            axes.draw_artist(line)
        return np.array(self.canvas.buffer_rgba())[..., :3].copy()
