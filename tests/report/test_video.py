import os
import sys

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image, ImageFont, ImageSequence

from t2da.errors import UserError
from t2da.report.video import FONT_PATH, VideoRecorder, check_video_path, wrap_text
from t2da.suites import find_suite, mujoco_common


class GrayFrameEnv(gym.Env):
    """A gray frame, 10 levels lighter after each step. H.264 does not support its odd dimensions."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, 0.0, False, self.steps == 5, {}

    def render(self):
        return np.full((121, 201, 3), 100 + 10 * self.steps, np.uint8)


def record_episode(instruction):
    recorder = VideoRecorder(GrayFrameEnv(), instruction)
    recorder.reset()
    while not recorder.step(0)[3]:
        pass
    return recorder


def test_gif_plays_in_real_time_and_keeps_last_step(tmp_path):
    record_episode("Run").save_video(tmp_path / "new/clip.gif")
    with Image.open(tmp_path / "new/clip.gif") as gif:
        gray_levels = [frame.convert("L").getpixel((100, 100)) for frame in ImageSequence.Iterator(gif)]
        assert gif.info["duration"] == 100
    assert gray_levels == pytest.approx([100, 120, 140, 150], abs=3)


def test_mp4_contains_recorded_frames(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    import imageio.v3 as imageio

    record_episode("Run").save_video(tmp_path / "clip.mp4")
    assert imageio.imread(tmp_path / "clip.mp4")[:, 100, 100, 0] == pytest.approx([100, 120, 140, 150], abs=3)
    assert imageio.immeta(tmp_path / "clip.mp4")["fps"] == 10


def test_instruction_is_overlaid_at_top():
    first, second = (np.asarray(record_episode(text).frames[0]) for text in ("Run at 2 m/s", "Run at 3 m/s"))
    assert first[:30].max() > 200
    assert (first[:30] != second[:30]).any()
    assert (first[30:] == 100).all()


def test_long_instruction_is_wrapped_and_truncated():
    font, instruction = ImageFont.truetype(FONT_PATH, 14), "Please walk toward the target direction of 2.15"
    assert " ".join(wrap_text(instruction, font, 150)) == instruction
    for text in (instruction * 9, "x" * 500):
        lines = wrap_text(text, font, 150)
        assert (len(lines), lines[-1][-1]) == (4, "…")
        assert max(map(font.getlength, lines)) <= 150


def test_video_errors_name_cause(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"ends in \.mp4 or \.gif"):
        check_video_path("clip.avi")
    with pytest.raises(UserError, match="no episode"):
        VideoRecorder(GrayFrameEnv(), "Run").save_video(tmp_path / "clip.gif")
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write"):
        record_episode("Run").save_video(tmp_path / "file/clip.gif")
    with pytest.raises(UserError, match="point-robot does not render"):
        VideoRecorder.from_simulator(find_suite("point-robot"), {}, "Go")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(UserError, match=r"t2da\[mujoco\]"):
        check_video_path("clip.mp4")


@pytest.mark.parametrize("name", ["cheetah-vel", "ant-dir"])
def test_recording_shows_body_and_preserves_dynamics(name):
    pytest.importorskip("mujoco")
    suite = find_suite(name)
    try:
        recorder = VideoRecorder.from_simulator(suite, suite.get_default_params(), "Run")
    except UserError as error:
        pytest.skip(str(error))
    with recorder:
        recorder.reset(seed=0)
        reference = suite.make_env(suite.get_default_params())
        reference.reset(seed=0)
        for env in (recorder, reference):
            env.unwrapped.data.qpos[0] += 70  # further than the best runner gets
        for action in np.random.default_rng(0).uniform(-1, 1, (8, *reference.action_space.shape)):
            assert np.array_equal(recorder.step(action)[0], reference.step(action)[0])
    red, green, blue = np.asarray(recorder.frames[-1], dtype=int).transpose(2, 0, 1)
    assert (red > blue + 40).mean() > 0.005  # the tan body is still in view
    assert (green[150:] < 10).mean() > 0.1  # and so are the floor's black tiles


def test_missing_graphics_driver_is_reported_and_env_still_works(monkeypatch, capfd):
    pytest.importorskip("mujoco")
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(mujoco_common, "DEFAULT_GL_BACKEND", "egl")
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", os.devnull)  # EGL then finds no driver
    suite = find_suite("cheetah-vel")
    with pytest.raises(UserError, match="apt-get install libegl1 libgl1 libgl1-mesa-dri"):
        VideoRecorder.from_simulator(suite, {"velocity": 1}, "Run")
    assert "MUJOCO_GL" not in os.environ
    assert suite.make_env({"velocity": 1}).reset()[0].shape == (17,)
    assert not capfd.readouterr().err


def test_mujoco_gl_selects_graphics_backend(monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.setenv("MUJOCO_GL", "crayons")
    with pytest.raises(UserError, match="cannot draw with crayons"):
        VideoRecorder.from_simulator(find_suite("cheetah-vel"), {"velocity": 1}, "Run")
