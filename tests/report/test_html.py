import base64
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from io import BytesIO
from xml.etree import ElementTree

import gymnasium as gym
import matplotlib
import numpy as np
import pytest
from PIL import Image
from support import SMOKE_SETTINGS, make_point_robot_dataset, merge_settings

import t2da
from t2da.errors import UserError
from t2da.features import FeatureMetadata
from t2da.pipeline.playing import Player
from t2da.report import plots
from t2da.report.templating import format_number
from t2da.suites.point_robot import PointRobotEnv

SPECIAL_TEXT = r"<i>$\frac$ 速度"


class ParsedReport(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.images, self.text = set(), {}, ""
        self.source = (run / "report.html").read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attrs)["alt"]] = base64.b64decode(dict(attrs)["src"].partition("base64,")[2])

    def handle_data(self, data):
        self.text += data


class RenderedEnv(PointRobotEnv):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    can_render = True

    def __init__(self, render_mode=None, **goal):
        super().__init__(**goal)
        self.render_mode, self.frame_count = render_mode, 0

    def render(self):
        if not self.can_render:
            raise gym.error.DependencyNotInstalled("pygame is not installed")
        self.frame_count += 1
        return np.full((90, 160, 3), 10 * self.frame_count, np.uint8)


gym.register("RenderedEnv-v0", entry_point=RenderedEnv, max_episode_steps=20)


def test_report_is_self_contained_and_shows_results(quick_run):
    page, results = ParsedReport(quick_run()), json.loads((quick_run() / "results.json").read_text())
    assert page.tags.isdisjoint({"script", "link", "iframe"})
    assert not re.search(r'https?:|src="(?!data:)|url\(', page.source)
    scores = results["scores"]
    for key in ("mean_return", "optimum", "swapped_return", "still_return", "random_return"):
        assert format_number(scores[key]) in page.text
        assert format_number(results["fresh"][key]) in page.text
    for row in scores["tasks"]:
        assert re.search(
            rf"{re.escape(row['instruction'])}.*?{format_number(row['return'])}", page.text, re.S
        )
    for name in (*results["phrasings"], results["improvement"]["reason"], "policy.steps", "goal_x"):
        assert name in page.text
    assert "scores are on training tasks" not in page.text
    expected_titles = ("Return of each", "Paths", "Validation return", "World model", "Language", "Policy")
    for title in (
        *expected_titles,
        "Trajectories, before",
        "Trajectories, dyn",
        "Text, as pre",
        "Text, aligned",
    ):
        (image,) = [image for name, image in page.images.items() if name.startswith(title)]
        assert ElementTree.fromstring(image).tag.endswith("svg")


def test_report_escapes_user_text_and_survives_rendering_failure(tmp_path, tiny_bert, monkeypatch):
    data = make_point_robot_dataset(tasks=2, episodes=3)
    tasks = tuple(
        replace(t, name=SPECIAL_TEXT + t.name, captions=(f"<i>go</i> {t.instruction}",))
        for t in data.tasks[:2]
    )
    data = replace(data, tasks=tasks, signals=FeatureMetadata((SPECIAL_TEXT, "y\x00"), ("dx", "dy")))
    data = replace(data, origin={"suite": "unknown", "settings": {"mode": "auto", "quality": "mixed"}})
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)

    def train_and_parse():
        t2da.train(data, tmp_path, env="RenderedEnv-v0", text_encoder=tiny_bert, settings=SMOKE_SETTINGS)
        return ParsedReport(tmp_path)

    page = train_and_parse()
    assert matplotlib.rcParams["text.usetex"]
    assert "i" not in page.tags
    assert SPECIAL_TEXT in page.text
    assert SPECIAL_TEXT in "".join(
        ElementTree.fromstring(page.images[f"Observation {SPECIAL_TEXT}"]).itertext()
    )
    assert "These scores are on training tasks" in page.text
    assert "more uniform across tasks than the paper's" in page.text
    assert Image.open(BytesIO(page.images[f"The agent following: {tasks[0].instruction}"])).n_frames > 5
    Player(tmp_path).play("go", force=True, video=tmp_path / "episode.gif")
    with Image.open(tmp_path / "episode.gif") as gif:
        assert (gif.size, gif.n_frames) == ((160, 90), 21)

    monkeypatch.setattr(RenderedEnv, "can_render", False)
    assert "There is no video. pygame is not installed" in train_and_parse().text
    with pytest.raises(UserError, match="cannot render on this machine: pygame"):
        Player(tmp_path).play("go", force=True, video=tmp_path / "episode.gif")


def test_plotted_rollouts_are_the_evaluated_episodes(tmp_path, monkeypatch):
    plotted, plot = [], plots.plot_rollouts
    monkeypatch.setattr(plots, "plot_rollouts", lambda *args: plotted.extend(args[0]) or plot(*args))
    settings = merge_settings(
        {"evaluation": SMOKE_SETTINGS["evaluation"]}, evaluation={"trial": 2}, policy={"steps": 30}
    )
    t2da.train(
        make_point_robot_dataset(2, 3), tmp_path, suite="point-robot", policy="unicorn", settings=settings
    )
    rows = json.loads((tmp_path / "results.json").read_text())["scores"]["tasks"]
    assert [rollout.rewards.sum() for rollout in plotted] == pytest.approx(
        [row["return"] for row in rows], abs=1e-3
    )


def test_format_number_keeps_significant_digits():
    assert [format_number(x) for x in (None, 0, -2.256, 0.00123, 1376.4)] == [
        "–",
        "0",
        "−2.26",
        "0.0012",
        "1,376",
    ]
