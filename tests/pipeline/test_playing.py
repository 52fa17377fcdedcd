"""`play` in an environment, and in the dynamics model."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageSequence
from support import QUICK_SETTINGS, SMOKE_SETTINGS, make_point_robot_dataset, merge_settings
from typer.testing import CliRunner

import t2da
from t2da.cli import app
from t2da.errors import RefusedInstruction, UserError
from t2da.pipeline.playing import Player

INSTRUCTION, GOAL = "Please navigate to the goal position of (0.50, -0.40)", {"goal_x": 0.5, "goal_y": -0.4}


@pytest.fixture(scope="module")
def offline_run(tmp_path_factory, tiny_bert):
    """Point-Robot with no environment. The agent needs rewards, which the model must then supply."""
    out = tmp_path_factory.mktemp("blind")
    settings = merge_settings(
        QUICK_SETTINGS,
        improve={"enabled": False, "model_steps": 400},
        policy={"condition": "return"},
        evaluation={"report": False},
    )
    t2da.train(make_point_robot_dataset(), out, text_encoder=tiny_bert, settings=settings)
    return out


def count_path_pixels(video):
    """How much of the path each frame shows."""
    with Image.open(video) as image:
        frames = [np.asarray(frame.convert("RGB"), dtype=int) for frame in ImageSequence.Iterator(image)]
    assert (frames[0][:20] < 100).mean() > 0.5  # the dark band that holds the instruction
    return [(frame[..., 2] > frame[..., 0] + 100).sum() for frame in frames]


def test_return_is_reported_only_for_named_task(quick_run):
    player = Player(quick_run())
    unnamed, named = player.play(INSTRUCTION), player.play(INSTRUCTION, GOAL)
    assert (unnamed.episode_return, unnamed.imagined) == (None, False)
    assert np.array_equal(unnamed.rollout.observations, named.rollout.observations)
    distances = np.linalg.norm(named.rollout.observations[1:] - [0.5, -0.4], axis=1)
    assert named.episode_return == pytest.approx(-distances.sum(), abs=1e-4)


def test_environment_without_renderer_gives_path_animation(quick_run, tmp_path):
    player = Player(quick_run())
    with pytest.raises(UserError, match=r"\.mp4 or \.gif"):
        player.play(INSTRUCTION, video=tmp_path / "path.avi")
    result = player.play(INSTRUCTION, GOAL, video=tmp_path / "path.gif")
    assert result.episode_return == player.play(INSTRUCTION, GOAL).episode_return
    pixel_counts = count_path_pixels(tmp_path / "path.gif")
    assert pixel_counts[-1] > 5 * pixel_counts[0] > 0


def test_model_rollout_needs_no_data_and_matches_dynamics(offline_run, tmp_path):
    shutil.copytree(offline_run, tmp_path / "copy", ignore=shutil.ignore_patterns("stages"))
    player = Player(tmp_path / "copy")
    result = player.play(INSTRUCTION, seed=3)
    path, actions = result.rollout.observations, result.rollout.actions
    assert (result.imagined, result.episode_return, path.shape) == (True, None, (21, 2))
    assert np.diff(path, axis=0) == pytest.approx(0.1 * actions, abs=0.02)
    assert np.linalg.norm(path[-1] - [0.5, -0.4]) < 0.35
    assert np.array_equal(path, player.play(INSTRUCTION, seed=3).rollout.observations)
    with pytest.raises(RefusedInstruction):
        player.play("Make me a sandwich")
    with pytest.raises(UserError, match="Only an environment can score"):
        player.play(INSTRUCTION, GOAL)
    assert not Player(offline_run, suite="point-robot").play(INSTRUCTION, GOAL).imagined


def test_model_rollout_matches_dynamics_with_refitted_normalizer(tmp_path, tiny_bert):
    copied = {"model": False, "keep": 0.15, "copies": 1, "model_steps": 400}  # these refit the normalizer
    settings = merge_settings(
        QUICK_SETTINGS,
        language={"refusal": False},
        improve=copied,
        policy={"steps": 20},
        evaluation={"report": False},
    )
    t2da.train(make_point_robot_dataset(), tmp_path, text_encoder=tiny_bert, settings=settings)
    rollout = Player(tmp_path).play(INSTRUCTION).rollout
    assert np.diff(rollout.observations, axis=0) == pytest.approx(0.1 * rollout.actions, abs=0.01)


def test_command_labels_model_rollout_and_saves_video(offline_run, tmp_path):
    output = CliRunner().invoke(
        app, ["play", str(offline_run), INSTRUCTION, "--video", str(tmp_path / "a.gif")]
    )
    assert "This episode is imagined" in output.stdout
    assert "Return" not in output.stdout
    pixel_counts = count_path_pixels(tmp_path / "a.gif")
    assert pixel_counts[-1] > 5 * pixel_counts[0] > 0


def test_play_names_reason_for_missing_model(offline_run, tmp_path, tiny_bert):
    t2da.train(
        make_point_robot_dataset(tasks=2, episodes=4),
        tmp_path,
        text_encoder=tiny_bert,
        settings=merge_settings(SMOKE_SETTINGS, evaluation={"report": False}),
    )
    with pytest.raises(UserError, match="no dynamics model: there are too few episodes"):
        Player(tmp_path).play(INSTRUCTION)
    with pytest.raises(UserError, match="Pass --suite or --env"):
        Player(offline_run / "agent").play(INSTRUCTION)
