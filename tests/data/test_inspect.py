import json

import numpy as np
import pytest
import typer
from data.camera_samples import make_camera_episodes, render_frames
from data.samples import save_text
from PIL import Image
from typer.testing import CliRunner

from t2da.cli.inspect import inspect
from t2da.data import from_arrays
from t2da.data.writer import write_dataset
from t2da.errors import UserError

LOG = """\
run,instruction,time,obs_x,action_f,reward,terminated
1,Go [bold]left[/bold],0,1.5,-0.1,-1,0
1,Go [bold]left[/bold],0.5,1,0.5,-2,1
2,Go right,0,4,0.75,3,0
2,Go right,0.5,2,0.125,4,0
2,Go right,2.5,2,0.125,1,0
"""


@pytest.fixture
def run(tmp_path):
    app = typer.Typer()
    app.command()(inspect)
    source = tmp_path / "log.csv"
    return lambda *more, text=LOG: CliRunner().invoke(
        app, [str(save_text(source, text)), "--set", "data.episode=run", *more]
    )


def test_json_output_has_statistics(run):
    result = run("--json")
    summary = json.loads(result.stdout)
    assert [summary[key] for key in ("tasks", "episodes", "steps", "terminated")] == [2, 3, 5, 1]
    assert summary["mean_return"] == pytest.approx(5 / 3)
    assert summary["lengths"] == {"min": 1, "median": 2, "max": 2}
    assert (summary["period"], summary["gaps"]) == (0.5, {"count": 1, "longest": 2})
    assert summary["actions"] == [{"name": "action_f", "min": -0.1, "max": 0.75}]
    assert [task["mean_return"] for task in summary["by_task"]] == [-3, 4]
    assert "1 gaps" in result.stderr


def test_text_output_shows_instructions_verbatim(run):
    assert "Go [bold]left[/bold]" in run().stdout
    assert "Returns   -3 to 7" in run().stdout
    assert "Returns" not in run("--set", "data.reward=").stdout


def test_every_problem_is_listed_and_the_exit_is_not_zero(run):
    result = run("--json", text=LOG.replace("1.5", "").replace("0.75", "up"))
    assert result.exit_code != 0
    assert "2 problems" in str(result.exception)
    locations = {(problem["row"], problem["column"]) for problem in json.loads(result.stdout)["problems"]}
    assert locations == {(2, "obs_x"), (4, "action_f")}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.rewrd=r", "Did you mean 'data.reward'"),
        ("data.episode_length=0", "greater than 0"),
        ("world.steps=1", "only data settings"),
    ],
)
def test_bad_settings_are_user_errors(setting, message, run):
    error = run("--set", setting).exception
    assert isinstance(error, UserError)
    assert message in str(error)


def test_cameras_are_listed_and_sampled(run, tmp_path):
    write_dataset(from_arrays(make_camera_episodes()), tmp_path / "set")
    app, picture = typer.Typer(), tmp_path / "frames.png"
    app.command()(inspect)
    arguments = [str(tmp_path / "set"), "--set", "data.image_size=24", "--frames", str(picture)]
    lines = [line.split() for line in CliRunner().invoke(app, arguments).stdout.splitlines()]
    assert ["camera", "48", "x", "32", "24", "x", "16", "14"] in lines
    colours = {tuple(colour) for colour in np.asarray(Image.open(picture))[::8, ::8].reshape(-1, 3)}
    assert colours >= {tuple(frame[0, 0]) for frame in render_frames([0, 2, 4, 6, 9, 11, 12])}
    assert "has no cameras" in str(run("--frames", str(picture)).exception)
    assert "ends in .png" in str(run("--frames", str(tmp_path / "log.csv")).exception)
